"""`linear_cross_entropy` and `token_logprobs`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import devices
from .._runtime.dtypes import sum_dtype
from . import logits, summed_loss  # noqa: F401  (define the inner ops)
from .checks import FLOATS, INTEGERS, Checks
from .dtypes import cast_weight, operand_dtype
from .library import composite, inner, needs_grad, ops

IGNORED, STRAY = -1, -2


def _mark_labels(target: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    labels = target.flatten().long()
    inside = (labels >= 0) & (labels < vocabulary)
    return torch.where(labels == ignore_index, IGNORED, torch.where(inside, labels, STRAY))


def _refuse_stray_labels(target: Tensor, vocabulary: int, ignore_index: int, op: str) -> Tensor:
    labels = _mark_labels(target, vocabulary, ignore_index)
    stray = target.flatten().long()[labels == STRAY]
    if len(stray):
        raise ValueError(
            f"moe_ops.{op}: target must hold labels in [0, {vocabulary}) or ignore_index = {ignore_index}, "
            f"got {int(stray[0])}"
        )
    return labels


@inner(
    "_checked_labels(Tensor target, int vocabulary, int ignore_index, str op) -> Tensor",
    everywhere=_refuse_stray_labels,
)
def _checked_labels(target: Tensor) -> Tensor:
    return target.new_empty(target.numel(), dtype=torch.int64)


def flat_labels(op: str, target: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    """int64 labels, with `IGNORED` and `STRAY` marks. Only the CPU can raise for a stray one without a wait."""
    if devices.checks_values(target.device):
        return ops._checked_labels(target, vocabulary, ignore_index, op)
    return _mark_labels(target, vocabulary, ignore_index)


class CheckedHead(NamedTuple):
    """A linear head's checked operands."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    softcap: float
    scale: float
    master: Tensor | None

    def stats(
        self, labels: Tensor, class_weight: Tensor | None = None, *, total: bool = False, entropy: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return ops._logit_stats(
            self.x, self.w, self.bias, labels, self.softcap, self.scale, class_weight, total, entropy, self.master
        )


def checked_head(
    check: Checks,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    softcap: float | None,
    logit_scale: float,
) -> CheckedHead:
    check.tensor("input", input, FLOATS)
    check.at_least("the rank of input [..., H]", input.ndim, 1)
    check.tensor("linear_weight", linear_weight, FLOATS, "V, H", None, input.shape[-1])
    check.at_least("V, the vocabulary,", linear_weight.shape[0], 1)
    check.at_least("H, the width of input,", input.shape[-1], 1)
    check.tensor("target", target, INTEGERS)
    check.same_shape("target", target, "input without its last dimension", input.shape[:-1])
    check.tensor("linear_bias", linear_bias, FLOATS, "V", linear_weight.shape[0])
    check.row_limit("the number of tokens", target.numel())
    check.that(softcap is None or 0 < softcap < math.inf, lambda: f"softcap must be positive or None, got {softcap}")
    check.that(math.isfinite(logit_scale), lambda: f"logit_scale must be finite, got {logit_scale}")
    dtype = operand_dtype(input)
    w, master = cast_weight(linear_weight, dtype)
    x = input.reshape(target.numel(), input.shape[-1]).to(dtype)
    return CheckedHead(x, w, linear_bias, softcap or 0.0, logit_scale, master)


def check_loss_options(
    check: Checks, vocabulary: int, weight: Tensor | None, reduction: str, label_smoothing: float, z_loss: float
) -> None:
    check.tensor("weight", weight, FLOATS, "V", vocabulary)
    check.that(not needs_grad(weight), lambda: "weight, the class weights, has no gradient; pass weight.detach()")
    check.option("reduction", reduction, ("mean", "sum", "none"))
    check.that(0 <= label_smoothing <= 1, lambda: f"label_smoothing must be in [0, 1], got {label_smoothing}")
    check.that(0 <= z_loss < math.inf, lambda: f"z_loss must be finite and at least 0, got {z_loss}")


def token_weights(labels: Tensor, class_weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    """0 for an ignored label, and NaN for a stray one, so that it cannot give a plausible loss."""
    counted = labels >= 0
    weights = counted.to(dtype) if class_weight is None else torch.where(counted, class_weight[labels.clamp(min=0)], 0)
    return torch.where(labels == STRAY, math.nan, weights)


def token_losses(
    stats: tuple[Tensor, ...],
    labels: Tensor,
    weights: Tensor,
    class_weight: Tensor | None,
    vocabulary: int,
    label_smoothing: float,
    z_loss: float,
) -> Tensor:
    """Each token's loss, from its log-sum-exp, its label's logit and its total of logits."""
    lse, picked, total = (torch.where(labels == IGNORED, 0, stat) for stat in stats[:3])
    losses = weights * (lse - picked)
    if label_smoothing:
        mass = vocabulary if class_weight is None else class_weight.sum()
        losses = (1 - label_smoothing) * losses + label_smoothing / vocabulary * (mass * lse - total)
    return losses + z_loss * lse.square() if z_loss else losses


def reduce_sum(total: Tensor, weights: Tensor, reduction: str) -> Tensor:
    if reduction == "sum":
        return total
    count = weights.sum()
    return total / torch.where(count == 0, 1, count)


@composite(
    "linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None,"
    " Tensor? weight=None, str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, float? softcap=None,"
    " float logit_scale=1.0, float z_loss=0.0, bool low_memory=False) -> Tensor"
)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    low_memory: bool = False,
) -> Tensor:
    check = Checks("linear_cross_entropy")
    head = checked_head(check, input, linear_weight, target, linear_bias, softcap, logit_scale)
    vocabulary = int(linear_weight.shape[0])
    check_loss_options(check, vocabulary, weight, reduction, label_smoothing, z_loss)
    wide = sum_dtype(head.x.dtype)
    class_weight = None if weight is None else weight.to(wide)
    labels = flat_labels(check.op, target, vocabulary, ignore_index)
    weights = token_weights(labels, class_weight, wide)

    wanted = [needs_grad(tensor) for tensor in (input, linear_weight, linear_bias)]
    # Unnormalised exponentials need bf16's range, and smoothing adds a term that no row factor can carry.
    factorises = head.x.dtype != torch.float16 and not label_smoothing
    if any(wanted) and factorises and reduction != "none" and not low_memory:
        total = ops._summed_loss(
            head.x, head.w, head.bias, labels, head.softcap, head.scale, weights, z_loss, wanted, head.master
        )[0]
        return reduce_sum(total, weights, reduction)

    stats = head.stats(labels, class_weight if label_smoothing else None, total=label_smoothing > 0)
    losses = token_losses(stats, labels, weights, class_weight, vocabulary, label_smoothing, z_loss)
    return losses.view(target.shape) if reduction == "none" else reduce_sum(losses.sum(), weights, reduction)


@composite(
    "token_logprobs(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, int ignore_index=-100,"
    " float? softcap=None, float logit_scale=1.0) -> (Tensor, Tensor, Tensor, Tensor)"
)
def token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> tuple[Tensor, ...]:
    check = Checks("token_logprobs")
    head = checked_head(check, input, linear_weight, target, linear_bias, softcap, logit_scale)
    labels = flat_labels(check.op, target, int(linear_weight.shape[0]), ignore_index)
    lse, picked, _, entropy, argmax = head.stats(labels, entropy=True)
    logprob = torch.where(labels == IGNORED, 0, (picked - lse) * token_weights(labels, None, lse.dtype))
    return tuple(stat.view(target.shape) for stat in (logprob, lse, entropy, argmax))
