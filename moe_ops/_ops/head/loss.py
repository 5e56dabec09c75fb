"""`linear_cross_entropy`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._values.head import IGNORED, Marks, Stats, Wants, Weighting
from ..common.arguments import is_finite
from ..common.checks import FLOATS, INTEGERS, Checks
from ..common.library import call, composite, needs_grad
from .labels import as_tokens, mark
from .operands import LINEAR_BUNDLES, Linear, Rule, on_device, with_marks


def check_labelled_head(check: Checks, linear: Linear, target: Tensor, rule: Rule) -> None:
    linear.check(check)
    check.tensor("target", target, INTEGERS)
    check.same_shape("target", target, "input without its last dimension", linear.input.shape[:-1])
    rule.check(check)


def check_loss_options(
    check: Checks, vocabulary: int, weight: Tensor | None, reduction: str, label_smoothing: float, z_loss: float
) -> None:
    check.tensor("weight", weight, FLOATS, "V", vocabulary)
    check.that(not needs_grad(weight), lambda: "weight, the class weights, has no gradient; pass weight.detach()")
    check.option("reduction", reduction, ("mean", "sum", "none"))
    check.that(
        bool(0 <= label_smoothing <= 1), lambda: f"label_smoothing must be in [0, 1], got {float(label_smoothing)}"
    )
    check.that(
        is_finite(z_loss) and bool(z_loss >= 0), lambda: f"z_loss must be finite and at least 0, got {float(z_loss)}"
    )


class Terms(NamedTuple):
    """What turns a token's statistics into its loss."""

    vocabulary: int
    class_weight: Tensor | None
    label_smoothing: float
    z_loss: float

    def losses(self, marks: Marks, logprob: Tensor, lse: Tensor, total: Tensor) -> Tensor:
        vocabulary, class_weight, smoothing, z_loss = self
        losses = marks.weights * (0 - logprob)
        if smoothing > 0 or z_loss > 0:
            lse = torch.where(marks.labels == IGNORED, 0, lse)
        if smoothing > 0:
            mass = vocabulary if class_weight is None else class_weight.sum()
            spread = (mass * lse - torch.where(marks.labels == IGNORED, 0, total)) / vocabulary
            losses = losses * (1 - smoothing) + spread * smoothing
        return losses + lse.square() * z_loss if z_loss > 0 else losses


@composite(
    "linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None,"
    " Tensor? weight=None, str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, float? softcap=None,"
    " float logit_scale=1.0, float z_loss=0.0, bool low_memory=False, bool skip_ignored=False) -> Tensor",
    varying="_linear_cross_entropy",
    bundles=LINEAR_BUNDLES,
)
def linear_cross_entropy(
    linear: Linear,
    target: Tensor,
    rule: Rule,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    low_memory: bool,
    skip_ignored: bool,
) -> Tensor:
    check = Checks("linear_cross_entropy")
    check_labelled_head(check, linear, target, rule)
    vocabulary = int(linear.weight.shape[0])
    check_loss_options(check, vocabulary, weight, reduction, label_smoothing, z_loss)
    head, master = linear.head(rule)
    wide, smooths = sum_dtype(head.x.dtype), bool(label_smoothing > 0)
    class_weight = None if weight is None else weight.to(wide)
    marks = mark(
        check.op, target, vocabulary, ignore_index, wide,
        class_weight=class_weight, mean=reduction == "mean", compact=skip_ignored,
    )  # fmt: skip
    head, wanted = with_marks(head, marks, skip_ignored), linear.wanted()

    # Unnormalised exponentials need bf16's range, and smoothing adds a term that no row factor can carry.
    factorises = head.x.dtype != torch.float16 and not smooths
    if any(wanted) and factorises and reduction != "none" and not low_memory:
        weighting = Weighting(marks.weights, marks.share, on_device(z_loss, head.x) if z_loss > 0 else None)
        return call("_reduced_loss", *head, *weighting, wanted, master)[0]

    stats = Stats(*call("_token_stats", *head, class_weight if smooths else None, *Wants(total=smooths), master))
    losses = Terms(vocabulary, class_weight, label_smoothing, z_loss).losses(
        marks, stats.logprob, stats.lse, stats.total
    )
    if reduction == "none":
        return as_tokens(losses, marks, skip_ignored, target.shape)
    return losses.sum() * marks.share.squeeze(0)
