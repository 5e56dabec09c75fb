"""What each family's router computes, in terms of `top_k`. Each keeps its own product, and so its logits' rounding."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ...._values.routing import Rule
from ..._declining import Declined

Routed = tuple[Tensor, ...]
SQRT_SOFTPLUS = type(ACT2FN["sqrtsoftplus"]) if "sqrtsoftplus" in ACT2FN else None


class Family(NamedTuple):
    # From the router and its input.
    logits: Callable[[Any, Tensor], Tensor]
    # From the router. It raises `Declined` for a setting that `top_k` does not have.
    rule: Callable[[Any], Rule]
    # That of the probabilities: the "logits"' dtype, the "input"'s or "fp32".
    dtype: str = "logits"
    # The name of the call's second argument, if it has one.
    argument: str | None = None
    # The selection bias, from the router, the logits and that argument. By default it is the argument.
    bias: Callable[[Any, Tensor, Any], Tensor | None] | None = None
    # From the router, its input, and the logits, probabilities and ids, which are otherwise returned as they are.
    outputs: Callable[[Any, Tensor, Tensor, Tensor, Tensor], Routed] | None = None
    # For the trials: the values of the settings that it branches on, and the leading sizes of its input.
    options: tuple[Mapping[str, Any], ...] = ({},)
    tokens: tuple[int, ...] = (24,)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def _linear(router: Any, x: Tensor) -> Tensor:
    return F.linear(_rows(x), router.weight)


def _biased(router: Any, x: Tensor) -> Tensor:
    return F.linear(x, router.weight, router.bias)


def _widened(router: Any, x: Tensor) -> Tensor:
    return _linear(router, x).float()


def _in_fp32(router: Any, x: Tensor) -> Tensor:
    return F.linear(_rows(x).float(), router.weight.float())


def _in_weights_dtype(router: Any, x: Tensor) -> Tensor:
    weight = router.weight
    return F.linear(_rows(x).to(weight.dtype), weight)


def _without_autocast(router: Any, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return _in_fp32(router, x)


def _capped(router: Any, x: Tensor) -> Tensor:
    logits, cap = _widened(router, x), router.router_logit_softcapping
    return torch.tanh(logits / cap) * cap if cap > 0 else logits


def _hunyuan_logits(router: Any, x: Tensor) -> Tensor:
    return router.wg(_rows(x).float() if router.wg.weight.dtype == torch.float32 else _rows(x))


def _rule(score: str, renormalize: bool | None, scale: str | None = None, grouped: bool = False) -> Any:
    """`scale` names the router's attribute. Without `renormalize`, its `norm_topk_prob` decides."""

    def rule(router: Any) -> Rule:
        normalized = bool(router.norm_topk_prob) if renormalize is None else renormalize
        factor = 1.0 if scale is None else float(getattr(router, scale))
        groups = (router.num_group, router.topk_group) if grouped else (1, 1)
        return Rule(router.top_k, score, normalized, factor, *groups)

    return rule


def _deepseek_v2_rule(router: Any) -> Rule:
    if router.topk_method != "greedy":
        raise Declined("its topk_method is '" + router.topk_method + "', and top_k ranks groups by two experts")
    return Rule(router.top_k, "softmax", False, float(router.routed_scaling_factor))


def _deepseek_v4_rule(router: Any) -> Rule:
    if type(router.score_fn) is not SQRT_SOFTPLUS:
        raise Declined("its score_fn is not sqrtsoftplus")
    return Rule(router.top_k, "sqrtsoftplus", True, float(router.routed_scaling_factor))


def _cohere2_rule(router: Any) -> Rule:
    score = router.expert_selection_fn
    if score not in ("softmax", "sigmoid"):
        raise Declined("its expert_selection_fn is neither softmax nor sigmoid")
    return Rule(router.top_k, score, score == "softmax" or bool(router.norm_topk_prob), 1.0)


def _own_bias(router: Any, logits: Tensor, given: Any) -> Tensor | None:
    return router.e_score_correction_bias


