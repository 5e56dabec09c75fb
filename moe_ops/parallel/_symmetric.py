"""The exchange through symmetric memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._ops.common.library import call
from .._values.operands import Maps
from ._exchange import Arrival, Batch, Exchange, check_count


@dataclass(frozen=True, kw_only=True)
class Symmetric(Exchange):
    """Kernels write rows into their peers' buffers. Nothing is dropped, and the host never waits.

    No rank may have more than `max_tokens` tokens, nor receive more than `max_slots` slots. By default that is all
    slots of all ranks, so that no routing exceeds it. Memory grows with both limits, whatever the batch.
    """

    max_tokens: int = 8192
    max_slots: int | None = None

    def __post_init__(self) -> None:
        check_count("parallel.Symmetric", "max_tokens", self.max_tokens)
        if self.max_slots is not None:
            check_count("parallel.Symmetric", "max_slots", self.max_slots)

    def _shape(self, batch: Batch) -> tuple[str, int, int, int]:
        return batch.peers.name, batch.peers.size, batch.num_experts // batch.peers.size, self.max_tokens

    def dispatch(self, batch: Batch) -> list[Callable[[], Arrival]]:
        (_, width), (_, top_k) = batch.x.shape, batch.expert_ids.shape
        slots = batch.peers.size * self.max_tokens * top_k
        if not (width > 0 and 0 < slots <= 2**30):
            raise ValueError(
                "moe_ops.parallel.Symmetric: H must be positive, and W * max_tokens * k between 1 and 2**30, got "
                f"{width} and {slots}"
            )
        slots = slots if self.max_slots is None else min(slots, self.max_slots)
        arrived = call("_symmetric_dispatch", batch.x, batch.expert_ids, batch.probs, *self._shape(batch), slots)
        # Anomaly detection would take the unwritten rows of that gradient for a fault. It cannot see into a graph.
        x_rows = arrived[2] if torch.compiler.is_compiling() or not torch.is_anomaly_enabled() else None
        return [lambda: Arrival(arrived[0], Maps(*arrived[3:]), arrived[1], x_rows, None)]

    def combine(self, batch: Batch, arrival: Arrival, results: Tensor, rows: Tensor | None) -> Callable[[], Tensor]:
        sent = results, rows, arrival.maps.row_of_slot, arrival.probs.detach(), None
        y, _ = call("_symmetric_combine", *sent, batch.expert_ids, *self._shape(batch), batch.x.dtype)
        return lambda: y
