"""The expert layer as inner ops. Backward keeps only `x`, the pre-activation and the routing.

Each op has a second schema with adapters, of which backward also keeps the packed factors and the projected rows.
Each of those has another for quantised weights, in which `w_up` and `w_down` are their data.

Tokens without maps are in expert order already, and have no probabilities. With `w_gate`, which goes with neither
adapters, quantised weights nor `up_bias`, `w_up` is only the second half of the up projection.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._plain import experts as plain
from .._runtime.dtypes import sum_dtype
from .._values.activations import ACTIVATIONS, activation_of
from .._values.operands import Adapted, LayerTargets, Maps, Mlps, Packed, Target, Weight
from .adapters import ADAPTERS, Adapters, adapted_of, factor_gradients_like, kept_like
from .checks import check_maps, check_offsets
from .encodings import ENCODINGS, Encodings, pin_weights
from .library import composite, inner, ops, pin

MAPS = "Tensor row_of_slot, Tensor slot_of_row, Tensor offsets"
WEIGHTS = "Tensor w_up, Tensor w_down, Tensor? up_bias, Tensor? down_bias"
ACTIVATION = "str activation, float alpha, float limit"
# `clamp` holds `alpha` and `limit` in their place, where a graph computes them.
CURVE = f"{ACTIVATION}, Tensor? clamp"
ANY_MAPS = "Tensor? row_of_slot, Tensor? slot_of_row, Tensor offsets"
_OPERANDS = f"Tensor? probs, {WEIGHTS}, Tensor? up_master, Tensor? down_master"
_USUAL = f"Tensor x, {MAPS}, {_OPERANDS}, {ACTIVATION}, bool probs_first, bool save"
_ROUTED = (
    f"Tensor x, {ANY_MAPS}, {_OPERANDS}, {CURVE}, bool probs_first, bool save, Tensor? w_gate, Tensor? gate_master"
)
_FEW = f"Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, {CURVE}, Tensor? w_gate"
_SAVED = (
    f"Tensor grad, Tensor hidden, Tensor x, {ANY_MAPS}, Tensor? probs, Tensor w_up, Tensor w_down, {CURVE},"
    " Tensor? w_gate"
)
_TARGETS = (
    "ScalarType? x_dtype, ScalarType? probs_dtype, ScalarType? up_dtype, bool up_transposed, ScalarType? down_dtype,"
    " bool down_transposed, ScalarType? up_bias_dtype, ScalarType? gate_dtype"
)
# `transposed` is that of `Packed`.
_ADAPTING = f"{ADAPTERS}, bool transposed"
_KEPT = (
    "Tensor up_packed_a, Tensor up_packed_b, Tensor up_projected, Tensor down_packed_a, Tensor down_packed_b,"
    " Tensor down_projected"
)
_ORDERS = "int[] up_a_order, int[] up_b_order, int[] down_a_order, int[] down_b_order"


def variant(job: str, *, quantized: bool, adapted: bool) -> str:
    """The name of the op that does "experts", "experts_backward" or "few_tokens"."""
    prefix = "_quantized" * quantized + "_adapted" * adapted
    return f"{prefix or '_dense' * (job == 'experts')}_{job}"


def _tensors(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"


def _weights(w_up: Tensor, w_down: Tensor, encodings: Encodings | None = None) -> tuple[Any, Any]:
    return (w_up, w_down) if encodings is None else encodings.weights(w_up, w_down)


def _mlps(
    weights: tuple[Tensor, Tensor],
    activation: str,
    alpha: float,
    limit: float,
    clamp: Tensor | None = None,
    w_gate: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    adapters: Adapters | None = None,
    packed: Adapters | None = None,
) -> Mlps:
    (w_up, w_down), (up, down) = weights, (packed or adapters or Adapters()).pair()
    curve, gate = activation_of(activation, alpha, limit, clamp), None if w_gate is None else w_gate.mT
    return Mlps(Weight(w_up.mT, up_bias, adapter=up, gate=gate), curve, Weight(w_down.mT, down_bias, adapter=down))


def _packed(
    adapters: Adapters,
    up_packed_a: Tensor,
    up_packed_b: Tensor,
    down_packed_a: Tensor,
    down_packed_b: Tensor,
    transposed: bool,
) -> Adapters:
    packed = Packed(up_packed_a, up_packed_b), Packed(down_packed_a, down_packed_b)
    up, down = (
        each.adapter(transposed) if given else (None, None, 1.0)
        for each, given in zip(packed, adapters.pair(), strict=True)
    )
    return Adapters(*up, *down)


def _adapted(
    adapters: Adapters,
    up_projected: Tensor,
    down_projected: Tensor,
    up_a_order: list[int],
    up_b_order: list[int],
    down_a_order: list[int],
    down_b_order: list[int],
) -> tuple[Adapted, Adapted]:
    up, down = adapters.pair()
    return (
        adapted_of(up, up_projected, up_a_order, up_b_order),
        adapted_of(down, down_projected, down_a_order, down_b_order),
    )


def _targets(
    x_dtype: torch.dtype | None,
    probs_dtype: torch.dtype | None,
    up_dtype: torch.dtype | None,
    up_transposed: bool,
    down_dtype: torch.dtype | None,
    down_transposed: bool,
    up_bias_dtype: torch.dtype | None,
    gate_dtype: torch.dtype | None,
) -> LayerTargets:
    up = None if up_dtype is None else Target(up_dtype, up_transposed)
    down = None if down_dtype is None else Target(down_dtype, down_transposed)
    gate = None if gate_dtype is None else Target(gate_dtype, up_transposed)
    return LayerTargets(x_dtype, probs_dtype, up, down, up_bias_dtype, gate)


_BUNDLES: dict[str, Any] = dict(maps=Maps, weights=_weights, mlps=_mlps, targets=_targets, curve=activation_of)
_ADAPTED_BUNDLES = dict(_BUNDLES, adapters=Adapters)
_QUANTIZED_BUNDLES = dict(_BUNDLES, encodings=Encodings)
_BOTH_BUNDLES = dict(_ADAPTED_BUNDLES, encodings=Encodings)


def _check_values(x: Tensor, maps: Maps) -> None:
    if not maps.are_sorted:
        check_maps("permute", maps.row_of_slot, maps.slot_of_row)
    check_offsets("grouped_mlp" if maps.are_sorted else "grouped_mm", maps.offsets, maps.num_rows(x))


_routed_op = functools.partial(
    inner,
    plain=plain.experts,
    program=lambda: _kernels.layer.forward.experts,
    varying=("x", "row_of_slot", "slot_of_row", "probs", "alpha", "limit"),
    check_values=_check_values,
)


@_routed_op(f"_experts({_USUAL}) -> {_tensors(2)}", bundles=_BUNDLES)
@_routed_op(f"_dense_experts({_ROUTED}) -> {_tensors(2)}", bundles=_BUNDLES)
@_routed_op(f"_adapted_experts({_ROUTED}, {_ADAPTING}) -> {_tensors(8)}", bundles=_ADAPTED_BUNDLES)
@_routed_op(f"_quantized_experts({_ROUTED}, {ENCODINGS}) -> {_tensors(2)}", bundles=_QUANTIZED_BUNDLES)
@_routed_op(f"_quantized_adapted_experts({_ROUTED}, {ENCODINGS}, {_ADAPTING}) -> {_tensors(8)}", bundles=_BOTH_BUNDLES)
def _experts(
    x: Tensor,
    maps: Maps,
    weights: tuple[Tensor, Tensor],
    save: bool,
    adapters: Adapters | None = None,
    transposed: bool = False,
    w_gate: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The output, the pre-activation if `save` asks for it, and what is kept of each adapter."""
    w_up, w_down = weights
    pin(x.shape[1], maps.tokens(x).top_k, *(() if w_gate is None else w_gate.shape))
    pin_weights(*weights)
    kept_rows = maps.num_rows(x) if save else 0
    kept = [
        each
        for adapter in (adapters.pair() if adapters else ())
        for each in kept_like(x, adapter, kept_rows, transposed)
    ]
    hidden = x.new_empty(kept_rows, w_up.shape[1] * (1 if w_gate is None else 2))
    return x.new_empty(x.shape[0], w_down.shape[1]), hidden, *kept


