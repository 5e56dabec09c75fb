"""`linear_cross_entropy` on the fast path.

The tokens of a small step fit one chunk of `summed_loss.py`, so each direction is one plan and one product.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._runtime import devices
from ..._runtime.eager import Executor
from ..common.arguments import NUMBERS
from ..common.checks import FLOATS, Checks
from ..common.dtypes import cast_weight, operand_dtype
from ..common.fast_path import are_unwatched, backward_by_name, fast_path, obstacle
from ..common.library import call, needs_grad
from .dense import add_product, weight_gradient
from .operands import Linear, Rule, on_device, padded_width
from .summed_loss import kept_rows

_OP = "linear_cross_entropy"


def _check(arguments: Sequence[Any]) -> None:
    x, w, _, bias, *_ = arguments
    Linear(x, w, bias).check(Checks(_OP))


_forward = Executor(lambda run, arguments: _kernels.head.small_loss.forward(run, *arguments), {0: 0, 2: 0}, _check)
_backward = Executor(
    lambda run, arguments: _kernels.head.small_loss.backward(run, *arguments), {0: 0, 2: 0, 3: 0, 4: 0}
)


def _scaled_by_ops(
    factors: Tensor, upstream: Tensor, unscaled: Tensor | None, x: Tensor | None, order: Tensor | None, dtype: Any
) -> tuple[Any, Any]:
    """The backward program's results, for a backward pass that is traced or watched although forward was not."""
    dx, right = (
        None if each is None else call("_amplify_rows", each, factors, upstream, dtype) for each in (unscaled, x)
    )
    return dx if dx is None or order is None else dx.index_select(0, order), right


def _gradient(ctx: Any, wanted: set[str], upstream: Tensor) -> dict[str, Tensor]:
    factors, unscaled, x, exps, count, row_of_token = ctx.saved_tensors
    arguments = factors, upstream, unscaled, x, row_of_token, ctx.dtype
    if are_unwatched(upstream):
        dx, right = _backward(factors.device, arguments)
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
        losses, exps, factors, unscaled, *compacted = _forward(x.device, (x, *operands, want_x, width))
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


@fast_path(_OP)
def loss_at_once(
    linear: Linear, target: Tensor, reduction: str, ignore_index: int, rule: Rule, z_loss: float, skip_ignored: bool
) -> Tensor | str:
    x, weight, bias, _ = linear
    if reason := obstacle((x, weight, target) if bias is None else (x, weight, target, bias)):
        return reason
    if not needs_grad(x, weight) or (bias is not None and bias.requires_grad):
        return "it trains neither the input nor the weight, or it trains the bias"
    if not (reduction in ("mean", "sum") and type(ignore_index) is int and type(skip_ignored) is bool):
        return "it is not a sum or a mean, or an option has an unusual type"
    device, dtype, shape = x.device, operand_dtype(x), x.shape
    if not (shape and shape[:-1] == target.shape and target.dtype is torch.int64 and weight.ndim == 2):
        return "the labels are not int64, or a shape is wrong"
    if not (x.dtype in FLOATS and weight.dtype in FLOATS and _are_valid(rule, z_loss)):
        return "a dtype or a float option is out of range"
    if dtype is torch.float16:
        return "unnormalised exponentials need more range than fp16 has"
    if not 0 < target.numel() <= kept_rows(shape[-1], dtype):
        return "its tokens do not make one chunk"

    if len(shape) != 2:
        x, target = x.reshape(-1, shape[-1]), target.reshape(-1)
    if devices.checks_values(device):
        _check((x, weight, target, bias))
        call("_checked_labels", target, weight.shape[0], ignore_index, _OP)
    head = rule.head(x if x.dtype is dtype else x.to(dtype), cast_weight(weight, dtype)[0], bias)
    z = on_device(z_loss, head.x) if z_loss else None
    operands = _Operands(head.w, target, bias, head.scale, head.cap, z, ignore_index, reduction == "mean", skip_ignored)
    return _SmallLoss.apply(head.x, weight, operands)
