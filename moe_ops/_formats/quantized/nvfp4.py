"""NVFP4: e2m1 weights, low nibble first, with an e4m3 scale for every 16 and an fp32 one for each expert or row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .e2m1 import E2m1

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import widen


class Nvfp4(E2m1):
    name = "nvfp4"
    scale_dtypes = (torch.float8_e4m3fn,)
    blocks = ((1, 16),)
    has_global_scale = True

    def encode(self, dense: Tensor) -> tuple[Tensor, ...]:
        wanted = self.scales_for(dense)
        global_scale = (wanted.amax() if wanted.numel() else wanted.new_zeros(())) / 448
        scale = (wanted / global_scale).nan_to_num(0.0).clamp(max=448).to(torch.float8_e4m3fn)
        return self.data_for(dense, scale.float() * global_scale), scale, global_scale

    @staticmethod
    def tile_factors(scales: tl.tensor) -> tl.tensor:
        return widen(scales, True)
