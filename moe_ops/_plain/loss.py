"""Statistics and gradients of logits, a few rows at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._values.head import FLOOR, IGNORED, STRAY, Head, Marks, Pulls, Stats, Wants, Weighting
from . import widened
from .matmul import as_operand, wide_product

_CHUNK_ELEMENTS = 1 << 24


def marked_labels(target: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    labels = target.flatten().long()
    inside = (labels >= 0) & (labels < vocabulary)
    return torch.where(labels == ignore_index, IGNORED, torch.where(inside, labels, STRAY))


def mark_tokens(
    target: Tensor,
    class_weight: Tensor | None,
    vocabulary: int,
    ignore_index: int,
    mean: bool,
    compact: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    labels = marked_labels(target, vocabulary, ignore_index)
    counted = labels != IGNORED
    order, inverse = labels.new_empty(0), labels.new_empty(0)
    if compact:
        inverse = torch.where(counted, counted.cumsum(0) - 1, len(labels) - (~counted).cumsum(0))
        order = inverse.argsort()
        labels = labels[order]
    valid = labels >= 0
    weights = valid.to(dtype) if class_weight is None else torch.where(valid, class_weight[labels.clamp(min=0)], 0)
    weights = torch.where(labels == STRAY, math.nan, weights)
    total = weights.sum(0, keepdim=True)
    share = 1 / torch.where(total == 0, 1, total) if mean else torch.ones_like(total)
    return tuple(Marks(labels, weights, share, order, inverse, counted.sum(0, keepdim=True, dtype=torch.int32)))


def live_rows(count: Tensor | None, rows: int) -> int:
    return rows if count is None else min(max(int(count), 0), rows)


def uncapped_logits(head: Head) -> Iterator[tuple[slice, Tensor]]:
    weight, end = as_operand(head.w), live_rows(head.count, head.x.shape[0])
    step = max(1, _CHUNK_ELEMENTS // head.w.shape[0])
    for start in range(0, end, step):
        rows = slice(start, min(start + step, end))
        logits = wide_product(head.x[rows], weight.T)
        if head.bias is not None:
            logits += head.bias.to(head.x.dtype)
        yield rows, logits if head.scale is None else logits * head.scale


def capped(logits: Tensor, cap: Tensor | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def through_cap(grad: Tensor, uncapped: Tensor, cap: Tensor | None) -> Tensor:
    return grad if cap is None else grad * torch.cosh(uncapped / cap).pow(-2)


def log_softmax(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Also the log-sum-exp and the argmax, as columns. The top class stays out of the sum, where it would round it."""
    peak, top = logits.max(1, keepdim=True)
    gaps = logits - peak.clamp(min=FLOOR)
    log_mass = gaps.exp().scatter_(1, top, 0).sum(1, keepdim=True).log1p()
    return gaps - log_mass, peak + log_mass, top


def entropy_of(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp(min=FLOOR)).sum(1)


def _is_class(ids: Tensor | None, rows: slice, like: Tensor) -> Tensor:
    assert ids is not None
    return torch.arange(like.shape[1], device=like.device) == ids[rows, None]


def token_stats(head: Head, class_weight: Tensor | None, wants: Wants) -> tuple[Tensor, ...]:
    x = head.x
    zeros = {name: widened(x.new_zeros(x.shape[0])) for name in Stats._fields}
    stats = Stats(**zeros)._replace(argmax=x.new_zeros(x.shape[0], dtype=torch.int64))
    for rows, uncapped in uncapped_logits(head):
        logits = capped(uncapped, head.cap)
        log_probs, lse, top = log_softmax(logits)
        stats.lse[rows] = lse.squeeze(1)
        stats.logprob[rows] = torch.where(_is_class(head.labels, rows, logits), log_probs, 0).sum(1)
        if wants.total:
            stats.total[rows] = logits.sum(1) if class_weight is None else logits @ class_weight
        if wants.entropy:
            stats.entropy[rows], stats.argmax[rows] = entropy_of(log_probs), top.squeeze(1)
            stats.top_logprob[rows] = log_probs.gather(1, top).squeeze(1)
        if wants.squares:
            stats.squares[rows] = (2 * log_probs).exp().sum(1)
    return tuple(stats)


def stats_grad(head: Head, class_weight: Tensor | None, pulls: Pulls) -> Tensor:
    out = head.x.new_zeros(head.x.shape[0], head.w.shape[0])
    for rows, uncapped in uncapped_logits(head):
        log_probs = capped(uncapped, head.cap) - pulls.lse[rows, None]
        pull = pulls.spread[rows, None]
        if pulls.d_entropy is not None:
            pull = pull - pulls.d_entropy[rows, None] * log_probs.clamp(min=-1e4)
        grad = log_probs.exp() * pull
        if pulls.at_top is not None:
            grad = torch.where(_is_class(pulls.top, rows, grad), pulls.at_top[rows, None], grad)
        grad = torch.where(_is_class(head.labels, rows, grad), pulls.at_label[rows, None], grad)
        if pulls.d_total is not None:
            grad += pulls.d_total[rows, None] * (1 if class_weight is None else class_weight)
        out[rows] = through_cap(grad, uncapped, head.cap)
    return out


def loss_exps(head: Head, weighting: Weighting, width: int) -> tuple[Tensor, Tensor, Tensor]:
    token_weight, share, z_loss = weighting
    losses, out = token_weight.new_zeros(head.x.shape[0]), head.x.new_zeros(head.x.shape[0], width)
    for rows, uncapped in uncapped_logits(head):
        log_probs, lse, _ = log_softmax(capped(uncapped, head.cap))
        weight, is_label = token_weight[rows, None], _is_class(head.labels, rows, log_probs)
        loss = -weight * torch.where(is_label, log_probs, 0).sum(1, keepdim=True)
        grad = weight * torch.where(is_label, log_probs.expm1(), log_probs.exp())
        if z_loss is not None:
            lse = torch.where(is_label.any(1, keepdim=True), lse, 0)
            loss, grad = loss + z_loss * lse.square(), grad + 2 * z_loss * lse * log_probs.exp()
        losses[rows], out[rows, : head.w.shape[0]] = loss.squeeze(1), through_cap(grad, uncapped, head.cap)
    factors = torch.ones_like(losses) if head.scale is None else head.scale.repeat(len(losses))
    return (losses, out, factors) if share is None else (losses * share, out, factors * share)


def stats_and_exps(head: Head, wants: Wants, width: int) -> tuple[Tensor, ...]:
    assert head.labels is not None
    stats = Stats(*token_stats(head, None, wants))
    _, exps, factors = loss_exps(head, Weighting(-(head.labels >= 0).to(stats.lse.dtype), None, None), width)
    return *stats, exps, factors


def counted_direction(head: Head, wants: Wants, width: int) -> tuple[Tensor, ...]:
    *stats, exps, factors = stats_and_exps(head, wants, width)
    unscaled = wide_product(exps[:, : head.w.shape[0]], head.w)
    return *stats, scale_rows(unscaled, factors, head.x.dtype)


def scale_rows(matrix: Tensor, factors: Tensor | None, dtype: torch.dtype, gain: Tensor | None = None) -> Tensor:
    if gain is not None:
        factors = gain.reshape(1) if factors is None else factors * gain
    assert factors is not None
    return (matrix * factors.unsqueeze(1)).to(dtype).contiguous()


def add_counted_product(total: Tensor, a: Tensor, b: Tensor, count: Tensor, first: bool) -> None:
    rows = live_rows(count, a.shape[0])
    if first:
        total.zero_()
    total[:rows] += wide_product(a[:rows], b)
