"""Grouped products: PyTorch's own on a GPU, and otherwise a loop over the experts that have rows.

The loop reads the offsets on the host. On the CPU it is the faster of the two, since PyTorch's visits every expert.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats.dense import DENSE
from .._formats.encoded import Encoded
from .._runtime.dtypes import sum_dtype
from .._values.operands import Rows, Weight
from . import widened, without_overflow
from .matmul import fp32_sums, wide_product, write_product
from .permute import gathered, row_probs

# PyTorch's grouped kernels prepare all groups in one block of threads.
MAX_GROUPS = 1023


def has_grouped_product(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def is_one_kernel(device: torch.device) -> bool:
    """In bf16 the grouped product is, on Hopper, Blackwell and recent AMD cards. On other GPUs it is a loop in C++."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def is_aligned(matrices: Any) -> bool:
    """Whether PyTorch's grouped product takes this operand: dense along one dimension, all else in 16-byte steps."""
    if not isinstance(matrices, Tensor) or matrices.dtype == torch.float64 or not matrices.numel():
        return False
    dense, other = (-1, -2) if matrices.stride(-1) == 1 else (-2, -1)
    steps = matrices.shape[dense], matrices.stride(other), *matrices.stride()[:-2]
    size = matrices.element_size()
    is_dense = matrices.stride(dense) == 1 and matrices.stride(other) >= matrices.shape[dense]
    return is_dense and matrices.data_ptr() % 16 == 0 and all(step * size % 16 == 0 for step in steps)


def _row_major(rows: Tensor) -> Tensor:
    """Groups start at any row, so rows must be the operand's aligned dimension."""
    return rows if rows.stride(1) == 1 and is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


class Groups:
    """The groups of so many rows, as the host or the device needs them. Each form is made once."""

    def __init__(self, offsets: Tensor, num_rows: int) -> None:
        self.offsets, self.num_rows = offsets, num_rows
        self.on_device = has_grouped_product(offsets.device) and num_rows > 0 and len(offsets) <= MAX_GROUPS

    @functools.cached_property
    def spans(self) -> list[tuple[int, slice]]:
        """Each expert that has rows, with its rows."""
        ends = self.offsets.tolist()
        bounds = enumerate(zip([0, *ends], ends, strict=False))
        return [(expert, slice(start, end)) for expert, (start, end) in bounds if end > start]

    @functools.cached_property
    def ends(self) -> Tensor:
        """Offsets that fall, or pass the rows, would trip an assertion on the device and so end the process."""
        return self.offsets.clamp(0, self.num_rows).int().cummax(0).values

    @functools.cached_property
    def _rows(self) -> Tensor:
        return torch.arange(self.num_rows, dtype=torch.int32, device=self.offsets.device)

    def of_rows(self, table: Tensor) -> Tensor:
        """Each row's entry in a table of experts."""
        return table.index_select(0, torch.searchsorted(self.ends[:-1], self._rows, right=True))

    def with_zero_tail(self, rows: Tensor) -> Tensor:
        """The loop writes those zeros itself."""
        return rows.masked_fill_((self._rows >= self.ends[-1]).unsqueeze(1), 0) if self.on_device else rows

    def takes(self, dtype: torch.dtype, *widths: int) -> bool:
        are_aligned = all(width and width * dtype.itemsize % 16 == 0 for width in widths)
        return self.on_device and dtype != torch.float64 and are_aligned


def in_order(rows: Rows) -> Tensor:
    return gathered(rows.data, rows.slot_of_row, rows.top_k)


