"""int4 weights as compressed-tensors packs them: eight in an int32, lowest first, each plus 8."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..fp8 import WHOLE
from .quantized import Quantized

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import whole_tile


class Int4(Quantized):
    name = "int4"
    data_dtype = torch.int32
    packing = 8
    peak = 7.5
    takes_zero_points = True
    tile_origin = 136
    blocks = ((1, 32), (1, 64), (1, 128), (1, WHOLE), (1, 16))

    def values(self, data: Tensor) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=data.device)
        return (((data.unsqueeze(2) >> shifts) & 15) - 8).flatten(1).float()

    def rounded(self, values: Tensor) -> Tensor:
        codes, shifts = (values.round().clamp(-8, 7) + 8).long(), torch.arange(0, 32, 4, device=values.device)
        return (codes.unflatten(1, (values.shape[1] // 8, 8)) << shifts).sum(2).to(self.data_dtype)

    def scales_for(self, dense: Tensor) -> Tensor:
        """A bf16 weight gets bf16 scales, as its checkpoints have."""
        return super().scales_for(dense).to(torch.bfloat16 if dense.dtype == torch.bfloat16 else torch.float32)

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return whole_tile(stored)
