"""The microscaling (MX) formats: an e8m0 scale, which is a power of two, for every 32 weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .e2m1 import E2m1
from .fp8 import Float8
from .quantized import Block, Quantized

if TYPE_CHECKING:
    import triton.language as tl


class Microscaled(Quantized):
    scale_dtypes = (torch.uint8,)
    blocks: tuple[Block, ...] = ((1, 32),)

    def factors(self, scale: Tensor) -> Tensor:
        """A scale is a float's exponent. The least, 2 ** -127, is subnormal, and the largest is NaN."""
        bits = scale.int() << 23
        return torch.where((scale == 0) | (scale == 255), bits | (1 << 22), bits).view(torch.float32)

    def scales_for(self, dense: Tensor) -> Tensor:
        """The least powers of two under which no value exceeds `peak`."""
        bits = super().scales_for(dense).view(torch.int32) & 0x7FFFFFFF
        return ((bits.clamp(max=255 << 23) + ((1 << 23) - 1)) >> 23).to(torch.uint8)

    @staticmethod
    def tile_factors(scales: tl.tensor) -> tl.tensor:
        powers = tl.maximum(scales.to(tl.int32) << 7, 64).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        return powers * 0 + powers  # the largest code is infinite until here


class Mxfp4(Microscaled, E2m1):
    name = "mxfp4"


class Mxfp8(Microscaled, Float8):
    name = "mxfp8"