_few_op = functools.partial(
    inner,
    plain=plain.few_tokens,
    program=lambda: _kernels.layer.few_tokens.few_tokens,
    varying=("x", "expert_ids", "probs", "alpha", "limit"),
)


@_few_op(f"_few_tokens({_FEW}) -> Tensor", bundles=_BUNDLES)
@_few_op(f"_adapted_few_tokens({_FEW}, {ADAPTERS}) -> Tensor", bundles=_ADAPTED_BUNDLES)
@_few_op(f"_quantized_few_tokens({_FEW}, {ENCODINGS}) -> Tensor", bundles=_QUANTIZED_BUNDLES)
@_few_op(f"_quantized_adapted_few_tokens({_FEW}, {ENCODINGS}, {ADAPTERS}) -> Tensor", bundles=_BOTH_BUNDLES)
def _few_tokens(
    x: Tensor,
    expert_ids: Tensor,
    weights: tuple[Tensor, Tensor],
    w_gate: Tensor | None,
    adapters: Adapters | None = None,
) -> Tensor:
    """The layer without a routing, for a call that needs no gradient."""
    pin(x.shape[1], expert_ids.shape[1], *(() if w_gate is None else w_gate.shape))
    pin_weights(*weights)
    pin(*(size for factor in (adapters or Adapters()).factors() if factor is not None for size in factor.shape))
    return x.new_empty(x.shape[0], weights[1].shape[1])


