"""What a program needs from whoever runs it.

A program is a function `(run, *arguments)` that allocates and launches through `run`. It reads only the shapes,
strides and dtypes of its tensors, so eager code can keep its plan, and Inductor can turn the same launches into
templates.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor


class Card(NamedTuple):
    """The properties of a GPU that tile choices depend on."""

    capability: int
    sms: int
    shared_memory: int
    tma: bool


class Config(NamedTuple):
    """One way to launch a kernel: the number of programs, and the constants that shape their work."""

    programs: int
    constants: Mapping[str, Any]
    warps: int = 4
    stages: int = 1


# The interpreter takes Hopper's paths, with so few programs that persistent loops go round more than once.
INTERPRETER = Card(capability=90, sms=3, shared_memory=232448, tma=True)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return Card(
        capability, properties.multi_processor_count, properties.shared_memory_per_block_optin, capability >= 90
    )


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
        """Run `kernel`.

        `result` names a fresh 2-D argument whose every element goes through `store_tile` in the kernel's own body.
        `updates` names the arguments that hold data and are written. `samples` makes realistic index tensors for
        timing; kernels must be safe on zeros too.
        """

    def forgo_templates(self) -> None:  # noqa: B027
        """Makes compiled code call the whole op. A program whose kernel no template can hold starts with this."""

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
        return self.known(inner == 1) and all(
            self.known(stride * width % 16 == 0) and self.known(stride > 0) for stride in outer
        )


def cdiv(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def block_for(size: int, largest: int, smallest: int = 1) -> int:
    """The least power of two that covers `size`, kept between two bounds."""
    return max(smallest, min(largest, 1 << max(size - 1, 0).bit_length()))


def sum_type(dtype: torch.dtype) -> Any:
    """The Triton type in which values of `dtype` are summed."""
    return tl.float64 if dtype == torch.float64 else tl.float32
