"""The activations, and the expert layer as a sequence of plain steps."""

import math
from typing import Any

import torch
from torch import Tensor

from . import widened
from .activations import ACTIVATIONS
from .grouped_mm import product
from .permute import row_probs, unpermute

_TANH_GAIN = 2 * math.sqrt(2 / math.pi)


def _curve(value: Tensor, curve: str, alpha: float, limit: float) -> tuple[Tensor, Tensor]:
    """A curve and its slope. Autograd is not available inside an op."""
    if curve in ("relu", "relu2"):
        positive = value.relu()
        return (positive, (value > 0).to(value.dtype)) if curve == "relu" else (positive.square(), 2 * positive)
    if curve == "gelu":
        gate = torch.special.ndtr(value)
        return value * gate, gate + value * torch.exp(-value.square() / 2) / math.sqrt(2 * math.pi)
    if curve == "gelu_tanh":
        gate = torch.sigmoid(_TANH_GAIN * value * (1 + 0.044715 * value.square()))
        return value * gate, gate + value * gate * (1 - gate) * _TANH_GAIN * (1 + 0.134145 * value.square())
    if curve == "silu":
        alpha, limit = 1.0, math.inf
    capped = value.clamp(max=limit)
    gate = torch.sigmoid(alpha * capped)
    return capped * gate, (gate + alpha * capped * gate * (1 - gate)).masked_fill(value > limit, 0)


def activate(hidden: Tensor, activation: str, alpha: float, limit: float) -> tuple[Tensor, list[Tensor]]:
    """The activation, and its derivatives by the gate and, if there is one, by up."""
    curve, layout = ACTIVATIONS[activation]
    hidden = widened(hidden)
    if layout == "ungated":
        value, slope = _curve(hidden, curve, alpha, limit)
        return value, [slope]
    gate, up = hidden.tensor_split(2, 1) if layout == "halves" else (hidden[:, 0::2], hidden[:, 1::2])
    value, slope = _curve(gate, curve, alpha, limit)
    if curve != "clamped_silu":
        return value * up, [slope * up, value]
    factor = up.clamp(-limit, limit) + 1
    return value * factor, [slope * factor, value.masked_fill(up.abs() > limit, 0)]


def activation_backward(
    hidden: Tensor,
    grad: Tensor | None,
    slot_of_row: Tensor | None,
    probs: Tensor | None,
    num_slots: int,
    activation: str,
    alpha: float,
    limit: float,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    value, slopes = activate(hidden, activation, alpha, limit)
    grad = torch.zeros_like(value, dtype=hidden.dtype) if grad is None else grad
    weight = (
        value.new_ones(1) if probs is None or slot_of_row is None else row_probs(probs, slot_of_row).to(value.dtype)
    )
    parts = [grad * weight * slope for slope in slopes]
    d_hidden = torch.stack(parts, 2 if ACTIVATIONS[activation].layout == "interleaved" else 1).flatten(1)
    results = d_hidden.to(grad.dtype), (value * weight).to(grad.dtype), (grad * value).sum(1, keepdim=True)
    return tuple(
        result.contiguous() if want else result.new_empty(0, result.shape[1])
        for result, want in zip(results, wanted, strict=True)
    )


def down_backward(hidden: Tensor, grad: Tensor, w_down: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return activation_backward(hidden, product(grad, w_down, offsets, None, hidden.dtype), *rest)


def experts(
    x: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    offsets: Tensor,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_master: Tensor | None,
    down_master: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    probs_first: bool,
    save: bool,
) -> tuple[Tensor, Tensor]:
    hidden = product(x, w_up.mT, offsets, up_bias, x.dtype, slot_of_row, row_of_slot.shape[1])
    activated = activate(hidden, activation, alpha, limit)[0]
    if probs_first and probs is not None:
        activated = activated * row_probs(probs, slot_of_row)
    rows = product(activated.to(x.dtype), w_down.mT, offsets, down_bias, x.dtype)
    out = unpermute(rows, row_of_slot, slot_of_row, None if probs_first else probs)
    return out, hidden if save else x.new_empty(0, hidden.shape[1])
