"""Decoding tokens that have travelled in fp8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.fp8 import widen
from ..common.tiles import store_tile


@triton.jit(do_not_specialize=["num_rows"])
def dequantize_kernel(
    q: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A tile lies within one block of each of its rows."""
    COL_TILES: tl.constexpr = (H + BN - 1) // BN
    rows = ((tl.program_id(0) // COL_TILES).to(tl.int64) * BM + tl.arange(0, BM))[:, None]
    col = tl.program_id(0) % COL_TILES * BN
    cols = (col + tl.arange(0, BN))[None, :]
    inside = (rows < num_rows) & (cols < H)
    scale = tl.load(scales + rows * ((H + BLOCK - 1) // BLOCK) + col // BLOCK, rows < num_rows)
    store_tile(out, rows, cols, widen(tl.load(q + rows * H + cols, inside), True).to(tl.float32) * scale, inside, H)


def dequantize(run: Runner, q: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    out, (num_rows, width) = run.empty(q.shape, dtype), q.shape
    if not run.is_empty(out):
        cols = block_for(block, 512)
        rows = 4096 // cols
        arguments = dict(q=run.contiguous(q), scales=run.contiguous(scales), out=out, num_rows=num_rows, H=width)
        config = Config(cdiv(num_rows, rows) * cdiv(width, cols), dict(BLOCK=block, BM=rows, BN=cols))
        run.launch(dequantize_kernel, arguments, [config], result="out")
    return out
