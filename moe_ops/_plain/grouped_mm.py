"""Grouped products as a loop over the experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._formats.encoded import Encoded
from .._values.operands import Rows, Weight
from . import widened
from .permute import gathered, row_probs


def groups(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with its rows."""
    ends = offsets.tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            yield expert, slice(start, end)


def in_order(rows: Rows) -> Tensor:
    return gathered(rows.data, rows.slot_of_row, rows.top_k)


def product(rows: Rows, weight: Weight, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    x = in_order(rows)
    out = x.new_zeros(x.shape[0], weight.cols, dtype=out_dtype)
    x_scales = None if rows.scales is None else rows.scales.expand(len(x), -1)
    for expert, group in groups(offsets):
        left = weight.format.decode_rows(x[group], None if x_scales is None else x_scales[group])
        matrix = weight.data._matrix(expert, x.dtype) if isinstance(weight.data, Encoded) else weight.data[expert]
        total = left @ weight.format.decode(matrix, None if weight.scales is None else weight.scales[expert])
        if weight.gate is not None:
            total = torch.cat([left @ weight.format.decode(weight.gate[expert], None), total], 1)
        if weight.adapter is not None:
            assert rows.projected is not None
            total = total + widened(rows.projected[group]) @ widened(weight.adapter.b[expert]).T
        if weight.bias is not None:
            total = total + (weight.bias[expert].to(x.dtype) if x_scales is None else weight.bias[expert])
        out[group] = total
    return out


def wgrad(sides: tuple[Rows, Rows], offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    left, right = map(in_order, sides)
    out = left.new_zeros(offsets.shape[0], left.shape[1], right.shape[1], dtype=out_dtype)
    for expert, rows in groups(offsets):
        out[expert] = widened(left[rows]).T @ widened(right[rows])
    return out


def wgrad_add(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    for expert, rows in groups(offsets):
        out[expert] += widened(left[rows]).T @ widened(right[rows])


def group_sum(rows: Rows, offsets: Tensor, out_dtype: torch.dtype, probs: Tensor | None) -> Tensor:
    x = widened(in_order(rows))
    if probs is not None and rows.slot_of_row is not None:
        x = x * row_probs(probs, rows.slot_of_row)
    out = x.new_zeros(offsets.shape[0], x.shape[1], dtype=out_dtype)
    for expert, group in groups(offsets):
        out[expert] = x[group].sum(0)
    return out
