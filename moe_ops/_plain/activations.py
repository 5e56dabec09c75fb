"""The named activations and their derivatives."""

import math
from typing import Any

import torch
from torch import Tensor

from .._values.activations import Activation
from . import widened

_TANH_GAIN = 2 * math.sqrt(2 / math.pi)


def _curve(value: Tensor, curve: str, alpha: Any, limit: Any) -> tuple[Tensor, Tensor]:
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
    capped = value.clamp(max=limit) if curve in ("clamp_then_silu", "oss") else value
    scaled = alpha * capped if curve == "oss" else capped
    gate = torch.sigmoid(scaled)
    result, slope = capped * gate, gate + scaled * gate * (1 - gate)
    if curve == "silu_then_clamp":
        return result.clamp(max=limit), slope.masked_fill(result > limit, 0)
    return result, slope if curve == "silu" else slope.masked_fill(value > limit, 0)


def activate(hidden: Tensor, activation: Activation) -> tuple[Tensor, list[Tensor]]:
    """The activation, and its derivatives by the gate and, if there is one, by up."""
    curve, layout, hidden = activation.curve, activation.layout, widened(hidden)
    numbers: Any = (activation.alpha, activation.limit) if activation.clamp is None else activation.clamp.unbind()
    alpha, limit = numbers
    if layout == "ungated":
        value, slope = _curve(hidden, curve, alpha, limit)
        return value, [slope]
    gate, up = hidden.tensor_split(2, 1) if layout == "halves" else (hidden[:, 0::2], hidden[:, 1::2])
    value, slope = _curve(gate, curve, alpha, limit)
    if not activation.is_clamped:
        return value * up, [slope * up, value]
    factor = up.clamp(-limit, limit) + 1 if curve == "oss" else up.clamp(-limit, limit)
    return value * factor, [slope * factor, value.masked_fill(up.abs() > limit, 0)]
