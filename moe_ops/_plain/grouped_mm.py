"""Grouped products as a loop over the experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import widened
from .permute import gathered, row_probs


def groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with its rows."""
    ends = offsets.tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            yield expert, slice(start, end)


def product(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    slot_of_row: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    x = gathered(x, slot_of_row, top_k)
    out = x.new_zeros(x.shape[0], w.shape[2], dtype=out_dtype)
    for expert, rows in groups(offsets):
        total = widened(x[rows]) @ widened(w[expert])
        out[rows] = total if bias is None else total + bias[expert].to(x.dtype)
    return out


def wgrad(
    left: Tensor,
    right: Tensor,
    offsets: Tensor,
    out_dtype: torch.dtype,
    left_slots: Tensor | None,
    right_slots: Tensor | None,
    top_k: int,
) -> Tensor:
    left, right = gathered(left, left_slots, top_k), gathered(right, right_slots, top_k)
    out = left.new_zeros(offsets.shape[0], left.shape[1], right.shape[1], dtype=out_dtype)
    for expert, rows in groups(offsets):
        out[expert] = widened(left[rows]).T @ widened(right[rows])
    return out


def wgrad_add(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    for expert, rows in groups(offsets):
        out[expert] += widened(left[rows]).T @ widened(right[rows])


def group_sum(
    x: Tensor, offsets: Tensor, out_dtype: torch.dtype, slot_of_row: Tensor | None, probs: Tensor | None, top_k: int
) -> Tensor:
    x = widened(gathered(x, slot_of_row, top_k))
    if probs is not None and slot_of_row is not None:
        x = x * row_probs(probs, slot_of_row)
    out = x.new_zeros(offsets.shape[0], x.shape[1], dtype=out_dtype)
    for expert, rows in groups(offsets):
        out[expert] = x[rows].sum(0)
    return out
