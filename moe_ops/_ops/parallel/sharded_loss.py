"""The cross-entropy of a linear head whose vocabulary is spread over ranks."""

import math

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._values.head import FLOOR, Stats, Wants
from ..common.checks import Checks
from ..common.library import call, composite, inner
from ..head.labels import mark
from ..head.loss import Terms, check_labelled_head, check_loss_options
from ..head.operands import Linear, Rule
from .collectives import Peers, gather_for_all, sum_gradient

OP = "parallel.linear_cross_entropy"
# A shard's bounds travel beside its statistics, as floats, which hold whole numbers exactly up to here.
_MAX_VOCABULARY = 2**24


def _covers_once(bounds: Tensor, vocabulary: int) -> Tensor:
    """Whether the shards `[W, 2]`, which all lie inside the vocabulary, hold each class exactly once."""
    starts, ends = bounds.long().unbind(1)
    overlaps = torch.minimum(ends, ends.unsqueeze(1)) - torch.maximum(starts, starts.unsqueeze(1))
    return ((ends - starts).sum() == vocabulary) & (overlaps.clamp(min=0).sum() == vocabulary)


def _refuse_bad_shards(bounds: Tensor, vocabulary: int) -> None:
    if not _covers_once(bounds, vocabulary):
        shards = ", ".join(f"[{start}, {end})" for start, end in bounds.long().tolist())
        raise ValueError(
            f"moe_ops.{OP}: the ranks' shards must hold each of the {vocabulary} classes once, got {shards}; "
            "check vocab_start and vocab_size"
        )


@inner(
    "_covers_once(Tensor bounds, int vocabulary) -> Tensor", everywhere=_covers_once, check_values=_refuse_bad_shards
)
def _fake_covers_once(bounds: Tensor) -> Tensor:
    return bounds.new_empty((), dtype=torch.bool)


def _whole_logprob(labels: Tensor, bounds: Tensor, lse: Tensor, logprob: Tensor) -> Tensor:
    """From each rank's `[W, T]`: the label's share of its shard, times that shard's share of the whole.

    Both logarithms are at most 0, so nothing cancels, as the label's logit less the whole log-sum-exp would.
    """
    starts, ends = bounds.long().unsqueeze(2).unbind(1)
    owns = (labels >= starts) & (labels < ends)
    own = torch.where(owns, lse, 0).sum(0)
    # Leaving out the peak's own gradient is exact, since the result does not depend on it.
    peak = lse.detach().amax(0)
    others = torch.where(owns, 0, (lse - peak).exp()).sum(0)
    leads = own == peak
    ratio = others * torch.where(leads, peak - own, 0).exp()
    behind = torch.where(leads, 1, others + (own - peak).clamp(max=0).exp()).log() + (peak - own)
    return torch.where(labels >= 0, torch.where(owns, logprob, 0).sum(0) - torch.where(leads, ratio.log1p(), behind), 0)


@composite(
    "_sharded_loss(Tensor input, Tensor weight_shard, Tensor target, Tensor? bias_shard, Tensor? weight,"
    " int vocab_start, int vocab_size, str reduction, int ignore_index, float label_smoothing, float? softcap,"
    " float logit_scale, float z_loss, str group, int rank, int ranks) -> Tensor",
    varying="_varying_sharded_loss",
    bundles=dict(rule=Rule, peers=lambda group, rank, ranks: Peers(group, rank, ranks)),
)
def _sharded_loss(
    input: Tensor,
    weight_shard: Tensor,
    target: Tensor,
    bias_shard: Tensor | None,
    weight: Tensor | None,
    vocab_start: int,
    vocab_size: int,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    rule: Rule,
    z_loss: float,
    peers: Peers,
) -> Tensor:
    check = Checks(OP)
    check.tensor("input", input, None)
    check.tensor("weight_shard", weight_shard, None, "V, H")
    check.that(0 < vocab_size <= _MAX_VOCABULARY, lambda: f"vocab_size must be between 1 and 2**24, got {vocab_size}")
    classes = int(weight_shard.shape[0])
    vocab_end = vocab_start + classes
    check.that(
        vocab_start >= 0 and vocab_end <= vocab_size,
        lambda: f"the shard must lie within vocab_size = {vocab_size}, got classes [{vocab_start}, {vocab_end})",
    )
    if classes == 0:
        # A stand-in class keeps this rank in the autograd graph, and so in backward's collective.
        weight_shard = torch.cat([weight_shard, weight_shard.new_zeros(1, weight_shard.shape[1])])
        bias_shard = None if bias_shard is None else torch.cat([bias_shard, bias_shard.new_zeros(1)])
    linear = Linear(sum_gradient(input, peers), weight_shard, bias_shard)
    check_labelled_head(check, linear, target, rule)
    check_loss_options(check, vocab_size, weight, reduction, label_smoothing, z_loss)
    head, master = linear.head(rule)
    wide = sum_dtype(head.x.dtype)
    class_weight = None if weight is None else weight.to(wide)
    marks = mark(OP, target, vocab_size, ignore_index, wide, class_weight=class_weight, mean=reduction == "mean")

    smooths = bool(label_smoothing > 0) and classes > 0
    shard_weight = class_weight[vocab_start:vocab_end] if smooths and class_weight is not None else None
    head = head._replace(labels=marks.labels - vocab_start)
    stats = Stats(*call("_token_stats", *head, shard_weight, *Wants(total=smooths), master))
    lse = (stats.lse - math.inf if classes == 0 else stats.lse).clamp(min=FLOOR)
    ends = [lse.new_full((1,), bound) for bound in (vocab_start, vocab_end)]
    gathered = gather_for_all(torch.cat([*ends, lse, stats.logprob, stats.total]), peers)

    # Every rank adds the same numbers in the same order, so that all get the same bits.
    bounds = gathered[:, :2].detach()
    lse, logprob, total = gathered[:, 2:].unflatten(1, (3, marks.labels.shape[0])).unbind(1)
    marks = marks._replace(weights=torch.where(call("_covers_once", bounds, vocab_size), marks.weights, math.nan))
    terms = Terms(vocab_size, class_weight, label_smoothing, z_loss)
    losses = terms.losses(marks, _whole_logprob(marks.labels, bounds, lse, logprob), lse.logsumexp(0), total.sum(0))
    return losses.view(target.shape) if reduction == "none" else losses.sum() * marks.share.squeeze(0)