_backward_op = functools.partial(
    inner, plain=plain.experts_backward, program=lambda: _kernels.layer.backward.experts_backward
)
_VARYING = ("grad", "hidden", "x", "row_of_slot", "slot_of_row", "probs", "alpha", "limit")
VARYING = (*_VARYING, "up_projected", "down_projected")


@_backward_op(f"_experts_backward({_SAVED}, {_TARGETS}) -> {_tensors(6)}", varying=_VARYING, bundles=_BUNDLES)
@_backward_op(
    f"_adapted_experts_backward({_SAVED}, {_ADAPTING}, {_KEPT}, {_ORDERS}, {_TARGETS}) -> {_tensors(10)}",
    varying=VARYING,
    bundles=dict(_ADAPTED_BUNDLES, packed=_packed, adapted=_adapted),
)
@_backward_op(
    f"_quantized_experts_backward({_SAVED}, {ENCODINGS}, {_TARGETS}) -> {_tensors(6)}",
    varying=_VARYING,
    bundles=_QUANTIZED_BUNDLES,
)
@_backward_op(
    f"_quantized_adapted_experts_backward({_SAVED}, {ENCODINGS}, {_ADAPTING}, {_KEPT}, {_ORDERS}, {_TARGETS})"
    f" -> {_tensors(10)}",
    varying=VARYING,
    bundles=dict(_BOTH_BUNDLES, packed=_packed, adapted=_adapted),
)
def _experts_backward(
    x: Tensor,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    targets: LayerTargets,
    adapted: tuple[Adapted, ...] = (),
) -> tuple[Tensor, ...]:
    """Each gradient that has a dtype or an order. The others are empty."""

    def gradient(shape: Any, dtype: torch.dtype | None) -> Tensor:
        return x.new_empty(0) if dtype is None else x.new_empty(shape, dtype=dtype)

    def of_weight(w: Tensor, target: Target | None) -> Tensor:
        return x.new_empty(0) if target is None else gradient(target.viewed(w).shape, target.dtype)

    return (
        gradient(x.shape, targets.x),
        gradient(probs is not None and probs.shape, targets.probs),
        of_weight(w_up, targets.up),
        of_weight(w_down, targets.down),
        gradient(w_up.shape[:2], targets.up_bias),
        of_weight(w_up, targets.gate),
        *(each for of_adapter in adapted for each in factor_gradients_like(x, of_adapter)),
    )


_ACTIVATED = "Tensor hidden, Tensor? grad, Tensor? slot_of_row, Tensor? probs, SymInt num_slots"
_activation_op = functools.partial(
    inner,
    plain=plain.activation_backward,
    program=lambda: _kernels.layer.activation_backward.activation_backward,
    varying=("hidden", "grad", "slot_of_row", "probs", "alpha", "limit"),
    bundles=_BUNDLES,
)


@_activation_op(f"_activation_backward({_ACTIVATED}, {ACTIVATION}, bool[] wanted) -> {_tensors(3)}")
@_activation_op(f"_clamped_activation_backward({_ACTIVATED}, {CURVE}, bool[] wanted) -> {_tensors(3)}")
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
