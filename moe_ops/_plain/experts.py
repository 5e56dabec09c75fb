"""The fused layer's ops in plain PyTorch."""

import torch
from torch import Tensor

from .._runtime.dtypes import sum_dtype
from .._values.activations import Activation
from .._values.operands import Adapted, LayerTargets, Maps, Mlps, Rows, Weight
from .activations import activate
from .adapters import factor_gradient, kept, pack, project
from .grouped_mm import group_sum, product, wgrad
from .permute import row_probs, take, unpermute
from .route import route


def activation_backward(
    hidden: Tensor,
    grad: Tensor | None,
    slot_of_row: Tensor | None,
    probs: Tensor | None,
    curve: Activation,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    value, slopes = activate(hidden, curve)
    grad = torch.zeros_like(value, dtype=hidden.dtype) if grad is None else grad
    weight = (
        value.new_ones(1) if probs is None or slot_of_row is None else row_probs(probs, slot_of_row).to(value.dtype)
    )
    parts = [grad * weight * slope for slope in slopes]
    d_hidden = torch.stack(parts, 2 if curve.layout == "interleaved" else 1).flatten(1)
    results = d_hidden.to(grad.dtype), (value * weight).to(grad.dtype), (grad * value).sum(1, keepdim=True)
    return tuple(
        result.contiguous() if want else result.new_empty(0, result.shape[1])
        for result, want in zip(results, wanted, strict=True)
    )


def _combined(rows: Tensor, maps: Maps, probs: Tensor | None) -> Tensor:
    return rows if maps.are_sorted else unpermute(rows, maps.row_of_slot, maps.slot_of_row, probs)


def experts(
    x: Tensor, maps: Maps, probs: Tensor | None, mlps: Mlps, probs_first: bool, save: bool, transposed: bool = False
) -> tuple[Tensor, ...]:
    (up_packed, up), (down_packed, down) = pack(mlps.up, x.dtype, transposed), pack(mlps.down, x.dtype, transposed)
    tokens = project(maps.tokens(x), up, maps.offsets)
    hidden = product(tokens, up, maps.offsets, x.dtype)
    activated = activate(hidden, mlps.activation)[0]
    if probs_first and probs is not None:
        activated = activated * row_probs(probs, maps.slot_of_row)
    inputs = project(Rows(activated.to(x.dtype)), down, maps.offsets)
    rows = product(inputs, down, maps.offsets, x.dtype)
    out = _combined(rows, maps, None if probs_first else probs)
    weighted = inputs.projected
    if weighted is not None and probs is not None and not probs_first:
        weighted = (weighted * row_probs(probs, maps.slot_of_row)).to(x.dtype)
    projected, weighted = (
        each if save or each is None else x.new_empty(0, each.shape[1]) for each in (tokens.projected, weighted)
    )
    hidden = hidden if save else x.new_empty(0, hidden.shape[1])
    if up_packed is None and down_packed is None:
        return out, hidden
    return out, hidden, *kept(x, up_packed, projected), *kept(x, down_packed, weighted)


def few_tokens(x: Tensor, expert_ids: Tensor, probs: Tensor, mlps: Mlps) -> Tensor:
    slots = expert_ids.numel()
    row_of_slot, slot_of_row, offsets, _ = route(expert_ids, mlps.up.data.shape[0], slots, 1, slots)
    return experts(x, Maps(row_of_slot, slot_of_row, offsets), probs, mlps, probs_first=False, save=False)[0]


def experts_backward(
    grad: Tensor,
    hidden: Tensor,
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    mlps: Mlps,
    targets: LayerTargets,
    adapted: tuple[Adapted, Adapted] | None = None,
) -> tuple[Tensor, ...]:
    row_of_slot, slot_of_row, offsets = maps
    d_inputs = project(maps.tokens(grad), mlps.down.transposed(), offsets)
    upstream = product(d_inputs, mlps.down.transposed(), offsets, hidden.dtype)
    d_hidden, weighted, dots = activation_backward(hidden, upstream, slot_of_row, probs, mlps.activation, [True] * 3)
    dx, d_probs, d_up, d_down, d_up_bias, d_gate = (grad.new_empty(0) for _ in targets)
    d_outputs = project(Rows(d_hidden), mlps.up.transposed(), offsets)
    of_gate, of_up_rows = (d_hidden, d_hidden) if mlps.up.gate is None else d_hidden.tensor_split(2, 1)
    if targets.x and mlps.up.gate is not None:
        parts = (of_gate, mlps.up.gate), (of_up_rows, mlps.up.data)
        first, second = (product(Rows(part), Weight(w.mT), offsets, sum_dtype(targets.x)) for part, w in parts)
        dx = _combined((first + second).to(targets.x), maps, None)
    elif targets.x:
        dx = _combined(product(d_outputs, mlps.up.transposed(), offsets, targets.x), maps, None)
    if targets.gate:
        d_gate = wgrad(targets.gate.ordered(Rows(of_gate), maps.tokens(x)), offsets, targets.gate.dtype)
    if targets.probs:
        d_probs = take(dots, row_of_slot.flatten()).view(row_of_slot.shape).to(targets.probs)
    if targets.up:
        d_up = wgrad(targets.up.ordered(Rows(of_up_rows), maps.tokens(x)), offsets, targets.up.dtype)
    if targets.down:
        d_down = wgrad(targets.down.ordered(maps.tokens(grad), Rows(weighted)), offsets, targets.down.dtype)
    if targets.up_bias:
        d_up_bias = group_sum(Rows(d_hidden), offsets, targets.up_bias, None)
    found = dx, d_probs, d_up, d_down, d_up_bias, d_gate
    if adapted is None:
        return found
    of_up, of_down = adapted
    return (
        *found,
        factor_gradient(maps.tokens(x), d_outputs.projected, offsets, of_up.a),
        factor_gradient(Rows(d_hidden), of_up.projected, offsets, of_up.b),
        factor_gradient(Rows(weighted), d_inputs.projected, offsets, of_down.a),
        factor_gradient(maps.tokens(grad), of_down.projected, offsets, of_down.b),
    )
