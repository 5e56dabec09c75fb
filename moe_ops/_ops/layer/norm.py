"""An RMS norm with its residual, for eager calls on the kernels. Inductor fuses the plain spelling, so it is no op."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._runtime.dtypes import SINGLE_OR_HALF
from ..._runtime.eager import ROWS, Executor
from ..common.fast_path import autograd_node, backward_by_name, obstacle

# A row stays in one CTA's registers.
_WIDEST = 16384
_norm = Executor(lambda run, arguments: _kernels.layer.norm.norm(run, arguments), {0: ROWS, 1: ROWS, 3: 0})
_norm_backward = Executor(
    lambda run, arguments: _kernels.layer.norm.norm_backward(run, arguments), {0: ROWS, 1: ROWS, 2: ROWS, 4: 0}
)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _forward(
    ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, is_residual: bool
) -> tuple[Tensor, ...]:
    """Returns the norm of `x + addend`, and with `is_residual` that sum too, whose gradient joins the norm's."""
    results = _norm(x.device, (rows := x.contiguous(), _dense(addend), weight, eps))
    ctx.eps = eps
    ctx.save_for_backward(results.get("total", rows), weight)
    return (results["out"], results.get("total", x)) if is_residual else (results["out"],)


def _gradients(ctx: Any, wanted: set[str], grad: Tensor, bypass: Tensor | None = None) -> dict[str, Tensor | None]:
    (x, weight), is_trained = ctx.saved_tensors, "weight" in wanted
    arguments = x.contiguous(), grad.contiguous(), _dense(bypass), weight.contiguous(), ctx.eps, is_trained
    results = _norm_backward(x.device, arguments)
    x_grad, weight_grad = results["x_grad"], results["partials"].sum(0) if is_trained else None
    return dict(x=x_grad, addend=x_grad, weight=weight_grad)


normalize = autograd_node(
    "moe_norm", _forward, backward_by_name(("x", "addend", "weight", "eps", "is_residual"), _gradients)
)


def can_normalize(x: Tensor, addend: Tensor | None, weight: Tensor) -> bool:
    """The addend may be narrower than `x`, as attention's output is under autocast."""
    if obstacle((x, weight) if addend is None else (x, addend, weight)):
        return False
    if addend is not None and not (
        addend.shape == x.shape and addend.dtype in SINGLE_OR_HALF and x.dtype in (addend.dtype, torch.float32)
    ):
        return False
    is_usual = weight.dtype is x.dtype and x.dtype in SINGLE_OR_HALF and weight.is_contiguous()
    return is_usual and weight.shape == x.shape[-1:] and x.ndim > 0 and x.shape[-1] <= _WIDEST and x.numel() > 0
