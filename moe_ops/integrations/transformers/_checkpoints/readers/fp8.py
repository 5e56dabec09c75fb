"""What transformers reads as "fp8", "mxfp8" and "fbgemm_fp8": DeepSeek's, Qwen's, Mistral's, MiniMax's, Inkling's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..files import Stored
from ..pieces import Piece
from .reader import ROWS, TENSOR, Reader, Tensors, is_quantized, misfit

# How the name of a weight's scales ends, and how that of the weight does.
_SPELLINGS = (("_scale_inv", ""), (".qscale_weight", ".weight"), (".scale", ".weight"), ("_scale", ""))


def _exponents(name: str, scale: Stored) -> Stored:
    def encoded(values: Tensor) -> Tensor:
        codes = values.float().to(torch.float8_e8m0fnu)
        if not torch.equal(codes.float(), values.float()):
            misfit(name, "the scales of fp4 weights must be powers of two")
        return codes.view(torch.uint8)

    return scale.mapped(encoded, dtype=torch.uint8)


class Fp8(Reader):
    title, scale_suffix = "fp8 checkpoints", "weight_scale_inv"

    def __init__(self, settings: dict[str, Any]) -> None:
        self.require(settings, "activation_scheme", "dynamic", "static", None)
        self.require(settings, "fmt", "e4m3", "float8_e4m3fn", None)
        block = settings.get("weight_block_size")
        self.blocks = [tuple(block)] if block else [(128, 128), TENSOR, ROWS]
        self.activations, self.cache = True, bool(settings.get("kv_cache_scheme"))

    def _piece(self, tensors: Tensors, name: str, scale_name: str) -> Piece:
        data, scale = tensors.take(name, scale_name), tensors.take(scale_name, name)
        amax = tensors.first_of(name + "_amax")
        if amax is not None:  # Inkling's NVFP4
            divisor = tensors.take(name + "_outer_scale_denominator", name + "_amax")
            whole = amax.mapped(lambda each: each.float() / divisor.read().float(), dtype=torch.float32)
            return self.piece(name, name, data, scale, (), global_scale=whole)
        # Here int8 holds pairs of fp4 values. Embeddings have one scale, whatever the other layers' block.
        if data.dtype in (torch.int8, torch.float4_e2m1fn_x2) and scale.dtype.itemsize > 1:
            scale = _exponents(name, scale)
        return self.piece(name, name, data, scale, [*self.blocks, *[TENSOR] * (len(scale.shape) < 2)])

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        for suffix, weight in _SPELLINGS:
            for stem in tensors.stems(suffix, weight):
                # Models have tensors of their own that are called scales.
                if suffix == "_scale_inv" or is_quantized(tensors.left.get(stem + weight)):
                    yield self._piece(tensors, stem + weight, stem + suffix)