def _by_loop(rows: Rows, weight: Weight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    x, format = rows.data, weight.format
    out = x.new_empty(x.shape[0], weight.cols, dtype=out_dtype)
    if (end := groups.spans[-1][1].stop if groups.spans else 0) < x.shape[0]:
        out[end:] = 0
    x_scales = None if rows.scales is None else rows.scales.expand(len(x), -1)
    for expert, group in groups.spans:
        left, start = x[group], None if weight.bias is None else weight.bias[expert]
        matrix = weight.data._matrix(expert, x.dtype) if isinstance(weight.data, Encoded) else weight.data[expert]
        if format is not DENSE:
            left = format.decode_rows(left, None if x_scales is None else x_scales[group])
            matrix = format.decode(matrix, None if weight.scales is None else weight.scales[expert])
        elif start is not None:
            start = start.to(x.dtype)
        if weight.adapter is not None:
            assert rows.projected is not None
            update = wide_product(rows.projected[group], weight.adapter.b[expert].T)
            start = update if start is None else update.add_(start)
        write_product(out[group], left, matrix, start)
    return out


def multiply(rows: Rows, weight: Weight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """For rows in expert order. On the device, the result's rows past the last group may hold anything."""
    x, data = rows.data, weight.data
    if weight.gate is not None:
        halves = (multiply(rows, Weight(half), groups, out_dtype) for half in (weight.gate, data))
        return torch.cat(list(halves), 1)
    is_dense = weight.format is DENSE and isinstance(data, Tensor)
    if is_dense and groups.on_device and weight.cols == 1 and weight.bias is None and weight.adapter is None:
        return (widened(x) * groups.of_rows(data[:, :, 0])).sum(1, keepdim=True).to(out_dtype)
    fits = is_dense and x.dtype == data.dtype == out_dtype and groups.takes(x.dtype, *data.shape[1:])
    with fp32_sums(x):
        if not (fits and is_aligned(data)):
            return _by_loop(rows, weight, groups, out_dtype)
        out = F.grouped_mm(_row_major(x), data, offs=groups.ends)
    if weight.adapter is not None:
        assert rows.projected is not None
        out += multiply(Rows(rows.projected), Weight(weight.adapter.b.mT), groups, out_dtype)
    return out if weight.bias is None else out.add_(groups.of_rows(weight.bias.to(x.dtype)))


def product(rows: Rows, weight: Weight, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    x, groups = in_order(rows), Groups(offsets, rows.num_rows)

    def compute(dtype: torch.dtype) -> tuple[Tensor]:
        return (groups.with_zero_tail(multiply(Rows(x.to(dtype), scales=rows.scales), weight, groups, out_dtype)),)

    # The grouped product is rounded before its bias is added.
    return (without_overflow(compute, x.dtype) if groups.on_device and weight.bias is not None else compute(x.dtype))[0]


def outer_sums(left: Tensor, right: Tensor, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """Each group's `left.T @ right`. The grouped product has no fp32 result for 16-bit operands, so those loop."""
    shape = len(groups.offsets), left.shape[1], right.shape[1]
    with fp32_sums(left):
        if left.dtype == right.dtype == out_dtype and groups.takes(out_dtype, *shape[1:]):
            return F.grouped_mm(_row_major(left).T, _row_major(right), offs=groups.ends)
        out = (left.new_empty if len(groups.spans) == shape[0] else left.new_zeros)(shape, dtype=out_dtype)
        for expert, rows in groups.spans:
            write_product(out[expert], left[rows].T, right[rows])
    return out


def wgrad(sides: tuple[Rows, Rows], offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    left, right = map(in_order, sides)
    return outer_sums(left, right, Groups(offsets, len(left)), out_dtype)


def wgrad_add(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    for expert, rows in Groups(offsets, len(left)).spans:
        out[expert].add_(wide_product(left[rows].T, right[rows]))


def row_sums(x: Tensor, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    if groups.on_device and x.numel():
        bounds = F.pad(groups.ends, (1, 0))
        return torch.segment_reduce(widened(x).contiguous(), "sum", offsets=bounds, unsafe=True).to(out_dtype)
    out = x.new_zeros(len(groups.offsets), x.shape[1], dtype=out_dtype)
    for expert, rows in groups.spans:
        out[expert] = x[rows].sum(0, dtype=sum_dtype(x.dtype))
    return out


def group_sum(rows: Rows, offsets: Tensor, out_dtype: torch.dtype, probs: Tensor | None) -> Tensor:
    x = in_order(rows)
    if probs is not None and rows.slot_of_row is not None:
        x = widened(x) * row_probs(probs, rows.slot_of_row)
    return row_sums(x, Groups(offsets, len(x)), out_dtype)
