"""MXFP4: e2m1 weights, low nibble first, with a power of two for every 32."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .mx import Microscaled
from .quantized import e2m1_bytes, e2m1_values

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import e2m1_tile


class Mxfp4(Microscaled):
    name = "mxfp4"
    data_dtype = torch.uint8
    packing = 2
    tile_exponent = 126

    def values(self, data: Tensor) -> Tensor:
        return e2m1_values(data)

    def rounded(self, values: Tensor) -> Tensor:
        return e2m1_bytes(values)

    def encode(self, dense: Tensor) -> tuple[Tensor, ...]:
        scale = self.least_scale(dense, 6)
        return self.rounded(self.divided(dense, self.factors(scale))), scale

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return e2m1_tile(stored)
