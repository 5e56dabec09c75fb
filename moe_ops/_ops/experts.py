"""`experts`: the layer's checks, its routing, and the choice of the path for a few tokens."""

import math

import torch
from torch import Tensor

from .._formats import FP8_OPTIONS
from .._kernels.select import FEW_SLOTS, FEW_TOKENS
from .._values.activations import ACTIVATIONS
from .adapters import Adapters, check_adapters
from .checks import FLOATS, INTEGERS, Checks, surely
from .dtypes import cast_weight, operand_dtype
from .fused_layer import ACTIVATION, WEIGHTS
from .layer import Parameters, fuses_gate, routed_experts
from .library import composite, needs_grad, ops
from .route import Routed, checked_route


def check_layer(
    check: Checks,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    parameters: Parameters,
    *,
    fp8: str | None,
    activation: str | None,
) -> None:
    check.tensor("x", x, FLOATS, "T, H")
    check.tensor("expert_ids", expert_ids, INTEGERS, "T, k", x.shape[0])
    check.tensor("probs", probs, FLOATS, "T, k", *expert_ids.shape)
    check_mlps(check, x, parameters, fp8=fp8, activation=activation)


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
    check.tensor("x", x, FLOATS, "T, H" if op == "experts" else "R, H")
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


def check_gate(check: Checks, alpha: float, limit: float, clamp: Tensor | None = None) -> None:
    check.tensor("clamp", clamp, (torch.float32, torch.float64), "2", 2)
    check.that(not needs_grad(clamp), lambda: "clamp has no gradient, but requires one; detach it")
    check.that(math.isfinite(alpha), lambda: f"alpha must be finite, got {alpha}")
    check.at_least("limit", limit, 0)


def check_named_layer(
    check: Checks,
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    parameters: Parameters,
    *,
    curve: tuple[str, float, float, Tensor | None],
    adapters: Adapters,
    fp8: str | None,
) -> Adapters | None:
    """Every check of a call with a named activation. Returns the adapters, if there are any."""
    activation, alpha, limit, clamp = curve
    check_layer(check, x, expert_ids, probs, parameters, fp8=fp8, activation=activation)
    check_gate(check, alpha, limit, clamp)
    return checked_adapters(check, parameters, adapters)


def checked_adapters(check: Checks, parameters: Parameters, adapters: Adapters) -> Adapters | None:
    if all(factor is None for factor in adapters.factors()):
        return None
    check_adapters(parameters.w_up, parameters.w_down, *adapters, op=check.op)
    return adapters


def has_few_tokens(expert_ids: Tensor, w_up: Tensor, w_down: Tensor, *, decodes_to: torch.dtype | None = None) -> bool:
    """A symbolic count that may be larger takes the general path, so that one graph serves every count."""
    tokens, top_k = expert_ids.shape[0], int(expert_ids.shape[1])
    if not (top_k and surely(tokens > 0) and surely(tokens <= min(FEW_TOKENS, FEW_SLOTS // top_k))):
        return False
    # These kernels decode a quantised weight in their main loop, which fp64 cannot.
    return decodes_to != torch.float64 and all(map(int, (*w_up.shape, *w_down.shape)))


@composite(
    f"_route_layer(Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, str? fp8, SymInt? capacity)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def _route_layer(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    fp8: str | None,
    capacity: int | None,
) -> Routed:
    """The checks and the routing of `experts`, for an activation that is a Python function."""
    check = Checks("experts")
    check_layer(check, x, expert_ids, probs, Parameters(w_up, w_down, up_bias, down_bias), fp8=fp8, activation=None)
    return checked_route(check, expert_ids, int(w_up.shape[0]), 1, capacity)


@composite(f"_check_layer(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, {ACTIVATION}) -> ()")
def _check_layer(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: str,
    alpha: float,
    limit: float,
) -> None:
    """What `_route_layer` leaves unchecked of a named activation."""
    check = Checks("experts")
    check_layer(check, x, expert_ids, probs, Parameters(w_up, w_down, None, None), fp8=None, activation=activation)
    check_gate(check, alpha, limit)


@composite(
    "experts(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, str activation='swiglu',"
    " Tensor? up_bias=None, Tensor? down_bias=None, str? fp8=None, SymInt? capacity=None, float alpha=1.702,"
    " float limit=7.0, Tensor? up_a=None, Tensor? up_b=None, float up_scale=1.0, Tensor? down_a=None,"
    " Tensor? down_b=None, float down_scale=1.0, Tensor? clamp=None, Tensor? w_gate=None) -> Tensor"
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
    up_a: Tensor | None = None,
    up_b: Tensor | None = None,
    up_scale: float = 1.0,
    down_a: Tensor | None = None,
    down_b: Tensor | None = None,
    down_scale: float = 1.0,
    clamp: Tensor | None = None,
    w_gate: Tensor | None = None,
) -> Tensor:
    check, parameters = Checks("experts"), Parameters(w_up, w_down, up_bias, down_bias)
    curve, given = (activation, alpha, limit, clamp), Adapters(up_a, up_b, up_scale, down_a, down_b, down_scale)
    like = parameters._replace(w_up=stacked(x, w_gate, w_up, w_down, activation, check.op))
    adapters = check_named_layer(check, x, expert_ids, probs, like, curve=curve, adapters=given, fp8=fp8)
    if (
        fp8 is None
        and capacity is None
        and not needs_grad(x, probs, w_gate, *parameters, up_a, up_b, down_a, down_b)
        and has_few_tokens(expert_ids, w_up, w_down)
        and (w_gate is None or fuses_gate(w_gate, w_up, up_bias, adapters))
    ):
        dtype = operand_dtype(x)
        x = x if x.dtype == dtype else x.to(dtype)
        gate, up, down = (None if w is None else cast_weight(w, dtype)[0] for w in (w_gate, w_up, w_down))
        op = ops._adapted_few_tokens if adapters else ops._few_tokens
        return op.default(x, expert_ids, probs, up, down, up_bias, down_bias, *curve, gate, *(adapters or ()))
    maps = checked_route(check, expert_ids, int(w_up.shape[0]), 1, capacity)[:3]
    layer = (x, *maps, probs, *parameters, activation, alpha, limit)
    return routed_experts(*layer, probs_first=False, fp8=fp8, **given._asdict(), clamp=clamp, w_gate=w_gate)
