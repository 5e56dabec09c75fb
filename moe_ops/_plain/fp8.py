"""fp8 by emulation: the same scales and roundings as the kernels, and products in fp32."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats.fp8 import E4M3, FP8_BLOCK, WHOLE, Fp8, column_tiles, count_blocks, spread
from .._values.activations import Activation
from .._values.operands import Rows, Weight
from .activations import activate
from .grouped_mm import Groups, in_order


def quantize(
    x: Tensor,
    block: Sequence[int],
    dtype: torch.dtype,
    transposed: bool = False,
    offsets: Tensor | None = None,
    curve: Activation | None = None,
) -> tuple[Tensor, Tensor]:
    values = x.float() if curve is None else activate(x[0].float(), curve)[0].unsqueeze(0)
    count, rows, cols = values.shape
    if offsets is not None:
        values = values.masked_fill((torch.arange(rows, device=x.device) >= offsets[-1]).unsqueeze(1), 0)
    tall, wide = (
        max(size, 1) if side == WHOLE else min(side, max(size, 1))
        for side, size in zip(block, (rows, cols), strict=True)
    )
    down, across = count_blocks(block, rows, cols)
    sizes = F.pad(values.abs().nan_to_num(0), (0, across * wide - cols, 0, down * tall - rows))
    peaks = sizes.reshape(count, down, tall, across, wide).amax((2, 4))
    largest = torch.finfo(dtype).max
    scales = torch.where(peaks == 0, 1, (peaks.clamp(max=3e38) * (1 / largest)).clamp(min=2e-38)).contiguous()
    q = (values * spread(scales.reciprocal(), block, rows, cols)).clamp(-largest, largest).to(dtype)
    return (q.mT if transposed else q).contiguous(), scales


def find_peaks(x: Tensor) -> Tensor:
    sizes = F.pad(x.flatten(1).float().abs().nan_to_num(0, torch.inf), (0, 1))
    return sizes.amax(1).view(torch.int32).view(-1, 1, 1)


def _quantize_stack(w: Tensor, block: Sequence[int]) -> tuple[Tensor, Tensor]:
    data, scales = quantize(w, block, E4M3, transposed=True)
    return data.mT, scales


def in_fp8(rows: Rows, weight: Weight, offsets: Tensor) -> tuple[Rows, Weight]:
    """Rows in expert order and their weight, as its recipe multiplies them."""
    weight = weight.in_fp8(_quantize_stack, lambda data: data.mT.contiguous())
    if not isinstance(weight.format, Fp8):
        return rows, weight
    data, scales = quantize(rows.data.unsqueeze(0), weight.format.rows_block, E4M3, offsets=offsets)
    return Rows(data[0], scales=scales[0], projected=rows.projected), weight


def _placed_groups(offsets: Tensor, num_rows: int) -> list[tuple[int, slice, slice]]:
    """Each expert that has rows, with its rows and its tiles in the layout by columns."""
    placed, used = [], 0
    for expert, rows in Groups(offsets, num_rows).spans:
        tiles = -(-(rows.stop - rows.start) // FP8_BLOCK)
        placed.append((expert, rows, slice(used, used + tiles)))
        used += tiles
    return placed


def by_columns(rows: Rows, offsets: Tensor, format: Fp8) -> tuple[Tensor, Tensor]:
    x = in_order(rows)
    experts, width = len(offsets), x.shape[1]
    tiles = column_tiles(len(x), experts)
    q = x.new_zeros(width, tiles * FP8_BLOCK, dtype=format.gradient_dtype(x.dtype))
    scales = x.new_ones(format.gradient_scale_rows(experts, tiles), width, dtype=torch.float32)
    for expert, group, places in _placed_groups(offsets, len(x)):
        values = x[group]
        if format.gradient_rows is not None:
            quantized, scale = quantize(values.unsqueeze(0), [format.gradient_rows, 1], q.dtype)
            values = quantized[0]
            scales[slice(expert, expert + 1) if format.gradient_rows == WHOLE else places] = scale[0]
        q.narrow(1, places.start * FP8_BLOCK, len(values)).copy_(values.T)
    return q, scales


def scaled_wgrad(
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    offsets: Tensor,
    blockwise: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    def dequantized(q: Tensor, scales: Tensor, expert: int, tiles: slice) -> Tensor:
        factors = scales[tiles].repeat_interleave(FP8_BLOCK, 0) if blockwise else scales[expert]
        return q[:, tiles.start * FP8_BLOCK : tiles.stop * FP8_BLOCK].float().T * factors

    out = left.new_zeros(len(offsets), len(left), len(right), dtype=out_dtype)
    for expert, _, tiles in _placed_groups(offsets, left.shape[1]):
        out[expert] = dequantized(left, left_scales, expert, tiles).T @ dequantized(right, right_scales, expert, tiles)
    return out
