"""Finds which of our forwards a router computes, by running its own on small random tensors."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _routers
from ._calls import NotUnderstood
from ._routers import _SQRT_SOFTPLUS, Routed
from ._swap import check_stock, swap


def _linear(router: Any) -> Any:
    linear = functools.partial(F.linear, weight=router.weight)
    vars(linear).update(weight=router.weight)
    return linear


class _Trial(NamedTuple):
    # The attributes that a forward reads beyond the usual ones, and the values of those that it branches on.
    attributes: Callable[[Any], dict[str, Any]] = lambda router: {}
    options: tuple[Mapping[str, Any], ...] = ({},)
    tokens: tuple[int, ...] = (24,)


_TRIALS: dict[Callable[..., Routed], _Trial] = {
    **dict.fromkeys((
        _routers._like_qwen3, _routers._like_qwen3_5, _routers._like_mixtral, _routers._like_granite,
        _routers._like_early_granite, _routers._like_gpt_oss, _routers._like_deepseek_v3, _routers._like_minimax_m3,
        _routers._like_deepseek_v4, _routers._like_mistral4, _routers._like_minimax_m2, _routers._like_llama4,
    ), _Trial()),
    _routers._like_deepseek_v2: _Trial(lambda router: dict(topk_method="greedy")),
    _routers._like_hy_v3: _Trial(lambda router: dict(router_scaling_factor=2.5)),
    _routers._like_hunyuan: _Trial(lambda router: dict(wg=_linear(router))),
    _routers._like_ernie: _Trial(lambda router: dict(moe_statics=router.e_score_correction_bias.add, norm_min=0.6)),
    _routers._like_gemma4: _Trial(lambda router: dict(
        norm=torch.asinh, scale=router.weight[0], scalar_root_size=1.5, proj=_linear(router),
        config=SimpleNamespace(top_k_experts=3), per_expert_scale=router.bias,
    )),
    _routers._like_afmoe: _Trial(
        lambda router: dict(gate=_linear(router), route_scale=2.5, expert_bias=router.e_score_correction_bias),
        tokens=(4, 6),
    ),
    _routers._like_cohere2: _Trial(options=({"expert_selection_fn": "softmax"}, {"expert_selection_fn": "sigmoid"})),
    _routers._like_laguna: _Trial(options=({"router_logit_softcapping": 0.0}, {"router_logit_softcapping": 2.0})),
    _routers._like_lfm2: _Trial(
        lambda router: dict(expert_bias=router.e_score_correction_bias),
        options=({"use_expert_bias": False}, {"use_expert_bias": True}),
    ),
}  # fmt: skip


def _stand_in(kind: Any, trial: _Trial, dtype: torch.dtype, **options: Any) -> tuple[Any, Tensor]:
    """A router with the usual attributes and those of the trial, so that a forward with further options fails on it."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    # The forward of an `nn.Linear` calls `super()`, which needs an instance.
    router = object.__new__(kind) if issubclass(kind, nn.Linear) else SimpleNamespace()
    vars(router).update(
        weight=(random(16, 8) / 2).to(dtype), bias=random(16).to(dtype), e_score_correction_bias=random(16) / 8,
        hidden_dim=8, num_experts=16, top_k=3, routed_scaling_factor=2.5, num_group=4,
        topk_group=2, score_fn=_SQRT_SOFTPLUS and _SQRT_SOFTPLUS(),
    )  # fmt: skip
    vars(router).update(trial.attributes(router), **options)
    tokens = random(24, 8) * torch.linspace(0.5, 3, 24, dtype=torch.float32).unsqueeze(1)
    return router, tokens.unflatten(0, trial.tokens).to(dtype)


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
    trial = _TRIALS[ours]
    for dtype, renormalize, options in itertools.product((torch.float32, torch.bfloat16), (False, True), trial.options):
        router, tokens = _stand_in(kind, trial, dtype, norm_topk_prob=renormalize, **options)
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
        return next((ours for ours in _TRIALS if _reproduces(kind, ours, theirs)), None)


def swap_router(router: Any) -> None:
    """Raises `NotUnderstood`, having changed nothing, unless one of our forwards reproduces the router's."""
    check_stock(router)
    kind: Any = type(router)
    forward = _forward_for(kind, kind.forward)
    if forward is None or (forward is _routers._like_deepseek_v4 and type(router.score_fn) is not _SQRT_SOFTPLUS):
        raise NotUnderstood(f"{kind.__name__} computes something other than the routers that optimize knows")
    if forward is _routers._like_deepseek_v2 and router.topk_method != "greedy":
        raise NotUnderstood(f"its topk_method is {router.topk_method!r}, and top_k ranks groups by two experts")
    swap(router, forward)
