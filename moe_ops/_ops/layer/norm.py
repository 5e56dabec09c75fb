"""An RMS norm with its residual, for eager calls on the kernels. Inductor fuses the plain spelling, so it is no op."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._runtime.derivatives import refuse_second_derivatives
from ..._runtime.eager import Executor
from ..common.fast_path import obstacle

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# A row stays in one CTA's registers.
_WIDEST = 16384
_forward = Executor(lambda run, arguments: _kernels.layer.norm.norm(run, arguments), {0: 0, 1: 0, 3: 0})
_backward = Executor(lambda run, arguments: _kernels.layer.norm.norm_backward(run, arguments), {0: 0, 1: 0, 2: 0, 4: 0})


def _rows(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous().view(-1, x.shape[-1])


class _Normalize(torch.autograd.Function):
    """Returns the norm of `x + addend`, and with `is_residual` that sum too, whose gradient joins the norm's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, is_residual: bool
    ) -> tuple[Tensor, ...]:
        results = _forward(x.device, (rows := _rows(x), _rows(addend), weight, eps))
        ctx.eps = eps
        ctx.save_for_backward(results.get("total", rows), weight)
        out = results["out"].view(x.shape).detach()  # the caller may not write to a function's view
        return (out, x if addend is None else results["total"].view(x.shape)) if is_residual else (out,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, bypass: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        (x, weight), (of_x, of_addend, of_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        arguments = x.contiguous(), _rows(grad), _rows(bypass), weight.contiguous(), ctx.eps, of_weight
        results = _backward(x.device, arguments)
        x_grad, weight_grad = results["x_grad"].view(grad.shape), results["partials"].sum(0) if of_weight else None
        return x_grad if of_x else None, x_grad if of_addend else None, weight_grad, None, None


normalize = _Normalize.apply


def can_normalize(x: Tensor, addend: Tensor | None, weight: Tensor) -> bool:
    """The addend may be narrower than `x`, as attention's output is under autocast."""
    if obstacle((x, weight) if addend is None else (x, addend, weight)):
        return False
    if addend is not None and not (
        addend.shape == x.shape and addend.dtype in _DTYPES and x.dtype in (addend.dtype, torch.float32)
    ):
        return False
    is_usual = weight.dtype is x.dtype and x.dtype in _DTYPES and weight.is_contiguous()
    return is_usual and weight.shape == x.shape[-1:] and x.ndim > 0 and x.shape[-1] <= _WIDEST and x.numel() > 0
