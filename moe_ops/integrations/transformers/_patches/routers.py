"""transformers' routers on `top_k`. Trial runs of a router's own `forward` find its row of `router_table.py`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._ops.routing.top_k import MAX_EXPERTS, top_k_as
from ...._values.routing import Rule
from ..._declining import Arguments, Declined
from ..._patching import Wrapper, replacement
from ..._probing import StandIn, random_tensors, trial
from .._taps import TAP
from .base import find_outermost, replacing
from .router_table import FAMILIES, SQRT_SOFTPLUS, Family, Routed

# The settings that the rows read, besides their `options`. A row is tried with these, and then with the router's own.
_SETTINGS = dict(
    num_experts=16, top_k=3, norm_topk_prob=False, num_group=4, topk_group=2, routed_scaling_factor=2.5,
    router_scaling_factor=2.5, route_scale=2.5, norm_min=0.6, scalar_root_size=1.5,
)  # fmt: skip


def choose(
    router: Any, logits: Tensor, rule: Rule, dtype: torch.dtype, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The ids and the probabilities, for every patched router. It declines what stock allows and `top_k` refuses."""
    experts, groups = logits.shape[-1], rule.num_groups
    if not (1 <= rule.top_groups <= groups and experts % groups == 0 and experts <= MAX_EXPERTS):
        raise Declined("top_k does not take its number of experts or of groups")
    if not 1 <= rule.k <= experts // groups * rule.top_groups:
        raise Declined("its top_k is not between 1 and the number of experts in its chosen groups")
    if (tap := getattr(router, TAP, None)) is None:  # Dynamo would not guard a miss in the `__dict__`
        return top_k_as(logits, rule, dtype, bias)
    turn = tap.turn()
    ids, probs = top_k_as(logits, rule, dtype, bias, None if turn.given is None else turn.given.to(logits.device))
    if turn.reports:
        turn.report(ids)
    return ids, probs


@functools.cache
def _forward_of(name: str) -> Callable[..., Routed]:
    logits_of, rule_of, dtype_of, _, bias_of, outputs, *_ = FAMILIES[name]

    def forward(router: Any, x: Tensor, given: Tensor | None = None) -> Routed:
        rule, logits = rule_of(router), logits_of(router, x)
        dtype = torch.float32 if dtype_of == "fp32" else (logits if dtype_of == "logits" else x).dtype
        ids, probs = choose(router, logits, rule, dtype, given if bias_of is None else bias_of(router, logits, given))
        return (logits, probs, ids) if outputs is None else outputs(router, x, logits, probs, ids)

    return forward


def _arguments_of(family: Family) -> tuple[str, ...]:
    return ("hidden_states",) if family.argument is None else ("hidden_states", family.argument)


def _sample(kind: type, names: frozenset[str], family: Family, dtype: torch.dtype, settings: Any) -> list[Any]:
    """A small router and its arguments."""
    random, experts = random_tensors(), settings["num_experts"]
    weight, bias = (random(experts, 8) / 2).to(dtype), random(experts).to(dtype)
    # Some biased scores are negative, which shows how a router bars the experts of the groups that it has not chosen.
    selection_bias = random(experts) / 8 - 0.75
    linear = functools.partial(F.linear, weight=weight)
    vars(linear).update(weight=weight)
    parts = dict(
        weight=weight, bias=bias, e_score_correction_bias=selection_bias, moe_statics=selection_bias.add, wg=linear,
        gate=linear, proj=linear, norm=torch.asinh, scale=weight[0], per_expert_scale=bias, hidden_dim=8,
        config=SimpleNamespace(top_k_experts=3), score_fn=SQRT_SOFTPLUS and SQRT_SOFTPLUS(),
    )  # fmt: skip
    parts[TAP] = None
    tokens = random(24, 8) * torch.linspace(0.5, 2, 24, dtype=torch.float32).unsqueeze(1)
    arguments = [StandIn(kind, names, **parts | settings), tokens.unflatten(0, family.tokens).to(dtype)]
    return arguments if family.argument is None else [*arguments, selection_bias]


def _dense(routed: Routed) -> Routed:
    """Each expert's probability, and the logits. Some routers leave a token's choices in no particular order."""
    if len(routed) == 2:
        return routed
    logits, probs, ids = routed if routed[0].is_floating_point() else routed[::-1]
    return probs.new_zeros(logits.shape).scatter(1, ids, probs), logits


@trial
def _agrees(name: str, kind: type, forward: Any, names: frozenset[str], dtype: torch.dtype, **settings: Any) -> bool:
    """In bf16 the dtypes and the logits must be the same, and in fp32 the choices and probabilities too."""
    sample = _sample(kind, names, FAMILIES[name], dtype, _SETTINGS | settings)
    theirs, ours = forward(*sample), _forward_of(name)(*sample)
    if [(each.shape, each.dtype) for each in ours] != [(each.shape, each.dtype) for each in theirs]:
        return False
    (probs, logits), (their_probs, their_logits) = _dense(ours), _dense(theirs)
    is_rounded = dtype != torch.float32
    return torch.equal(logits, their_logits) and (is_rounded or torch.allclose(probs, their_probs, rtol=1e-4, atol=0))


@functools.cache
def _family_of(kind: type, forward: Callable[..., Routed], names: frozenset[str]) -> str | None:
    for name, family in FAMILIES.items():
        agrees = functools.partial(_agrees, name, kind, forward, names)
        cases = itertools.product((torch.float32, torch.bfloat16), (False, True), family.options)
        with contextlib.suppress(Declined):  # the trial fails on a router of another family
            Arguments(forward, _arguments_of(family), skip=1)
            if all(agrees(dtype, norm_topk_prob=norm, **more) for dtype, norm, more in cases):
                return name
    return None


def _wrapper_for(router: Any) -> Wrapper:
    kind: Any = type(router)
    if (name := _family_of(kind, kind.forward, names := frozenset(dir(router)))) is not None:
        family = FAMILIES[name]
        family.rule(router)
        # A `forward` may have a branch for values that the first trials did not take.
        keys = (*_SETTINGS, *family.options[0], "bias", "e_score_correction_bias")
        own = {key: getattr(router, key) for key in keys if key in names}
        settings = {key: value for key, value in own.items() if isinstance(value, int | float | str | None)}
        if _agrees(name, kind, kind.forward, names, torch.float32, **settings):
            return replacement(_forward_of(name), kind.forward, *_arguments_of(family))
    raise Declined(f"{kind.__name__} computes something other than the routers that optimize knows")


def _is_router(parent: Any, name: str, module: Any) -> bool:
    """JetMoE's routers return their tokens sorted, and are patched with their blocks."""
    kind, is_sparse = type(module).__name__, isinstance(getattr(parent, "experts", None), nn.Module)
    return not kind.startswith("JetMoe") and ((is_sparse and name in ("gate", "router")) or kind.endswith("Router"))


PATCH = replacing("router", lambda model: find_outermost(model, _is_router), _wrapper_for, "moe_ops.top_k")
