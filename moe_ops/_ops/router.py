"""What `nn.Router` runs: fp32 logits from tokens of any dtype, and then the choice."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._plain import top_k as plain
from .._plain.top_k import Rule
from .checks import FLOATS, Checks
from .library import backward_of, composite, detached, inner, ops, pin
from .top_k import GROUPS, LOSSES, check_rule


@inner(
    "_router_logits(Tensor tokens, Tensor weight) -> Tensor",
    plain=plain.router_logits,
    program=lambda: _kernels.routing.projection.logits,
    varying=("tokens",),
)
def _router_logits(tokens: Tensor, weight: Tensor) -> Tensor:
    """For 16-bit tokens."""
    pin(tokens.shape[1], *weight.shape)
    return tokens.new_empty(tokens.shape[0], weight.shape[0], dtype=torch.float32)


@inner(
    "_router_token_grad(Tensor grad, Tensor weight, ScalarType dtype) -> Tensor",
    plain=plain.router_token_grad,
    program=lambda: _kernels.routing.projection.token_grad,
    varying=("grad",),
)
def _router_token_grad(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    pin(grad.shape[1], *weight.shape)
    return grad.new_empty(grad.shape[0], weight.shape[1], dtype=dtype)


@inner(
    "_router_weight_grad(Tensor grad, Tensor tokens, ScalarType dtype) -> Tensor",
    plain=plain.router_weight_grad,
    program=lambda: _kernels.routing.projection.weight_grad,
    varying=("grad", "tokens"),
)
def _router_weight_grad(grad: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    pin(grad.shape[1], tokens.shape[1])
    return grad.new_empty(grad.shape[1], tokens.shape[1], dtype=dtype)


def _save(ctx: Any, output: Tensor, tokens: Tensor, weight: Tensor) -> None:
    ctx.save_for_backward(tokens if weight.requires_grad else None, weight if tokens.requires_grad else None)
    ctx.token_dtype, ctx.weight_dtype = tokens.dtype, weight.dtype


@backward_of("_router_logits", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    (tokens, weight), found = ctx.saved_tensors, {}
    if "tokens" in wanted:
        found["tokens"] = detached("_router_token_grad", grad, weight, ctx.token_dtype)
    if "weight" in wanted:
        found["weight"] = detached("_router_weight_grad", grad, tokens, ctx.weight_dtype)
    return found


def _wide_logits(tokens: Tensor, weight: Tensor) -> Tensor:
    if tokens.element_size() == 2:
        return ops._router_logits.default(tokens, weight.float() if weight.dtype == torch.float64 else weight)
    kind = tokens.device.type
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext():
        return tokens @ weight.to(tokens.dtype).T


@composite(
    "_router(Tensor tokens, Tensor weight, Tensor? selection_bias, Tensor? mask, int k, str score, bool renormalize,"
    f" float scale, {GROUPS}, {LOSSES}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _router(
    tokens: Tensor,
    weight: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    k: int,
    score: str,
    renormalize: bool,
    scale: float,
    num_groups: int,
    top_groups: int,
    balance_loss: float,
    z_loss: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check, rule = Checks("nn.Router"), Rule(k, score, renormalize, scale, num_groups, top_groups, balance_loss, z_loss)
    check.tensor("x", tokens, FLOATS, "T, H")
    check.tensor("weight", weight, FLOATS, "E, H", None, tokens.shape[1])
    check.tensor("selection_bias", selection_bias, FLOATS, "E", weight.shape[0])
    check.tensor("mask", mask, (torch.bool,), "T", tokens.shape[0])
    check_rule(check, rule, int(weight.shape[0]), "top_k")
    check.row_limit("T * k", tokens.shape[0] * k)
    if mask is not None:  # whatever a masked token holds must not reach the weight's gradient
        tokens = torch.where(mask.unsqueeze(1), tokens, 0)
    logits = _wide_logits(tokens, weight)
    ids, probs, loss, counts = ops._tallied_top_k.default(logits, selection_bias, mask, **rule._asdict())
    return ids, probs, (loss if balance_loss or z_loss else loss.detach()).squeeze(0), counts
