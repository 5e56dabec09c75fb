"""Routing as a stable counting sort in two launches: count each block's slots per expert, then place them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for

# A chunk is so many slots of a list of ids, or so many tokens of a mask.
_SLOTS, _TOKENS = 128, 32
# Every block reads the tallies of all, so there are few of them, and long input makes each several chunks long.
_BLOCKS = 256


class Sorting(NamedTuple):
    E: int
    ALIGN: int
    IS_MASK: bool
    CHUNK: int
    BE: int


class Sorted(NamedTuple):
    row_of_slot: Any
    slot_of_row: Any
    offsets: Any
    counts: Any


@triton.jit
def load_ids(ids: tl.tensor, slots: tl.tensor, num_slots: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Expert ids as int32, with -1 for a dropped slot. Widening comes first: `E` may not fit the ids' type."""
    wide = tl.load(ids + slots, slots < num_slots, other=0).to(tl.int64)
    return tl.where((slots < num_slots) & (wide >= 0) & (wide < E), wide, -1).to(tl.int32)


@triton.jit
def _load_mask(
    mask: tl.tensor, tokens: tl.tensor, experts: tl.tensor, num_tokens: tl.tensor, E: tl.constexpr
) -> tl.tuple:
    slots = tokens[:, None] * E + experts[None, :]
    inside = (tokens < num_tokens)[:, None] & (experts < E)[None, :]
    return slots, inside, (tl.load(mask + slots, inside, other=0) != 0).to(tl.int32)


