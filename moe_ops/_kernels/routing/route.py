"""Routing as a stable counting sort: count each block's slots per expert, scan over blocks, place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv

_SLOTS = 128
_TOKENS = 32


@triton.jit
def _load_ids(ids: tl.tensor, slots: tl.tensor, num_slots: tl.tensor, E: tl.constexpr) -> tl.tensor:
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


@triton.jit(do_not_specialize=["length"])
def count_kernel(
    choices: tl.tensor,
    tallies: tl.tensor,
    length: tl.tensor,
    E: tl.constexpr,
    IS_MASK: tl.constexpr,
    BLOCK: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    """A block is `BLOCK` slots of a list of ids, or `BLOCK` tokens of a mask; `length` counts the same things."""
    block = tl.program_id(0)
    index = block * BLOCK + tl.arange(0, BLOCK)
    if not IS_MASK:
        ids = _load_ids(choices, index, length, E)
    for base in range(0, E, BE):
        experts = base + tl.arange(0, BE)
        if IS_MASK:
            tally = tl.sum(_load_mask(choices, index, experts, length, E)[2], 0)
        else:
            tally = tl.histogram(ids - base, BE, (ids >= base) & (ids < base + BE))
        tl.store(tallies + block.to(tl.int64) * E + experts, tally, experts < E)


@triton.jit(do_not_specialize=["num_blocks"])
def scan_kernel(
    tallies: tl.tensor,
    earlier: tl.tensor,
    counts: tl.tensor,
    num_blocks: tl.tensor,
    E: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per expert: how many of its slots come before each block, and how many it has in all."""
    expert = tl.program_id(0)
    total = tl.zeros((), tl.int32)
    for base in range(0, num_blocks, BLOCK):
        blocks = (base + tl.arange(0, BLOCK)).to(tl.int64)
        tally = tl.load(tallies + blocks * E + expert, blocks < num_blocks, other=0)
        tl.store(earlier + blocks * E + expert, total + tl.cumsum(tally, 0) - tally, blocks < num_blocks)
        total += tl.sum(tally)
    tl.store(counts + expert, total)


