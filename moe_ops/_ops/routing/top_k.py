"""`top_k`, and its form for `nn.Router`, which also counts the choices and makes the auxiliary loss."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import top_k as plain
from ..._runtime.dtypes import sum_dtype
from ..._values.routing import SCORES, Rule
from ..common.arguments import NUMBERS
from ..common.checks import FLOATS, INTEGERS, MAX_ROWS, Checks
from ..common.fast_path import fast_path, obstacle
from ..common.library import INNER_OPS, backward_of, call, composite, inner, needs_grad, ops, pin

# A kernel holds all of a token's logits at once.
MAX_EXPERTS = 2**14
SCORING = "int k, str score, bool renormalize, float scale"
GROUPS, LOSSES = "int num_groups, int top_groups", "float balance_loss, float z_loss"
GIVEN = "Tensor? expert_ids=None"
BUNDLES = dict(rule=Rule)


def check_rule(check: Checks, rule: Rule, num_experts: int, k_name: str = "k") -> None:
    k, groups, top_groups = rule.k, rule.num_groups, rule.top_groups
    check.option("score", rule.score, SCORES)
    for name, size in ((k_name, k), ("num_groups", groups), ("top_groups", top_groups)):
        check.at_least(name, size, 1)
    check.that(num_experts <= MAX_EXPERTS, lambda: f"there can be at most {MAX_EXPERTS} experts, got {num_experts}")
    check.that(num_experts % groups == 0, lambda: f"num_groups must divide num_experts = {num_experts}, got {groups}")
    check.that(top_groups <= groups, lambda: f"top_groups must be at most num_groups = {groups}, got {top_groups}")
    eligible = num_experts // groups * top_groups
    check.that(k <= eligible, lambda: f"{k_name} must be at most the {eligible} eligible experts, got {k}")
    check.that(math.isfinite(rule.scale), lambda: f"scale must be finite, got {rule.scale}")


def check_given(check: Checks, expert_ids: Tensor | None, tokens: Tensor, k: int) -> None:
    if expert_ids is not None:
        check.tensor("expert_ids", expert_ids, INTEGERS)
        check.same_shape("expert_ids", expert_ids, "the chosen ids", (*tokens.shape[:-1], k))


def _check(logits: Tensor, selection_bias: Tensor | None, rule: Rule, expert_ids: Tensor | None) -> None:
    check = Checks("top_k")
    check.tensor("logits", logits, FLOATS)
    check.at_least("the rank of logits", logits.ndim, 1)
    experts = int(logits.shape[-1])
    check.tensor("selection_bias", selection_bias, FLOATS, "E", experts)
    check_rule(check, rule, experts)
    check_given(check, expert_ids, logits, rule.k)
    check.row_limit("T * k", math.prod(logits.shape[:-1]) * rule.k)


@inner(
    f"_top_k(Tensor logits, Tensor? selection_bias, {SCORING}, {GROUPS}, ScalarType dtype, {GIVEN})"
    " -> (Tensor, Tensor)",
    plain=plain.top_k,
    program=lambda: _kernels.routing.top_k.top_k,
    varying=("logits", "expert_ids"),
    bundles=BUNDLES,
    check=_check,
)
def _top_k(logits: Tensor, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    pin(logits.shape[1])
    return logits.new_empty(logits.shape[0], k, dtype=torch.int64), logits.new_empty(logits.shape[0], k, dtype=dtype)


@inner(
    f"_tallied_top_k(Tensor logits, Tensor? selection_bias, Tensor? mask, {SCORING}, {GROUPS}, {LOSSES}, {GIVEN})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    plain=plain.tallied_top_k,
    program=lambda: _kernels.routing.top_k.tallied_top_k,
    varying=("logits", "mask", "expert_ids"),
    bundles=BUNDLES,
)
def fake_tallied_top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The ids, the probabilities, the loss and the counts."""
    ids, probs = _top_k(logits, k, sum_dtype(logits.dtype))
    return ids, probs, probs.new_empty(()), ids.new_empty(logits.shape[1], dtype=torch.int32)


@inner(
    "_top_k_backward(Tensor logits, Tensor ids, Tensor? d_probs, Tensor? d_loss, Tensor? counts,"
    f" {SCORING}, {LOSSES}) -> Tensor",
    plain=plain.top_k_backward,
    program=lambda: _kernels.routing.top_k.top_k_backward,
    varying=("logits", "ids", "d_probs"),
    bundles=BUNDLES,
)
def _top_k_backward(logits: Tensor) -> Tensor:
    pin(logits.shape[1])
    return logits.new_empty(logits.shape)


