"""`token_logprobs` and `token_scores`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._plain.loss import capped, marked_labels
from ..._runtime import devices
from ..._runtime.dtypes import sum_dtype
from ..._values.head import IGNORED, STRAY, Head, Stats, Wants
from ..common.checks import INTEGERS, Checks
from ..common.library import call, composite, inner, unshared
from .labels import as_tokens, mark, refuse_strays
from .loss import check_labelled_head
from .operands import LINEAR_BUNDLES, Linear, Rule, with_marks


class _Scored:
    """A call's statistics, handed out in the target's order and shape."""

    def __init__(
        self, op: str, linear: Linear, target: Tensor, rule: Rule, *, ignore_index: int, skip: bool, wants: Wants,
        direct: bool = True,
    ) -> None:  # fmt: skip
        self.unsorted, master = linear.head(rule)
        vocabulary, dtype = int(linear.weight.shape[0]), self.unsorted.x.dtype
        self.skip, self.shape = skip, target.shape
        self.marks = mark(op, target, vocabulary, ignore_index, sum_dtype(dtype), compact=skip)
        head = with_marks(self.unsorted, self.marks, skip)
        # Unnormalised exponentials need bf16's range.
        if direct and linear.wanted() == [True, False, False] and dtype != torch.float16:
            *stats, _ = call("_frozen_stats", *head, *wants)
        else:
            stats = call("_token_stats", *head, None, *wants, master)
        self.stats = Stats(*stats)

    def shaped(self, values: Tensor) -> Tensor:
        return as_tokens(values, self.marks, self.skip, self.shape)

    def usual(self) -> tuple[Tensor, ...]:
        stats = self.stats
        argmax = stats.argmax if self.skip else unshared(stats.argmax)  # restoring the order copies it anyway
        return tuple(map(self.shaped, (stats.logprob * self.marks.weights, stats.lse, stats.entropy, argmax)))


@composite(
    "token_logprobs(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, int ignore_index=-100,"
    " float? softcap=None, float logit_scale=1.0, float temperature=1.0, bool skip_ignored=False)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    varying="_token_logprobs",
    bundles=LINEAR_BUNDLES,
)
def token_logprobs(
    linear: Linear, target: Tensor, rule: Rule, ignore_index: int, skip_ignored: bool
) -> tuple[Tensor, ...]:
    check = Checks("token_logprobs")
    check_labelled_head(check, linear, target, rule)
    wants = Wants(entropy=True)
    return _Scored(check.op, linear, target, rule, ignore_index=ignore_index, skip=skip_ignored, wants=wants).usual()


def _refuse_stray_ids(ids: Tensor, vocabulary: int) -> Tensor:
    return refuse_strays(ids, vocabulary, IGNORED, f"token_scores: ids must hold classes in [0, {vocabulary}) or -1")


@inner("_checked_ids(Tensor ids, int vocabulary) -> Tensor", everywhere=_refuse_stray_ids)
def _checked_ids(ids: Tensor) -> Tensor:
    return ids.new_empty(ids.numel(), dtype=torch.int64)


def _logits_of(linear: Linear, head: Head, classes: Tensor) -> Tensor:
    """The logits of `classes` `[T, n]`, from their rows of the weight."""
    dtype, wide = head.x.dtype, sum_dtype(head.x.dtype)

    def gathered(table: Tensor) -> Tensor:
        # Rounded as the products' operands are, while the gradient keeps its precision.
        exact = F.embedding(classes, table).to(wide)
        rounded = exact.detach().to(dtype).to(wide)
        return exact if table.dtype == dtype else torch.where(exact.isinf(), exact, exact + (rounded - exact.detach()))

    logits = (head.x.to(wide).unsqueeze(1) * gathered(linear.weight)).sum(2)
    if linear.bias is not None:
        logits = logits + gathered(linear.bias.unsqueeze(1)).squeeze(2)
    return capped(logits if head.scale is None else logits * head.scale, head.cap)


def _logprobs_of(linear: Linear, scored: _Scored, ids: Tensor) -> Tensor:
    vocabulary, stats = int(linear.weight.shape[0]), scored.stats
    checks = devices.checks_values(ids.device)
    marked = (call("_checked_ids", ids, vocabulary) if checks else marked_labels(ids, vocabulary, IGNORED)).view(
        ids.shape
    )
    if scored.skip:
        marked = torch.where(scored.shaped(scored.marks.labels).unsqueeze(-1) == IGNORED, IGNORED, marked)
    classes = marked.clamp(min=0).view(scored.unsorted.x.shape[0], ids.shape[-1])
    lse, top, top_logprob = (scored.shaped(each).unsqueeze(-1) for each in (stats.lse, stats.argmax, stats.top_logprob))
    # Only for the top class can the subtraction cancel.
    found = torch.where(marked == top, top_logprob, _logits_of(linear, scored.unsorted, classes).view(ids.shape) - lse)
    return torch.where(marked == IGNORED, 0, found * torch.where(marked == STRAY, math.nan, 1))


@composite(
    "token_scores(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, int ignore_index=-100,"
    " Scalar? softcap=None, Scalar logit_scale=1.0, Scalar temperature=1.0, bool skip_ignored=False, Tensor? ids=None,"
    " bool mean_logit=False, bool sum_sq_probs=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    bundles=LINEAR_BUNDLES,
)
def token_scores(
    linear: Linear,
    target: Tensor,
    rule: Rule,
    ignore_index: int,
    skip_ignored: bool,
    ids: Tensor | None,
    mean_logit: bool,
    sum_sq_probs: bool,
) -> tuple[Tensor, ...]:
    """What is not asked for comes back empty."""
    check = Checks("token_scores")
    check_labelled_head(check, linear, target, rule)
    if ids is not None:
        check.tensor("ids", ids, INTEGERS)
        check.at_least("the rank of ids [..., n]", ids.ndim, 1)
        check.same_shape("ids", ids, "target with one more dimension", (*target.shape, ids.shape[-1]))
    wants = Wants(total=mean_logit, entropy=True, squares=sum_sq_probs)
    scored = _Scored(
        check.op, linear, target, rule, ignore_index=ignore_index, skip=skip_ignored, wants=wants, direct=ids is None
    )
    stats = scored.stats
    return (
        *scored.usual(),
        stats.lse.new_empty(0) if ids is None else _logprobs_of(linear, scored, ids),
        scored.shaped(stats.total / linear.weight.shape[0]) if mean_logit else stats.lse.new_empty(0),
        scored.shaped(stats.squares) if sum_sq_probs else stats.lse.new_empty(0),
    )
