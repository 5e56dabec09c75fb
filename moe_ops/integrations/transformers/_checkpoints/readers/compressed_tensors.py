"""compressed-tensors: `weight` or `weight_packed`, and `weight_scale`. NVFP4's `weight_global_scale` divides."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....._formats.fp8 import WHOLE
from ....._formats.quantized.quantized import Block
from ..._owners import refuse
from ..files import Stored
from ..pieces import Piece
from .reader import ROWS, TENSOR, Reader, Tensors, flip_signs, from_words, int8_of, is_quantized, lacks, misfit

_FORMATS = ["pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision"]
_FORMATS += ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"]


def _block(weights: dict[str, Any]) -> Block:
    if weights.get("strategy") == "block":
        rows, cols = str(block).split("x") if isinstance(block := weights["block_structure"], str) else block
        return int(rows), int(cols)
    if weights.get("strategy") == "channel":
        return ROWS
    return (1, max(weights["group_size"], WHOLE)) if weights.get("group_size") else TENSOR


def _zero_points(packed: Stored, rows: int, bits: int) -> Stored:
    """They are packed down the columns."""

    def unpacked(words: Tensor) -> Tensor:
        return from_words(words.mT, bits)[..., :rows].mT.int() - 2 ** (bits - 1)

    return packed.mapped(unpacked, (*packed.shape[:-2], rows, packed.shape[-1]), torch.int8)


class CompressedTensors(Reader):
    title, data_suffix = "compressed-tensors checkpoints", "weight_packed"

    def __init__(self, settings: dict[str, Any]) -> None:
        self.require(settings, "format", *_FORMATS)
        self.require(settings, "transform_config", None, {})
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            refuse(self.title, f"sparsity_config={settings['sparsity_config']!r}")
        self.cache, self.schemes = bool(settings.get("kv_cache_scheme")), []
        for group in (settings.get("config_groups") or {}).values():
            self.require(group, "format", None, *_FORMATS, *["dense"] * (not group.get("weights")))
            self.activations |= bool(group.get("input_activations") or group.get("output_activations"))
            if weights := group.get("weights"):
                self.require(weights, "type", "int", "float")
                self.require(weights, "num_bits", 8, 4)
                self.require(weights, "strategy", None, "tensor", "channel", "group", "tensor_group", "block")
                self.require(weights, "actorder", None, False, "weight", "static")
                if weights.get("type") == "float":
                    self.require(weights, "symmetric", True)
                self.schemes.append({"type": "int", "num_bits": 8, "symmetric": True} | weights)

    def _width(self, name: str, words: int, shape: Stored | None) -> tuple[int, int]:
        """The bits of each integer, and how many of them a row has."""
        widths = sorted({each["num_bits"] for each in self.schemes if each["type"] == "int"})
        if shape is None or 0 in shape.shape:
            return (
                (widths[0], words * 32 // widths[0]) if len(widths) == 1 else lacks(name + "_packed", name + "_shape")
            )
        cols = int(shape.read().flatten()[-1])
        bits = next((bits for bits in widths if -(-cols * bits // 32) == words), None)
        return (
            (bits, cols)
            if bits
            else misfit(name, f"{words} words are not {cols} integers of the config's {widths} bits")
        )

    def _piece(self, tensors: Tensors, name: str) -> Piece:
        data_name = name if is_quantized(tensors.left.get(name)) else name + "_packed"
        data, scale = tensors.take(data_name, name + "_scale"), tensors.left.pop(name + "_scale")
        shape, whole = tensors.first_of(name + "_shape"), tensors.first_of(name + "_global_scale")
        options: dict[str, Any] = {}
        kind, bits = (
            "int" if data.dtype in (torch.int8, torch.int32) else "float",
            4 if data.dtype == torch.uint8 else 8,
        )
        if data.dtype == torch.int32:
            bits, options["cols"] = self._width(name, data.shape[-1], shape)
            if bits == 8:
                data = int8_of(data, options["cols"])
                options["restore"] = lambda each: F.pad(flip_signs(each), (0, -each.shape[-1] % 4))
        schemes = [each for each in self.schemes if (each["type"], each["num_bits"]) == (kind, bits)]
        if not schemes:
            misfit(name, f"they are {bits}-bit {kind}s, which none of the config's groups is")
        zero_point = tensors.first_of(name + "_zero_point")
        if all(each["symmetric"] for each in schemes):
            if zero_point is not None and zero_point.read().float().any():
                refuse(self.title, f"the tensor {name}_zero_point, although the config says symmetric=True")
        elif zero_point is not None:
            if zero_point.dtype == torch.int32 and zero_point.shape[-2:-1] != (-(-data.shape[-2] * bits // 32),):
                misfit(name, f"{data.shape[-2]} rows have zero points {[*zero_point.shape]}")
            is_packed = zero_point.dtype == torch.int32
            options["zero_point"] = _zero_points(zero_point, data.shape[-2], bits) if is_packed else zero_point
        elif not any(each["symmetric"] for each in schemes):
            lacks(data_name, name + "_zero_point")
        if whole is not None:
            options["global_scale"] = whole.mapped(lambda each: 1 / each.float(), dtype=torch.float32)
        return self.piece(name, data_name, data, scale, [_block(each) for each in schemes], **options)

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        for name in tensors.stems("_scale"):
            yield self._piece(tensors, name)
