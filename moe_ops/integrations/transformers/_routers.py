"""transformers' routers on `top_k`. Each keeps its own product, and so the rounding of its logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ..._ops.top_k import top_k_as
from ..._plain.top_k import Rule

Routed = tuple[Tensor, ...]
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


def _like_deepseek_v2(router: Any, hidden_states: Tensor) -> Routed:
    if router.topk_method != "greedy":
        return type(router).forward(router, hidden_states)
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim).float(), router.weight.float())
    rule = Rule(router.top_k, "softmax", False, float(router.routed_scaling_factor))
    ids, probs = top_k_as(logits, rule, torch.float32)
    return logits, probs, ids


def _like_mistral4(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    scale = float(router.routed_scaling_factor)
    rule = Rule(router.top_k, "softmax", bool(router.norm_topk_prob), scale, router.num_group, router.topk_group)
    ids, probs = top_k_as(logits, rule, logits.dtype)
    return logits, probs, ids


def _like_minimax_m2(router: Any, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim).to(router.weight.dtype), router.weight)
    ids, probs = top_k_as(logits, Rule(router.top_k, "sigmoid", True, 1.0), torch.float32, e_score_correction_bias)
    return logits, probs, ids


def _like_hy_v3(router: Any, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim).float(), router.weight.float())
    rule = Rule(router.top_k, "sigmoid", True, float(router.router_scaling_factor))
    ids, probs = top_k_as(logits, rule, logits.dtype, e_score_correction_bias)
    return logits, probs, ids


def _like_hunyuan(router: Any, hidden_states: Tensor) -> Routed:
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits = router.wg(tokens.float() if router.wg.weight.dtype == torch.float32 else tokens)
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", True, 1.0), logits.dtype)
    return logits, probs, ids


def _like_ernie(router: Any, hidden_states: Tensor) -> Routed:
    """Its `moe_statics` adds the selection bias, and its sum has a floor."""
    with torch.autocast(hidden_states.device.type, enabled=False):
        logits = F.linear(hidden_states.float(), router.weight.float())
    bias = router.moe_statics(logits.new_zeros(logits.shape[1]))
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", False, 1.0), torch.float32, bias)
    return logits, (probs / probs.sum(1, keepdim=True).clamp(min=router.norm_min)).to(hidden_states.dtype), ids


def _like_gemma4(router: Any, hidden_states: Tensor) -> Routed:
    """It returns the softmax where the others return the logits."""
    logits = router.proj(router.norm(hidden_states) * router.scale * router.scalar_root_size)
    ids, probs = top_k_as(logits, Rule(router.config.top_k_experts, "softmax", True, 1.0), torch.float32)
    return logits.softmax(-1, dtype=torch.float32), probs * router.per_expert_scale[ids], ids


def _like_afmoe(router: Any, hidden_states: Tensor, expert_bias: Tensor) -> Routed:
    logits = router.gate(hidden_states.flatten(0, 1)).float()
    rule = Rule(router.top_k, "sigmoid", True, float(router.route_scale))
    ids, probs = top_k_as(logits, rule, torch.float32, expert_bias)
    return logits, probs, ids


def _like_cohere2(router: Any, hidden_states: Tensor) -> Routed:
    score = router.expert_selection_fn
    if score not in ("softmax", "sigmoid"):
        return type(router).forward(router, hidden_states)
    logits = F.linear(hidden_states, router.weight)
    rule = Rule(router.top_k, score, score == "softmax" or bool(router.norm_topk_prob), 1.0)
    ids, probs = top_k_as(logits, rule, hidden_states.dtype)
    return logits, probs, ids


def _like_laguna(router: Any, hidden_states: Tensor) -> Routed:
    logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight).float()
    if (cap := router.router_logit_softcapping) > 0:
        logits = torch.tanh(logits / cap) * cap
    rule = Rule(router.top_k, "sigmoid", True, 1.0)
    ids, probs = top_k_as(logits, rule, hidden_states.dtype, router.e_score_correction_bias)
    return logits, probs, ids


def _like_lfm2(router: Any, hidden_states: Tensor, expert_bias: Tensor | None = None) -> Routed:
    """Its sum has a term that small scores would show."""
    logits, bias = F.linear(hidden_states, router.weight), expert_bias if router.use_expert_bias else None
    ids, probs = top_k_as(logits, Rule(router.top_k, "sigmoid", False, 1.0), logits.dtype, bias)
    if router.norm_topk_prob:
        probs = probs / (probs.sum(1, keepdim=True) + 1e-6)
    return logits, probs * router.routed_scaling_factor, ids


def _like_llama4(router: Any, hidden_states: Tensor) -> Routed:
    """It returns a score for every expert, which is 0 for those that are not chosen."""
    logits = F.linear(hidden_states, router.weight, router.bias)
    ids, probs = top_k_as(logits, Rule(router.top_k, "sigmoid", False, 1.0), logits.dtype)
    return torch.zeros_like(logits).scatter(1, ids, probs), logits
