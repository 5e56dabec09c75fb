"""The head's statistics as format version 1 holds them."""

import torch
from torch import Tensor

from .._ops.common.library import composite, ops
from .._ops.head.operands import Rule
from .._values.head import Stats, Wants


@composite(
    "_logit_stats(Tensor x, Tensor w, Tensor? bias, Tensor labels, float softcap, float scale, Tensor? class_weight,"
    " bool want_total, bool want_entropy, Tensor? master) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def _logit_stats(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softcap: float,
    scale: float,
    class_weight: Tensor | None,
    want_total: bool,
    want_entropy: bool,
    master: Tensor | None,
) -> tuple[Tensor, ...]:
    """A `softcap` of 0 means none. The second result is the label's logit."""
    head = Rule(softcap or None, scale).head(x, w, bias)._replace(labels=labels)
    stats = Stats(*ops._token_stats(*head, class_weight, *Wants(want_total, want_entropy), master))
    picked = torch.where((labels >= 0) & (labels < w.shape[0]), stats.logprob + stats.lse, 0)
    return stats.lse, picked, stats.total, stats.entropy, stats.argmax
