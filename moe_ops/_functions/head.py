"""A linear head and its losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.common.arguments import any_symbolic, refuse_tensors
from .._ops.head.operands import Linear, Rule
from .._ops.head.small_loss import loss_at_once
from .._runtime import invariance

__all__ = ["TokenScores", "TokenStats", "linear_cross_entropy", "linear_divergence", "token_logprobs", "token_scores"]


class TokenStats(NamedTuple):
    """Statistics of each token's distribution, shaped like the target."""

    logprob: Tensor  # of the target; 0 where it is ignored
    lse: Tensor
    entropy: Tensor
    argmax: Tensor  # the lowest on a tie


class TokenScores(NamedTuple):
    """`TokenStats`, and three more that are `None` unless they are asked for."""

    logprob: Tensor
    lse: Tensor
    entropy: Tensor
    argmax: Tensor
    id_logprobs: Tensor | None  # shaped like `ids`; 0 where an id is -1
    mean_logit: Tensor | None
    sum_sq_probs: Tensor | None  # has no gradient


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
    skip_ignored: bool = False,
) -> Tensor:
    """The cross-entropy of a linear head over `input` `[..., H]`, without holding all of its logits.

    Logits are `(input @ linear_weight.T + linear_bias) * logit_scale`, then `softcap * tanh(logits / softcap)`.
    `weight` `[V]` weights the classes, and `z_loss * lse**2` is added to each counted token's loss. The mean over no
    counted token is 0. `low_memory` spends a fourth product to keep next to nothing for backward. `skip_ignored`
    spends no product on ignored tokens, and a little more on the others.
    """
    may_be_small = weight is None and low_memory is False and not torch.compiler.is_compiling()
    if may_be_small and isinstance(label_smoothing, (int, float)) and label_smoothing == 0:
        linear, rule = Linear(input, linear_weight, linear_bias), Rule(softcap, logit_scale)
        if (loss := loss_at_once(linear, target, reduction, ignore_index, rule, z_loss, skip_ignored)) is not None:
            return loss
    refuse_tensors(
        "linear_cross_entropy", label_smoothing=label_smoothing, softcap=softcap, logit_scale=logit_scale, z_loss=z_loss
    )
    may_vary = any_symbolic(label_smoothing, softcap, logit_scale, z_loss)
    op = torch.ops.moe._linear_cross_entropy if may_vary else torch.ops.moe.linear_cross_entropy
    return op(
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
        skip_ignored,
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
    temperature: float = 1.0,
    skip_ignored: bool = False,
) -> TokenStats:
    """Each token's log-probability, log-sum-exp and entropy, all differentiable, and its argmax. No logits are kept.

    `temperature` divides the logits after the soft cap. With `skip_ignored`, an ignored token costs no product, and
    all of its statistics are 0.
    """
    invariance.is_on()  # for Dynamo's guard
    refuse_tensors("token_logprobs", softcap=softcap, logit_scale=logit_scale, temperature=temperature)
    may_vary = any_symbolic(softcap, logit_scale, temperature)
    op = torch.ops.moe._token_logprobs if may_vary else torch.ops.moe.token_logprobs
    return TokenStats(
        *op(input, linear_weight, target, linear_bias, ignore_index, softcap, logit_scale, temperature, skip_ignored)
    )


def token_scores(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    temperature: float = 1.0,
    skip_ignored: bool = False,
    ids: Tensor | None = None,
    mean_logit: bool = False,
    sum_sq_probs: bool = False,
) -> TokenScores:
    """`token_logprobs`, with the log-probabilities of `ids` `[..., n]`, the mean logit and the sum of `p**2`."""
    invariance.is_on()  # for Dynamo's guard
    refuse_tensors("token_scores", softcap=softcap, logit_scale=logit_scale, temperature=temperature)
    logprob, lse, entropy, argmax, of_ids, mean, squares = torch.ops.moe.token_scores(
        input, linear_weight, target, linear_bias, ignore_index, softcap, logit_scale, temperature, skip_ignored,
        ids, mean_logit, sum_sq_probs,
    )  # fmt: skip
    return TokenScores(
        logprob=logprob,
        lse=lse,
        entropy=entropy,
        argmax=argmax,
        id_logprobs=None if ids is None else of_ids,
        mean_logit=mean if mean_logit else None,
        sum_sq_probs=squares if sum_sq_probs else None,
    )


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    linear_bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
) -> Tensor:
    """The divergence of a student's linear head from a teacher's, holding only a chunk of their logits.

    `beta` 0 is KL(teacher || student) and 1 is KL(student || teacher). Between them it is
    `beta * KL(teacher || m) + (1 - beta) * KL(student || m)`, with `m = beta * teacher + (1 - beta) * student`.
    The teacher gets no gradient. Tokens where `mask` is false cost no product, and do not count in the mean.
    """
    refuse_tensors(
        "linear_divergence", beta=beta, temperature=temperature, softcap=softcap, logit_scale=logit_scale,
        teacher_softcap=teacher_softcap, teacher_logit_scale=teacher_logit_scale,
    )  # fmt: skip
    return torch.ops.moe.linear_divergence(
        input, linear_weight, teacher_input, teacher_weight, beta, temperature, mask, reduction, linear_bias, softcap,
        logit_scale, teacher_bias, teacher_softcap, teacher_logit_scale,
    )  # fmt: skip
