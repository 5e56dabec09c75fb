"""A router's arithmetic, in forms that keep their relative precision where scores underflow or saturate.

Autograd can differentiate all of it, which gives `nn.Router` the derivatives that the kernels lack.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._values.routing import Rule
from . import widened


def _finite(logits: Tensor) -> Tensor:
    """Infinities become the largest numbers, so that a row of -inf is a tie."""
    return widened(logits).contiguous().nan_to_num(math.nan)


def _logs_and_slopes(logits: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """The scores' logarithms, up to a constant in each row for a softmax, and their derivatives."""
    if score == "softmax":
        return logits, torch.ones_like(logits)
    if score == "sigmoid":
        return F.logsigmoid(logits), (-logits).sigmoid()
    below = logits < 0
    tail = torch.where(below, logits, -logits).exp()
    # Below zero, the softplus is taken over `exp(logits)`, which may underflow.
    vanishes = 1 + tail == 1
    ratio = torch.where(vanishes, 1, tail.log1p() / torch.where(vanishes, 1, tail))
    softplus = torch.where(below, ratio, logits + tail.log1p())
    return (torch.where(below, logits, 0) + softplus.log()) / 2, 0.5 / (1 + tail) / softplus


def _logsumexp(logits: Tensor) -> Tensor:
    largest, place = logits.max(1, keepdim=True)
    return largest + (logits - largest).exp().scatter(1, place, 0).sum(1, keepdim=True).log1p()


def _through_softmax(logs: Tensor, upstream: Tensor) -> Tensor:
    """Taking `upstream` relative to the likeliest expert's avoids the `1 - p` of the usual formula."""
    shares, centred = logs.softmax(1), upstream - upstream.gather(1, logs.argmax(1, keepdim=True))
    return shares * (centred - (shares * centred).sum(1, keepdim=True))