@triton.jit(do_not_specialize=["length", "num_rows", "capacity"])
def place_kernel(
    choices: tl.tensor,
    earlier: tl.tensor,
    counts: tl.tensor,
    row_of_slot: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    num_rows: tl.tensor,
    capacity: tl.tensor,
    E: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_MASK: tl.constexpr,
    BLOCK: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    """Program `p` gives rows to the slots of block `p`. All programs share the marking of rows that get no slot."""
    block = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    index = block * BLOCK + lanes
    if not IS_MASK:
        ids = _load_ids(choices, index, length, E)
        twins = (ids[:, None] == ids[None, :]) & (lanes[None, :] < lanes[:, None])
        rank = tl.sum(twins.to(tl.int32), 1) + tl.load(earlier + block.to(tl.int64) * E + ids, ids >= 0, other=0)
        rows = tl.full((BLOCK,), -1, tl.int32)

    budget = tl.cast(num_rows - E * (ALIGN - 1), tl.int32)
    used = tl.zeros((), tl.int32)
    for base in range(0, E, BE):
        experts = base + tl.arange(0, BE)
        wanted = tl.minimum(tl.load(counts + experts, experts < E, other=0), capacity).to(tl.int32)
        kept = tl.minimum(wanted, tl.maximum(budget - (tl.cumsum(wanted, 0) - wanted), 0))
        padded = tl.cdiv(kept, ALIGN) * ALIGN
        ends = used + tl.cumsum(padded, 0)
        starts = ends - padded
        budget -= tl.sum(kept)
        used += tl.sum(padded)
        if block == 0:
            tl.store(offsets + experts, ends, experts < E)
        if ALIGN > 1:
            for step in range(block, ALIGN - 1, tl.num_programs(0)):
                tl.store(slot_of_row + starts + kept + step, -1, kept + step < padded)

        if IS_MASK:
            slots, inside, chosen = _load_mask(choices, index, experts, length, E)
            before = tl.load(earlier + block.to(tl.int64) * E + experts, experts < E, other=0)
            ranks = before[None, :] + tl.cumsum(chosen, 0) - chosen
            placed = (chosen != 0) & (ranks < kept[None, :])
            tl.store(row_of_slot + slots, tl.where(placed, starts[None, :] + ranks, -1), inside)
            tl.store(slot_of_row + starts[None, :] + ranks, slots, placed)
        else:
            here = (ids >= base) & (ids < base + BE)
            local = tl.where(here, ids - base, 0)
            rows = tl.where(here & (rank < tl.gather(kept, local, 0)), tl.gather(starts, local, 0) + rank, rows)

    if not IS_MASK:
        tl.store(row_of_slot + index, rows, index < length)
        tl.store(slot_of_row + rows, index, rows >= 0)
    for spare in range(used + block * BLOCK, num_rows, tl.num_programs(0) * BLOCK):
        tl.store(slot_of_row + spare + lanes, -1, spare + lanes < num_rows)


def _sort(
    run: Runner, choices: Tensor, experts: int, num_rows: int, align: int, capacity: int, is_mask: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    length = choices.shape[0] if is_mask else choices.shape[0] * choices.shape[1]
    block = _TOKENS if is_mask else _SLOTS
    # One block more than the slots fill, so that the offsets are written even when there are no slots.
    blocks = length // block + 1
    choices = run.contiguous(choices)
    constants = dict(E=experts, IS_MASK=is_mask, BLOCK=block, BE=block_for(experts, 128 if is_mask else 512, 32))

    tallies, earlier = (run.empty((blocks, experts), torch.int32) for _ in range(2))
    counts, offsets = (run.empty((experts,), torch.int32) for _ in range(2))
    row_of_slot, slot_of_row = run.empty(choices.shape, torch.int32), run.empty((num_rows,), torch.int32)
    run.launch(count_kernel, dict(choices=choices, tallies=tallies, length=length), [Config(blocks, constants)])
    run.launch(
        scan_kernel,
        dict(tallies=tallies, earlier=earlier, counts=counts, num_blocks=blocks),
        [Config(experts, dict(E=experts, BLOCK=1024), warps=8)],
    )
    arguments = dict(
        choices=choices,
        earlier=earlier,
        counts=counts,
        row_of_slot=row_of_slot,
        slot_of_row=slot_of_row,
        offsets=offsets,
        length=length,
        num_rows=num_rows,
        capacity=capacity,
        ALIGN=align,
    )
    run.launch(place_kernel, arguments, [Config(blocks, constants)])
    return row_of_slot, slot_of_row, offsets, counts


def route(
    run: Runner, expert_ids: Tensor, num_experts: int, num_rows: int, align: int, capacity: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _sort(run, expert_ids, num_experts, num_rows, align, capacity, is_mask=False)


def route_mask(run: Runner, mask: Tensor, num_rows: int, align: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _sort(run, mask, mask.shape[1], num_rows, align, mask.shape[0], is_mask=True)


@triton.jit(do_not_specialize=["num_rows", "num_chunks"])
def chunk_maps_kernel(
    sizes: tl.tensor,
    order: tl.tensor,
    row_of_slot: tl.tensor,
    slot_of_row: tl.tensor,
    num_rows: tl.tensor,
    num_chunks: tl.tensor,
    BLOCK: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Each output row finds its chunk and its place in it, then where that chunk starts in the input."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    chunk = tl.full((BLOCK,), -1, tl.int64)
    source = tl.zeros((BLOCK,), tl.int64)
    used = tl.zeros((), tl.int64)
    for base in range(0, num_chunks, BC):
        places = base + tl.arange(0, BC)
        named = tl.load(order + places, places < num_chunks, other=0).to(tl.int64)
        size = tl.load(sizes + named, (places < num_chunks) & (named >= 0) & (named < num_chunks), other=0).to(tl.int64)
        within = rows[:, None] - (used + tl.cumsum(size, 0) - size)[None, :]
        inside = (within >= 0) & (within < size[None, :])
        chunk = tl.maximum(chunk, tl.max(tl.where(inside, named[None, :], -1), 1))
        source += tl.sum(tl.where(inside, within, 0), 1)
        used += tl.sum(size)
    for base in range(0, num_chunks, BC):
        places = base + tl.arange(0, BC)
        size = tl.load(sizes + places, places < num_chunks, other=0).to(tl.int64)
        source += tl.sum(tl.where(places[None, :] < chunk[:, None], size[None, :], 0), 1)
    moved = (rows < num_rows) & (chunk >= 0) & (source >= 0) & (source < num_rows)
    tl.store(slot_of_row + rows, tl.where(moved, source, -1), rows < num_rows)
    tl.store(row_of_slot + source, rows, moved)
    tl.store(row_of_slot + rows, -1, (rows < num_rows) & (rows >= used))


def chunk_maps(run: Runner, sizes: Tensor, order: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    row_of_slot, slot_of_row = run.empty((num_rows, 1), torch.int32), run.empty((num_rows,), torch.int32)
    if not run.is_empty(slot_of_row):
        arguments = dict(
            sizes=run.contiguous(sizes),
            order=run.contiguous(order),
            row_of_slot=row_of_slot,
            slot_of_row=slot_of_row,
            num_rows=num_rows,
            num_chunks=sizes.shape[0],
        )
        run.launch(chunk_maps_kernel, arguments, [Config(cdiv(num_rows, 128), dict(BLOCK=128, BC=32))])
    return row_of_slot, slot_of_row
