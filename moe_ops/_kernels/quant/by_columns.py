"""The operands of the fp8 weight gradient.

fp8 products want their reduction axis dense, and here that axis is the rows. So both operands are laid out
*by columns*: transposed, with each group padded by zeros to whole tiles of 128 rows. No scale spans two groups.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats.fp8 import FP8_BLOCK, WHOLE, Fp8, column_tiles
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.operands import Rows
from ..gemm.loading import Left, source_rows
from ..gemm.product import left_of
from ..routing.schedule import Groups, locate
from .quantize import magnitudes, raise_peak, scale_for, to_fp8


@triton.jit(do_not_specialize=["x_rows", "num_tiles"])
def by_columns_kernel(
    x: Left,
    table: tl.tensor,
    peaks: tl.tensor,
    q: tl.tensor,
    scales: tl.tensor,
    x_rows: tl.tensor,
    num_tiles: tl.tensor,
    N: tl.constexpr,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    LARGEST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Each column has a scale per tile, or per group if there are `peaks`, which a launch without `q` raises.

    Without `scales`, `x` is fp8 already and only moves.
    """
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    tile = tl.program_id(0) // COL_TILES
    cols = tl.program_id(0) % COL_TILES * BN + tl.arange(0, BN)
    expert, first, end = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    if tile < tl.load(table):
        expert, first, end, _ = locate(table, tile, 1, BM)
    rows, live = source_rows(x, x_rows, first + tl.arange(0, BM), end, TOP_K)
    pointers = x.data + rows.to(tl.int64)[:, None] * x.strides[0] + cols.to(tl.int64)[None, :] * x.strides[1]
    values = tl.load(pointers, live[:, None] & (cols < N)[None, :], other=0.0)

    if q is None:
        raise_peak(peaks + expert.to(tl.int64) * N + cols, tl.max(magnitudes(values.to(tl.float32)), 0), cols < N)
    else:
        if scales is None:
            moved = values
        else:
            own = tile.to(tl.int64) * N + cols
            if peaks is None:
                scale = scale_for(tl.max(magnitudes(values.to(tl.float32)), 0), LARGEST)
                tl.store(scales + own, scale, cols < N)
            else:
                # There are at least as many tiles as groups, so tile `e` writes the scales of group `e`.
                if tile < E:
                    found = tl.load(peaks + own, cols < N, other=0).to(tl.float32, bitcast=True)
                    tl.store(scales + own, scale_for(found, LARGEST), cols < N)
                peak = tl.load(peaks + expert.to(tl.int64) * N + cols, cols < N, other=0)
                scale = scale_for(peak.to(tl.float32, bitcast=True), LARGEST)
            moved = to_fp8(values.to(tl.float32), scale[None, :], q.dtype.element_ty)
        places = (cols.to(tl.int64)[None, :] * num_tiles + tile) * BM + tl.arange(0, BM)[:, None]
        tl.store(q + places, moved, (cols < N)[None, :])


def by_columns(run: Runner, rows: Rows, offsets: Tensor, format: Fp8) -> tuple[Tensor, Tensor]:
    x, by_groups = rows.data, format.gradient_rows == WHOLE
    experts, width = offsets.shape[0], x.shape[1]
    tiles, dtype = column_tiles(rows.num_rows, experts), format.gradient_dtype(x.dtype)
    q = run.empty((width, tiles * FP8_BLOCK), dtype)
    scales = run.empty((format.gradient_scale_rows(experts, tiles), width), torch.float32)
    if run.is_empty(q):
        return q, scales
    arguments = dict(
        x=left_of(run, rows),
        table=Groups(run, offsets, rows.num_rows).table(FP8_BLOCK),
        peaks=run.zeros((experts, width), torch.int32) if by_groups else None,
        x_rows=x.shape[0],
        num_tiles=tiles,
        N=width,
        E=experts,
        TOP_K=rows.top_k,
        LARGEST=torch.finfo(dtype).max,
    )
    cols = block_for(width, 128 // x.element_size(), 16)
    configs = [Config(tiles * cdiv(width, cols), dict(BM=FP8_BLOCK, BN=cols))]
    if by_groups:
        run.launch(by_columns_kernel, dict(arguments, q=None, scales=None), configs, updates=("peaks",))
    run.launch(
        by_columns_kernel, dict(arguments, q=q, scales=None if format.gradient_rows is None else scales), configs
    )
    return q, scales
