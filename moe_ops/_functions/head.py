"""A linear head and its losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.arguments import refuse_tensors

__all__ = ["TokenStats", "linear_cross_entropy", "token_logprobs"]


class TokenStats(NamedTuple):
    """Statistics of each token's distribution, shaped like the target."""

    logprob: Tensor  # of the target; 0 where it is ignored
    lse: Tensor
    entropy: Tensor
    argmax: Tensor  # the lowest on a tie


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    low_memory: bool = False,
) -> Tensor:
    """The cross-entropy of a linear head over `input` `[..., H]`, without holding all of its logits.

    Logits are `(input @ linear_weight.T + linear_bias) * logit_scale`, then `softcap * tanh(logits / softcap)`.
    `weight` `[V]` weights the classes, and `z_loss * lse**2` is added to each counted token's loss. The mean over no
    counted token is 0. `low_memory` spends a fourth product to keep next to nothing for backward.
    """
    refuse_tensors(
        "linear_cross_entropy", label_smoothing=label_smoothing, softcap=softcap, logit_scale=logit_scale, z_loss=z_loss
    )
    return torch.ops.moe.linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        reduction,
        ignore_index,
        label_smoothing,
        softcap,
        logit_scale,
        z_loss,
        low_memory,
    )


def token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> TokenStats:
    """Each token's log-probability, log-sum-exp and entropy, all differentiable, and its argmax. No logits are kept."""
    refuse_tensors("token_logprobs", softcap=softcap, logit_scale=logit_scale)
    return TokenStats(
        *torch.ops.moe.token_logprobs(input, linear_weight, target, linear_bias, ignore_index, softcap, logit_scale)
    )
