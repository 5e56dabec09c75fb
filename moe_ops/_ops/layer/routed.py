"""The layer on a given routing, written once for `experts`, `grouped_mlp`, expert parallelism and the passes."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._formats.encoded import Encoded
from ..._runtime import devices
from ..._values.operands import Maps
from ..._values.prequantized import Prequantized
from ..common.adapters import Adapters
from ..common.checks import Checks, surely
from ..common.dtypes import operand_dtype
from ..common.encodings import check_recipe
from ..common.library import composite, needs_grad, ops
from ..quant.prequantized import opened
from .arguments import ACTIVATION, BUNDLES, COPIES, EXTRAS, WEIGHTS, Experts, stored_parts
from .checks import check_frozen_weights
from .forward import call_experts
from .steps import Options, Parameters, stepwise


def routed(
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    experts: Experts,
    *,
    probs_first: bool,
    narrow: torch.dtype | None = None,
    x_rows: Tensor | None = None,
) -> Any:
    """With a named activation, on checked arguments. `narrow` and `x_rows` are those of `Options`."""
    dtype, shapes = narrow or operand_dtype(x), (*experts.w_up.shape, *experts.w_down.shape)
    x = x if narrow or x.dtype == dtype else x.to(dtype)
    for w in experts.weights():
        if experts.fp8 is not None and isinstance(w, Encoded):
            check_recipe(Checks("grouped_mlp" if maps.are_sorted else "experts"), w.mT, experts.fp8)
    if experts.can_fuse() and not (maps.are_sorted and any(surely(size == 0) for size in shapes)):
        save = needs_grad(x, probs, *experts.tensors())
        x, master = (x.detach().to(dtype), x) if narrow else (x, None)
        if save and experts.fp8 == "tensor" and not experts.is_quantized and devices.path_for(x.device).triton:
            experts = experts.with_peaks()
        cast = experts.cast(dtype)
        if x_rows is not None and devices.path_for(x.device).triton:
            made = call_experts(x.detach(), maps, probs, *cast, probs_first=probs_first, save=save, x_rows=x_rows)
            return made[0], made[-1]
        return call_experts(x, maps, probs, *cast, probs_first=probs_first, save=save, x_master=master)[0]
    adapters = Adapters(*experts[9:15]) if experts.is_adapted else None
    options = Options(*experts[4:7], experts.fp8, probs_first, adapters=adapters, clamp=experts.clamp, narrow=narrow)
    parameters = Parameters(*experts.weights(), experts.up_bias, experts.down_bias)
    return stepwise("experts", x, maps, probs, parameters, options, experts.w_gate)


_ROUTED = (
    f"Tensor x, Tensor? row_of_slot, Tensor? slot_of_row, Tensor offsets, Tensor? probs, {WEIGHTS},"
    f" {ACTIVATION}, bool probs_first, str? fp8, Tensor? clamp=None, Tensor? w_gate=None, {EXTRAS}, {COPIES},"
    " ScalarType? narrow=None"
)


@composite(f"_routed_experts({_ROUTED}) -> Tensor", bundles=BUNDLES)
@composite(f"_routed_rows(Tensor x_rows, {_ROUTED}) -> (Tensor, Tensor)", bundles=BUNDLES)
def _routed_experts(
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    experts: Experts,
    probs_first: bool,
    narrow: torch.dtype | None,
    x_rows: Tensor | None = None,
) -> Any:
    """Where `_routed_rows` has made the sums after all, its rows are `[0]`."""
    check = Checks("experts")
    check.tensor("x", x, None)
    check_frozen_weights(check, experts)
    made = routed(x, maps, probs, experts, probs_first=probs_first, narrow=narrow, x_rows=x_rows)
    return made if x_rows is None or isinstance(made, tuple) else (made, made.new_empty(0))


def run_layer(
    op: str, x: Tensor, maps: Maps, probs: Tensor | None, parameters: Parameters, options: Options, w_gate: Any = None
) -> Tensor:
    """For Python code, which Dynamo may trace. `op` is the name under which errors are raised."""
    activation, alpha, limit, fp8, probs_first, _, adapters, clamp, narrow, x_rows = options
    w_up, up_copies = opened(op, "w_up", parameters.w_up, fp8)
    w_down, down_copies = opened(op, "w_down", parameters.w_down, fp8)
    opened(op, "w_gate", w_gate, fp8)
    is_transposed = any(isinstance(w, Encoded) and w.transposed for w in (w_up, w_down))
    has_copies = any(isinstance(w, Prequantized) for w in (w_gate, *parameters[:2]))
    if callable(activation) or is_transposed or isinstance(w_gate, Encoded) or (has_copies and w_gate is not None):
        return stepwise(op, x, maps, probs, parameters, options, w_gate)
    (w_up, of_up), (w_down, of_down) = stored_parts(w_up), stored_parts(w_down)
    first = x, *maps, probs, w_up, w_down, *parameters[2:], activation, alpha, limit, probs_first, fp8
    extras = *(Adapters() if adapters is None else adapters), *of_up, *of_down, *up_copies, *down_copies
    layer = ops._routed_experts if x_rows is None else functools.partial(ops._routed_rows, x_rows)
    return layer(*first, clamp, w_gate, *extras, narrow)
