"""The named activations: each is a curve, and a layout of gate and up columns in the up projection."""

from typing import NamedTuple

from torch import Tensor


class Activation(NamedTuple):
    curve: str
    layout: str  # "halves" (gate first), "interleaved" (gate at even columns) or "ungated"
    alpha: float = 0.0
    limit: float = 0.0
    # Takes the place of the two numbers, where a graph computes them.
    clamp: Tensor | None = None

    @property
    def is_clamped(self) -> bool:
        """Whether it reads `alpha` or `limit`."""
        return self.curve in ("clamp_then_silu", "silu_then_clamp", "oss", "softcap")

    @property
    def inputs(self) -> int:
        """Columns of the up projection per column of the result."""
        return 1 if self.layout == "ungated" else 2


ACTIVATIONS = {
    "swiglu": Activation("silu", "halves"),
    "geglu": Activation("gelu", "halves"),
    "geglu_tanh": Activation("gelu_tanh", "halves"),
    "reglu": Activation("relu", "halves"),
    "swiglu_clamp_before": Activation("clamp_then_silu", "halves"),
    "swiglu_clamp_after": Activation("silu_then_clamp", "halves"),
    "swiglu_oss": Activation("oss", "interleaved"),
    "swiglu_oss_halves": Activation("oss", "halves"),
    "swiglu_softcap": Activation("softcap", "halves"),
    "relu2": Activation("relu2", "ungated"),
    "gelu": Activation("gelu", "ungated"),
    "silu": Activation("silu", "ungated"),
    "relu": Activation("relu", "ungated"),
}
CLAMPED = tuple(name for name, activation in ACTIVATIONS.items() if activation.is_clamped)


def are_caps(alpha: float, limit: float) -> bool:
    """Whether `"swiglu_softcap"` can divide by these in fp32. Comparisons leave a graph's variables free."""
    return bool(1e-30 < alpha < 1e30 and 1e-30 < limit < 1e30)


def activation_of(activation: str, alpha: float, limit: float, clamp: Tensor | None = None) -> Activation:
    return ACTIVATIONS[activation]._replace(alpha=alpha, limit=limit, clamp=clamp)
