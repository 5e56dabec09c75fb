"""The layer's checks. Some are ops too, for Python code that Dynamo traces: it could not trace the checks."""

import math

import torch
from torch import Tensor

from ..._formats import FP8_OPTIONS
from ..._formats.encoded import Encoded
from ..._values.activations import ACTIVATIONS, are_caps
from ..common.adapters import Adapters, check_adapters
from ..common.checks import FLOATS, INTEGERS, Checks, check_groups
from ..common.encodings import check_frozen, stand_in
from ..common.library import composite, needs_grad
from ..routing.route import Routed, checked_route
from .arguments import ACTIVATION, WEIGHTS, Experts
from .steps import Parameters


def check_choices(check: Checks, x: Tensor, expert_ids: Tensor, probs: Tensor) -> None:
    check.tensor("x", x, FLOATS, "T, H")
    check.tensor("expert_ids", expert_ids, INTEGERS, "T, k", x.shape[0])
    check.tensor("probs", probs, FLOATS, "T, k", *expert_ids.shape)


def check_mlps(check: Checks, x: Tensor, parameters: Parameters, *, fp8: str | None, activation: str | None) -> None:
    """`activation` is `None` for a callable, whose widths the products check."""
    w_up, w_down, up_bias, down_bias = parameters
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
    check.option("fp8", fp8, FP8_OPTIONS)


@composite("_stacked(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, str? activation, str op) -> Tensor")
def stacked(x: Tensor, w_gate: Tensor | None, w_up: Tensor, w_down: Tensor, activation: str | None, op: str) -> Tensor:
    """Checks a separate gate, and gives what stands for the whole up projection in the other checks."""
    if w_gate is None:
        return w_up
    check = Checks(op)
    check.tensor("x", x, FLOATS, "R, H" if op == "grouped_mlp" else "T, H")
    check.tensor("w_down", w_down, FLOATS, "E, H, I")
    experts, _, inner_width = w_down.shape
    for name, w in (("w_gate", w_gate), ("w_up", w_up)):
        check.tensor(name, w, FLOATS, "E, I, H", experts, inner_width, x.shape[1])
    if activation is not None:
        check.option("activation", activation, ACTIVATIONS)
        cure = "; 'swiglu_oss_halves' is the same function" if activation == "swiglu_oss" else ""
        check.that(
            ACTIVATIONS[activation].layout == "halves",
            lambda: f"w_gate needs an activation that takes the gate first and then up, got {activation!r}{cure}",
        )
    return w_up.new_empty(()).expand(experts, 2 * inner_width, x.shape[1])


def check_gate(check: Checks, activation: str | None, alpha: float, limit: float, clamp: Tensor | None = None) -> None:
    check.tensor("clamp", clamp, (torch.float32, torch.float64), "2", 2)
    check.that(not needs_grad(clamp), lambda: "clamp has no gradient, but requires one; detach it")
    check.that(math.isfinite(alpha), lambda: f"alpha must be finite, got {alpha}")
    check.at_least("limit", limit, 0)
    check.that(
        activation != "swiglu_softcap" or clamp is not None or are_caps(alpha, limit),
        lambda: f"alpha and limit must be caps between 1e-30 and 1e30 for 'swiglu_softcap', got {alpha} and {limit}",
    )


def check_frozen_weights(check: Checks, experts: Experts) -> None:
    for name, w in zip(("w_up", "w_down"), experts.weights(), strict=True):
        if isinstance(w, Encoded):
            check_frozen(check, name, w)


def check_experts(check: Checks, x: Tensor, experts: Experts, *, fp8: str | None) -> None:
    check_frozen_weights(check, experts)
    w_up, w_down = map(stand_in, experts.weights())
    w_up = stacked(x, experts.w_gate, w_up, w_down, experts.activation, check.op)
    parameters = Parameters(w_up, w_down, experts.up_bias, experts.down_bias)
    check_mlps(check, x, parameters, fp8=fp8, activation=experts.activation)
    check_gate(check, experts.activation, experts.alpha, experts.limit, experts.clamp)
    if any(factor is not None for factor in (experts.up_a, experts.up_b, experts.down_a, experts.down_b)):
        check_adapters(w_up, w_down, Adapters(*experts[9:15]), check.op)


def check_tokens(
    check: Checks, x: Tensor, expert_ids: Tensor, probs: Tensor, experts: Experts, *, fp8: str | None
) -> None:
    """Every check of `experts` with a named activation."""
    check_choices(check, x, expert_ids, probs)
    check_experts(check, x, experts, fp8=fp8)


@composite(
    f"_route_layer(Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, str? fp8, SymInt? capacity)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    bundles=dict(parameters=Parameters),
)
def _route_layer(
    x: Tensor, expert_ids: Tensor, probs: Tensor, parameters: Parameters, fp8: str | None, capacity: int | None
) -> Routed:
    """The checks and the routing of `experts`, for a call that no public op takes."""
    check = Checks("experts")
    check_choices(check, x, expert_ids, probs)
    check_mlps(check, x, parameters, fp8=fp8, activation=None)
    return checked_route(check, expert_ids, int(parameters.w_up.shape[0]), 1, capacity)


@composite(
    f"_check_layer(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, {ACTIVATION}) -> ()",
    bundles=dict(parameters=Parameters),
)
def _check_layer(
    x: Tensor, expert_ids: Tensor, probs: Tensor, parameters: Parameters, activation: str, alpha: float, limit: float
) -> None:
    """What `_route_layer` leaves unchecked of a named activation."""
    check = Checks("experts")
    check_choices(check, x, expert_ids, probs)
    check_mlps(check, x, parameters, fp8=None, activation=activation)
    check_gate(check, activation, alpha, limit)


@composite(
    f"_check_sorted(Tensor x, Tensor offsets, {WEIGHTS}, str? fp8, str? activation, float alpha, float limit) -> ()",
    bundles=dict(parameters=Parameters),
)
def _check_sorted(
    x: Tensor,
    offsets: Tensor,
    parameters: Parameters,
    fp8: str | None,
    activation: str | None,
    alpha: float,
    limit: float,
) -> None:
    """The same for `grouped_mlp`."""
    check = Checks("grouped_mlp")
    check.tensor("x", x, FLOATS, "R, H")
    check_mlps(check, x, parameters, fp8=fp8, activation=activation)
    check_groups(check, x, offsets, parameters.w_down.shape[0])
    check_gate(check, activation, alpha, limit)
