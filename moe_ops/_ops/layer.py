"""The expert layer on a given routing, written once for `experts`, expert parallelism, the adapters and the passes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats import RECIPES
from .._formats.encoded import Encoded
from .._plain.activations import activate
from .._values.activations import Activation, activation_of
from .._values.operands import LoRA, Maps
from . import layer_gradient, lora_grouped_mm  # noqa: F401  (these define ops)
from .adapters import ADAPTERS, Adapters
from .arguments import activated
from .checks import surely
from .dtypes import cast_weight, is_transposed, operand_dtype
from .fp8 import Source, fp8_linear
from .fused_layer import ACTIVATION, MAPS, WEIGHTS
from .library import composite, needs_grad, ops
from .quantized_mm import multiply_encoded


class Parameters(NamedTuple):
    """The experts' weights `[E, out, in]` and biases. Only `stepwise` takes an `Encoded` weight."""

    w_up: Any
    w_down: Any
    up_bias: Tensor | None
    down_bias: Tensor | None


class Options(NamedTuple):
    activation: str | Callable[[Tensor], Tensor]
    alpha: float
    limit: float
    fp8: str | None
    # Whether the probabilities multiply the activation, and so leave `down_bias` unweighted.
    probs_first: bool = False
    # What becomes of the down projection's rows before they are summed, given them and the groups' ends.
    finish: Callable[[Tensor, Tensor], Tensor] | None = None
    adapters: Adapters | None = None
    clamp: Tensor | None = None


def _activate_plainly(hidden: Tensor, *, activation: Activation) -> Tensor:
    return activate(hidden, activation)[0]


def _halves(w_gate: Any, w_up: Any, bias: Tensor | None, lora: LoRA | None) -> list[tuple[Any, ...]]:
    """The gate's projection and up's, whose bias and adapter are those of the two together."""
    parts = slice(None, w_up.shape[1]), slice(w_up.shape[1], None)
    return [
        (
            w,
            None if bias is None else bias[:, part],
            None if lora is None else LoRA(lora.a, lora.b[:, part], lora.scale),
        )
        for w, part in zip((w_gate, w_up), parts, strict=True)
    ]


def stepwise(
    op: str, x: Tensor, maps: Maps, probs: Tensor | None, parameters: Parameters, options: Options, w_gate: Any = None
) -> Tensor:
    """The layer as separate ops: for a Python activation, for fp8, and for whatever else the fused ops do not take."""
    w_up, w_down, up_bias, down_bias = parameters
    row_of_slot, slot_of_row, offsets = maps
    activation, fp8 = options.activation, options.fp8
    numbers = options.alpha, options.limit, options.clamp
    up_lora, down_lora = (None, None) if options.adapters is None else options.adapters.pair()
    encoded = any(isinstance(w, Encoded) for w in (w_gate, w_up, w_down))
    if (fp8 is None or encoded or options.adapters is not None) and isinstance(activation, str):
        # Only the fp8 product of a dense weight computes an activation on its way.
        activation = functools.partial(_activate_plainly, activation=activation_of(activation, *numbers))

    def project(source: Source, w: Tensor | Encoded, bias: Tensor | None, lora: LoRA | None) -> Tensor:
        if fp8 is not None and not callable(activation):
            return fp8_linear(source, w.mT, offsets, bias, source.data.dtype, RECIPES[fp8])
        # Public ops, in which the graph passes can still find a named activation.
        rows = source.data
        if isinstance(w, Encoded):
            return multiply_encoded(rows, w.mT, offsets, bias, fp8=fp8, lora=lora)
        if lora is not None:
            return ops.lora_grouped_mm(rows, w.mT, offsets, lora.a, lora.b, lora.scale, bias, None, fp8)
        return ops.grouped_mm(rows, w.mT, offsets, bias, None, fp8)

    tokens = Source(x, row_of_slot, slot_of_row)
    if callable(activation) and not maps.are_sorted:
        tokens = Source(ops.permute(x, row_of_slot, slot_of_row))
    if w_gate is None:
        hidden = project(tokens, w_up, up_bias, up_lora)
    else:
        hidden = torch.cat([project(tokens, *half) for half in _halves(w_gate, w_up, up_bias, up_lora)], 1)
    if callable(activation):
        source = Source(activated(op, activation, hidden, w_down.shape[2]))
    else:
        source = Source(hidden, None, None, activation, *numbers)
    rows = project(source, w_down, None if options.probs_first else down_bias, down_lora)
    if options.finish is not None:
        rows = options.finish(rows, offsets)
    if maps.are_sorted:
        return rows
    out = ops.unpermute(rows, row_of_slot, slot_of_row, probs)
    if down_bias is None or not options.probs_first:
        return out
    # A product of depth 0 spreads the bias over the rows.
    no_rows, no_weight = rows.new_empty(rows.shape[0], 0), rows.new_empty(w_down.shape[0], 0, w_down.shape[1])
    bias_rows = ops._grouped_mm(no_rows, no_weight, offsets, down_bias, rows.dtype, None)
    return out + ops._unpermute(bias_rows, row_of_slot, slot_of_row, None)


