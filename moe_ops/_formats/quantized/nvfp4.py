"""NVFP4: e2m1 weights, low nibble first, with an e4m3 scale for every 16 and an fp32 one for each expert or row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .quantized import Quantized, e2m1_bytes, e2m1_values

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import e2m1_tile, widen


class Nvfp4(Quantized):
    name = "nvfp4"
    data_dtype = torch.uint8
    scale_dtypes = (torch.float8_e4m3fn,)
    packing = 2
    tile_exponent = 126
    blocks = ((1, 16),)
    has_global_scale = True

    def values(self, data: Tensor) -> Tensor:
        return e2m1_values(data)

    def rounded(self, values: Tensor) -> Tensor:
        return e2m1_bytes(values)

    def encode(self, dense: Tensor) -> tuple[Tensor, ...]:
        wanted = self.largest(dense) / 6
        global_scale = (wanted.amax() if wanted.numel() else wanted.new_zeros(())) / 448
        scale = (wanted / global_scale).nan_to_num(0.0).clamp(max=448).to(torch.float8_e4m3fn)
        return self.rounded(self.divided(dense, scale.float() * global_scale)), scale, global_scale

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return e2m1_tile(stored)

    @staticmethod
    def tile_factors(scales: tl.tensor) -> tl.tensor:
        return widen(scales, True).to(tl.float32).to(tl.bfloat16)
