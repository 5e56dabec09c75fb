"""The cross-entropy of a linear head whose vocabulary is spread over ranks."""

import math

import torch
from torch import Tensor

from .._runtime.dtypes import sum_dtype
from .checks import Checks
from .collectives import Peers, gather_for_all, sum_gradient
from .library import composite, inner, ops
from .loss import check_loss_options, checked_head, flat_labels, reduce_sum, token_losses, token_weights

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


@composite(
    "_sharded_loss(Tensor input, Tensor weight_shard, Tensor target, Tensor? bias_shard, Tensor? weight,"
    " int vocab_start, int vocab_size, str reduction, int ignore_index, float label_smoothing, float? softcap,"
    " float logit_scale, float z_loss, str group, int rank, int ranks) -> Tensor"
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
    softcap: float | None,
    logit_scale: float,
    z_loss: float,
    group: str,
    rank: int,
    ranks: int,
) -> Tensor:
    check, peers = Checks(OP), Peers(group, rank, ranks)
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
    head = checked_head(check, sum_gradient(input, peers), weight_shard, target, bias_shard, softcap, logit_scale)
    check_loss_options(check, vocab_size, weight, reduction, label_smoothing, z_loss)
    wide = sum_dtype(head.x.dtype)
    class_weight = None if weight is None else weight.to(wide)
    labels = flat_labels(OP, target, vocab_size, ignore_index)

    smooths = label_smoothing > 0 and classes > 0
    shard_weight = class_weight[vocab_start:vocab_end] if smooths and class_weight is not None else None
    lse, picked, total = head.stats(labels - vocab_start, shard_weight, total=smooths)[:3]
    if classes == 0:
        lse = lse - math.inf
    bounds = [lse.new_full((1,), bound) for bound in (vocab_start, vocab_end)]
    gathered = gather_for_all(torch.cat([*bounds, lse, picked, total]), peers)

    # Every rank adds the same numbers in the same order, so that all get the same bits.
    lse, picked, total = gathered[:, 2:].unflatten(1, (3, labels.shape[0])).unbind(1)
    stats = lse.logsumexp(0), picked.sum(0), total.sum(0)
    weights = token_weights(labels, class_weight, wide)
    weights = torch.where(ops._covers_once(gathered[:, :2].detach(), vocab_size), weights, math.nan)
    losses = token_losses(stats, labels, weights, class_weight, vocab_size, label_smoothing, z_loss)
    return losses.view(target.shape) if reduction == "none" else reduce_sum(losses.sum(), weights, reduction)
