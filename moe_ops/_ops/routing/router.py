"""What `nn.Router` runs: fp32 logits from tokens of any dtype, and then the choice."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import top_k as plain
from ..._runtime.compat import has_unsupported_derivative
from ..._runtime.dtypes import sum_dtype
from ..._values.routing import Rule
from ..common.arguments import NUMBERS, any_symbolic, is_finite
from ..common.checks import FLOATS, Checks
from ..common.fast_path import fast_path, obstacle
from ..common.library import INNER_OPS, backward_of, call, composite, inner, needs_grad, ops, pin, unshared
from .top_k import BUNDLES, GIVEN, GROUPS, LOSSES, SCORING, check_given, check_rule, fake_tallied_top_k, unusual_choice

Routed = tuple[Tensor, Tensor, Tensor, Tensor]
_NARROW = (torch.bfloat16, torch.float16)


def _check(
    tokens: Tensor,
    weight: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    rule: Rule,
    expert_ids: Tensor | None,
) -> None:
    check = Checks("nn.Router", any_derivative=True)
    check.tensor("x", tokens, FLOATS, "T, H")
    check.tensor("weight", weight, FLOATS, "E, H", None, tokens.shape[1])
    check.tensor("selection_bias", selection_bias, FLOATS, "E", weight.shape[0])
    check.tensor("mask", mask, (torch.bool,), "T", tokens.shape[0])
    check_rule(check, rule, int(weight.shape[0]), "top_k")
    check_given(check, expert_ids, tokens, rule.k)
    check.row_limit("T * k", tokens.shape[0] * rule.k)


@inner(
    f"_route_tokens(Tensor tokens, Tensor weight, Tensor? selection_bias, Tensor? mask, {SCORING}, {GROUPS}, {LOSSES},"
    f" {GIVEN}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    plain=plain.route_tokens,
    program=lambda: _kernels.routing.router.route_tokens,
    varying=("tokens", "mask", "expert_ids"),
    bundles=BUNDLES,
    check=_check,
)
def _route_tokens(tokens: Tensor, weight: Tensor, k: int) -> tuple[Tensor, ...]:
    """For 16-bit tokens: the results of `_tallied_top_k`, and the logits."""
    pin(tokens.shape[1], *weight.shape)
    logits = tokens.new_empty(tokens.shape[0], weight.shape[0], dtype=torch.float32)
    return *fake_tallied_top_k(logits, k), logits


@inner(
    "_route_tokens_backward(Tensor logits, Tensor ids, Tensor? d_probs, Tensor? d_loss, Tensor? counts, Tensor? tokens,"
    f" Tensor? weight, ScalarType token_dtype, ScalarType weight_dtype, {SCORING}, {LOSSES}) -> (Tensor, Tensor)",
    plain=plain.route_tokens_backward,
    program=lambda: _kernels.routing.router.route_tokens_backward,
    varying=("logits", "ids", "d_probs", "tokens"),
    bundles=BUNDLES,
)
def _route_tokens_backward(
    logits: Tensor, tokens: Tensor | None, weight: Tensor | None, token_dtype: torch.dtype, weight_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The gradients of the tokens and of the weight. Each is empty if the other operand is `None`."""
    pin(logits.shape[1], *(each.shape[1] for each in (tokens, weight) if each is not None))
    return (
        logits.new_empty((0,) if weight is None else (logits.shape[0], weight.shape[1]), dtype=token_dtype),
        logits.new_empty((0,) if tokens is None else (logits.shape[1], tokens.shape[1]), dtype=weight_dtype),
    )


def _save(ctx: Any, output: tuple[Tensor, ...], tokens: Tensor, weight: Tensor, rule: Rule) -> None:
    ids, _, loss, counts, logits = output
    operands = tokens if weight.requires_grad else None, weight if tokens.requires_grad else None
    ctx.save_for_backward(logits, ids, counts if rule.has_loss else None, *operands)
    ctx.mark_non_differentiable(*([] if rule.has_loss else [loss]))
    ctx.dtypes, ctx.rule = (tokens.dtype, weight.dtype), rule


@backward_of("_route_tokens", setup=_save, differentiable=True)
def _gradient(
    ctx: Any,
    wanted: set[str],
    d_ids: None,
    d_probs: Tensor | None,
    d_loss: Tensor | None,
    d_counts: None,
    d_logits: Tensor | None,
) -> dict[str, Tensor]:
    """Only a second derivative comes through the logits."""
    logits, ids, counts, tokens, weight = ctx.saved_tensors
    if d_loss is None or counts is None:
        d_loss = counts = None
    tensors, (token_dtype, weight_dtype) = (logits, ids, d_probs, d_loss, counts, tokens, weight), ctx.dtypes
    if torch.is_grad_enabled() or d_logits is not None:
        dx, dw = plain.route_tokens_backward(*tensors, token_dtype, weight_dtype, ctx.rule, d_logits)
    else:
        dx, dw = call("_route_tokens_backward", *tensors, token_dtype, weight_dtype, *ctx.rule.for_backward)
    return dict(tokens=dx, weight=dw)


