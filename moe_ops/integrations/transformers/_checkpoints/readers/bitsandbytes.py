"""bitsandbytes: NF4, whose data is flat and whose state lies beside it, and int8 with `SCB`, each row's largest."""

import json
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._owners import refuse
from ..pieces import Piece
from .reader import ROWS, Reader, Tensors, misfit

_STATE = ".quant_state.bitsandbytes__nf4"


class BitsAndBytes(Reader):
    title, scale_suffix = "bitsandbytes checkpoints", "weight.absmax"

    def __init__(self, settings: dict[str, Any]) -> None:
        self.activations = bool(settings.get("load_in_8bit"))
        if not self.activations:
            self.require({"bnb_4bit_quant_type": "fp4"} | settings, "bnb_4bit_quant_type", "nf4")

    def _nf4(self, tensors: Tensors, name: str) -> Piece:
        state = json.loads(tensors.left.pop(name + _STATE).read().numpy().tobytes())
        data, scale, _ = (tensors.take(name + each, name + _STATE) for each in ("", ".absmax", ".quant_map"))
        (*rows, cols), size = state["shape"], state["blocksize"]
        if cols % size:
            refuse(self.title, f"rows of {cols} weights in {name}, whose blocks run on into the next row")
        count = math.prod(rows) * cols
        if (2 * math.prod(data.shape) * data.dtype.itemsize, scale.shape) != (count, (count // size,)):
            misfit(name, f"weights {state['shape']} have data {[*data.shape]} and scales {[*scale.shape]}")
        if "nested_offset" in state:
            outer, levels = (
                tensors.take(name + each, name + _STATE) for each in (".nested_absmax", ".nested_quant_map")
            )

            def decoded(codes: Tensor) -> Tensor:
                factors = outer.read().repeat_interleave(state["nested_blocksize"])[: len(codes)]
                return levels.read()[codes.int()] * factors + state["nested_offset"]

            scale = scale.mapped(decoded, dtype=torch.float32)
        data, scale = data.viewed((*rows, cols // 2), torch.uint8), scale.viewed((*rows, cols // size))
        return self.piece(name, name, data, scale, [(1, size)], format="nf4")

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        for name in tensors.stems(_STATE):
            yield self._nf4(tensors, name)
        for module in tensors.stems(".SCB", ".weight"):
            name, layout = module + ".weight", tensors.first_of(module + ".weight_format")
            if layout is not None and layout.read().any():
                refuse(self.title, f"a weight_format other than rows, as {name} has")
            scale = tensors.left.pop(module + ".SCB").mapped(lambda each: each / 127)
            yield self.piece(name, name, tensors.take(name, module + ".SCB"), scale, [ROWS])