def _merits(logits: Tensor, score: str, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Score plus bias, as a coarse term and a fine one that their sum might absorb."""
    logits = logits if logits.device.type == "mps" else logits.double()
    if score == "sigmoid":
        high, tail = logits > 0, (-logits.abs()).sigmoid()
        coarse, fine = high.to(logits.dtype), torch.where(high, -tail, tail)
    else:
        coarse = torch.zeros_like(logits)
        fine = logits.softmax(1) if score == "softmax" else _logs_and_slopes(logits, score)[0].exp()
    return coarse if bias is None else coarse + bias, fine


def _ranking(keys: Tensor, tie_breakers: Tensor | None = None) -> Tensor:
    """Each row's columns, from the largest key down. NaN counts as infinity."""
    keys = torch.where(keys.isnan(), math.inf, keys)
    if tie_breakers is None:
        return keys.argsort(dim=1, descending=True, stable=True)
    order = _ranking(tie_breakers)
    return order.gather(1, _ranking(keys.gather(1, order)))


def _choose(logits: Tensor, bias: Tensor | None, rule: Rule) -> Tensor:
    """Each token's experts, the best first. Logits order the experts whose scores round to the same number."""
    grouped = rule.top_groups < rule.num_groups
    if bias is None and not grouped:
        return _ranking(logits)[:, : rule.k]
    coarse, fine = _merits(logits, rule.score, bias)
    order = _ranking(logits) if bias is None else _ranking(coarse + fine, logits)
    if not grouped:
        return order[:, : rule.k]
    shape = (rule.num_groups, logits.shape[1] // rule.num_groups)
    best = order.argsort(1).unflatten(1, shape).topk(min(2, shape[1]), largest=False).indices
    coarse, fine = (term.unflatten(1, shape).gather(2, best).sum(2) for term in (coarse, fine))
    total = coarse + fine
    kept = _ranking(total, fine - (total - coarse))[:, : rule.top_groups]
    barred = torch.ones_like(total, dtype=torch.uint8).scatter(1, kept, 0).gather(1, order // shape[1])
    return order.gather(1, barred.argsort(dim=1, stable=True)[:, : rule.k])


def top_k(
    logits: Tensor, selection_bias: Tensor | None, rule: Rule, dtype: torch.dtype, expert_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits = _finite(logits)
    ids = _choose(logits.detach(), selection_bias, rule)
    if expert_ids is not None:
        given = expert_ids.long()
        ids = torch.where(((given >= 0) & (given < logits.shape[1])).all(1, keepdim=True), given, ids)
    ids = ids.clone(memory_format=torch.contiguous_format)
    if rule.score == "softmax" and not rule.renormalize:
        probs = logits.softmax(1).gather(1, ids)
    else:
        logs = _logs_and_slopes(logits.gather(1, ids), rule.score)[0]
        probs = logs.softmax(1) if rule.renormalize else logs.exp()
    return ids, (probs * rule.scale).to(dtype)


def tallied_top_k(
    logits: Tensor, selection_bias: Tensor | None, mask: Tensor | None, rule: Rule, expert_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    logits = _finite(logits)
    ids, probs = top_k(logits, selection_bias, rule, logits.dtype, expert_ids)
    if mask is not None:
        ids, probs = torch.where(mask[:, None], ids, -1), torch.where(mask[:, None], probs, 0)
    routed, slots = ids[:, :1] >= 0, ids.flatten() + 1
    counts = slots.new_zeros(logits.shape[1] + 1).index_add(0, slots, torch.ones_like(slots))[1:].int()
    tokens, loss = routed.sum().clamp(min=1), logits.new_zeros(())
    if rule.balance_loss:
        load = torch.where(routed, _logs_and_slopes(logits, rule.score)[0].softmax(1) * counts, 0).sum()
        loss = loss + load / tokens * (rule.balance_loss * len(counts) / rule.k)
    if rule.z_loss:
        loss = loss + rule.z_loss * torch.where(routed, _logsumexp(logits).square(), 0).sum()
    return ids, probs, loss / tokens, counts


def top_k_backward(
    logits: Tensor, ids: Tensor, d_probs: Tensor | None, d_loss: Tensor | None, counts: Tensor | None, rule: Rule
) -> Tensor:
    dtype, logits = logits.dtype, _finite(logits)
    logs, slopes = _logs_and_slopes(logits, rule.score)
    routed, ids, zeros = ids[:, :1] >= 0, ids.clamp(min=0), torch.zeros_like(logits)
    grad = zeros
    if d_probs is not None:
        upstream, chosen = d_probs.to(logits.dtype), logs.gather(1, ids)
        if rule.renormalize:
            grad = zeros.scatter_add(1, ids, _through_softmax(chosen, upstream))
        elif rule.score == "softmax":
            grad = _through_softmax(logs, zeros.scatter_add(1, ids, upstream))
        else:
            grad = zeros.scatter_add(1, ids, upstream * chosen.exp())
        grad = grad * slopes * rule.scale
    if d_loss is not None and counts is not None:
        tokens = routed.sum().clamp(min=1)
        if rule.balance_loss:
            factor = d_loss / tokens * (rule.balance_loss * len(counts) / rule.k) / tokens
            grad = grad + factor * slopes * _through_softmax(logs, counts.to(logs.dtype).expand_as(logs))
        if rule.z_loss:
            grad = grad + d_loss / tokens * 2 * rule.z_loss * _logsumexp(logits) * logits.softmax(1)
    return torch.where(routed, grad, 0).to(dtype)


def route_tokens(
    tokens: Tensor,
    weight: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    rule: Rule,
    expert_ids: Tensor | None,
) -> tuple[Tensor, ...]:
    logits = tokens.float() @ weight.float().T
    return *tallied_top_k(logits, selection_bias, mask, rule, expert_ids), logits


def route_tokens_backward(
    logits: Tensor,
    ids: Tensor,
    d_probs: Tensor | None,
    d_loss: Tensor | None,
    counts: Tensor | None,
    tokens: Tensor | None,
    weight: Tensor | None,
    token_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    rule: Rule,
    d_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    grad = top_k_backward(logits, ids, d_probs, d_loss, counts, rule)
    grad = grad if d_logits is None else grad + d_logits
    return (
        (grad.new_empty(0) if weight is None else grad @ weight.float()).to(token_dtype),
        (grad.new_empty(0) if tokens is None else grad.T @ tokens.float()).to(weight_dtype),
    )
