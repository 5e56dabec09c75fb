"""MXFP4: e2m1 weights, low nibble first, with a power of two for every 32."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .quantized import Quantized, e2m1_bytes, e2m1_values

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import e2m1_tile


class Mxfp4(Quantized):
    name = "mxfp4"
    data_dtype = torch.uint8
    scale_dtypes = (torch.uint8,)
    packing = 2
    tile_exponent = 126
    blocks = ((1, 32),)

    def values(self, data: Tensor) -> Tensor:
        return e2m1_values(data)

    def factors(self, scale: Tensor) -> Tensor:
        """A scale is a float's exponent. The least, 2 ** -127, is subnormal, and the largest is NaN."""
        bits = scale.int() << 23
        return torch.where((scale == 0) | (scale == 255), bits | (1 << 22), bits).view(torch.float32)

    def encode(self, dense: Tensor) -> tuple[Tensor, ...]:
        """Takes the least power of two under which nothing is clipped."""
        bits = (self.largest(dense) / 6).view(torch.int32) & 0x7FFFFFFF
        scale = ((bits.clamp(max=255 << 23) + ((1 << 23) - 1)) >> 23).to(torch.uint8)
        return e2m1_bytes(self.divided(dense, self.factors(scale))), scale

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return e2m1_tile(stored)

    @staticmethod
    def tile_factors(scales: tl.tensor) -> tl.tensor:
        code = scales.to(tl.int32)
        bits = (code << 7) | tl.where((code == 0) | (code == 255), 64, 0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
