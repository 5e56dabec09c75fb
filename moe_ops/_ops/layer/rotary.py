"""The rotary embedding, for eager calls on the kernels. Inductor fuses the plain spelling itself, so it is no op."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._runtime.eager import Executor
from ..common.fast_path import obstacle

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_launch = Executor(lambda run, arguments: _kernels.layer.rotary.rotary(run, arguments), dict.fromkeys(range(4), 0))


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.transposed, (rows, _, length, width) = transposed, query.shape
        tokens = [each.transpose(1, 2).contiguous().view(rows * length, -1, width) for each in (query, key)]
        turned = _launch(query.device, (*tokens, cos.flatten(0, 1), sin.flatten(0, 1), transposed))
        # The caller may not write to a function's view.
        return tuple([each.view(rows, length, -1, width).transpose(1, 2).detach() for each in turned])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *_Rotate.apply(*grads, *ctx.saved_tensors, not ctx.transposed), None, None, None


rotate = _Rotate.apply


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
    return is_plain and query.dtype is key.dtype is cos.dtype is sin.dtype and query.dtype in _DTYPES
