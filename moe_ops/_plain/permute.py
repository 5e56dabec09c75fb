"""Row movement by indexing."""

import torch
from torch import Tensor

from .._runtime.dtypes import sum_dtype
from . import widened

# A mask has a slot for every expert, whose rows are gathered this many at a time.
_CHOICES = 16


def _with_zero_row(source: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """`source` with a last row of zeros, and `index` with that row in the place of -1, and never out of range."""
    return torch.cat([source, source.new_zeros(1, source.shape[1])]), index % (source.shape[0] + 1)


def take(source: Tensor, index: Tensor) -> Tensor:
    """The rows at `index`, and zeros where it is -1."""
    # Few operators accept fp8, so one-byte rows move as integers.
    if source.element_size() == 1 and source.dtype != torch.uint8:
        return take(source.view(torch.uint8), index).view(source.dtype)
    data, index = _with_zero_row(source, index)
    return data.index_select(0, index).contiguous()


def gathered(x: Tensor, slot_of_row: Tensor | None, top_k: int) -> Tensor:
    return x if slot_of_row is None else take(x, slot_of_row // max(top_k, 1))


def row_probs(probs: Tensor, slot_of_row: Tensor) -> Tensor:
    return take(probs.reshape(probs.numel(), 1), slot_of_row)


def permute(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    return gathered(x, slot_of_row, row_of_slot.shape[1])


def _sum_on_host(rows: Tensor, row_of_slot: Tensor, probs: Tensor | None) -> Tensor:
    """Skips the empty slots. On a GPU, finding the others would wait, and `index_add_` has no fixed order."""
    tokens, choices = ((row_of_slot >= 0) & (row_of_slot < len(rows))).nonzero(as_tuple=True)
    parts = widened(rows.index_select(0, row_of_slot[tokens, choices]))
    if probs is not None:
        parts *= probs[tokens, choices].unsqueeze(1)
    return parts.new_zeros(row_of_slot.shape[0], rows.shape[1]).index_add_(0, tokens, parts)


def _sum_on_device(rows: Tensor, row_of_slot: Tensor, probs: Tensor | None) -> Tensor:
    padded, index = _with_zero_row(rows, row_of_slot)
    wide, total = sum_dtype(rows.dtype), None
    weights = None if probs is None else torch.where(row_of_slot >= 0, probs.to(wide), 0).unsqueeze(2)
    for start in range(0, max(index.shape[1], 1), _CHOICES):
        own = index[:, start : start + _CHOICES]
        parts = padded.index_select(0, own.flatten()).unflatten(0, own.shape)
        part = (parts if weights is None else parts * weights[:, start : start + _CHOICES]).sum(1, dtype=wide)
        total = part if total is None else total.add_(part)
    assert total is not None
    return total


def unpermute(rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, probs: Tensor | None) -> Tensor:
    total = (_sum_on_host if rows.is_cpu else _sum_on_device)(rows, row_of_slot, probs)
    return total.to(rows.dtype).contiguous()


def unpermute_backward(
    grad: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, probs: Tensor, rows: Tensor | None, want_rows: bool
) -> tuple[Tensor, Tensor]:
    spread = widened(permute(grad, row_of_slot, slot_of_row))
    d_rows = spread * row_probs(probs, slot_of_row) if want_rows else spread.new_empty(0, grad.shape[1])
    if rows is None:
        return d_rows.to(grad.dtype), probs.new_empty(0, probs.shape[1])
    dots = take((spread * rows).sum(1, keepdim=True), row_of_slot.flatten())
    return d_rows.to(grad.dtype), dots.view(probs.shape).to(probs.dtype)


def chunk_maps(sizes: Tensor, order: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    sizes, order = sizes.long(), order.long()
    moved = sizes[order]
    shifts = ((sizes.cumsum(0) - sizes)[order] - (moved.cumsum(0) - moved)).repeat_interleave(moved)
    rows = torch.arange(len(shifts), device=sizes.device)
    row_of_slot, slot_of_row = (sizes.new_full((num_rows,), -1, dtype=torch.int32) for _ in range(2))
    slot_of_row[rows], row_of_slot[rows + shifts] = (rows + shifts).int(), rows.int()
    return row_of_slot.unsqueeze(1), slot_of_row
