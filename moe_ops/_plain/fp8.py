"""fp8 by emulation: the same scales and roundings as the kernels, and products in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.dtypes import FP8_BLOCK, column_tiles
from .experts import activate
from .grouped_mm import groups
from .permute import gathered


def _spread(scales: Tensor, block_rows: int, block_cols: int, rows: int, cols: int) -> Tensor:
    """One scale per element."""
    row_keys, col_keys = (torch.arange(size, device=scales.device) for size in (rows, cols))
    return scales[..., row_keys // block_rows, :][..., col_keys // block_cols]


def quantize(
    x: Tensor,
    block: list[int],
    dtype: torch.dtype,
    transposed: bool = False,
    offsets: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 0.0,
    limit: float = 0.0,
) -> tuple[Tensor, Tensor]:
    values = x.float() if activation is None else activate(x[0].float(), activation, alpha, limit)[0].unsqueeze(0)
    count, rows, cols = values.shape
    if offsets is not None:
        values = values.masked_fill((torch.arange(rows, device=x.device) >= offsets[-1]).unsqueeze(1), 0)
    tall, wide = (
        max(size, 1) if each == -1 else min(each, max(size, 1)) for each, size in zip(block, (rows, cols), strict=True)
    )
    down, across = (1 if each == -1 else -(-size // each) for each, size in zip(block, (rows, cols), strict=True))
    sizes = F.pad(values.abs().nan_to_num(0), (0, across * wide - cols, 0, down * tall - rows))
    peaks = sizes.reshape(count, down, tall, across, wide).amax((2, 4))
    largest = torch.finfo(dtype).max
    scales = torch.where(peaks == 0, 1, (peaks.clamp(max=3e38) * (1 / largest)).clamp(min=2e-38)).contiguous()
    q = (values * _spread(scales.reciprocal(), tall, wide, rows, cols)).clamp(-largest, largest).to(dtype)
    return (q.mT if transposed else q).contiguous(), scales


def scaled_product(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    summing: str,
    out_dtype: torch.dtype,
) -> Tensor:
    _, depth, cols = w.shape
    out = x.new_zeros(x.shape[0], cols, dtype=out_dtype)
    for expert, rows in groups(offsets):
        left, right = x[rows].float(), w[expert].float()
        if summing == "blockwise":
            left = left * _spread(x_scale[rows], 1, FP8_BLOCK, *left.shape)
            total = left @ (right * _spread(w_scale[expert], FP8_BLOCK, FP8_BLOCK, depth, cols))
        else:
            total = left @ right * x_scale.expand(len(x), 1)[rows] * w_scale[expert]
        out[rows] = total if bias is None else total + bias[expert]
    return out


def _placed_groups(offsets: Tensor) -> list[tuple[int, slice, slice]]:
    """Each expert that has rows, with its rows and its tiles in the layout by columns."""
    placed, used = [], 0
    for expert, rows in groups(offsets):
        tiles = -(-(rows.stop - rows.start) // FP8_BLOCK)
        placed.append((expert, rows, slice(used, used + tiles)))
        used += tiles
    return placed


def by_columns(
    x: Tensor, offsets: Tensor, slot_of_row: Tensor | None, top_k: int, recipe: str
) -> tuple[Tensor, Tensor]:
    x = gathered(x, slot_of_row, top_k)
    experts, width = len(offsets), x.shape[1]
    tiles = column_tiles(len(x), experts)
    q = x.new_zeros(width, tiles * FP8_BLOCK, dtype=x.dtype if recipe == "tensor" else torch.float8_e4m3fn)
    scales = x.new_ones({"tensor": 0, "row": experts, "block": tiles}[recipe], width, dtype=torch.float32)
    for expert, rows, places in _placed_groups(offsets):
        values = x[rows]
        if recipe != "tensor":
            quantized, scale = quantize(values.unsqueeze(0), [-1 if recipe == "row" else FP8_BLOCK, 1], q.dtype)
            values = quantized[0]
            scales[slice(expert, expert + 1) if recipe == "row" else places] = scale[0]
        q.narrow(1, places.start * FP8_BLOCK, len(values)).copy_(values.T)
    return q, scales


def scaled_wgrad(
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    offsets: Tensor,
    num_rows: int,
    blockwise: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    def dequantized(q: Tensor, scales: Tensor, expert: int, tiles: slice) -> Tensor:
        factors = scales[tiles].repeat_interleave(FP8_BLOCK, 0) if blockwise else scales[expert]
        return q[:, tiles.start * FP8_BLOCK : tiles.stop * FP8_BLOCK].float().T * factors

    out = left.new_zeros(len(offsets), len(left), len(right), dtype=out_dtype)
    for expert, _, tiles in _placed_groups(offsets):
        out[expert] = dequantized(left, left_scales, expert, tiles).T @ dequantized(right, right_scales, expert, tiles)
    return out
