"""The named activations and their gradients."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._values.activations import Activation
from . import widened


class Activated(NamedTuple):
    """An activation's value is its curve of the gate, times a factor from up if it is gated."""

    value: Tensor
    curve: Tensor
    factor: Tensor | None


def _columns(hidden: Tensor, layout: str) -> tuple[Tensor, ...]:
    """Views of the gate and, if there is one, of up."""
    if layout == "ungated":
        return (hidden,)
    return hidden.chunk(2, 1) if layout == "halves" else (hidden[:, 0::2], hidden[:, 1::2])


def _numbers(activation: Activation) -> Any:
    return (activation.alpha, activation.limit) if activation.clamp is None else activation.clamp.unbind()


def _curve(gate: Tensor, curve: str, alpha: Any, limit: Any) -> Tensor:
    if curve in ("relu", "relu2"):
        return gate.relu() if curve == "relu" else gate.relu().square()
    if curve in ("gelu", "gelu_tanh"):
        return F.gelu(gate, approximate="none" if curve == "gelu" else "tanh")
    if curve == "softcap":
        return torch.tanh(gate / alpha) * alpha * torch.sigmoid(gate)
    gate = gate.clamp(max=limit) if curve in ("clamp_then_silu", "oss") else gate
    if curve == "oss":
        return gate * torch.sigmoid(gate * alpha)
    return F.silu(gate) if curve != "silu_then_clamp" else F.silu(gate).clamp(max=limit)


def activate(hidden: Tensor, activation: Activation) -> Activated:
    """In the dtype of `hidden`, as stock code computes it. Each step works in fp32 inside, and rounds its result."""
    (gate, *ups), (alpha, limit) = _columns(hidden, activation.layout), _numbers(activation)
    curve = _curve(gate, activation.curve, alpha, limit)
    if not ups:
        return Activated(curve, curve, None)
    if activation.curve == "softcap":
        factor = torch.tanh(ups[0] / limit) * limit
    else:
        factor = ups[0].clamp(-limit, limit) if activation.is_clamped else ups[0]
    factor = factor + 1 if activation.curve == "oss" else factor
    return Activated(curve * factor, curve, factor)


def through_activation(grad: Tensor, hidden: Tensor, activated: Activated, activation: Activation) -> Tensor:
    """The gradient of `hidden`. Autograd is not available inside an op, so this calls the functions that it would."""
    aten, curve, (alpha, limit) = torch.ops.aten, activation.curve, _numbers(activation)
    d_hidden = hidden.new_empty(hidden.shape)
    (gate, *ups), (d_gate, *d_ups) = (_columns(each, activation.layout) for each in (hidden, d_hidden))
    if activated.factor is not None:
        torch.mul(grad, activated.curve, out=d_ups[0])
        grad = grad * activated.factor
    if curve == "softcap":
        # As tanh's slope, `1 - tanh**2` would cancel where a cap bites.
        wide = widened(gate)
        share, capped = torch.sigmoid(wide), torch.tanh(wide / alpha) * alpha
        d_gate.copy_(grad * share * (torch.cosh(wide / alpha) ** -2 + capped * (1 - share)))
        d_ups[0].mul_(torch.cosh(widened(ups[0]) / limit) ** -2)
        return d_hidden
    if curve == "relu":
        aten.threshold_backward.grad_input(grad, gate, 0, grad_input=d_gate)
    elif curve == "relu2":
        torch.mul(grad, gate.relu(), out=d_gate).mul_(2)
    elif curve in ("gelu", "gelu_tanh"):
        d_gate.copy_(aten.gelu_backward(grad, gate, approximate="none" if curve == "gelu" else "tanh"))
    else:
        # The slope of `g * sigmoid(alpha * g)` is that of SiLU at `alpha * g`.
        aten.silu_backward.grad_input(grad, gate * alpha if curve == "oss" else gate, grad_input=d_gate)
    if activation.is_clamped:
        d_gate.masked_fill_((F.silu(gate) if curve == "silu_then_clamp" else gate) > limit, 0)
        d_ups[0].masked_fill_(ups[0].abs() > limit, 0)
    return d_hidden
