"""The expert layer as inner ops. Backward keeps only `x`, the pre-activation and the routing."""

from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._formats.operands import LayerTargets, Maps, Mlps, Rows, Target, Weight
from .._plain import experts as plain
from .._plain.activations import ACTIVATIONS, activation_of
from .._runtime.dtypes import sum_dtype
from .checks import check_maps, check_offsets
from .dtypes import target_of
from .library import backward_of, composite, inner, ops, pin
from .permute import as_single_choice

MAPS = "Tensor row_of_slot, Tensor slot_of_row, Tensor offsets"
WEIGHTS = "Tensor w_up, Tensor w_down, Tensor? up_bias, Tensor? down_bias"
ACTIVATION = "str activation, float alpha, float limit"


def _mlps(
    w_up: Tensor,
    w_down: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Mlps:
    return Mlps(Weight(w_up.mT, up_bias), activation_of(activation, alpha, limit), Weight(w_down.mT, down_bias))


def _targets(
    x_dtype: torch.dtype | None,
    probs_dtype: torch.dtype | None,
    up_dtype: torch.dtype | None,
    up_transposed: bool,
    down_dtype: torch.dtype | None,
    down_transposed: bool,
    up_bias_dtype: torch.dtype | None,
) -> LayerTargets:
    up = None if up_dtype is None else Target(up_dtype, up_transposed)
    down = None if down_dtype is None else Target(down_dtype, down_transposed)
    return LayerTargets(x_dtype, probs_dtype, up, down, up_bias_dtype)


_BUNDLES: dict[str, Any] = dict(maps=Maps, mlps=_mlps, targets=_targets, curve=activation_of)


def _check_values(maps: Maps) -> None:
    check_maps("permute", maps.row_of_slot, maps.slot_of_row)
    check_offsets("grouped_mm", maps.offsets, maps.slot_of_row.shape[0])


@inner(
    f"_experts(Tensor x, {MAPS}, Tensor? probs, {WEIGHTS}, Tensor? up_master, Tensor? down_master, {ACTIVATION},"
    " bool probs_first, bool save) -> (Tensor, Tensor)",
    plain=plain.experts,
    program=lambda: _kernels.layer.forward.experts,
    varying=("x", "row_of_slot", "slot_of_row", "probs"),
    bundles=_BUNDLES,
    check_values=_check_values,
)
def _experts(x: Tensor, maps: Maps, w_up: Tensor, w_down: Tensor, save: bool) -> tuple[Tensor, Tensor]:
    """The output, and the pre-activation if `save` asks for it."""
    pin(x.shape[1], maps.row_of_slot.shape[1], *w_up.shape, *w_down.shape)
    kept_rows = maps.slot_of_row.shape[0] if save else 0
    return x.new_empty(x.shape[0], w_down.shape[1]), x.new_empty(kept_rows, w_up.shape[1])


@inner(
    f"_few_tokens(Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, {ACTIVATION}) -> Tensor",
    plain=plain.few_tokens,
    program=lambda: _kernels.layer.few_tokens.few_tokens,
    varying=("x", "expert_ids", "probs"),
    bundles=_BUNDLES,
)
def _few_tokens(x: Tensor, expert_ids: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """The layer without a routing, for a call that needs no gradient."""
    pin(x.shape[1], expert_ids.shape[1], *w_up.shape, *w_down.shape)
    return x.new_empty(x.shape[0], w_down.shape[1])


@inner(
    f"_experts_backward(Tensor grad, Tensor hidden, Tensor x, {MAPS}, Tensor? probs, Tensor w_up, Tensor w_down,"
    f" {ACTIVATION}, ScalarType? x_dtype, ScalarType? probs_dtype, ScalarType? up_dtype, bool up_transposed,"
    " ScalarType? down_dtype, bool down_transposed, ScalarType? up_bias_dtype)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    plain=plain.experts_backward,
    program=lambda: _kernels.layer.backward.experts_backward,
    varying=("grad", "hidden", "x", "row_of_slot", "slot_of_row", "probs"),
    bundles=_BUNDLES,
)
def _experts_backward(
    x: Tensor, row_of_slot: Tensor, w_up: Tensor, w_down: Tensor, targets: LayerTargets
) -> tuple[Tensor, ...]:
    """Each gradient that has a dtype. The others are empty."""

    def gradient(shape: Any, dtype: torch.dtype | None) -> Tensor:
        return x.new_empty(0) if dtype is None else x.new_empty(shape, dtype=dtype)

    def of_weight(w: Tensor, target: Target | None) -> Tensor:
        return x.new_empty(0) if target is None else gradient(target.viewed(w).shape, target.dtype)

    return (
        gradient(x.shape, targets.x),
        gradient(row_of_slot.shape, targets.probs),
        of_weight(w_up, targets.up),
        of_weight(w_down, targets.down),
        gradient(w_up.shape[:2], targets.up_bias),
    )


@inner(
    "_activation_backward(Tensor hidden, Tensor? grad, Tensor? slot_of_row, Tensor? probs, SymInt num_slots,"
    f" {ACTIVATION}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    plain=plain.activation_backward,
    program=lambda: _kernels.layer.activation_backward.activation_backward,
    varying=("hidden", "grad", "slot_of_row", "probs"),
    bundles=_BUNDLES,
)
def _activation_backward(hidden: Tensor, activation: str, wanted: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
    """The pre-activation's gradient, the weighted activation, and each row's probability gradient, where wanted."""
    of_hidden, of_weighted, of_probs = (hidden.shape[0] if want else 0 for want in wanted)
    return (
        hidden.new_empty(of_hidden, hidden.shape[1]),
        hidden.new_empty(of_weighted, hidden.shape[1] // ACTIVATIONS[activation].inputs),
        hidden.new_empty(of_probs, 1, dtype=sum_dtype(hidden.dtype)),
    )


@composite(
    "_down_backward(Tensor hidden, Tensor grad, Tensor w_down, Tensor offsets, Tensor slot_of_row, Tensor? probs,"
    f" SymInt num_slots, {ACTIVATION}, bool[] wanted) -> (Tensor, Tensor, Tensor)"
)
def _down_backward(
    hidden: Tensor,
    grad: Tensor,
    w_down: Tensor,
    offsets: Tensor,
    slot_of_row: Tensor,
    probs: Tensor | None,
    num_slots: int,
    activation: str,
    alpha: float,
    limit: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Stored programs of version 0.1 may hold this."""
    upstream = ops._product(grad, w_down, offsets, None, hidden.dtype, None, 1)
    return ops._activation_backward(hidden, upstream, slot_of_row, probs, num_slots, activation, alpha, limit, wanted)


def _save(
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
) -> None:
    if expert_ids is None:
        ctx.mark_non_differentiable(output[1])
    hidden = output[1] if save else None
    ctx.save_for_backward(
        x, probs, w_up, w_down, up_bias, down_bias, hidden, expert_ids, row_of_slot, slot_of_row, offsets
    )
    ctx.activation, ctx.probs_first = (activation, alpha, limit), probs_first
    ctx.up, ctx.down = target_of(w_up, up_master), target_of(w_down, down_master)


@backward_of("_few_tokens", setup=_save)
@backward_of("_experts", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor, _: None = None) -> dict[str, Tensor]:
    x, probs, w_up, w_down, up_bias, down_bias, hidden, expert_ids, *routing = ctx.saved_tensors
    # A program that was exported without gradients has kept less.
    if expert_ids is not None:
        *routing, _ = ops._route(expert_ids, w_up.shape[0], expert_ids.numel(), 1, expert_ids.numel())
    maps = Maps(*routing)
    if hidden is None:
        _, hidden = ops._experts(
            x, *maps, probs, w_up, w_down, up_bias, down_bias, None, None, *ctx.activation, ctx.probs_first, save=True
        )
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
    found["x"], found["probs"], d_up, d_down, found["up_bias"] = ops._experts_backward.default(
        *(grad, hidden, x, *maps, probs, w_up, w_down, *ctx.activation),
        x_dtype=x.dtype if "x" in wanted else None,
        probs_dtype=probs_dtype,
        up_dtype=ctx.up.dtype if wanted & {"w_up", "up_master"} else None,
        up_transposed=ctx.up.transposed,
        down_dtype=ctx.down.dtype if wanted & {"w_down", "down_master"} else None,
        down_transposed=ctx.down.transposed,
        up_bias_dtype=up_bias.dtype if "up_bias" in wanted else None,
    )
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
