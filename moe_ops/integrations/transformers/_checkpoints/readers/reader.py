"""What the readers share. Most layouts are data and scales under other names, whose dtypes tell the format."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ....._formats.fp8 import WHOLE, count_blocks
from ....._formats.quantized import FORMATS
from ....._formats.quantized.quantized import Block
from ..._owners import refuse
from ..files import WHO, Stored
from ..pieces import Piece

TENSOR, ROWS, COLUMNS = (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def is_quantized(tensor: Stored | None) -> bool:
    return tensor is not None and (tensor.dtype.itemsize == 1 or tensor.dtype == torch.int32)


def misfit(name: str, why: str) -> NoReturn:
    raise ValueError(f"{WHO}: the tensors of {name} do not fit: {why}")


def lacks(present: str, absent: str) -> NoReturn:
    raise ValueError(f"{WHO}: the checkpoint has {present}, but lacks {absent}")


class Tensors:
    """A checkpoint's tensors, out of which a reader takes those that it understands."""

    def __init__(self, left: dict[str, Stored], is_wanted: Callable[[str], bool]) -> None:
        self.left, self.is_wanted = left, is_wanted

    def stems(self, suffix: str, weight: str = "") -> list[str]:
        """The names that end in `suffix`, without it, if the model has a place for `stem + weight`."""
        stems = [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]
        return [stem for stem in stems if self.is_wanted(stem + weight)]

    def take(self, name: str, beside: str) -> Stored:
        return self.left.pop(name) if name in self.left else lacks(beside, name)

    def first_of(self, *names: str) -> Stored | None:
        return next((self.left.pop(name) for name in names if name in self.left), None)


def _format_of(data: Stored, scale: Stored, has_global_scale: bool) -> str | None:
    if data.dtype == torch.float8_e4m3fn:
        return "mxfp8" if scale.dtype in _EXPONENTS else "fp8"
    if data.dtype in _BYTES and (has_global_scale or scale.dtype == torch.float8_e4m3fn):
        return "nvfp4"
    if data.dtype in _BYTES and scale.dtype in _EXPONENTS:
        return "mxfp4"
    return {torch.int8: "int8", torch.int32: "int4"}.get(data.dtype)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _fitted(name: str, scale: Stored, shape: tuple[int, ...], blocks: Sequence[Block]) -> tuple[Block, Stored]:
    """The block that gives a weight of this shape so many scales, and those as `[matrices, down, across]`."""
    *stack, rows, cols = shape
    for block in blocks:
        counts = (*stack, *count_blocks(block, rows, cols))
        wanted = (math.prod(stack), *counts[-2:])
        if scale.shape == counts or (
            len(scale.shape) < len(shape) and _without_ones(scale.shape) == _without_ones(counts)
        ):
            return block, scale.viewed(wanted)
        if block == TENSOR and math.prod(scale.shape) == 1:
            return block, scale.mapped(Tensor.flatten, wanted)
    fitting = " or ".join(dict.fromkeys(str([*stack, *count_blocks(block, rows, cols)]) for block in blocks))
    misfit(name, f"by the config, weights {[*shape]} have scales {fitting}, got {[*scale.shape]}")


def _global_scales(name: str, scale: Stored, matrices: int, rows: int) -> Stored:
    """There may be one for the stack, for each matrix, for each of its gate and up, or for each row."""
    count = math.prod(scale.shape)
    if count not in (1, matrices, 2 * matrices, rows * matrices):
        misfit(name, f"{matrices} matrices of {rows} rows have global scales {[*scale.shape]}")
    if count <= matrices:
        return scale.mapped(lambda each: each.view(-1, 1), (matrices, 1), torch.float32)
    repeats = rows * matrices // count
    return scale.mapped(
        lambda each: each.view(matrices, -1).repeat_interleave(repeats, 1), (matrices, rows), torch.float32
    )


class Reader:
    """Its constructor checks the settings, before any file of weights is fetched."""

    title: str
    # The usual ends of the names of a weight `w`'s data and scales, which take the place of "weight".
    data_suffix, scale_suffix = "weight", "weight_scale"
    # What else the checkpoint quantises, and a loaded model does not.
    activations = cache = False

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        raise NotImplementedError

    def require(self, settings: dict[str, Any], name: str, *allowed: Any) -> None:
        """The first that is allowed is the default."""
        if settings.get(name, allowed[0]) not in allowed:
            refuse(self.title, f"{name}={settings[name]!r}")

    def piece(
        self,
        name: str,
        data_name: str,
        data: Stored,
        scale: Stored,
        blocks: Sequence[Block],
        *,
        format: str | None = None,
        cols: int | None = None,
        global_scale: Stored | None = None,
        zero_point: Stored | None = None,
        restore: Callable[[Tensor], Tensor] = lambda data: data,
    ) -> Piece:
        """`blocks` are those that the config allows. `cols` is needed if a row's last word has room to spare."""
        format = format or _format_of(data, scale, global_scale is not None)
        if format is None or len(data.shape) not in (2, 3):
            refuse(self.title, f"{data_name} in {data.dtype} {[*data.shape]}, with scales in {scale.dtype}")
        coding = FORMATS[format]
        shape = (*data.shape[:-1], cols or data.shape[-1] * coding.packing)
        stack = (math.prod(shape[:-2]), shape[-2], shape[-1])
        if coding.scale_dtypes[0].itemsize == 1 and scale.dtype.itemsize == 1:
            scale = scale.viewed(dtype=coding.scale_dtypes[0])
            blocks = [*coding.blocks, *(blocks if format == "mxfp8" else ())]
        if scale.dtype not in coding.scale_dtypes:
            refuse(self.title, f"{format} weights whose scales are in {scale.dtype}, as those of {name} are")
        if coding.has_global_scale and global_scale is None:
            raise ValueError(f"{WHO}: the checkpoint has {data_name} in {format}, but lacks its global scale")
        block, scale = _fitted(name, scale, shape, blocks)
        if format == "mxfp8" and block[1] != 32:
            format, scale = "fp8", scale.mapped(coding.factors, dtype=torch.float32)
        return Piece(
            name=name,
            format=format,
            shape=stack,
            is_stack=len(shape) == 3,
            block=block,
            data=data.viewed((*stack[:2], data.shape[-1]), coding.data_dtype),
            scale=scale,
            global_scale=global_scale and _global_scales(name, global_scale, *stack[:2]),
            zero_point=zero_point and _fitted(f"{name}'s zero points", zero_point, shape, [block])[1].to(torch.int8),
            data_name=data_name,
            restore=restore,
        )


def from_words(words: Tensor, bits: int) -> Tensor:
    """The unsigned values that int32 words pack along their last dimension, lowest first."""
    packed = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    return packed if bits == 8 else torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def to_words(values: Tensor) -> Tensor:
    """Undoes `from_words` for 4 bits."""
    return (values[..., 0::2] | (values[..., 1::2] << 4)).contiguous().view(torch.int32)


def flip_signs(data: Tensor) -> Tensor:
    """Between int8 and bytes that hold 128 more."""
    return (data.contiguous().view(torch.uint8) ^ 128).view(torch.int8)


def int8_of(words: Stored, cols: int) -> Stored:
    """Words of four values, each plus 128."""
    return words.mapped(lambda each: flip_signs(each)[..., :cols], (*words.shape[:-1], cols), torch.int8)
