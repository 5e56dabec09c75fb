"""NVIDIA's ModelOpt: `weight`, `weight_scale`, and for NVFP4 `weight_scale_2`, which multiplies."""

from collections.abc import Iterator
from typing import Any

from ..pieces import Piece
from .reader import COLUMNS, ROWS, TENSOR, Reader, Tensors

_WEIGHTS_ONLY = (None, "FP8_PB_WO", "W8A16", "W4A16_NVFP4", "W4A16_MXFP4", "MIXED_PRECISION")
_WITH_ACTIVATIONS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "MXFP4", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8")


class ModelOpt(Reader):
    title = "ModelOpt checkpoints"

    def __init__(self, settings: dict[str, Any]) -> None:
        settings = settings.get("quantization", settings)  # as `hf_quant_config.json` nests them
        self.blocks = [TENSOR, ROWS, COLUMNS]
        for layer in (settings, *(settings.get("quantized_layers") or {}).values()):
            self.require(layer, "quant_algo", *_WEIGHTS_ONLY, *_WITH_ACTIVATIONS)
            algorithm = layer.get("quant_algo") or ""
            self.activations |= algorithm in _WITH_ACTIVATIONS
            if "NVFP4" in algorithm:
                self.require(layer, "group_size", 16, None)
            elif algorithm == "FP8_PB_WO" and (block := (layer.get("group_size") or 128,) * 2) not in self.blocks:
                self.blocks.append(block)
        self.cache = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))

    def _piece(self, tensors: Tensors, name: str, scale_name: str) -> Piece:
        data, scale = tensors.take(name, scale_name), tensors.take(scale_name, name)
        whole = tensors.first_of(scale_name + "_2")
        if len(scale.shape) == 4 and len(data.shape) == 2:  # blocks keep a dimension for each of their sides
            scale = scale.viewed((scale.shape[0] * scale.shape[1], scale.shape[2] * scale.shape[3]))
        if whole is not None and len(data.shape) == 3 and scale.shape[2:] == data.shape[2:]:  # packed down the columns
            return self.piece(name, name, data.mT, scale.mT, (), global_scale=whole, restore=lambda each: each.mT)
        return self.piece(name, name, data, scale, self.blocks, global_scale=whole)

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        for stem in tensors.stems(".weight_scale", ".weight"):
            yield self._piece(tensors, stem + ".weight", stem + ".weight_scale")
        for name in tensors.stems("_weight_scale"):  # stacks that are no module's `weight`
            yield self._piece(tensors, name, name + "_weight_scale")
