"""transformers' routers on `top_k`. Each keeps its own product, and so the rounding of its logits."""

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ..._ops.top_k import top_k_as
from ..._plain.top_k import Rule
from ._calls import NotUnderstood
from ._swap import check_stock, swap

Routed = tuple[Tensor, Tensor, Tensor]
_SQRT_SOFTPLUS = type(ACT2FN["sqrtsoftplus"]) if "sqrtsoftplus" in ACT2FN else None


def _like_qwen3(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", bool(router.norm_topk_prob), 1.0), logits.dtype)
    return logits, probs, ids


def _like_qwen3_5(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", True, 1.0), logits.dtype)
    return logits, probs, ids


def _like_mixtral(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", True, 1.0), torch.float32)
    return logits, probs, ids


def _like_granite(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states, router.weight).float()
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", True, 1.0), hidden_states.dtype)
    return logits, probs, ids


def _like_early_granite(router: Any, hidden_states: Tensor) -> Routed:
    logits, probs, ids = _like_granite(router, hidden_states)
    return ids, probs, logits


def _like_gpt_oss(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states, router.weight, router.bias)
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", True, 1.0), logits.dtype)
    return logits, probs, ids


def _like_deepseek_v3(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim).float(), router.weight.float())
    scale = float(router.routed_scaling_factor)
    rule = Rule(router.top_k, "sigmoid", bool(router.norm_topk_prob), scale, router.num_group, router.topk_group)
    ids, probs = top_k_as(logits, rule, logits.dtype, router.e_score_correction_bias)
    return logits, probs, ids


def _like_minimax_m3(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim).to(router.weight.dtype), router.weight)
    ids, probs = top_k_as(
        logits, Rule(router.top_k, "sigmoid", True, 1.0), torch.float32, router.e_score_correction_bias
    )
    return logits, probs, ids


def _like_deepseek_v4(router: Any, hidden_states: Tensor) -> Routed:
    if type(router.score_fn) is not _SQRT_SOFTPLUS:
        return type(router).forward(router, hidden_states)
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    rule = Rule(router.top_k, "sqrtsoftplus", True, float(router.routed_scaling_factor))
    ids, probs = top_k_as(logits, rule, logits.dtype, router.e_score_correction_bias)
    return logits, probs, ids


_FORWARDS = (
    _like_qwen3, _like_qwen3_5, _like_mixtral, _like_granite, _like_early_granite, _like_gpt_oss, _like_deepseek_v3,
    _like_minimax_m3, _like_deepseek_v4,
)  # fmt: skip


def _stand_in(dtype: torch.dtype, renormalize: bool) -> tuple[Any, Tensor]:
    """A router with every attribute that ours read and no other, so that a forward with further options fails on it."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    router = SimpleNamespace(
        weight=(random(16, 8) / 2).to(dtype), bias=random(16).to(dtype), e_score_correction_bias=random(16) / 8,
        hidden_dim=8, num_experts=16, top_k=3, norm_topk_prob=renormalize, routed_scaling_factor=2.5, num_group=4,
        topk_group=2, score_fn=_SQRT_SOFTPLUS and _SQRT_SOFTPLUS(),
    )  # fmt: skip
    return router, (random(24, 8) * torch.linspace(0.5, 3, 24, dtype=torch.float32).unsqueeze(1)).to(dtype)


def _agree(ours: Routed, theirs: Routed, values: bool) -> bool:
    if [(each.shape, each.dtype) for each in ours] != [(each.shape, each.dtype) for each in theirs]:
        return False
    (logits, probs, ids), (their_logits, their_probs, their_ids) = (
        each if each[0].is_floating_point() else each[::-1] for each in (ours, theirs)
    )
    if not torch.equal(logits, their_logits):
        return False
    # Some routers leave a token's choices in no particular order.
    dense = probs.new_zeros(logits.shape)
    return not values or torch.allclose(
        dense.scatter(1, ids, probs), dense.scatter(1, their_ids, their_probs), rtol=1e-4, atol=0
    )


def _reproduces(ours: Callable[..., Routed], theirs: Callable[..., Routed]) -> bool:
    """In bf16 the dtypes and the logits must be the same, and in fp32 the choices and probabilities too."""
    for dtype, renormalize in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        router, tokens = _stand_in(dtype, renormalize)
        try:
            expected = theirs(router, tokens)
            is_triple = len(expected) == 3 and all(isinstance(each, Tensor) for each in expected)
        except Exception:
            return False
        if not is_triple or not _agree(ours(router, tokens), expected, values=dtype == torch.float32):
            return False
    return True


@functools.cache
def _forward_for(theirs: Callable[..., Routed]) -> Callable[..., Routed] | None:
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        return next((ours for ours in _FORWARDS if _reproduces(ours, theirs)), None)


def swap_router(router: Any) -> None:
    """Raises `NotUnderstood`, having changed nothing, unless one of our forwards reproduces the router's."""
    check_stock(router)
    forward = _forward_for(type(router).forward)
    if forward is None or (forward is _like_deepseek_v4 and type(router.score_fn) is not _SQRT_SOFTPLUS):
        raise NotUnderstood(f"{type(router).__name__} does not compute what top_k does")
    swap(router, forward)