@triton.jit
def _own_range(length: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """This CTA's block."""
    span = tl.cdiv(tl.cdiv(length, S.CHUNK), tl.num_programs(0)) * S.CHUNK
    start = tl.program_id(0) * span
    return start.to(tl.int32), tl.minimum(start + span, length).to(tl.int32)


@triton.jit(do_not_specialize=["length"])
def count_kernel(choices: tl.tensor, tallies: tl.tensor, length: tl.tensor, S: tl.constexpr) -> None:
    """`length` counts the slots of a list of ids, or the tokens of a mask."""
    start, end = _own_range(length, S)
    for base in range(0, S.E, S.BE):
        experts = base + tl.arange(0, S.BE)
        tally = tl.zeros((S.BE,), tl.int32)
        for first in range(start, end, S.CHUNK):
            index = first + tl.arange(0, S.CHUNK)
            if S.IS_MASK:
                tally += tl.sum(_load_mask(choices, index, experts, length, S.E)[2], 0)
            else:
                ids = load_ids(choices, index, length, S.E)
                tally += tl.histogram(ids - base, S.BE, (ids >= base) & (ids < base + S.BE))
        tl.store(tallies + tl.program_id(0).to(tl.int64) * S.E + experts, tally, experts < S.E)


@triton.jit
def _scan(tallies: tl.tensor, experts: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """How many slots each expert has in earlier blocks, and in all."""
    HEIGHT: tl.constexpr = 4096 // S.BE
    earlier = tl.zeros((HEIGHT, S.BE), tl.int32)
    total = tl.zeros((HEIGHT, S.BE), tl.int32)
    for base in range(0, tl.num_programs(0), HEIGHT):
        blocks = (base + tl.arange(0, HEIGHT))[:, None]
        inside = (blocks < tl.num_programs(0)) & (experts < S.E)[None, :]
        tally = tl.load(tallies + blocks.to(tl.int64) * S.E + experts[None, :], inside, other=0)
        earlier += tl.where(blocks < tl.program_id(0), tally, 0)
        total += tally
    return tl.sum(earlier, 0), tl.sum(total, 0)


@triton.jit(do_not_specialize=["length", "num_rows", "capacity"])
def place_kernel(
    choices: tl.tensor,
    tallies: tl.tensor,
    out: Sorted,
    length: tl.tensor,
    num_rows: tl.tensor,
    capacity: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each CTA gives rows to the slots of its block. All share the marking of rows that get no slot."""
    block = tl.program_id(0)
    lanes = tl.arange(0, S.CHUNK)
    start, end = _own_range(length, S)
    budget = tl.cast(num_rows - S.E * (S.ALIGN - 1), tl.int32)
    used = tl.zeros((), tl.int32)
    for base in range(0, S.E, S.BE):
        experts = base + tl.arange(0, S.BE)
        before, counts = _scan(tallies, experts, S)
        wanted = tl.minimum(counts, capacity).to(tl.int32)
        kept = tl.minimum(wanted, tl.maximum(budget - (tl.cumsum(wanted, 0) - wanted), 0))
        padded = tl.cdiv(kept, S.ALIGN) * S.ALIGN
        ends = used + tl.cumsum(padded, 0)
        starts = ends - padded
        budget -= tl.sum(kept)
        used += tl.sum(padded)
        if block == 0:
            tl.store(out.offsets + experts, ends, experts < S.E)
            tl.store(out.counts + experts, counts, experts < S.E)
        if S.ALIGN > 1:
            for step in range(block, S.ALIGN - 1, tl.num_programs(0)):
                tl.store(out.slot_of_row + starts + kept + step, -1, kept + step < padded)

        # Each expert's next row, and the first that it may not use.
        free, limits = starts + before, starts + kept
        for first in range(start, end, S.CHUNK):
            index = first + lanes
            if S.IS_MASK:
                slots, inside, chosen = _load_mask(choices, index, experts, length, S.E)
                rows = free[None, :] + tl.cumsum(chosen, 0) - chosen
                placed = (chosen != 0) & (rows < limits[None, :])
                free += tl.sum(chosen, 0)
            else:
                slots, ids = index, load_ids(choices, index, length, S.E)
                here = (ids >= base) & (ids < base + S.BE)
                local = tl.where(here, ids - base, 0)
                # Earlier slots run down the columns, so that each thread sums a column by itself.
                cluster = (ids[:, None] == ids[None, :]) & (lanes[:, None] < lanes[None, :])
                rows = tl.gather(free, local, 0) + tl.sum(cluster.to(tl.int32), 0)
                placed = here & (rows < tl.gather(limits, local, 0))
                inside = (index < length) & (here | ((ids < 0) & (base == 0)))
                free += tl.histogram(local, S.BE, here)
            tl.store(out.row_of_slot + slots, tl.where(placed, rows, -1), inside)
            tl.store(out.slot_of_row + rows, slots, placed)

    for spare in range(used + block * S.CHUNK, num_rows, tl.num_programs(0) * S.CHUNK):
        tl.store(out.slot_of_row + spare + lanes, -1, spare + lanes < num_rows)


def _sort(run: Runner, choices: Tensor, num_rows: int, capacity: int, sorting: Sorting) -> Sorted:
    length = choices.shape[0] if sorting.IS_MASK else choices.shape[0] * choices.shape[1]
    # One block more than the slots fill, so that the offsets are written even when there are no slots.
    blocks = run.smaller(length // sorting.CHUNK + 1, min(_BLOCKS, 2 * run.card.sms))
    configs = [Config(blocks, dict(S=sorting))]
    counting = dict(choices=run.contiguous(choices), tallies=run.empty((blocks, sorting.E), torch.int32), length=length)
    run.launch(count_kernel, counting, configs)
    out = Sorted(*(run.empty(shape, torch.int32) for shape in (choices.shape, (num_rows,), (sorting.E,), (sorting.E,))))
    run.launch(place_kernel, dict(counting, out=out, num_rows=num_rows, capacity=capacity), configs)
    return out


def route(
    run: Runner, expert_ids: Tensor, num_experts: int, num_rows: int, align: int, capacity: int
) -> tuple[Tensor, ...]:
    sorting = Sorting(E=num_experts, ALIGN=align, IS_MASK=False, CHUNK=_SLOTS, BE=block_for(num_experts, 512, 32))
    return tuple(_sort(run, expert_ids, num_rows, capacity, sorting))


def route_mask(run: Runner, mask: Tensor, num_rows: int, align: int) -> tuple[Tensor, ...]:
    tokens, experts = mask.shape
    sorting = Sorting(E=experts, ALIGN=align, IS_MASK=True, CHUNK=_TOKENS, BE=block_for(experts, 128, 32))
    return tuple(_sort(run, mask, num_rows, tokens, sorting))