@composite(
    "_router(Tensor tokens, Tensor weight, Tensor? selection_bias, Tensor? mask, int k, str score, bool renormalize,"
    f" float scale, {GROUPS}, {LOSSES}, {GIVEN}) -> (Tensor, Tensor, Tensor, Tensor)",
    bundles=BUNDLES,
)
def _router(
    tokens: Tensor,
    weight: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    rule: Rule,
    expert_ids: Tensor | None,
) -> Routed:
    _check(tokens, weight, selection_bias, mask, rule, expert_ids)
    if mask is not None:  # whatever a masked token holds must not reach the weight's gradient
        tokens = torch.where(mask.unsqueeze(1), tokens, 0)
    is_transformed = has_unsupported_derivative(tokens) or has_unsupported_derivative(weight)
    if tokens.dtype in _NARROW and not is_transformed:
        weight = weight.float() if weight.dtype == torch.float64 else weight
        return call("_route_tokens", tokens, weight, selection_bias, mask, *rule, expert_ids)[:4]
    kind, wide = tokens.device.type, sum_dtype(tokens.dtype)
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext():
        logits = tokens.to(wide) @ weight.to(wide).T
    if is_transformed:
        return plain.tallied_top_k(logits, selection_bias, mask, rule, expert_ids)
    return call("_tallied_top_k", logits, selection_bias, mask, *rule, expert_ids)


def _is_zero(factor: Any) -> bool:
    return isinstance(factor, NUMBERS) and factor == 0


def _weighted_outside(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, rule: Rule, given: Tensor | None
) -> Routed:
    """For factors that an op's `float` would fix: tensors, and a graph's variables. Each loss takes a call."""

    def call(balance_loss: float, z_loss: float) -> Routed:
        unit = rule._replace(scale=1.0, balance_loss=balance_loss, z_loss=z_loss)
        return ops._router.default(tokens, weight, bias, mask, *unit, given)

    if _is_zero(rule.balance_loss):
        ids, probs, z, counts = call(0.0, 0.0 if _is_zero(rule.z_loss) else 1.0)
        loss = z * rule.z_loss
    else:
        ids, probs, balance, counts = call(1.0, 0.0)
        loss = balance * rule.balance_loss
        if not _is_zero(rule.z_loss):
            _, _, z, _ = call(0.0, 1.0)
            loss = loss + z * rule.z_loss
    return ids, probs * rule.scale, loss.reshape(()).to(probs.dtype), counts


@fast_path("nn.Router")
def _at_once(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, rule: Rule, given: Tensor | None
) -> Any:
    tensors = (tokens, weight) if bias is None else (tokens, weight, bias)
    if reason := obstacle(tensors if given is None else (*tensors, given)) or unusual_choice(rule, tokens, bias, given):
        return reason
    if mask is not None or tokens.dtype not in _NARROW or weight.dtype == torch.float64:
        return "it has a mask, or tokens that are not 16-bit"
    return INNER_OPS["_route_tokens"].unwatched(needs_grad(tokens, weight), tokens, weight, bias, None, *rule, given)[
        :4
    ]


def _routed(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, rule: Rule, given: Tensor | None
) -> Routed:
    factors = rule.scale, rule.balance_loss, rule.z_loss
    if not all([isinstance(each, NUMBERS) for each in factors]):
        return _weighted_outside(tokens, weight, bias, mask, rule, given)
    if (found := _at_once(tokens, weight, bias, mask, rule, given)) is not None:
        return found
    if any_symbolic(*factors) and is_finite(rule.scale):
        return _weighted_outside(tokens, weight, bias, mask, rule, given)
    return ops._router.default(tokens, weight, bias, mask, *rule, given)


def route_tokens(
    tokens: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, rule: Rule, given: Tensor | None
) -> Routed:
    """`_router` for tokens `[T, H]`."""
    ids, probs, loss, counts = _routed(tokens, weight, bias, mask, rule, given)
    # The loss's gradient reads the counts, and autograd would not notice a caller who all-reduces them in place.
    # `jit.trace` compares its graph with one that it makes under `no_grad`.
    return ids, probs, loss, unshared(counts) if loss.requires_grad or torch.jit.is_tracing() else counts
