"""The way of a small eager step of `linear_cross_entropy` past the dispatcher, which it would mostly wait for.

Its tokens fit one chunk of `summed_loss.py`, so each direction is one plan and one product. A plan's key holds all that
the checks of the tensors read but the token count, so they run only when a plan is made.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels
from .._runtime import devices
from .._runtime.compat import are_unobserved
from .arguments import NUMBERS
from .checks import FLOATS, Checks
from .dense import add_product, weight_gradient
from .dtypes import cast_weight, operand_dtype
from .head import Linear, Rule, on_device, padded_width
from .library import backward_by_name, ops
from .summed_loss import kept_rows

_OP = "linear_cross_entropy"


def _check(arguments: Sequence[Any]) -> None:
    x, w, _, bias, *_ = arguments
    Linear(x, w, bias).check(Checks(_OP))


@functools.cache
def _executors() -> tuple[Callable[..., Any], Callable[..., Any]]:
    from .._runtime.eager import Executor

    programs = _kernels.head.small_loss
    return (
        Executor(lambda run, arguments: programs.forward(run, *arguments), {0: 0, 2: 0}, _check),
        Executor(lambda run, arguments: programs.backward(run, *arguments), {0: 0, 2: 0, 3: 0, 4: 0}),
    )


def _scaled_by_ops(
    factors: Tensor, upstream: Tensor, unscaled: Tensor | None, x: Tensor | None, order: Tensor | None, dtype: Any
) -> tuple[Any, Any]:
    """The backward program's results, for a backward pass that is traced or watched although forward was not."""
    dx, right = (None if each is None else ops._amplify_rows(each, factors, upstream, dtype) for each in (unscaled, x))
    return dx if dx is None or order is None else dx.index_select(0, order), right


def _gradient(ctx: Any, wanted: set[str], upstream: Tensor) -> dict[str, Tensor]:
    factors, unscaled, x, exps, count, row_of_token = ctx.saved_tensors
    arguments = factors, upstream, unscaled, x, row_of_token, ctx.dtype
    if not torch.compiler.is_compiling() and are_unobserved((upstream,)):
        dx, right = _executors()[1](factors.device, arguments)
    else:
        dx, right = _scaled_by_ops(*arguments)
    return {"x": dx} if x is None else {"x": dx, "master": weight_gradient(exps, right, count, ctx.w_dtype)}


class _Operands(NamedTuple):
    """The forward program's arguments that have no gradient."""

    w: Tensor
    target: Tensor
    bias: Tensor | None
    scale: Tensor | None
    cap: Tensor | None
    z_loss: Tensor | None
    ignore_index: int
    mean: bool
    compact: bool


class _SmallLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor, operands: _Operands) -> Tensor:
        want_x, want_w, _ = ctx.needs_input_grad
        w, count, row_of_token = operands.w, None, None
        vocabulary = w.shape[0]
        width = padded_width(vocabulary)
        losses, exps, factors, unscaled, *compacted = _executors()[0](x.device, (x, *operands, want_x, width))
        if width != vocabulary:
            exps = exps[:, :vocabulary]
        if compacted:
            x, count, row_of_token = compacted
        elif want_x:
            add_product(unscaled, exps, w, first=True)
        for_w = (x, exps) if want_w else (None, None)
        ctx.save_for_backward(factors, unscaled if want_x else None, *for_w, count, row_of_token)
        ctx.dtype, ctx.w_dtype = x.dtype, master.dtype
        return losses.sum()

    backward = staticmethod(backward_by_name(["x", "master", "operands"], _gradient))


def _are_valid(rule: Rule, z_loss: float) -> bool:
    softcap, scale, _ = rule
    return (
        (softcap is None or (type(softcap) in NUMBERS and 0 < softcap < math.inf))
        and (type(scale) in NUMBERS and math.isfinite(scale))
        and (type(z_loss) in NUMBERS and 0 <= z_loss < math.inf)
    )


def loss_at_once(
    linear: Linear, target: Tensor, reduction: str, ignore_index: int, rule: Rule, z_loss: float, skip_ignored: bool
) -> Tensor | None:
    """The loss, or `None` for a call that is large or in any way unusual, which the op then runs or refuses."""
    if torch.compiler.is_compiling():  # asked in this frame, which Dynamo may enter even if it skips the caller's
        return None
    x, weight, bias, _ = linear
    if not are_unobserved((x, weight, target) if bias is None else (x, weight, target, bias)):
        return None
    if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return None
    if not (reduction in ("mean", "sum") and type(ignore_index) is int and type(skip_ignored) is bool):
        return None
    device, dtype, shape = x.device, operand_dtype(x), x.shape
    if not (shape and shape[:-1] == target.shape and target.dtype is torch.int64 and weight.ndim == 2):
        return None
    # Unnormalised exponentials need bf16's range.
    if not (x.dtype in FLOATS and weight.dtype in FLOATS and dtype is not torch.float16 and _are_valid(rule, z_loss)):
        return None
    if not (0 < target.numel() <= kept_rows(shape[-1], dtype) and devices.path_for(device).triton):
        return None
    if bias is not None and bias.requires_grad:
        return None

    if len(shape) != 2:
        x, target = x.reshape(-1, shape[-1]), target.reshape(-1)
    if devices.checks_values(device):
        _check((x, weight, target, bias))
        ops._checked_labels(target, weight.shape[0], ignore_index, _OP)
    head = rule.head(x if x.dtype is dtype else x.to(dtype), cast_weight(weight, dtype)[0], bias)
    z = on_device(z_loss, head.x) if z_loss else None
    operands = _Operands(head.w, target, bias, head.scale, head.cap, z, ignore_index, reduction == "mean", skip_ignored)
    return _SmallLoss.apply(head.x, weight, operands)
