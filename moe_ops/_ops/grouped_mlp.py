"""`grouped_mlp`: the expert layer on rows that are in expert order already."""

from torch import Tensor

from .adapters import Adapters
from .checks import FLOATS, Checks, check_groups
from .experts import check_gate, check_mlps, checked_adapters, stacked
from .fused_layer import WEIGHTS
from .layer import Parameters, routed_experts
from .library import composite

OP = "grouped_mlp"


@composite(
    f"_check_sorted(Tensor x, Tensor offsets, {WEIGHTS}, str? fp8, str? activation, float alpha, float limit) -> ()"
)
def check_sorted(
    x: Tensor,
    offsets: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    fp8: str | None,
    activation: str | None,
    alpha: float,
    limit: float,
    clamp: Tensor | None = None,
) -> None:
    """As an op it serves Python code too, where Dynamo could not trace the checks."""
    check = Checks(OP)
    check.tensor("x", x, FLOATS, "R, H")
    check_mlps(check, x, Parameters(w_up, w_down, up_bias, down_bias), fp8=fp8, activation=activation)
    check_groups(check, x, offsets, w_down.shape[0])
    check_gate(check, alpha, limit, clamp)


@composite(
    "grouped_mlp(Tensor x, Tensor w_up, Tensor w_down, Tensor offsets, str activation='swiglu', Tensor? up_bias=None,"
    " Tensor? down_bias=None, str? fp8=None, float alpha=1.702, float limit=7.0, Tensor? up_a=None, Tensor? up_b=None,"
    " float up_scale=1.0, Tensor? down_a=None, Tensor? down_b=None, float down_scale=1.0, Tensor? clamp=None,"
    " Tensor? w_gate=None) -> Tensor"
)
def grouped_mlp(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    offsets: Tensor,
    activation: str = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    fp8: str | None = None,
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
    parameters = Parameters(w_up, w_down, up_bias, down_bias)
    adapters = Adapters(up_a, up_b, up_scale, down_a, down_b, down_scale)
    like = parameters._replace(w_up=stacked(x, w_gate, w_up, w_down, activation, OP))
    check_sorted(x, offsets, *like, fp8, activation, alpha, limit, clamp)
    checked_adapters(Checks(OP), like, adapters)
    layer = x, None, None, offsets, None, *parameters, activation, alpha, limit
    return routed_experts(*layer, probs_first=False, fp8=fp8, **adapters._asdict(), clamp=clamp, w_gate=w_gate)
