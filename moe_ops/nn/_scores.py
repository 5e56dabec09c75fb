"""A router's arithmetic, in forms that keep their relative precision where scores underflow or saturate."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def _below_largest(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest value, a mask of its place, and the row's distances from it."""
    place = values.argmax(1, keepdim=True)
    largest, is_largest = values.gather(1, place), place == torch.arange(values.shape[1], device=values.device)
    return largest, is_largest, values - largest


def softmax(values: Tensor) -> Tensor:
    """The largest value's gradient is minus the sum of the others', where the usual formula has `1 - p` in it."""
    _, is_largest, distances = _below_largest(values)
    return torch.where(is_largest, 0, distances).softmax(1)


def logsumexp(values: Tensor) -> Tensor:
    largest, is_largest, distances = _below_largest(values)
    return largest.squeeze(1) + torch.where(is_largest, 0, distances.exp()).sum(1).log1p()


def expectation(log_scores: Tensor, values: Tensor) -> Tensor:
    """Each row's mean of `values` `[E]` under its normalised scores.

    Values are taken relative to the likeliest expert's, so that equal ones cancel exactly in the gradient.
    """
    likeliest = values[log_scores.argmax(1)]
    return likeliest + (softmax(log_scores) * (values - likeliest.unsqueeze(1))).sum(1)


def log_scores(logits: Tensor, score: str) -> Tensor:
    """The scores' logarithms, up to a constant in each row."""
    return logits if score == "softmax" else F.logsigmoid(logits)


def _merits(logits: Tensor, score: str, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Score plus bias, as a coarse term and a fine one that their sum might absorb."""
    logits = logits if logits.device.type == "mps" else logits.double()
    if score == "softmax":
        coarse, fine = torch.zeros_like(logits), logits.softmax(1)
    else:
        high, tail = logits > 0, (-logits.abs()).sigmoid()
        coarse, fine = high.to(logits.dtype), torch.where(high, -tail, tail)
    return coarse if bias is None else coarse + bias, fine


def _ranking(keys: Tensor, tie_breakers: Tensor) -> Tensor:
    """Each row's columns, from the largest key down."""
    order = tie_breakers.argsort(dim=1, descending=True, stable=True)
    return order.gather(1, keys.gather(1, order).argsort(dim=1, descending=True, stable=True))


def choose(logits: Tensor, k: int, score: str, bias: Tensor | None, num_groups: int, top_groups: int) -> Tensor:
    """Each token's `k` experts, the best first. Logits order the experts whose scores round to the same number."""
    if bias is None and top_groups == num_groups:
        return logits.topk(k).indices
    coarse, fine = _merits(logits, score, bias)
    priorities = logits
    if bias is not None:
        order = _ranking(coarse + fine, logits)
        if top_groups == num_groups:
            return order[:, :k].contiguous()
        places = torch.arange(logits.shape[1], device=logits.device, dtype=logits.dtype)
        priorities = torch.empty_like(logits).scatter(1, order, -places.expand_as(logits))

    shape = (num_groups, logits.shape[1] // num_groups)
    groups = priorities.unflatten(1, shape)
    best = groups.topk(min(2, shape[1])).indices
    coarse, fine = (term.unflatten(1, shape).gather(2, best).sum(2) for term in (coarse, fine))
    total = coarse + fine
    chosen = _ranking(total, fine - (total - coarse))[:, :top_groups]
    barred = torch.ones_like(total, dtype=torch.bool).scatter(1, chosen, False)
    return groups.masked_fill(barred.unsqueeze(2), -math.inf).flatten(1).topk(k).indices
