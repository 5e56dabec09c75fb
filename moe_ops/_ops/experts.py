"""`experts`: the whole layer as one differentiable op that keeps only `x`, the pre-activation and the routing."""

import math
from typing import Any

from torch import Tensor

from .._plain import experts as plain
from .._plain.activations import ACTIVATIONS
from .._runtime.dtypes import gathers_in_loads, sum_dtype
from .checks import FLOATS, INTEGERS, Checks, check_maps, check_offsets
from .dtypes import cast_weight, operand_dtype
from .fp8 import RECIPES, Source, fp8_linear
from .grouped_mm import Rows, Target
from .library import backward_of, composite, inner, needs_grad, ops, pin
from .permute import as_single_choice
from .route import Maps, checked_route

_LAYER = (
    "Tensor x, Tensor row_of_slot, Tensor slot_of_row, Tensor offsets, Tensor? probs, Tensor w_up, Tensor w_down,"
    " Tensor? up_bias, Tensor? down_bias"
)
_ACTIVATION = "str activation, float alpha, float limit"
# Positions of the differentiable arguments of `_experts`.
_X, _PROBS, _W_UP, _W_DOWN, _UP_BIAS, _DOWN_BIAS, _UP_MASTER, _DOWN_MASTER = 0, 4, 5, 6, 7, 8, 9, 10


def _check_values(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, offsets: Tensor, *rest: Any) -> None:
    check_maps("permute", row_of_slot, slot_of_row)
    check_offsets("grouped_mm", offsets, slot_of_row.shape[0])


