"""e4m3 weights, with a scale for each 128 x 128 block, each row, each expert, or each group within a row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..fp8 import FP8_BLOCK, WHOLE
from .quantized import Block, Quantized

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import widen


class Float8(Quantized):
    name = "fp8"
    data_dtype = torch.float8_e4m3fn
    peak = 448
    blocks: tuple[Block, ...] = ((FP8_BLOCK, FP8_BLOCK), (1, WHOLE), (WHOLE, WHOLE), (1, 128), (1, 64), (1, 32))

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return widen(stored, True)
