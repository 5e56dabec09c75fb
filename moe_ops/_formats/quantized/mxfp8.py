"""MXFP8: e4m3 weights, with a power of two for every 32."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .mx import Microscaled

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import widen


class Mxfp8(Microscaled):
    name = "mxfp8"
    data_dtype = torch.float8_e4m3fn

    def encode(self, dense: Tensor) -> tuple[Tensor, ...]:
        scale = self.least_scale(dense, 448)
        return self.rounded(self.divided(dense, self.factors(scale))), scale

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return widen(stored, True)
