"""The row maps of `sort_chunks`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, cdiv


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
