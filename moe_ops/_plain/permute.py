"""Row movement by indexing."""

import torch
from torch import Tensor

from . import widened


def take(source: Tensor, index: Tensor) -> Tensor:
    """The rows at `index`, and zeros where it is out of range."""
    if source.shape[0] == 0:
        return source.new_zeros(len(index), source.shape[1])
    # Few operators accept fp8, so one-byte rows move as integers.
    data = source.view(torch.uint8) if source.element_size() == 1 else source
    missing = (index < 0) | (index >= len(source))
    rows = data.index_select(0, index.masked_fill(missing, 0)).contiguous()
    return rows.masked_fill_(missing.unsqueeze(1), 0).view(source.dtype)


def gathered(x: Tensor, slot_of_row: Tensor | None, top_k: int) -> Tensor:
    return x if slot_of_row is None else take(x, slot_of_row // max(top_k, 1))


def row_probs(probs: Tensor, slot_of_row: Tensor) -> Tensor:
    return take(probs.reshape(probs.numel(), 1), slot_of_row)


def permute(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    return gathered(x, slot_of_row, row_of_slot.shape[1])


def unpermute(rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, probs: Tensor | None) -> Tensor:
    total = widened(rows.new_zeros(row_of_slot.shape[0], rows.shape[1]))
    if rows.device.type == "cpu":
        # Most slots of a mask are empty. Elsewhere, finding the others would wait, and `index_add_` has no fixed order.
        tokens, choices = ((row_of_slot >= 0) & (row_of_slot < len(rows))).nonzero(as_tuple=True)
        parts = widened(rows.index_select(0, row_of_slot[tokens, choices]))
        if probs is not None:
            parts *= probs[tokens, choices].unsqueeze(1)
        return total.index_add_(0, tokens, parts).to(rows.dtype)
    for choice, index in enumerate(row_of_slot.unbind(1)):
        part = widened(take(rows, index))
        total += part if probs is None else part * torch.where(index >= 0, probs[:, choice], 0).unsqueeze(1)
    return total.to(rows.dtype)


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
