"""The operands and results of a linear head."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The marks of a label that does not count, and of one outside the vocabulary.
IGNORED, STRAY = -1, -2
# Stands in for -inf where a logit is subtracted.
FLOOR = -1e30


class Head(NamedTuple):
    """Inputs `[T, H]` and a weight `[V, H]`, whose logits are `cap * tanh((x @ w.T + bias) * scale / cap)`.

    `scale`, `cap` and `count` hold one element, so that no kernel and no graph depends on their values. Rows from
    `count` on are not read: their statistics and gradients are zeros, and their rows of logits are unspecified.
    """

    x: Tensor
    w: Tensor
    bias: Tensor | None
    labels: Tensor | None
    scale: Tensor | None
    cap: Tensor | None
    count: Tensor | None  # type: ignore[assignment]

    def chunks(self, step: int) -> list[tuple[slice, "Head"]]:
        """Each run of `step` tokens, and the head of those alone."""
        tokens = self.x.shape[0]
        if tokens <= step:
            return [(slice(0, step), self)] if tokens else []
        parts = [slice(start, start + step) for start in range(0, tokens, step)]
        labels = [None] * len(parts) if self.labels is None else self.labels.split(step)
        counts: Sequence[Tensor | None] = [None] * len(parts)
        if self.count is not None:
            starts = torch.arange(0, tokens, step, dtype=self.count.dtype, device=self.count.device)
            # Four to a row keeps every count aligned, so that all chunks share their kernels.
            counts = (self.count.expand(4) - starts.unsqueeze(1)).clamp_(0, step)[:, :1].unbind()
        pieces = zip(parts, self.x.split(step), labels, counts, strict=True)
        return [(rows, self._replace(x=x, labels=own, count=count)) for rows, x, own, count in pieces]


class Wants(NamedTuple):
    """Which dearer statistics to compute. `entropy` brings `top_logprob` and `argmax`, and `squares` needs it."""

    total: bool = False
    entropy: bool = False
    squares: bool = False


class Stats(NamedTuple):
    """One number for each token. What is not wanted is 0, and so is the `logprob` of a label outside the vocabulary."""

    logprob: Tensor
    lse: Tensor
    entropy: Tensor
    top_logprob: Tensor
    total: Tensor  # of the logits, each times its class weight
    squares: Tensor  # the sum of the squared probabilities
    argmax: Tensor


class Pulls(NamedTuple):
    """A token's logits have the gradient `p * (spread - d_entropy * log p) + d_total * class_weight`.

    Where `p` may be near 1 the first term would cancel, so `at_label` and `at_top` replace it in those columns.
    """

    lse: Tensor
    spread: Tensor
    at_label: Tensor
    d_entropy: Tensor | None
    d_total: Tensor | None
    top: Tensor | None
    at_top: Tensor | None


class Weighting(NamedTuple):
    """A token adds `share * (token_weight * -logprob + z_loss * lse**2)` to the loss. `None` is 1, or no z-loss."""

    token_weight: Tensor
    share: Tensor | None
    z_loss: Tensor | None


class Marks(NamedTuple):
    """The labels as rows. The maps and `count` are filled only if the counted tokens were put first."""

    labels: Tensor  # int64, with `IGNORED` and `STRAY`
    weights: Tensor  # 0 if ignored, and NaN if stray, so that it cannot give a plausible loss
    share: Tensor  # what turns a sum into the reduction
    token_of_row: Tensor
    row_of_token: Tensor
    count: Tensor  # type: ignore[assignment]
