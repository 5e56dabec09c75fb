"""What the expert layer's inner ops keep for backward, and their gradient."""

from typing import Any

from torch import Tensor

from .._formats.operands import Maps, Rows
from .._runtime.dtypes import sum_dtype
from . import fused_layer  # noqa: F401  (defines the ops)
from .adapters import Adapters, as_factor, gradient_order
from .dtypes import target_of
from .encodings import Encodings
from .library import backward_of, detached, ops
from .permute import as_single_choice

_FACTORS = ("up_a", "up_b", "down_a", "down_b")


def _passes(*, quantized: bool, adapted: bool) -> tuple[Any, Any]:
    if quantized and adapted:
        return ops._quantized_adapted_experts, ops._quantized_adapted_experts_backward
    if quantized:
        return ops._quantized_experts, ops._quantized_experts_backward
    return (ops._adapted_experts, ops._adapted_experts_backward) if adapted else (ops._experts, ops._experts_backward)


def keep(
    ctx: Any,
    output: Any,
    x: Tensor,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    row_of_slot: Tensor | None = None,
    slot_of_row: Tensor | None = None,
    offsets: Tensor | None = None,
    expert_ids: Tensor | None = None,
    up_master: Tensor | None = None,
    down_master: Tensor | None = None,
    probs_first: bool = False,
    save: bool = False,
    adapters: Adapters | None = None,
    transposed: bool = False,
    encodings: Encodings | None = None,
) -> None:
    if expert_ids is None:
        ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(
        *(x, probs, w_up, w_down, up_bias, down_bias, expert_ids, row_of_slot, slot_of_row, offsets),
        *(encodings.scales() if encodings else ()),
        *(adapters.factors() if adapters else ()),
        *(output[1:] if save else ()),
    )
    ctx.formats = encodings and (encodings.up_format, encodings.down_format)
    ctx.adapters = adapters and (adapters.up_scale, adapters.down_scale, transposed)
    ctx.activation, ctx.probs_first = (activation, alpha, limit), probs_first
    ctx.up, ctx.down = target_of(w_up, up_master), target_of(w_down, down_master)


@backward_of("_quantized_adapted_few_tokens", setup=keep)
@backward_of("_quantized_adapted_experts", setup=keep)
@backward_of("_quantized_few_tokens", setup=keep)
@backward_of("_quantized_experts", setup=keep)
@backward_of("_adapted_few_tokens", setup=keep)
@backward_of("_adapted_experts", setup=keep)
@backward_of("_few_tokens", setup=keep)
@backward_of("_experts", setup=keep)
def gradient(ctx: Any, wanted: set[str], grad: Tensor, *of_kept: None) -> dict[str, Tensor]:
    x, probs, w_up, w_down, up_bias, down_bias, expert_ids, row_of_slot, slot_of_row, offsets, *kept = ctx.saved_tensors
    forward, backward = _passes(quantized=bool(ctx.formats), adapted=bool(ctx.adapters))
    orders = {}
    extras: tuple[Any, ...] = ()
    if ctx.formats:
        up_scales, down_scales, kept = kept[:2], kept[2:4], kept[4:]
        extras = (ctx.formats[0], *up_scales, ctx.formats[1], *down_scales)
    if ctx.adapters:
        (up_a, up_b, down_a, down_b, *kept), (up_scale, down_scale, transposed) = kept, ctx.adapters
        adapters = Adapters(up_a, up_b, up_scale, down_a, down_b, down_scale)
        extras += (*adapters, transposed)
        orders = {name: gradient_order(getattr(adapters, name), name, wanted) for name in _FACTORS}
    # A program that was exported without gradients has kept less.
    if expert_ids is not None:
        row_of_slot, slot_of_row, offsets, _ = ops._route(
            expert_ids, w_up.shape[0], expert_ids.numel(), 1, expert_ids.numel()
        )
    maps = Maps(row_of_slot, slot_of_row, offsets)
    if not kept:
        weights = w_up, w_down, up_bias, down_bias, None, None
        _, *kept = forward(x, *maps, probs, *weights, *ctx.activation, ctx.probs_first, True, *extras)
    hidden, *of_adapters = kept
    grad = grad.contiguous()
    weights_bias = down_bias is not None and probs is not None and not ctx.probs_first
    found = {}
    if "down_bias" in wanted:
        bias_probs = probs if weights_bias else None
        top_k = maps.tokens(grad).top_k
        found["down_bias"] = ops._group_sum(grad, maps.offsets, down_bias.dtype, maps.slot_of_row, bias_probs, top_k)
    if not wanted - {"down_bias"}:
        return found

    probs_dtype = None if "probs" not in wanted else sum_dtype(x.dtype) if weights_bias else probs.dtype
    found["x"], found["probs"], d_up, d_down, found["up_bias"], *d_factors = detached(
        backward.__name__,
        *(grad, hidden, x, *maps, probs, w_up, w_down, *ctx.activation, *extras, *of_adapters, *orders.values()),
        x_dtype=x.dtype if "x" in wanted else None,
        probs_dtype=probs_dtype,
        up_dtype=ctx.up.dtype if wanted & {"w_up", "up_master"} else None,
        up_transposed=ctx.up.transposed,
        down_dtype=ctx.down.dtype if wanted & {"w_down", "down_master"} else None,
        down_transposed=ctx.down.transposed,
        up_bias_dtype=up_bias.dtype if "up_bias" in wanted else None,
    )
    for (name, order), stored in zip(orders.items(), d_factors, strict=True):
        if order:
            found[name] = as_factor(stored, name, order)
    if wanted & {"w_up", "up_master"}:
        found["w_up"] = found["up_master"] = ctx.up.viewed(d_up)
    if wanted & {"w_down", "down_master"}:
        found["w_down"] = found["down_master"] = ctx.down.viewed(d_down)
    if probs_dtype and weights_bias:
        found["probs"] = (found["probs"] + _through_bias(maps.tokens(grad), down_bias, maps)).to(probs.dtype)
    return found


def _through_bias(grad: Rows, bias: Tensor, maps: Maps) -> Tensor:
    """The part of the probabilities' gradient that comes from weighting the down projection's bias."""
    dtype = grad.data.dtype
    column = bias.to(dtype).unsqueeze(2)
    dots = ops._product(grad.data, column, maps.offsets, None, sum_dtype(dtype), grad.slot_of_row, grad.top_k)
    return ops._unpermute(dots, as_single_choice(maps.row_of_slot), maps.slot_of_row, None).view(maps.row_of_slot.shape)
