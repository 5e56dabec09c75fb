"""NF4 (QLoRA, arXiv:2305.14314): 16 quantiles of a normal distribution, high nibble first, scaled for every 64."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .quantized import Quantized, bytes_of, nibbles

if TYPE_CHECKING:
    import triton.language as tl

    from ..._kernels.common.codes import look_up, table_places


# The shortest decimals that give bitsandbytes' fp32 levels.
_NEGATIVE = (-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)


def _levels(device: torch.device) -> Tensor:
    return torch.tensor((*_NEGATIVE, 0.0, *_POSITIVE), dtype=torch.float32, device=device)


class Nf4(Quantized):
    name = "nf4"
    data_dtype = torch.uint8
    packing = 2
    blocks = ((1, 64),)

    def values(self, data: Tensor) -> Tensor:
        return _levels(data.device)[nibbles(data, low_first=False)]

    def encode(self, dense: Tensor) -> tuple[Tensor, ...]:
        scale, levels = self.largest(dense), _levels(dense.device)
        codes = torch.bucketize(self.divided(dense, scale).contiguous(), (levels[1:] + levels[:-1]) / 2)
        return bytes_of(codes, low_first=False), scale

    @staticmethod
    def tile_values(stored: tl.tensor) -> tl.tensor:
        byte = stored.to(tl.int32)
        codes = tl.reshape(tl.join(byte >> 4, byte), (stored.shape[0], 2 * stored.shape[1]))
        code = table_places(codes)
        one, two, four = (code & 1) != 0, (code & 2) != 0, (code & 4) != 0
        first = tl.where(two, tl.where(one, -0.3949175, -0.52507305), tl.where(one, -0.6961928, -1.0))
        second = tl.where(two, tl.where(one, 0.0, -0.091050036), tl.where(one, -0.18477343, -0.28444138))
        third = tl.where(two, tl.where(one, 0.33791524, 0.2461123), tl.where(one, 0.1609302, 0.0795803))
        fourth = tl.where(two, tl.where(one, 1.0, 0.72295684), tl.where(one, 0.562617, 0.44070983))
        return look_up(tl.where((code & 8) != 0, tl.where(four, fourth, third), tl.where(four, second, first)), codes)