def _ernie_outputs(router: Any, x: Tensor, logits: Tensor, probs: Tensor, ids: Tensor) -> Routed:
    return logits, (probs / probs.sum(1, keepdim=True).clamp(min=router.norm_min)).to(x.dtype), ids


def _gemma4_outputs(router: Any, x: Tensor, logits: Tensor, probs: Tensor, ids: Tensor) -> Routed:
    return logits.softmax(-1, dtype=torch.float32), probs * router.per_expert_scale[ids], ids


def _lfm2_outputs(router: Any, x: Tensor, logits: Tensor, probs: Tensor, ids: Tensor) -> Routed:
    """Its sum has a term that small scores would show."""
    probs = probs / (probs.sum(1, keepdim=True) + 1e-6) if router.norm_topk_prob else probs
    return logits, probs * router.routed_scaling_factor, ids


def _llama4_outputs(router: Any, x: Tensor, logits: Tensor, probs: Tensor, ids: Tensor) -> Routed:
    """A score for every expert, which is 0 for those that are not chosen."""
    return torch.zeros_like(logits).scatter(1, ids, probs), logits


_SOFTMAX, _SIGMOID, _SCALE = _rule("softmax", True), _rule("sigmoid", True), "routed_scaling_factor"
# A row bears the name of one family that has it. A router gets the first row that reproduces it, whatever its name.
FAMILIES = {
    "qwen3": Family(_linear, _rule("softmax", None)),
    "qwen3_5": Family(_linear, _SOFTMAX),
    "mixtral": Family(_linear, _SOFTMAX, "fp32"),
    "granite": Family(_widened, _SOFTMAX, "input"),
    "early granite": Family(_widened, _SOFTMAX, "input", outputs=lambda router, x, *routed: routed[::-1]),
    "gpt_oss": Family(_biased, _SOFTMAX),
    "llama4": Family(_biased, _rule("sigmoid", False), outputs=_llama4_outputs),
    "deepseek_v2": Family(_in_fp32, _deepseek_v2_rule, "fp32", options=({"topk_method": "greedy"},)),
    "deepseek_v3": Family(_in_fp32, _rule("sigmoid", None, _SCALE, grouped=True), bias=_own_bias),
    "deepseek_v4": Family(_linear, _deepseek_v4_rule, bias=_own_bias),
    "mistral4": Family(_linear, _rule("softmax", None, _SCALE, grouped=True)),
    "minimax_m2": Family(_in_weights_dtype, _SIGMOID, "fp32", "e_score_correction_bias"),
    "minimax_m3": Family(_in_weights_dtype, _SIGMOID, "fp32", bias=_own_bias),
    "hunyuan": Family(_hunyuan_logits, _SOFTMAX),
    "hy_v3": Family(_in_fp32, _rule("sigmoid", True, "router_scaling_factor"), argument="e_score_correction_bias"),
    "ernie": Family(
        _without_autocast, _rule("softmax", False), "fp32", outputs=_ernie_outputs,
        bias=lambda router, logits, given: router.moe_statics(logits.new_zeros(logits.shape[1])),
    ),
    "gemma4": Family(
        lambda router, x: router.proj(router.norm(x) * router.scale * router.scalar_root_size),
        lambda router: Rule(router.config.top_k_experts, "softmax", True, 1.0), "fp32", outputs=_gemma4_outputs,
    ),
    "afmoe": Family(
        lambda router, x: router.gate(_rows(x)).float(), _rule("sigmoid", True, "route_scale"), "fp32",
        "expert_bias", tokens=(4, 6),
    ),
    "cohere2": Family(
        _linear, _cohere2_rule, "input",
        options=({"expert_selection_fn": "softmax"}, {"expert_selection_fn": "sigmoid"}),
    ),
    "laguna": Family(
        _capped, _SIGMOID, "input", bias=_own_bias,
        options=({"router_logit_softcapping": 0.0}, {"router_logit_softcapping": 2.0}),
    ),
    "lfm2": Family(
        _linear, _rule("sigmoid", False), "logits", "expert_bias",
        lambda router, logits, given: given if router.use_expert_bias else None, _lfm2_outputs,
        options=({"use_expert_bias": False}, {"use_expert_bias": True}),
    ),
}  # fmt: skip
