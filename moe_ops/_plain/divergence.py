"""The divergence between two heads' distributions, and its gradient for the student's logits."""

import torch
from torch import Tensor

from .._values.head import FLOOR, Head
from . import widened
from .loss import capped, entropy_of, log_softmax, through_cap, uncapped_logits


def _difference(p: Tensor, q: Tensor, ratio: Tensor) -> Tensor:
    """`q - p`, where `ratio` is `log(q / p)`."""
    return torch.where(ratio > 0, -q, p) * (-ratio.abs()).expm1()


def _kl(p: Tensor, q: Tensor, ratio: Tensor) -> Tensor:
    """KL(p || q) as the sum of `q - p - p * ratio`, whose terms are all positive."""
    series = p * ratio.square() * (1 / 2 + ratio * (1 / 6 + ratio * (1 / 24 + ratio / 120)))
    small = ratio.abs() < (1e-3 if p.dtype == torch.float64 else 0.05)
    return torch.where(small, series, _difference(p, q, ratio) - p * ratio).sum(1)


def _centred(q: Tensor, values: Tensor, top: Tensor) -> Tensor:
    """`q * (values - their mean under q)`. Measuring from the top class keeps a confident row from cancelling."""
    values = values - values.gather(1, top)
    return q * (values - (q * values).sum(1, keepdim=True))


def _of_rows(student: Tensor, teacher: Tensor, mix: Tensor | None, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    log_q, _, top = log_softmax(student)
    log_q, log_p = log_q.clamp(min=FLOOR), log_softmax(teacher)[0].clamp(min=FLOOR)
    p, q, ratio = log_p.exp(), log_q.exp(), log_q - log_p
    if kind == "forward":
        return _kl(p, q, ratio), entropy_of(log_q), _difference(p, q, ratio)
    if kind == "reverse":
        return _kl(q, p, -ratio), entropy_of(log_q), _centred(q, ratio, top)
    assert mix is not None
    beta, rest = mix
    # The mixture over the likelier side, whose own part in it is `major`.
    major, minor = torch.where(ratio > 0, rest, beta), torch.where(ratio > 0, beta, rest)
    drop = minor * (-ratio.abs()).expm1()
    over_likelier = torch.where(drop > -0.5, drop.log1p(), (major + minor * (-ratio.abs()).exp()).log())
    over_p, over_q = over_likelier + ratio.clamp(min=0), over_likelier - ratio.clamp(max=0)
    m = beta * p + rest * q
    return beta * _kl(p, m, over_p) + rest * _kl(q, m, over_q), entropy_of(log_q), rest * _centred(q, -over_q, top)


def divergence_rows(
    head: Head, teacher: Head, mix: Tensor | None, kind: str, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    x = head.x
    losses, entropy = (widened(x.new_zeros(x.shape[0])) for _ in range(2))
    out = x.new_zeros(x.shape[0], width)
    for (rows, ours), (_, theirs) in zip(uncapped_logits(head), uncapped_logits(teacher), strict=True):
        losses[rows], entropy[rows], grad = _of_rows(capped(ours, head.cap), capped(theirs, teacher.cap), mix, kind)
        if width:
            out[rows, : head.w.shape[0]] = through_cap(grad, ours, head.cap)
    return losses, entropy, out
