"""int8 weights, with a scale for each row, or each group within a row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..fp8 import WHOLE
from .quantized import Quantized

if TYPE_CHECKING:
    import triton.language as tl


class Int8(Quantized):
    name = "int8"
    data_dtype = torch.int8
    peak = 127
    takes_zero_points = True
    blocks = ((1, WHOLE), (1, 128), (1, 64), (1, 32))

    def rounded(self, values: Tensor) -> Tensor:
        return values.round().clamp(-128, 127).to(self.data_dtype)

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return stored.to(tl.bfloat16)