@inner(
    f"_experts({_LAYER}, Tensor? up_master, Tensor? down_master, {_ACTIVATION}, bool probs_first, bool save)"
    " -> (Tensor, Tensor)",
    plain=plain.experts,
    program="layer.experts.experts",
    check_values=_check_values,
)
def _experts(
    x: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    offsets: Tensor,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    pin(x.shape[1], row_of_slot.shape[1], *w_up.shape, *w_down.shape)
    save = rest[-1]
    return x.new_empty(x.shape[0], w_down.shape[1]), x.new_empty(slot_of_row.shape[0] if save else 0, w_up.shape[1])


@inner(
    f"_activation_backward(Tensor hidden, Tensor? grad, Tensor? slot_of_row, Tensor? probs, SymInt num_slots,"
    f" {_ACTIVATION}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    plain=plain.activation_backward,
    program="common.activation.activation_backward",
)
def _activation_backward(hidden: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The pre-activation's gradient, the weighted activation, and each row's probability gradient, where wanted."""
    activation, _, _, wanted = rest[-4:]
    rows = [hidden.shape[0] if want else 0 for want in wanted]
    return (
        hidden.new_empty(rows[0], hidden.shape[1]),
        hidden.new_empty(rows[1], hidden.shape[1] // ACTIVATIONS[activation].inputs),
        hidden.new_empty(rows[2], 1, dtype=sum_dtype(hidden.dtype)),
    )


inner(
    "_down_backward(Tensor hidden, Tensor grad, Tensor w_down, Tensor offsets, Tensor slot_of_row, Tensor? probs,"
    f" SymInt num_slots, {_ACTIVATION}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    plain=plain.down_backward,
    program="layer.down_backward.down_backward",
)(_activation_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:_UP_MASTER], output[1])
    *ctx.activation, ctx.probs_first, ctx.saved_hidden = inputs[_DOWN_MASTER + 1 :]
    ctx.up = Target.of(inputs[_W_UP], inputs[_UP_MASTER])
    ctx.down = Target.of(inputs[_W_DOWN], inputs[_DOWN_MASTER])
    ctx.up_position = _W_UP if inputs[_UP_MASTER] is None else _UP_MASTER
    ctx.down_position = _W_DOWN if inputs[_DOWN_MASTER] is None else _DOWN_MASTER


def _token_rows(tokens: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, gathers: bool) -> Rows:
    if gathers:
        return Rows(tokens, slot_of_row, max(int(row_of_slot.shape[1]), 1))
    return Rows(ops._permute(tokens, row_of_slot, slot_of_row))


@backward_of("_experts", setup=_save)
def _gradient(ctx: Any, grad: Tensor, _: None) -> dict[int, Tensor]:
    """With `G = grad @ w_down` and the activation `A` recomputed, a probability's gradient is `G . A`.

    The down projection's output is therefore never kept (SonicMoE, arXiv:2512.14080).
    """
    *layer, hidden = ctx.saved_tensors
    x, row_of_slot, slot_of_row, offsets, probs, w_up, w_down, up_bias, down_bias = layer
    wants, top_k = ctx.needs_input_grad, max(int(row_of_slot.shape[1]), 1)
    if not ctx.saved_hidden:  # a program exported without gradients
        hidden = ops._experts(*layer, None, None, *ctx.activation, ctx.probs_first, True)[1]
    grad = grad.contiguous()
    weights_bias = down_bias is not None and probs is not None and not ctx.probs_first
    found = {}

    if wants[_DOWN_BIAS]:
        bias_probs = probs if weights_bias else None
        found[_DOWN_BIAS] = ops._group_sum(grad, offsets, down_bias.dtype, slot_of_row, bias_probs, top_k)
    wanted = [wants[_X] or wants[ctx.up_position] or wants[_UP_BIAS], wants[ctx.down_position], wants[_PROBS]]
    if not any(wanted):
        return found

    gathers = gathers_in_loads(w_down.shape[2], w_down.shape[2] * wants[ctx.down_position])
    d_rows = _token_rows(grad, row_of_slot, slot_of_row, gathers)
    weighting = (slot_of_row, probs, row_of_slot.numel(), *ctx.activation, wanted)
    if gathers:
        d_hidden, weighted, d_row_probs = ops._activation_backward(
            hidden, d_rows.times(w_down, offsets, x.dtype), *weighting
        )
    else:
        d_hidden, weighted, d_row_probs = ops._down_backward(hidden, d_rows.data, w_down, offsets, *weighting)
    if wants[_PROBS]:
        if weights_bias:
            d_row_probs = d_row_probs + d_rows.times(down_bias.to(x.dtype).unsqueeze(2), offsets, d_row_probs.dtype)
        d_probs = ops._unpermute(d_row_probs, as_single_choice(row_of_slot), slot_of_row, None)
        found[_PROBS] = d_probs.view(probs.shape).to(probs.dtype)
    if wants[ctx.down_position]:
        found[ctx.down_position] = ctx.down.gradient(d_rows, Rows(weighted), offsets)
    del d_rows, weighted

    if wants[_X]:
        found[_X] = ops._unpermute(Rows(d_hidden).times(w_up, offsets, x.dtype), row_of_slot, slot_of_row, None)
    if wants[_UP_BIAS]:
        found[_UP_BIAS] = ops._group_sum(d_hidden, offsets, up_bias.dtype, None, None, 1)
    if wants[ctx.up_position]:
        x_rows = _token_rows(x, row_of_slot, slot_of_row, gathers_in_loads(wgrad_columns=w_up.shape[1]))
        found[ctx.up_position] = ctx.up.gradient(Rows(d_hidden), x_rows, offsets)
    return found


@composite(f"_routed_experts({_LAYER}, {_ACTIVATION}, bool probs_first, str? fp8) -> Tensor")
def routed_experts(
    x: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    offsets: Tensor,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    probs_first: bool,
    fp8: str | None,
) -> Tensor:
    """The layer on a given routing and checked arguments, for `experts` and for the graph passes.

    With `probs_first` the probabilities multiply the activation, and so leave `down_bias` unweighted.
    """
    dtype = operand_dtype(x)
    routed = (x.to(dtype), row_of_slot, slot_of_row, offsets, probs)
    if fp8 is not None:
        hidden = fp8_linear(Source(*routed[:3]), w_up.mT, offsets, up_bias, dtype, fp8)
        activated = Source(hidden, activation=activation, alpha=alpha, limit=limit)
        rows = fp8_linear(activated, w_down.mT, offsets, None if probs_first else down_bias, dtype, fp8)
        out = ops._unpermute(rows, row_of_slot, slot_of_row, probs)
        if down_bias is None or not probs_first:
            return out
        # A product of depth 0 spreads the bias over the rows.
        no_rows, no_weight = rows.new_empty(rows.shape[0], 0), rows.new_empty(w_down.shape[0], 0, w_down.shape[1])
        bias_rows = ops._grouped_mm(no_rows, no_weight, offsets, down_bias, dtype, None)
        return out + ops._unpermute(bias_rows, row_of_slot, slot_of_row, None)
    (up, up_master), (down, down_master) = cast_weight(w_up, dtype), cast_weight(w_down, dtype)
    save = needs_grad(x, probs, w_up, w_down, up_bias, down_bias)
    return ops._experts(
        *routed, up, down, up_bias, down_bias, up_master, down_master, activation, alpha, limit, probs_first, save
    )[0]


def check_layer(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    fp8: str | None,
    activation: str | None = None,
    op: str = "experts",
) -> Checks:
    """`activation` is `None` for a callable, whose widths the products check."""
    check = Checks(op)
    check.tensor("x", x, FLOATS, "T, H")
    check.tensor("expert_ids", expert_ids, INTEGERS, "T, k", x.shape[0])
    check.tensor("probs", probs, FLOATS, "T, k", *expert_ids.shape)
    check.tensor("w_down", w_down, FLOATS, "E, H, I")
    experts, width, inner_width = w_down.shape
    check.at_least("E, the number of experts,", experts, 1)
    if activation is None:
        check.tensor("w_up", w_up, FLOATS, "E, N, H", experts, None, x.shape[1])
    else:
        check.option("activation", activation, ACTIVATIONS)
        inputs = ACTIVATIONS[activation].inputs
        layout = "E, 2I, H" if inputs == 2 else "E, I, H"
        check.tensor("w_up", w_up, FLOATS, layout, experts, inputs * inner_width, x.shape[1])
    check.tensor("up_bias", up_bias, FLOATS, "E, N", experts, w_up.shape[1])
    check.tensor("down_bias", down_bias, FLOATS, "E, H", experts, width)
    check.option("fp8", fp8, RECIPES)
    return check


def check_gate(check: Checks, alpha: float, limit: float) -> None:
    check.that(math.isfinite(alpha), lambda: f"alpha must be finite, got {alpha}")
    check.at_least("limit", limit, 0)


@composite(
    "_route_layer(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, Tensor? up_bias,"
    " Tensor? down_bias, str? fp8, SymInt? capacity) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _route_layer(x: Tensor, expert_ids: Tensor, probs: Tensor, w_up: Tensor, *rest: Any) -> Maps:
    """The checks and the routing of `experts`, for an activation that is a Python function."""
    check = check_layer(x, expert_ids, probs, w_up, *rest[:-1])
    return checked_route(check, expert_ids, int(w_up.shape[0]), 1, rest[-1])


@composite(
    "experts(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, str activation='swiglu',"
    " Tensor? up_bias=None, Tensor? down_bias=None, str? fp8=None, SymInt? capacity=None, float alpha=1.702,"
    " float limit=7.0) -> Tensor"
)
def experts(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: str = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    fp8: str | None = None,
    capacity: int | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    check = check_layer(x, expert_ids, probs, w_up, w_down, up_bias, down_bias, fp8, activation)
    check_gate(check, alpha, limit)
    routing = checked_route(check, expert_ids, int(w_up.shape[0]), 1, capacity)[:3]
    return routed_experts(x, *routing, probs, w_up, w_down, up_bias, down_bias, activation, alpha, limit, False, fp8)
