"""Argument checks. They run in the public ops, so eager, fake and compiled code raise the same words."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
INDICES = (torch.int32, torch.int64)
# Row and slot numbers are int32, with room to step past the end.
MAX_ROWS = 2**30


def _shown(sizes: Collection[Any]) -> str:
    return "[" + ", ".join(map(str, sizes)) + "]"


def surely(condition: Any) -> bool:
    """Whether a condition on sizes is known to hold, adding no guard if they are symbolic."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


class Checks:
    """The checks of one call. Every tensor must be on the device of the first."""

    def __init__(self, op: str) -> None:
        self.op = op
        self._first: tuple[str, torch.device] | None = None

    def that(self, condition: Any, message: Callable[[], str]) -> None:
        """A condition on sizes that are unknown until run time becomes an assertion in the graph."""
        if condition is not True:
            torch._check_value(condition, lambda: f"moe_ops.{self.op}: {message()}")

    def tensor(
        self,
        name: str,
        tensor: Tensor | None,
        dtypes: Collection[torch.dtype] | None,
        layout: str | None = None,
        *sizes: int | None,
    ) -> None:
        """`layout` names the dimensions, as in "R, K". `sizes` gives those that are already decided."""
        if tensor is None:
            return
        if self._first is None:
            self._first = name, tensor.device
        elif tensor.device != self._first[1]:
            raise ValueError(
                f"moe_ops.{self.op}: {name} must be on the device of {self._first[0]} ({self._first[1]}), "
                f"got {tensor.device}; move it with .to()"
            )
        if dtypes is not None and tensor.dtype not in dtypes:
            accepted = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise TypeError(f"moe_ops.{self.op}: {name} must have one of the dtypes {accepted}, got {tensor.dtype}")
        if layout is None:
            return
        shape = tensor.shape
        self.that(
            len(shape) == layout.count(",") + 1, lambda: f"{name} must have shape [{layout}], got {_shown(shape)}"
        )

        def mismatch() -> str:
            letters = layout.split(", ")
            decided = [*sizes, *[None] * (len(letters) - len(sizes))]
            expected = [letter if size is None else size for letter, size in zip(letters, decided, strict=True)]
            return f"{name} must have shape [{layout}] = {_shown(expected)}, got {_shown(shape)}"

        for actual, size in zip(shape, sizes, strict=False):
            if size is not None:
                self.that(actual == size, mismatch)

    def same_shape(self, name: str, tensor: Tensor, what: str, shape: Collection[int]) -> None:
        def mismatch() -> str:
            return f"{name} must have the shape of {what}, {_shown(shape)}, got {_shown(tensor.shape)}"

        self.that(tensor.ndim == len(shape), mismatch)
        for actual, size in zip(tensor.shape, shape, strict=True):
            self.that(actual == size, mismatch)

    def option(self, name: str, value: Any, accepted: Collection[Any]) -> None:
        self.that(value in accepted, lambda: f"{name} must be one of {', '.join(map(repr, accepted))}, got {value!r}")

    def at_least(self, name: str, value: float, least: float) -> None:
        self.that(value >= least, lambda: f"{name} must be at least {least}, got {value}")

    def row_limit(self, what: str, count: int) -> None:
        self.that(not surely(count > MAX_ROWS), lambda: f"{what} must be at most 2**30, got {count}; split the batch")


def check_offsets(op: str, offsets: Tensor, num_rows: int) -> None:
    ends = offsets.tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if not start <= end <= num_rows:
            raise ValueError(
                f"moe_ops.{op}: offsets must be group ends that rise from 0 to at most R = {num_rows}, "
                f"got offsets[{group}] = {end} after {start}; for group sizes, pass their cumsum"
            )


def check_maps(op: str, row_of_slot: Tensor, slot_of_row: Tensor) -> None:
    """The two maps must be each other's inverse."""
    maps = {"row_of_slot": row_of_slot.flatten().long(), "slot_of_row": slot_of_row.long()}
    for (name, forth), back in zip(maps.items(), reversed(maps.values()), strict=True):
        stray = forth[(forth < -1) | (forth >= len(back))]
        if len(stray):
            raise ValueError(f"moe_ops.{op}: {name} must hold -1 or values below {len(back)}, got {int(stray[0])}")
        used = (forth >= 0).nonzero().flatten()
        if not torch.equal(back[forth[used]], used):
            raise ValueError(f"moe_ops.{op}: row_of_slot and slot_of_row must be each other's inverse; use route()")
