"""The named activations: each is a curve, and a layout of gate and up columns in the up projection."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import widened


class Activation(NamedTuple):
    curve: str
    layout: str  # "halves" (gate first), "interleaved" (gate at even columns) or "ungated"
    alpha: float = 0.0
    limit: float = 0.0

    @property
    def inputs(self) -> int:
        """Columns of the up projection per column of the result."""
        return 1 if self.layout == "ungated" else 2


ACTIVATIONS = {
    "swiglu": Activation("silu", "halves"),
    "geglu": Activation("gelu", "halves"),
    "geglu_tanh": Activation("gelu_tanh", "halves"),
    "reglu": Activation("relu", "halves"),
    "swiglu_oss": Activation("clamped_silu", "interleaved"),
    "relu2": Activation("relu2", "ungated"),
    "gelu": Activation("gelu", "ungated"),
    "silu": Activation("silu", "ungated"),
    "relu": Activation("relu", "ungated"),
}


def activation_of(activation: str, alpha: float, limit: float) -> Activation:
    """Only the curve that reads `alpha` and `limit` keeps them, so they compile no second kernel for the others."""
    named = ACTIVATIONS[activation]
    return named._replace(alpha=alpha, limit=limit) if named.curve == "clamped_silu" else named


_TANH_GAIN = 2 * math.sqrt(2 / math.pi)


def _curve(value: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """A curve and its slope. Autograd is not available inside an op."""
    curve, _, alpha, limit = activation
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


def activate(hidden: Tensor, activation: Activation) -> tuple[Tensor, list[Tensor]]:
    """The activation, and its derivatives by the gate and, if there is one, by up."""
    curve, layout, _, limit = activation
    hidden = widened(hidden)
    if layout == "ungated":
        value, slope = _curve(hidden, activation)
        return value, [slope]
    gate, up = hidden.tensor_split(2, 1) if layout == "halves" else (hidden[:, 0::2], hidden[:, 1::2])
    value, slope = _curve(gate, activation)
    if curve != "clamped_silu":
        return value * up, [slope * up, value]
    factor = up.clamp(-limit, limit) + 1
    return value * factor, [slope * factor, value.masked_fill(up.abs() > limit, 0)]
