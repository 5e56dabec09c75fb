"""A frozen linear layer and its LoRA as one node of autograd's graph, for eager calls."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _kernels
from ..._runtime import devices
from ..._runtime.eager import ROWS, Executor
from ..common.fast_path import autograd_node, backward_by_name, obstacle

# Each CTA reads both factors, so at rank 64 the kernels take twice as long as cuBLAS.
_HIGHEST_RANK = 32
_add = Executor(lambda run, arguments: _kernels.layer.low_rank.low_rank(run, arguments), {0: ROWS, 1: ROWS, 4: 0})
_add_gradients = Executor(
    lambda run, arguments: _kernels.layer.low_rank.low_rank_backward(run, arguments), dict.fromkeys(range(4), ROWS)
)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])


def _takes_kernels(x: Tensor, w: Tensor, a: Tensor, b: Tensor) -> bool:
    """The kernels check no bounds, so a call whose sizes do not fit is PyTorch's to refuse."""
    (cols, width), (rank, _) = w.shape, a.shape
    fits = a.shape == (rank, width) and b.shape == (cols, rank) and 0 < rank <= _HIGHEST_RANK
    return fits and w.itemsize == 2 and x.numel() * cols > 0 and devices.path_for(x.device).triton


def _forward(
    ctx: Any, x: Tensor, dropped: Tensor | None, w: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    """In the dtype of `w`. The adapter reads `dropped`, of the same shape, in place of `x` if there is one."""
    read = x if dropped is None else dropped
    read = (read if read.dtype is w.dtype else read.to(w.dtype)).contiguous()
    out = F.linear(read if dropped is None else x, w, bias).contiguous()
    ctx.scale, ctx.drops, ctx.is_fused = scale, dropped is not None, _takes_kernels(read, w, a, b)
    if ctx.is_fused:
        projected = _add(x.device, (read, out, a, b, scale))
    else:
        projected = F.linear(_rows(read), a.to(w.dtype))
        _rows(out).addmm_(projected, b.to(w.dtype).T, alpha=scale)
    ctx.save_for_backward(read, w, a, b, projected)
    return out.detach()  # the caller may not write to a function's view


def _plain_gradients(
    grad: Tensor, x_grad: Tensor | None, x: Tensor, projected: Tensor, a: Tensor, b: Tensor, scale: float,
    wants_a: bool, wants_b: bool,
) -> dict[str, Tensor]:  # fmt: skip
    grad, a, b = _rows(grad), a.to(x.dtype), b.to(x.dtype)
    back, found = grad @ b, {}
    if x_grad is not None:
        _rows(x_grad).addmm_(back, a, alpha=scale)
    # With a `beta` of 0, the first operand gives only a shape.
    if wants_a:
        found["a"] = torch.addmm(a, back.T, _rows(x), beta=0, alpha=scale)
    if wants_b:
        found["b"] = torch.addmm(b, grad.T, projected[:, : len(a)], beta=0, alpha=scale)
    return found


def _gradients(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor | None]:
    (read, w, a, b, projected), grad = ctx.saved_tensors, grad.contiguous()
    x_grad = read_grad = (grad @ w).contiguous() if "x" in wanted else None
    if ctx.drops:
        read_grad = torch.zeros_like(read) if "dropped" in wanted else None
    tensors = grad, read_grad, read.contiguous(), projected.contiguous(), a, b
    arguments = *tensors, ctx.scale, "a" in wanted, "b" in wanted
    if ctx.is_fused and not obstacle((grad,)):
        found = _add_gradients(grad.device, arguments)
    else:
        found = _plain_gradients(*arguments)
    return dict(found, x=x_grad, dropped=read_grad)


_NAMES = "x", "dropped", "w", "bias", "a", "b", "scale"
adapted_linear = autograd_node("moe_adapted_linear", _forward, backward_by_name(_NAMES, _gradients))
