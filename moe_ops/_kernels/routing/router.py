"""A router on 16-bit tokens, as one program each way."""

import torch
from torch import Tensor

from ..._runtime.runner import Runner
from ..._values.routing import Rule
from . import projection
from .top_k import tallied_top_k, top_k_backward


def route_tokens(
    run: Runner,
    tokens: Tensor,
    weight: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    rule: Rule,
    expert_ids: Tensor | None,
) -> tuple[Tensor, ...]:
    logits = projection.logits(run, tokens, weight)
    return *tallied_top_k(run, logits, selection_bias, mask, rule, expert_ids), logits


def route_tokens_backward(
    run: Runner,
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
) -> tuple[Tensor, Tensor]:
    grad = top_k_backward(run, logits, ids, d_probs, d_loss, counts, rule)
    return projection.gradients(run, grad, tokens, weight, (token_dtype, weight_dtype))
