"""torchao's `Float8Tensor` and `Int8Tensor`: a module's parameter `w` is its `_w_qdata` and `_w_scale`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..._owners import refuse
from ..pieces import Piece
from .reader import COLUMNS, ROWS, TENSOR, Reader, Tensors

_BLOCKS = (TENSOR, ROWS, COLUMNS, (128, 128), (1, 128), (1, 64), (1, 32))


class TorchAo(Reader):
    title, data_suffix, scale_suffix = "torchao checkpoints", "_weight_qdata", "_weight_scale"

    def __init__(self, settings: dict[str, Any]) -> None:
        for kind in re.findall(r'"_type": "(\w+Weight\w*Config)"', json.dumps(settings.get("quant_type"))):
            if not re.search(r"(Float8|Int8)Weight(Only)?Config$", kind):
                refuse(self.title, f"quant_type={kind}")
            self.activations |= "Activation" in kind

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        for stem in [name.removesuffix("_qdata") for name in tensors.left if name.endswith("_qdata")]:
            name = ".".join(stem.rsplit("._", 1))
            if tensors.is_wanted(name):
                data, scale = tensors.left.pop(stem + "_qdata"), tensors.take(stem + "_scale", stem + "_qdata")
                # A symmetric tensor has zero points too.
                zero_point = tensors.first_of(stem + "_zero_point")
                zero_point = zero_point if zero_point is not None and zero_point.read().any() else None
                yield self.piece(name, stem + "_qdata", data, scale, _BLOCKS, zero_point=zero_point)
