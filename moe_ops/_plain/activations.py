"""The named activations: each is a curve, and a layout of gate and up columns in the up projection."""

from typing import NamedTuple


class Activation(NamedTuple):
    curve: str
    layout: str  # "halves" (gate first), "interleaved" (gate at even columns) or "ungated"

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
