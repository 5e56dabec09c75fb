"""What a program needs from whoever runs it.

A program is a function `(run, ...)` that allocates and launches through `run`. It reads only the shapes, strides and
dtypes of its tensors, so eager code can keep its plan, and Inductor can turn the same launches into templates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import report
from .devices import Card

# The descriptors of groups wrap around at 2**34 elements, and the warp-specialised gather keeps a stride in 35 bits.
_TMA_STRIDE = 2**34


class Config(NamedTuple):
    """One way to launch a kernel: the number of CTAs, and the constants that shape their work."""

    ctas: int
    constants: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    # See `ptx.with_whole_lines`.
    whole_lines: bool = False

    def options(self) -> dict[str, Any]:
        # Triton 3.9 warns unless told whether to fuse multiplications with additions, and 3.10 will not by default.
        return dict(num_warps=self.warps, num_stages=self.stages, enable_fp_fusion=True)


class Runner(ABC):
    card: Card
    device: torch.device
    # Whether later pointwise work can join a kernel that writes its result through `store_tile`.
    fuses_epilogues = False
    # Whether `launch` would time several configurations. If not, it takes the first.
    tunes = False

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous tensor, which the next launch that receives it fills."""

    @abstractmethod
    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def contiguous(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def hint(self, size: int) -> int:
        """A typical value of a size that may be symbolic. It may steer speed, never results."""

    @abstractmethod
    def known(self, condition: bool) -> bool:
        """Whether a condition on sizes holds for every value that they may take."""

    @abstractmethod
    def aligned(self, tensor: Tensor) -> bool:
        """Whether the first element lies on a 16-byte boundary."""

    @abstractmethod
    def launch(
        self,
        kernel: Any,
        arguments: Mapping[str, Any],
        configs: Sequence[Config],
        *,
        result: str | None = None,
        updates: Sequence[str] = (),
        samples: Mapping[str, Callable[[], Tensor]] | None = None,
    ) -> None:
        """Run `kernel`. An argument may be a named tuple of tensors and sizes, whose parts are named `argument_field`.

        `result` names a fresh 2-D argument whose every element goes through `store_tile` in the kernel's own body.
        `updates` names the arguments that hold data and are written. `samples` makes realistic index tensors for
        timing; kernels must be safe on zeros too.
        """

    def note(self, choice: str) -> None:
        """Tell `explain` of a choice of kernel."""
        report.chose(choice)

    def pause(self) -> None:  # noqa: B027
        """Marks the point from which launches write no result but the first. A `PausingExecutor` stops here."""

    def empty_like(self, argument: Tensor) -> Tensor:
        """For an argument that an `Executor` shows as `ROWS`. Its caller gets it in the shape and order of that."""
        return self.empty(argument.shape, argument.dtype)

    def like(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What `empty` would return, to describe a problem with. No launch may receive it."""
        return self.empty(shape, dtype)

    def larger(self, one: int, other: int) -> int:
        return torch.sym_max(one, other)

    def smaller(self, one: int, other: int) -> int:
        return torch.sym_min(one, other)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.full(shape, 0, dtype)

    def dense(self, tensor: Tensor | None) -> Tensor | None:
        """`contiguous`, for an optional argument."""
        return None if tensor is None else self.contiguous(tensor)

    def is_empty(self, *tensors: Tensor) -> bool:
        return any(self.known(size == 0) for tensor in tensors for size in tensor.shape)

    def tma_reads(self, tensor: Tensor, widest: int = 2) -> bool:
        """Whether a tensor descriptor can describe `tensor`, with its last dimension innermost."""
        width = tensor.element_size()
        if not (self.card.tma and width <= widest and self.aligned(tensor)):
            return False
        *outer, inner = tensor.stride()
        if any(self.known(stride >= _TMA_STRIDE) for stride in outer):
            return False
        return self.known(inner == 1) and all(
            self.known(stride * width % 16 == 0) and self.known(stride > 0) for stride in outer
        )


def map_parts(function: Callable[[str, Any], Any], name: str, argument: Any) -> Any:
    """`argument` with `function(name, part)` in the place of each part that is no tuple."""
    if not isinstance(argument, tuple):
        return function(name, argument)
    fields = getattr(argument, "_fields", range(len(argument)))
    parts = [map_parts(function, f"{name}_{field}", part) for field, part in zip(fields, argument, strict=True)]
    return type(argument)(*parts) if hasattr(argument, "_fields") else tuple(parts)


def cdiv(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def block_for(size: int, largest: int, smallest: int = 1) -> int:
    """The least power of two that covers `size`, kept between two bounds."""
    return max(smallest, min(largest, 1 << max(size - 1, 0).bit_length()))
