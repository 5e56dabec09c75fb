"""What the 4-bit float formats share: e2m1 weights, low nibble first."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .quantized import Quantized, bytes_of, nibbles

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import e2m1_tile


class E2m1(Quantized):
    data_dtype = torch.uint8
    packing = 2
    peak = 6
    tile_exponent = 126

    def values(self, data: Tensor) -> Tensor:
        codes = nibbles(data)
        size = codes & 7
        halves = torch.where(size < 2, size, (2 + (size & 1)) << ((size >> 1) - 1).clamp(min=0)).float()
        return torch.where(codes < 8, 0.5, -0.5).float() * halves

    def rounded(self, values: Tensor) -> Tensor:
        """To the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and ties to the even code."""
        size = values.abs()
        from_two = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
        return bytes_of(torch.where(size < 2, (2 * size).round(), from_two).clamp(max=7) + 8 * values.signbit())

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return e2m1_tile(stored)
