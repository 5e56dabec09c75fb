"""gpt-oss's MXFP4: `w_blocks` `[E, out, in/32, 16]`, and `w_scales`."""

from collections.abc import Iterator
from typing import Any

from ..pieces import Piece
from .reader import Reader, Tensors, misfit

BLOCK_BYTES = 16


class GptOss(Reader):
    title, data_suffix, scale_suffix = "MXFP4 checkpoints", "weight_blocks", "weight_scales"

    def __init__(self, settings: dict[str, Any]) -> None:
        """None of them bears on the layout."""

    def pieces(self, tensors: Tensors) -> Iterator[Piece]:
        for name in tensors.stems("_scales"):
            data, scale = tensors.take(name + "_blocks", name + "_scales"), tensors.left.pop(name + "_scales")
            if data.shape != (*scale.shape, BLOCK_BYTES):
                misfit(
                    name, f"scales {[*scale.shape]} go with blocks {[*scale.shape, BLOCK_BYTES]}, got {[*data.shape]}"
                )
            rows = data.viewed((*scale.shape[:-1], scale.shape[-1] * BLOCK_BYTES))
            yield self.piece(name, name + "_blocks", rows, scale, (), format="mxfp4")
