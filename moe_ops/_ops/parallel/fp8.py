"""Tokens that travel in fp8, and whose gradient comes back in high precision."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._formats.fp8 import spread
from ..._runtime.dtypes import term_dtype
from ..common.library import backward_of, call, inner, pin
from .collectives import Peers, all_to_all


@inner(
    "_dequantize(Tensor q, Tensor scales, int block, ScalarType dtype) -> Tensor",
    plain=lambda q, scales, block, dtype: (q.float() * spread(scales, (1, block), *q.shape)).to(dtype).contiguous(),
    program=lambda: _kernels.parallel.dequantize.dequantize,
    varying=("q", "scales"),
)
def _dequantize(q: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale covers `block` columns of a row."""
    pin(q.shape[1])
    return q.new_empty(q.shape, dtype=dtype)


def _decoded(data: Tensor, scales: Tensor, block: int, x: Tensor) -> Tensor:
    return call("_dequantize", data.view(torch.float8_e4m3fn), scales, block, term_dtype(x.dtype))


@inner(
    "_arrived_in_fp8(Tensor data, Tensor scales, int block, Tensor x, Tensor row_of_slot, Tensor slot_of_row,"
    " SymInt[] sent, SymInt[] received, str group) -> Tensor",
    everywhere=_decoded,
)
def _arrived_in_fp8(data: Tensor, x: Tensor) -> Tensor:
    """The tokens whose bytes are `data`. The arguments from `x` on say where they came from, for their gradient."""
    return data.new_empty(data.shape, dtype=term_dtype(x.dtype))


def _save(
    ctx: Any, output: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, sent: Any, received: Any, group: str
) -> None:
    ctx.save_for_backward(row_of_slot, slot_of_row)
    ctx.way_back = received, sent, Peers(group, 0, len(sent))


@backward_of("_arrived_in_fp8", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    return {"x": call("_unpermute", all_to_all(grad, *ctx.way_back), *ctx.saved_tensors, None)}
