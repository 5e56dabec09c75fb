"""fp8 with a scale for each row of the result and for each of its columns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .fp8 import WHOLE, Fp8

if TYPE_CHECKING:
    import triton.language as tl

    from .._kernels.gemm.loading import Operands, Tile, expert_scales, row_scales, tile_columns


class Fp8Row(Fp8):
    name, title = "row", "per row"
    rows_block, weight_block = (1, WHOLE), (WHOLE, 1)
    gradient_rows: int | None = WHOLE

    @staticmethod
    def rescale(total: tl.tensor, operands: Operands, tile: Tile, P: tl.constexpr) -> tl.tensor:
        cols, inside = tile_columns(tile, P)
        total *= tl.load(row_scales(operands, tile), tile.live, other=0.0)[:, None]
        return total * tl.load(expert_scales(operands, tile) + cols * operands.w.scale_strides[2], inside, other=0.0)
