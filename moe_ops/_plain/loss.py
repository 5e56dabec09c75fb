"""Statistics and gradients of logits, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._formats.operands import Head, Upstream
from . import widened

_CHUNK_ELEMENTS = 1 << 24


def _logits(head: Head) -> Iterator[tuple[slice, Tensor]]:
    x, w, bias, _, softcap, scale = head
    weight = widened(w)
    step = max(1, _CHUNK_ELEMENTS // w.shape[0])
    for start in range(0, x.shape[0], step):
        rows = slice(start, start + step)
        logits = widened(x[rows]) @ weight.T
        if bias is not None:
            logits += bias.to(x.dtype)
        logits *= scale
        yield rows, softcap * torch.tanh(logits / softcap) if softcap else logits


def _label_places(labels: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """A column index for each label, and whether the label is in the vocabulary."""
    return labels.clamp(0, vocabulary - 1).unsqueeze(1), (labels >= 0) & (labels < vocabulary)


def _picked(logits: Tensor, labels: Tensor) -> Tensor:
    places, inside = _label_places(labels, logits.shape[1])
    return torch.where(inside, logits.gather(1, places).squeeze(1), 0)


def _finish(grad: Tensor, logits: Tensor, labels: Tensor, d_picked: Tensor, softcap: float) -> Tensor:
    """Add the labels' term to the gradient of the logits, and take it back through the softcap."""
    places, inside = _label_places(labels, logits.shape[1])
    grad.scatter_add_(1, places, torch.where(inside, d_picked, 0).unsqueeze(1))
    return grad * (1 - (logits / softcap).square()) if softcap else grad


def logit_stats(head: Head, class_weight: Tensor | None, want_total: bool, want_entropy: bool) -> tuple[Tensor, ...]:
    x, labels = head.x, head.labels
    lse, picked, total, entropy = (widened(x.new_zeros(x.shape[0])) for _ in range(4))
    argmax = x.new_zeros(x.shape[0], dtype=torch.int64)
    for rows, logits in _logits(head):
        lse[rows], picked[rows] = logits.logsumexp(1), _picked(logits, labels[rows])
        if want_total:
            total[rows] = logits.sum(1) if class_weight is None else logits @ class_weight
        if want_entropy:
            entropy[rows], argmax[rows] = torch.special.entr(logits.softmax(1)).sum(1), logits.argmax(1)
    return lse, picked, total, entropy, argmax


def logit_grad(head: Head, class_weight: Tensor | None, upstream: Upstream) -> Tensor:
    x, w, _, labels, softcap, _ = head
    lse, d_lse, d_picked, d_total, d_entropy = upstream
    out = x.new_empty(x.shape[0], w.shape[0])
    for rows, logits in _logits(head):
        probs = (logits - lse[rows, None]).exp()
        grad = probs * d_lse[rows, None]
        if d_entropy is not None:
            grad += torch.special.entr(probs) * d_entropy[rows, None]
        if d_total is not None:
            grad += d_total[rows, None] * (1 if class_weight is None else class_weight)
        out[rows] = _finish(grad, logits, labels[rows], d_picked[rows], softcap)
    return out


def logit_exps(head: Head, token_weight: Tensor, z_loss: float, width: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w, _, labels, softcap, scale = head
    losses, out = torch.empty_like(token_weight), x.new_zeros(x.shape[0], width)
    for rows, logits in _logits(head):
        weight = token_weight[rows]
        lse = torch.where(labels[rows] >= 0, logits.logsumexp(1), 0)
        losses[rows] = weight * (lse - _picked(logits, labels[rows])) + z_loss * lse.square()
        grad = logits.softmax(1) * (weight + 2 * z_loss * lse).unsqueeze(1)
        out[rows, : w.shape[0]] = _finish(grad, logits, labels[rows], -weight, softcap)
    return losses, out, torch.full_like(losses, scale)


def scale_rows(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    return (matrix * factors.unsqueeze(1)).to(dtype).contiguous()
