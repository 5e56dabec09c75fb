"""What an exchange is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._ops.parallel.collectives import Peers
from .._values.operands import Maps


class Batch(NamedTuple):
    """A rank's own tokens, checked, and what else an exchange needs to know of the call."""

    x: Tensor
    # They count over all experts. One that is out of range names none.
    expert_ids: Tensor
    probs: Tensor
    num_experts: int
    peers: Peers
    fp8: str | None
    dropped: Tensor | None


class Arrival(NamedTuple):
    """Tokens from all ranks, for this rank's experts."""

    # In fp32 where the batch is in fp16, since their gradient is a term of a sum over ranks. So are their results.
    tokens: Tensor
    # Of the slots that name this rank's experts. The others have no row.
    maps: Maps
    probs: Tensor
    # That of the layer's `Options`, from an exchange that would rather sum the rows itself.
    x_rows: Tensor | None
    # Whatever `combine` needs.
    way_back: Any


class Exchange(ABC):
    """Takes tokens to the ranks that have their experts, and the results back. Both ways are differentiable.

    Each method starts transfers, and returns functions that make the current stream wait for them. An exchange holds
    only its options, so it can be shared and copied.
    """

    @abstractmethod
    def dispatch(self, batch: Batch) -> list[Callable[[], Arrival]]:
        """One function for each chunk of consecutive tokens."""

    @abstractmethod
    def combine(self, batch: Batch, arrival: Arrival, results: Tensor, rows: Tensor | None) -> Callable[[], Tensor]:
        """From a row of `results` for each token that arrived, to the sums for this rank's own tokens of that chunk.

        If `rows` is a matrix, the layer has left its sums to the exchange, and `results` only takes the gradient.
        """


def check_count(op: str, name: str, value: int) -> None:
    if not isinstance(value, int):
        raise TypeError(f"moe_ops.{op}: {name} must be an integer, got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"moe_ops.{op}: {name} must be at least 1, got {value}")
