"""Finds the weights of transformers' experts, dense or quantised."""

from typing import Any

from ..._ops.layer import Parameters
from ._packed import weight_of


def parameters_of(module: Any) -> Parameters:
    """They are read on every call, because PEFT and FSDP put new tensors in their place."""
    up = "gate_up_proj" if module.has_gate else "up_proj"
    biases = (getattr(module, up + "_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    return Parameters(weight_of(module, up), weight_of(module, "down_proj"), *biases)
