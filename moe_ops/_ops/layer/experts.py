"""`experts` and `quantized_experts`: the routing, and the choice of the path for a few tokens."""

import torch
from torch import Tensor

from ..._kernels.select import FEW_SLOTS, FEW_TOKENS
from ..._runtime import passes
from ..._values.operands import Maps
from ..common.checks import Checks, surely
from ..common.dtypes import operand_dtype
from ..common.library import call, composite, needs_grad
from ..routing.route import checked_route
from .arguments import BUNDLES, RECIPE, Experts
from .checks import check_tokens
from .routed import routed


def has_few_tokens(expert_ids: Tensor, w_up: Tensor, w_down: Tensor, *, decodes_to: torch.dtype | None = None) -> bool:
    """A symbolic count that may be larger takes the general path, so that one graph serves every count."""
    tokens, top_k = expert_ids.shape
    if not (top_k and surely(tokens > 0) and surely(tokens <= min(FEW_TOKENS, FEW_SLOTS // int(top_k)))):
        return False
    if passes.current() == passes.FIRST:
        return False
    # These kernels decode a quantised weight in their main loop, which fp64 cannot.
    return decodes_to != torch.float64 and bool(w_up.numel()) and bool(w_down.numel())


@composite(
    "experts(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, str activation='swiglu',"
    " Tensor? up_bias=None, Tensor? down_bias=None, str? fp8=None, SymInt? capacity=None, float alpha=1.702,"
    " float limit=7.0, Tensor? up_a=None, Tensor? up_b=None, float up_scale=1.0, Tensor? down_a=None,"
    " Tensor? down_b=None, float down_scale=1.0, Tensor? clamp=None, Tensor? w_gate=None) -> Tensor",
    bundles=BUNDLES,
)
@composite(
    "quantized_experts(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, str up_format,"
    " Tensor w_up_scale, Tensor? w_up_global_scale, str down_format, Tensor w_down_scale, Tensor? w_down_global_scale,"
    " str activation='swiglu', Tensor? up_bias=None, Tensor? down_bias=None, str? fp8=None, SymInt? capacity=None,"
    " float alpha=1.702, float limit=7.0, Tensor? up_a=None, Tensor? up_b=None, float up_scale=1.0,"
    " Tensor? down_a=None, Tensor? down_b=None, float down_scale=1.0, Tensor? clamp=None) -> Tensor",
    bundles=BUNDLES,
)
def _layer(
    x: Tensor, expert_ids: Tensor, probs: Tensor, experts: Experts, fp8: str | None, capacity: int | None
) -> Tensor:
    """With a format, `w_up` or `w_down` is the weight's data."""
    check = Checks("experts")
    check_tokens(check, x, expert_ids, probs, experts, fp8=fp8)
    dtype = operand_dtype(x)
    if (
        fp8 is None
        and capacity is None
        and not needs_grad(x, probs, *experts.tensors())
        and has_few_tokens(expert_ids, experts.w_up, experts.w_down, decodes_to=dtype if experts.is_quantized else None)
        and experts.can_fuse()
    ):
        return call(
            "_few_tokens", x if x.dtype == dtype else x.to(dtype), expert_ids, probs, *experts.cast(dtype)[0][:RECIPE]
        )
    maps = Maps(*checked_route(check, expert_ids, int(experts.w_up.shape[0]), 1, capacity)[:3])
    return routed(x, maps, probs, experts, probs_first=False)
