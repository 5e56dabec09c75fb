"""The rotary embedding, for eager calls on the kernels. Inductor fuses the plain spelling itself, so it is no op."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._runtime.dtypes import SINGLE_OR_HALF
from ..._runtime.eager import ROWS, Executor
from ..common.fast_path import autograd_node, obstacle

_launch = Executor(lambda run, arguments: _kernels.layer.rotary.rotary(run, arguments), dict.fromkeys(range(4), ROWS))


def _by_token(x: Tensor) -> Tensor:
    """With each token's heads side by side in memory, as a projection leaves them."""
    (rows, heads, length, width), strides = x.shape, x.stride()
    if strides[1:] == (width, heads * width, 1) and (rows == 1 or strides[0] == length * heads * width):
        return x
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _turned(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, ...]:
    tensors = _by_token(query), _by_token(key), cos.contiguous(), sin.contiguous()
    return _launch(query.device, (*tensors, query.shape[1], key.shape[1], transposed))


def _forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, ...]:
    ctx.save_for_backward(cos, sin)
    ctx.transposed = transposed
    return _turned(query, key, cos, sin, transposed)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    turn: Any = rotate if torch.is_grad_enabled() else _turned
    return *turn(*grads, *ctx.saved_tensors, not ctx.transposed), None, None, None


rotate = autograd_node("moe_rotary", _forward, _backward)


def can_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, takes_part: bool) -> bool:
    """For `[batch, heads, length, width]` and `[batch or 1, length, width]`. `takes_part` allows narrower tables."""
    if obstacle((query, key, cos, sin)) or not (
        query.ndim == key.ndim == 4 and cos.ndim == 3 and cos.shape == sin.shape
    ):
        return False
    (rows, _, length, width), (tables, positions, turned) = query.shape, cos.shape
    if not (key.shape[0] == rows and key.shape[2:] == (length, width) and tables in (1, rows) and positions == length):
        return False
    if not (
        turned % 2 == 0 and (turned == width or (takes_part and 0 < turned < width)) and query.numel() * key.numel()
    ):
        return False
    is_plain = cos.is_contiguous() and sin.is_contiguous() and not (cos.requires_grad or sin.requires_grad)
    return is_plain and query.dtype is key.dtype is cos.dtype is sin.dtype and query.dtype in SINGLE_OR_HALF
