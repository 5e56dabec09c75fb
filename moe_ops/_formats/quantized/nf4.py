"""NF4 (QLoRA, arXiv:2305.14314): 16 quantiles of a normal distribution, high nibble first, scaled for every 64."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .quantized import Quantized, bytes_of, nibbles

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import nf4_tile


# The shortest decimals that give bitsandbytes' fp32 levels.
_NEGATIVE = (-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
LEVELS = (*_NEGATIVE, 0.0, *_POSITIVE)


def _levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=device)


class Nf4(Quantized):
    name = "nf4"
    data_dtype = torch.uint8
    packing = 2
    peak = 1
    blocks = ((1, 64),)

    def values(self, data: Tensor) -> Tensor:
        return _levels(data.device)[nibbles(data, low_first=False)]

    def rounded(self, values: Tensor) -> Tensor:
        levels = _levels(values.device)
        return bytes_of(torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2), low_first=False)

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        return nf4_tile(stored)
