"""fp8 with a scale for each 128 elements of a row, and for each 128 x 128 block of the weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .fp8 import FP8_BLOCK, Fp8

if TYPE_CHECKING:
    import triton.language as tl

    from .._kernels.gemm.loading import Operands, Tile, expert_scales, row_scales, tile_columns


class Fp8Block(Fp8):
    name, title = "block", "per block"
    summing = "blockwise"
    rows_block, weight_block = (1, FP8_BLOCK), (FP8_BLOCK, FP8_BLOCK)
    gradient_rows = FP8_BLOCK

    @staticmethod
    def step_scales(operands: Operands, tile: Tile, step: tl.tensor, P: tl.constexpr) -> tl.tuple:
        tl.static_assert(P.BK == 128 and P.BN <= 128)
        strides = operands.w.scale_strides
        of_rows = tl.load(row_scales(operands, tile) + step * operands.x.scale_strides[1], tile.live, other=0.0)
        of_step = expert_scales(operands, tile) + step * strides[1]
        if P.PAIRED:
            cols, inside = tile_columns(tile, P)
            return of_rows, tl.load(of_step + cols // 128 * strides[2], inside, other=0.0)
        else:
            return of_rows, tl.load(of_step + tile.col * P.BN // 128 * strides[2])
