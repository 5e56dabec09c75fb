"""transformers' routers on `top_k`. Each keeps its own product, and so the rounding of its logits."""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ..._ops.top_k import top_k_as
from ..._plain.top_k import Rule
from ._calls import NotUnderstood
from ._swap import check_stock, swap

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


def _like_llama4(router: Any, hidden_states: Tensor) -> Routed:
    """It returns a score for every expert, which is 0 for those that are not chosen."""
    logits = F.linear(hidden_states, router.weight, router.bias)
    ids, probs = top_k_as(logits, Rule(router.top_k, "sigmoid", False, 1.0), logits.dtype)
    return torch.zeros_like(logits).scatter(1, ids, probs), logits


def _linear(router: Any) -> Any:
    linear = functools.partial(F.linear, weight=router.weight)
    vars(linear).update(weight=router.weight)
    return linear


# Each forward, and the attributes that it reads beyond the usual ones.
_FORWARDS: dict[Callable[..., Routed], Callable[[Any], dict[str, Any]]] = {
    **dict.fromkeys((
        _like_qwen3, _like_qwen3_5, _like_mixtral, _like_granite, _like_early_granite, _like_gpt_oss, _like_deepseek_v3,
        _like_minimax_m3, _like_deepseek_v4, _like_mistral4, _like_minimax_m2, _like_llama4,
    ), lambda router: {}),
    _like_deepseek_v2: lambda router: dict(topk_method="greedy"),
    _like_hy_v3: lambda router: dict(router_scaling_factor=2.5),
    _like_hunyuan: lambda router: dict(wg=_linear(router)),
    _like_ernie: lambda router: dict(moe_statics=router.e_score_correction_bias.add, norm_min=0.6),
    _like_gemma4: lambda router: dict(
        norm=torch.asinh, scale=router.weight[0], scalar_root_size=1.5, proj=_linear(router),
        config=SimpleNamespace(top_k_experts=3), per_expert_scale=router.bias,
    ),
}  # fmt: skip


def _stand_in(kind: Any, ours: Callable[..., Routed], dtype: torch.dtype, renormalize: bool) -> tuple[Any, Tensor]:
    """A router with the usual attributes and those of `ours`, so that a forward with further options fails on it."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    # The forward of an `nn.Linear` calls `super()`, which needs an instance.
    router = object.__new__(kind) if issubclass(kind, nn.Linear) else SimpleNamespace()
    vars(router).update(
        weight=(random(16, 8) / 2).to(dtype), bias=random(16).to(dtype), e_score_correction_bias=random(16) / 8,
        hidden_dim=8, num_experts=16, top_k=3, norm_topk_prob=renormalize, routed_scaling_factor=2.5, num_group=4,
        topk_group=2, score_fn=_SQRT_SOFTPLUS and _SQRT_SOFTPLUS(),
    )  # fmt: skip
    vars(router).update(_FORWARDS[ours](router))
    return router, (random(24, 8) * torch.linspace(0.5, 3, 24, dtype=torch.float32).unsqueeze(1)).to(dtype)


def _dense(routed: Routed) -> Routed:
    """Each expert's probability, and the logits. Some routers leave a token's choices in no particular order."""
    if len(routed) == 2:
        return routed
    logits, probs, ids = routed if routed[0].is_floating_point() else routed[::-1]
    return probs.new_zeros(logits.shape).scatter(1, ids, probs), logits


def _agree(ours: Routed, theirs: Routed, values: bool) -> bool:
    if [(each.shape, each.dtype) for each in ours] != [(each.shape, each.dtype) for each in theirs]:
        return False
    (probs, logits), (their_probs, their_logits) = _dense(ours), _dense(theirs)
    return torch.equal(logits, their_logits) and (not values or torch.allclose(probs, their_probs, rtol=1e-4, atol=0))


def _reproduces(kind: Any, ours: Callable[..., Routed], theirs: Callable[..., Routed]) -> bool:
    """In bf16 the dtypes and the logits must be the same, and in fp32 the choices and probabilities too."""
    names = list(inspect.signature(ours).parameters)[1:]
    if names != list(inspect.signature(theirs).parameters)[1:]:
        return False
    for dtype, renormalize in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        router, tokens = _stand_in(kind, ours, dtype, renormalize)
        arguments = router, tokens, *(getattr(router, name) for name in names[1:])
        try:
            expected = theirs(*arguments)
            are_tensors = isinstance(expected, tuple) and all(isinstance(each, Tensor) for each in expected)
        except Exception:
            return False
        if not are_tensors or not _agree(ours(*arguments), expected, values=dtype == torch.float32):
            return False
    return True


@functools.cache
def _forward_for(kind: Any, theirs: Callable[..., Routed]) -> Callable[..., Routed] | None:
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        return next((ours for ours in _FORWARDS if _reproduces(kind, ours, theirs)), None)


def swap_router(router: Any) -> None:
    """Raises `NotUnderstood`, having changed nothing, unless one of our forwards reproduces the router's."""
    check_stock(router)
    kind: Any = type(router)
    forward = _forward_for(kind, kind.forward)
    if forward is None or (forward is _like_deepseek_v4 and type(router.score_fn) is not _SQRT_SOFTPLUS):
        raise NotUnderstood(f"{kind.__name__} computes something other than the routers that optimize knows")
    if forward is _like_deepseek_v2 and router.topk_method != "greedy":
        raise NotUnderstood(f"its topk_method is {router.topk_method!r}, and top_k ranks groups by two experts")
    swap(router, forward)
