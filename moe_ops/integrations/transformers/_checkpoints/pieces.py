"""One quantised matrix of a checkpoint, or one stack of them, in the terms of `QuantizedWeight`."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._formats.fp8 import WHOLE, count_blocks
from ...._formats.quantized import FORMATS
from ...._formats.quantized.quantized import Block
from .files import Stored

# The weights that are decoded at a time. PyTorch keeps so few on one thread, and its threads would spend most of their
# time waiting for each other while the files are read on the same cores.
_CHUNK = 2**15


def refines(new: Block, old: Block) -> bool:
    """Whether each `new` block lies within an `old` one."""
    return all(big == WHOLE or (small != WHOLE and big % small == 0) for small, big in zip(new, old, strict=True))


@functools.cache
def _table(format: str) -> Tensor:
    """Each byte's one or two fp32 values, as one element. On the CPU, looking them up is faster than computing them."""
    every = torch.arange(256, dtype=torch.uint8, device="cpu")[None].view(FORMATS[format].data_dtype)
    values = FORMATS[format].values(every).flatten()
    return values if len(values) == 256 else values.view(torch.int64)


class Piece(NamedTuple):
    """Its weights are `(values(data) - zero_point) * scale * global_scale`. One matrix is a stack of one."""

    # What a dense checkpoint would call it.
    name: str
    format: str
    # `[matrices, rows, cols]`. The last word of a row of the data may have room to spare.
    shape: tuple[int, int, int]
    is_stack: bool
    block: Block
    data: Stored
    # `[matrices, down, across]`, as the zero points are.
    scale: Stored
    # fp32 `[matrices, 1]` or `[matrices, rows]`.
    global_scale: Stored | None
    zero_point: Stored | None
    # The tensor that holds the data in the checkpoint, and the way from `data`'s bytes back to its.
    data_name: str
    restore: Callable[[Tensor], Tensor]

    @property
    def plain_block(self) -> Block:
        """`block`, with `WHOLE` for a side that spans the matrix."""
        rows, cols = (WHOLE if side >= size else side for side, size in zip(self.block, self.shape[1:], strict=True))
        return rows, cols

    def repeated_for(self, block: Block, part: Stored) -> Stored:
        """The scales or the zero points, each repeated for the smaller blocks that it covers."""
        counts = count_blocks(block, *self.shape[1:])
        if counts == part.shape[1:]:
            return part

        def repeated(scale: Tensor) -> Tensor:
            for dim, count, new, old in zip((1, 2), counts, block, self.plain_block, strict=True):
                if old != WHOLE:
                    scale = scale.index_select(dim, torch.arange(count, device="cpu") * new // old)
            return scale

        return part.mapped(repeated, (self.shape[0], *counts))

    def transposed(self) -> "Piece":
        """Only for formats with one weight in a byte."""
        matrices, rows, cols = self.shape
        zero_point = self.zero_point and self.zero_point.mT
        moved = self._replace(data=self.data.mT, scale=self.scale.mT, zero_point=zero_point)
        return moved._replace(shape=(matrices, cols, rows), block=(self.block[1], self.block[0]))

    def grid(self) -> Callable[[int, slice], tuple[Tensor, Tensor | None]]:
        """Reads the scales. Returns what gives the fp32 factors and the zero points of some rows of a matrix.

        Both are `[rows, blocks, 1]`, to go with `in_blocks`.
        """
        rows = self.shape[1]
        down = torch.arange(rows, device="cpu") // (rows if self.block[0] == WHOLE else self.block[0])
        scale = FORMATS[self.format].factors(self.scale.read()).index_select(1, down)[..., None]
        if self.global_scale is not None:
            scale *= self.global_scale.read()[..., None, None]
        zero_point = self.zero_point and self.zero_point.read().index_select(1, down)[..., None]
        return lambda matrix, some: (scale[matrix, some], None if zero_point is None else zero_point[matrix, some])

    def in_blocks(self, values: Tensor) -> Tensor:
        """Rows as `[rows, blocks, weights]`, with zeros to fill the last block."""
        cols, blocks = self.shape[2], self.scale.shape[2]
        padding = 0 if blocks == 1 else blocks * self.block[1] - cols
        return (F.pad(values[:, :cols], (0, padding)) if padding else values[:, :cols]).unflatten(1, (blocks, -1))

    def decode(self, data: Tensor, factors: Tensor, zero_point: Tensor | None) -> Tensor:
        """Some rows in fp32."""
        values = _table(self.format).index_select(0, data.view(torch.uint8).flatten().int())
        values = self.in_blocks(values.view(torch.float32).view(len(data), -1))
        return (values if zero_point is None else values.sub_(zero_point)).mul_(factors).flatten(1)[:, : self.shape[2]]

    def encode(self, weights: Tensor, factors: Tensor, zero_point: Tensor | None) -> Tensor:
        """The data nearest to some rows."""
        coding, values = FORMATS[self.format], (self.in_blocks(weights) / factors).nan_to_num_(0.0, 0.0, 0.0)
        values = (values if zero_point is None else values.add_(zero_point)).flatten(1)[:, : self.shape[2]]
        return coding.rounded(F.pad(values, (0, -self.shape[2] % coding.packing)))

    def chunks(self) -> list[slice]:
        step = max(1, _CHUNK // max(self.shape[2], 1))
        return [slice(row, row + step) for row in range(0, self.shape[1], step)]

    def dequantized(self, dtype: torch.dtype) -> Stored:
        def write(out: Tensor) -> None:
            data, grid = self.data.read(), self.grid()
            for matrix, rows in itertools.product(range(self.shape[0]), self.chunks()):
                out[matrix, rows] = self.decode(data[matrix, rows], *grid(matrix, rows))

        return Stored.written_by(write, self.shape, dtype).viewed(self.shape[not self.is_stack :])
