"""What a quantised format must say, and the steps that several of them share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fp8 import WHOLE, count_blocks, spread

if TYPE_CHECKING:
    import triton.language as tl

Block = tuple[int, int]


class Quantized:
    """A weight is `(values(data) - zero_point) * (factors(scale) * global_scale)` in fp32, block by block.

    `tile_values` and `tile_factors` are the same steps in Triton's language, and may return any float type that is
    exact. They are compiled when a kernel first needs them, with the names in `_kernels/common/codes.py` in scope.
    Gluon kernels call them too, so they must not make a tensor from nothing, as `tl.full` and `tl.arange` do.
    """

    name: str
    data_dtype: torch.dtype
    scale_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    # The weights in one element of the data.
    packing = 1
    # The rows and columns that a scale may cover. The first is the usual block.
    blocks: tuple[Block, ...]
    has_global_scale = False
    takes_zero_points = False
    # The value that a block's largest magnitude is scaled to.
    peak: float

    def values(self, data: Tensor) -> Tensor:
        """One expert's `[out, in]` before scaling, in fp32."""
        return data.float()

    def rounded(self, values: Tensor) -> Tensor:
        """The data whose `values` are nearest to these. By default it is a float that ends at `peak`."""
        return values.clamp(-self.peak, self.peak).to(self.data_dtype)

    def factors(self, scale: Tensor) -> Tensor:
        return scale.float()

    def scales_for(self, dense: Tensor) -> Tensor:
        """Those of the usual blocks of one expert's `[out, in]`."""
        counts = count_blocks(self.blocks[0], *dense.shape)
        rows, cols = (
            max(size, 1) if side == WHOLE else side for side, size in zip(self.blocks[0], dense.shape, strict=True)
        )
        padding = 0, counts[1] * cols - dense.shape[1], 0, counts[0] * rows - dense.shape[0]
        return F.pad(dense.float().abs(), padding).reshape(counts[0], rows, counts[1], cols).amax((1, 3)) / self.peak

    def encode(self, dense: Tensor) -> tuple[Tensor, ...]:
        """The data, the scales and any global scale of one expert's `[out, in]`."""
        scale = self.scales_for(dense)
        return self.data_for(dense, self.factors(scale)), scale

    # From a tile of the data's bytes to its weights before scaling.
    tile_values: Any
    # The power of two that `tile_values` leaves out. With a global scale, the blocks' scales must be below 2 ** 9.
    tile_exponent = 0
    # What `tile_values` makes of a weight of 0. It is subtracted together with any zero point.
    tile_origin = 0

    @staticmethod
    def tile_factors(scales: tl.tensor) -> tl.tensor:
        return scales

    def block_of(self, shape: Sequence[int], scale: Tensor) -> Block | None:
        """The block that gives an `[E, out, in]` weight this many scales. Several that do mean the same."""
        for block in self.blocks:
            if tuple(scale.shape) == (shape[0], *count_blocks(block, shape[1], shape[2])):
                return block
        return None

    def decode(
        self, block: Block, data: Any, scale: Any, global_scale: Tensor | None, zero_point: Tensor | None
    ) -> Tensor:
        """One expert's `[out, in]` in fp32."""
        values, factors = self.values(data), self.factors(scale)
        if global_scale is not None:
            factors = factors * global_scale.reshape(-1, 1)
        if zero_point is not None:
            values = values - spread(zero_point, block, *values.shape)
        return values * spread(factors, block, *values.shape)

    def data_for(self, dense: Tensor, factors: Tensor) -> Tensor:
        """`dense` in units of its usual blocks' factors. It is 0 where a factor is 0 or NaN, and decides alone."""
        return self.rounded((dense.float() / spread(factors, self.blocks[0], *dense.shape)).nan_to_num(0.0, 0.0, 0.0))


def nibbles(data: Tensor, *, low_first: bool = True) -> Tensor:
    """The 4-bit codes in bytes, as indices."""
    low, high = data & 15, data >> 4
    return torch.stack((low, high) if low_first else (high, low), 2).flatten(1).int()


def bytes_of(codes: Tensor, *, low_first: bool = True) -> Tensor:
    first, second = codes[:, 0::2], codes[:, 1::2]
    return (first + 16 * second if low_first else 16 * first + second).to(torch.uint8)
