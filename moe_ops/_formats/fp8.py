"""What the fp8 formats share. Both operands are fp8, and each block of one has an fp32 scale that multiplies it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .dense import Format

if TYPE_CHECKING:
    import triton.language as tl

    from .._kernels.gemm.loading import Operands, Tile, load_weights, widen

# What the recipes quantise to.
E4M3 = torch.float8_e4m3fn
# The rows in a tile of the weight gradient's operands, and the side of a scale block under the block recipe.
FP8_BLOCK = 128
# A side of a block that spans its whole dimension.
WHOLE = -1


def column_tiles(num_rows: int, num_experts: int) -> int:
    """Enough tiles of `FP8_BLOCK` rows for any groups, when each is padded to whole tiles."""
    return num_rows // FP8_BLOCK + num_experts


def count_blocks(block: Sequence[int], rows: int, cols: int) -> tuple[int, int]:
    """The shape of a matrix's scales."""
    down, across = (
        1 if side == WHOLE else (size + (side - 1)) // side for side, size in zip(block, (rows, cols), strict=True)
    )
    return down, across


def spread(scales: Tensor, block: Sequence[int], rows: int, cols: int) -> Tensor:
    """Scales that broadcast over the elements of a matrix."""
    for dim, side, size in zip((-2, -1), block, (rows, cols), strict=True):
        if side > 1:
            scales = scales.index_select(dim, torch.arange(size, device=scales.device) // side)
    return scales


class Fp8(Format):
    """A subclass says what one scale covers."""

    summing = "promoted"
    title: str
    rows_block: tuple[int, int]
    weight_block: tuple[int, int]
    # The rows that share a scale in the weight gradient, where they are the reduction: a tile, a `WHOLE` group, or
    # `None` if the operands keep the scales that they have.
    gradient_rows: int | None

    @property
    def transposes(self) -> bool:
        """Whether the quantised weight serves the transposed product too, as square blocks do."""
        return self.weight_block[0] == self.weight_block[1]

    def scale_shapes(self, rows: int, experts: int, K: int, cols: int) -> tuple[list[int], list[int]]:
        """Those of the rows' scales and of the weight's."""
        return [*count_blocks(self.rows_block, rows, K)], [experts, *count_blocks(self.weight_block, K, cols)]

    def gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """That of an operand of the weight gradient, made from rows of `dtype`."""
        return dtype if self.gradient_rows is None else E4M3

    def gradient_scale_rows(self, experts: int, tiles: int) -> int:
        return 0 if self.gradient_rows is None else experts if self.gradient_rows == WHOLE else tiles

    def decode(self, data: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        return data.float() * spread(scales, self.weight_block, *data.shape)

    def decode_rows(self, data: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        return data.float() * spread(scales, self.rows_block, *data.shape)

    @staticmethod
    def decode_tile(operands: Operands, tile: Tile, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
        return widen(load_weights(operands, tile, k, P), P.WIDEN)
