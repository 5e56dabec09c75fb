"""`grouped_mlp`: the expert layer on rows that are in expert order already."""

from torch import Tensor

from ..._values.operands import Maps
from ..common.checks import FLOATS, Checks, check_groups
from ..common.library import composite
from .arguments import BUNDLES, Experts
from .checks import check_experts
from .routed import routed


@composite(
    "grouped_mlp(Tensor x, Tensor w_up, Tensor w_down, Tensor offsets, str activation='swiglu', Tensor? up_bias=None,"
    " Tensor? down_bias=None, str? fp8=None, float alpha=1.702, float limit=7.0, Tensor? up_a=None, Tensor? up_b=None,"
    " float up_scale=1.0, Tensor? down_a=None, Tensor? down_b=None, float down_scale=1.0, Tensor? clamp=None,"
    " Tensor? w_gate=None) -> Tensor",
    bundles=BUNDLES,
)
def grouped_mlp(x: Tensor, offsets: Tensor, experts: Experts, fp8: str | None) -> Tensor:
    check = Checks("grouped_mlp")
    check.tensor("x", x, FLOATS, "R, H")
    check_experts(check, x, experts, fp8=fp8)
    check_groups(check, x, offsets, experts.w_down.shape[0])
    return routed(x, Maps(None, None, offsets), None, experts, probs_first=False)