def _save(ctx: Any, output: tuple[Tensor, Tensor], logits: Tensor, rule: Rule) -> None:
    ids, _ = output
    ctx.save_for_backward(logits, ids, None)
    ctx.rule = rule


def _save_tallied(ctx: Any, output: tuple[Tensor, Tensor, Tensor, Tensor], logits: Tensor, rule: Rule) -> None:
    ids, _, loss, counts = output
    ctx.save_for_backward(logits, ids, counts if rule.has_loss else None)
    ctx.mark_non_differentiable(*([] if rule.has_loss else [loss]))
    ctx.rule = rule


@backward_of("_top_k", setup=_save)
@backward_of("_tallied_top_k", setup=_save_tallied, differentiable=True)
def _gradient(
    ctx: Any,
    wanted: set[str],
    d_ids: Tensor | None,
    d_probs: Tensor | None,
    d_loss: Tensor | None = None,
    d_counts: Tensor | None = None,
) -> dict[str, Tensor]:
    (logits, ids, counts), rule = ctx.saved_tensors, ctx.rule
    if d_loss is None or counts is None:
        d_loss = counts = None
    if torch.is_grad_enabled():
        return {"logits": plain.top_k_backward(logits, ids, d_probs, d_loss, counts, rule)}
    return {"logits": call("_top_k_backward", logits, ids, d_probs, d_loss, counts, *rule.for_backward)}


@composite(
    'top_k(Tensor logits, int k, str score="softmax", bool renormalize=False, float scale=1.0,'
    f" Tensor? selection_bias=None, int num_groups=1, int top_groups=1, {GIVEN}) -> (Tensor, Tensor)",
    bundles=BUNDLES,
)
def top_k(
    logits: Tensor, selection_bias: Tensor | None, rule: Rule, expert_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    _check(logits, selection_bias, rule, expert_ids)
    leading, experts = logits.shape[:-1], int(logits.shape[-1])
    rows = logits if logits.ndim == 2 else logits.reshape(math.prod(leading), experts)
    bias = None if selection_bias is None else selection_bias.detach()
    given = None if expert_ids is None else expert_ids.reshape(rows.shape[0], rule.k)
    ids, probs = call("_top_k", rows, bias, *rule[:6], sum_dtype(logits.dtype), given)
    return (ids, probs) if logits.ndim == 2 else (ids.view(*leading, rule.k), probs.view(*leading, rule.k))


def unusual_choice(rule: Rule, tokens: Tensor, bias: Tensor | None, given: Tensor | None) -> str:
    """What a plan's key does not tell of a choice's arguments."""
    k, score, renormalize, scale, num_groups, top_groups, _, _ = rule
    is_typed = type(k) is type(num_groups) is type(top_groups) is int and type(renormalize) is bool
    if not (is_typed and type(score) is str and type(scale) in NUMBERS):
        return "an option has an unusual type"
    if tokens.ndim != 2 or tokens.shape[0] * k > MAX_ROWS:
        return "its tokens are not a matrix, or are too many"
    if given is not None and given.shape != (tokens.shape[0], k):
        return "its expert_ids have the wrong shape"
    return "the selection bias requires a gradient" if bias is not None and bias.requires_grad else ""


@fast_path("top_k")
def top_k_at_once(
    logits: Tensor, rule: Rule, dtype: torch.dtype | None, bias: Tensor | None, given: Tensor | None
) -> Any:
    """The probabilities have `dtype`, or else that of sums."""
    tensors = (logits,) if bias is None else (logits, bias)
    if reason := obstacle(tensors if given is None else (*tensors, given)) or unusual_choice(rule, logits, bias, given):
        return reason
    dtype = dtype or sum_dtype(logits.dtype)
    return INNER_OPS["_top_k"].unwatched(needs_grad(logits), logits, bias, *rule[:6], dtype, given)


def top_k_as(
    logits: Tensor, rule: Rule, dtype: torch.dtype, bias: Tensor | None = None, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`top_k` with probabilities of `dtype`."""
    if (found := top_k_at_once(logits, rule, dtype, bias, given)) is not None:
        return found
    ids, probs = ops.top_k.default(logits, *rule[:4], bias, rule.num_groups, rule.top_groups, given)
    return ids, probs.to(dtype)
