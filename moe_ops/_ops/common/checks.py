"""Argument checks. They run in the public ops, so eager, fake and compiled code raise the same words."""

import difflib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.compat import concrete, has_unsupported_derivative
from .dtensor import refuse_dtensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
INDICES = (torch.int32, torch.int64)
# Row and slot numbers are int32, with room to step past the end.
MAX_ROWS = 2**30


def _shown(sizes: Collection[Any]) -> str:
    return "[" + ", ".join(str(concrete(size)) for size in sizes) + "]"


def _shape_cure(name: str, shape: Sequence[Any], expected: Sequence[Any]) -> str:
    """Advice for the usual slips. `expected` holds a letter where any size will do."""
    got, wanted = ([str(concrete(size)) for size in sizes] for sizes in (shape, expected))
    if len(got) > len(wanted):
        return f"; merge the leading dimensions with {name}.flatten(0, {len(got) - len(wanted)})"
    if len(got) < len(wanted):
        return "; add the missing dimension with unsqueeze"
    swapped = [*got[:-2], *reversed(got[-2:])]
    if all(size == want or not want.isdigit() for size, want in zip(swapped, wanted, strict=True)):
        return f"; if it is transposed, pass {name}.mT"
    if name == "offsets" and wanted[0].isdigit() and got[0] == str(int(wanted[0]) + 1):
        return "; it holds each group's end, without a leading 0"
    return ""


def surely(condition: Any) -> bool:
    """Whether a condition on sizes is known to hold, adding no guard if they are symbolic."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it loads sympy

    return statically_known_true(condition)


class Checks:
    """The checks of one call. Every tensor must be on the device of the first."""

    def __init__(self, op: str, *, any_derivative: bool = False) -> None:
        self.op, self._any_derivative = op, any_derivative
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
        refuse_dtensor(self.op, name, tensor)
        if tensor.layout != torch.strided or tensor.is_nested:
            kind, cure = ("nested", "values") if tensor.is_nested else (tensor.layout, "to_dense")
            raise TypeError(f"moe_ops.{self.op}: {name} must be a dense tensor, got a {kind} one; pass {name}.{cure}()")
        if hasattr(tensor, "qdata"):
            raise TypeError(
                f"moe_ops.{self.op}: {name} is torchao's {type(tensor).__name__}; pass its qdata and scale as a "
                f"moe_ops.QuantizedWeight, or pass {name}.dequantize()"
            )
        if not self._any_derivative and has_unsupported_derivative(tensor):
            raise NotImplementedError(
                f"moe_ops.{self.op}: {name} is under forward-mode AD or a torch.func derivative, which are not "
                "supported; use backward() or torch.autograd.grad"
            )
        if self._first is None:
            self._first = name, tensor.device
        elif tensor.device != self._first[1]:
            raise ValueError(
                f"moe_ops.{self.op}: {name} must be on the device of {self._first[0]} ({self._first[1]}), "
                f"got {tensor.device}; move it with .to()"
            )
        if dtypes is not None and tensor.dtype not in dtypes:
            accepted = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise TypeError(
                f"moe_ops.{self.op}: {name} must have one of the dtypes {accepted}, got {tensor.dtype}; "
                "convert it with .to()"
            )
        if layout is None:
            return
        shape = tensor.shape

        def mismatch() -> str:
            letters = layout.split(", ")
            decided = [*sizes, *[None] * (len(letters) - len(sizes))]
            expected = [letter if size is None else size for letter, size in zip(letters, decided, strict=True)]
            known = f" = {_shown(expected)}" if len(shape) == len(letters) else ""
            return f"{name} must have shape [{layout}]{known}, got {_shown(shape)}{_shape_cure(name, shape, expected)}"

        self.that(len(shape) == layout.count(",") + 1, mismatch)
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
        def unknown() -> str:
            near = difflib.get_close_matches(str(value).lower(), [each for each in accepted if isinstance(each, str)])
            cure = f"; did you mean {near[0]!r}?" if near else ""
            return f"{name} must be one of {', '.join(map(repr, accepted))}, got {value!r}{cure}"

        self.that(value in accepted, unknown)

    def at_least(self, name: str, value: float, least: float) -> None:
        self.that(value >= least, lambda: f"{name} must be at least {least}, got {concrete(value)}")

    def row_limit(self, what: str, count: int) -> None:
        self.that(not surely(count > MAX_ROWS), lambda: f"{what} must be at most 2**30, got {count}; split the batch")


def check_groups(check: Checks, x: Tensor, offsets: Tensor, num_experts: int) -> None:
    check.at_least("E, the number of experts,", num_experts, 1)
    check.tensor("offsets", offsets, INDICES, "E", num_experts)
    check.row_limit("R", x.shape[0])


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