def fuses_gate(w_gate: Tensor, w_up: Tensor, up_bias: Tensor | None, adapters: Adapters | None) -> bool:
    """Backward takes `w_up` where an adapter's factor would go, which is dense and has a rank that 16 divides."""
    if up_bias is not None or adapters is not None:
        return False
    return w_gate.is_contiguous() and w_up.is_contiguous() and int(w_up.shape[1]) % 16 == 0


_OPERANDS = f"Tensor? probs, {WEIGHTS}, {ACTIVATION}, bool probs_first, str? fp8"


@composite(f"_routed_experts(Tensor x, {MAPS}, {_OPERANDS}) -> Tensor")
@composite(f"_routed_adapted_experts(Tensor x, {MAPS}, {_OPERANDS}, {ADAPTERS}, Tensor? clamp=None) -> Tensor")
def routed_experts(
    x: Tensor,
    row_of_slot: Tensor | None,
    slot_of_row: Tensor | None,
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
    up_a: Tensor | None = None,
    up_b: Tensor | None = None,
    up_scale: float = 1.0,
    down_a: Tensor | None = None,
    down_b: Tensor | None = None,
    down_scale: float = 1.0,
    clamp: Tensor | None = None,
    w_gate: Tensor | None = None,
) -> Tensor:
    """The layer with a named activation, on checked arguments."""
    dtype, maps = operand_dtype(x), Maps(row_of_slot, slot_of_row, offsets)
    x = x if x.dtype == dtype else x.to(dtype)
    adapters = None if up_a is None and down_a is None else Adapters(up_a, up_b, up_scale, down_a, down_b, down_scale)
    is_usual = adapters is None and w_gate is None and not maps.are_sorted
    if (
        fp8 is not None
        or not (w_gate is None or fuses_gate(w_gate, w_up, up_bias, adapters))
        or (not is_usual and any(surely(size == 0) for size in (*w_up.shape, *w_down.shape)))
    ):
        options = Options(activation, alpha, limit, fp8, probs_first, adapters=adapters, clamp=clamp)
        return stepwise("experts", x, maps, probs, Parameters(w_up, w_down, up_bias, down_bias), options, w_gate)
    save = needs_grad(x, probs, w_gate, w_up, w_down, up_bias, down_bias, up_a, up_b, down_a, down_b)
    (up, up_master), (down, down_master) = cast_weight(w_up, dtype), cast_weight(w_down, dtype)
    layer: tuple[Any, ...] = (
        x,
        *maps,
        probs,
        up,
        down,
        up_bias,
        down_bias,
        up_master,
        down_master,
        activation,
        alpha,
        limit,
    )
    if is_usual and clamp is None:
        return ops._experts.default(*layer, probs_first, save)[0]
    layer += clamp, probs_first, save, *((None, None) if w_gate is None else cast_weight(w_gate, dtype))
    if adapters is None:
        return ops._dense_experts.default(*layer)[0]
    return ops._adapted_experts.default(*layer, *adapters, is_transposed(w_up))[0]


def run_layer(op: str, x: Tensor, maps: Maps, probs: Tensor, parameters: Parameters, options: Options) -> Tensor:
    """For Python code, which Dynamo may trace. `op` is the name under which errors are raised."""
    activation, alpha, limit, fp8, probs_first, _, adapters, clamp = options
    if callable(activation):
        return stepwise(op, x, maps, probs, parameters, options)
    layer = (x, *maps, probs, *parameters, activation, alpha, limit, probs_first, fp8)
    if adapters is None and clamp is None:
        return ops._routed_experts(*layer)
    return ops._routed_adapted_experts(*layer, *(Adapters() if adapters is None else adapters), clamp)
