"""The exchange through `all_to_all_single`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._formats.fp8 import FP8_BLOCK
from .._ops.common.library import call, ops
from .._ops.parallel.collectives import Peers, all_to_all, start_all_to_all
from .._runtime.dtypes import term_dtype
from .._values.operands import Maps
from ._exchange import Arrival, Batch, Exchange, check_count


class _Way(NamedTuple):
    """Where a chunk's rows go: their order, and how many are sent to and received from each rank."""

    row_of_slot: Tensor
    slot_of_row: Tensor
    sent: list[int]
    received: list[int]


def _exchange_sizes(sizes: list[Tensor], peers: Peers) -> list[tuple[list[int], list[int], int]]:
    """For each chunk: rows sent to each rank, rows received from each, and slots received in all.

    This is the layer's one wait.
    """
    ones, own = [1] * peers.size, torch.cat(sizes, 1)
    # One copy to the host: compiled, `tolist` would otherwise wait for each element.
    known, found = torch.cat([own, all_to_all(own, ones, ones, peers)]).cpu(), []
    for chunk in range(len(sizes)):
        rows, slots = known[:, 2 * chunk].tolist(), known[peers.size :, 2 * chunk + 1].tolist()
        for size in (*rows, *slots):
            torch._check(size >= 0)
        found.append((rows[: peers.size], rows[peers.size :], sum(slots)))
    return found


def _send_tokens(x: Tensor, way: _Way, batch: Batch) -> Callable[[], Tensor]:
    maps, splits = way[:2], (way.sent, way.received, batch.peers)
    if batch.fp8 is None:
        return start_all_to_all(ops.permute(x.to(term_dtype(x.dtype)), *maps), *splits)
    # Under "row" and "block" these are the recipe's own scales, so the receiver's quantisation rounds nothing again.
    block = FP8_BLOCK if batch.fp8 == "block" else max(x.shape[1], 1)
    q, scales = ops.quantize(x, [1, block])
    waits = [start_all_to_all(ops.permute(each, *maps), *splits) for each in (q.view(torch.uint8), scales)]
    return lambda: call("_arrived_in_fp8", waits[0](), waits[1](), block, x, *way, batch.peers.name)


def _arrive(
    choices: Callable[[], Tensor], tokens: Callable[[], Tensor], batch: Batch, slots: int, way: _Way
) -> Arrival:
    # Ids of other ranks' experts fall outside the share, and drop. Sizing the rows by the slots that stay, rather than
    # by all that came, spares up to `W` times the memory.
    found, share = choices(), batch.num_experts // batch.peers.size
    *maps, _ = ops._route(found[:, 0::2].int() - (1 + batch.peers.rank * share), share, slots, 1, slots)
    return Arrival(tokens(), Maps(*maps), found[:, 1::2], None, way)


@dataclass(frozen=True, kw_only=True)
class AllToAll(Exchange):
    """A token goes once to each rank that has any of its experts, and the host waits once to learn the sizes.

    With several `chunks` of tokens, one travels while another is multiplied. With `rows_per_pair` the host never
    waits: each rank sends each rank that many rows, one for each slot, and later slots that do not fit are dropped.
    """

    chunks: int = 1
    rows_per_pair: int | None = None

    def __post_init__(self) -> None:
        check_count("parallel.AllToAll", "chunks", self.chunks)
        if self.rows_per_pair is not None and self.chunks > 1:
            raise ValueError(f"moe_ops.parallel.AllToAll: rows_per_pair needs chunks=1, got {self.chunks}")

    def dispatch(self, batch: Batch) -> list[Callable[[], Arrival]]:
        peers, fixed, count = batch.peers, self.rows_per_pair, batch.x.shape[0]
        lengths = [count // self.chunks] * (self.chunks - 1)
        xs, ids, probs = (each.split([*lengths, count - sum(lengths)]) if lengths else [each] for each in batch[:3])
        plans = [ops._plan_rows(*each, batch.num_experts, peers.size, fixed) for each in zip(ids, probs, strict=True)]
        if fixed is None:
            sizes = _exchange_sizes([plan[3] for plan in plans], peers)
        else:
            sizes = [([fixed] * peers.size, [fixed] * peers.size, fixed * peers.size)]
            if batch.dropped is not None:
                ops._count_(batch.dropped, plans[0][3])

        arrivals: list[Callable[[], Arrival]] = []
        for x, (choices, row_of_slot, slot_of_row, _), (sent, received, slots) in zip(xs, plans, sizes, strict=True):
            if fixed is None:
                slot_of_row = slot_of_row.narrow(0, 0, sum(sent))
                choices = ops.permute(choices.flatten(1), row_of_slot, slot_of_row)
            else:
                choices = ops.permute(choices.flatten(0, 1), row_of_slot.flatten().unsqueeze(1), slot_of_row)
            way = _Way(row_of_slot, slot_of_row, sent, received)
            waits = start_all_to_all(choices, sent, received, peers), _send_tokens(x, way, batch)
            arrivals.append(functools.partial(_arrive, *waits, batch, slots, way))
        return arrivals

    def combine(self, batch: Batch, arrival: Arrival, results: Tensor, rows: Tensor | None) -> Callable[[], Tensor]:
        row_of_slot, slot_of_row, sent, received = arrival.way_back
        wait = start_all_to_all(results, received, sent, batch.peers)
        return lambda: ops.unpermute(wait(), row_of_slot, slot_of_row).to(batch.x.dtype)
