"""Finds the weights of transformers' experts, dense or quantised."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts

from ..._formats.encoded import QuantizedWeight
from ..._ops.layer.steps import Parameters
from .._declining import name_of
from ._owners import from_bitsandbytes, from_torchao, from_transformers_fp8
from ._packed import packed_weight


def uses_interface(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "config")


def is_dense(weight: Tensor) -> bool:
    ordinary = type(weight).__name__ in ("Parameter", "Tensor", "DTensor", "FakeTensor")
    return ordinary and weight.is_floating_point() and weight.element_size() > 1


def projections_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _reader(module: Any, name: str) -> Callable[[Any, str], QuantizedWeight] | None:
    if name in getattr(module, "packed_weights", ()):
        return packed_weight
    if isinstance(module, FP8Experts):
        return from_transformers_fp8
    # Reading a parametrized attribute would compute it.
    if name in getattr(module, "parametrizations", ()):
        return from_bitsandbytes if hasattr(module.parametrizations[name][0], "quant_state") else None
    kind = type(getattr(module, name))
    return from_torchao if kind is not nn.Parameter and name_of(kind).startswith("torchao.") else None


def is_packed(module: Any, name: str) -> bool:
    return _reader(module, name) is not None


def weight_of(module: Any, name: str) -> Tensor | QuantizedWeight:
    """One of the experts' weights, as `[E, out, in]`. Raises `NotImplementedError` for a variant that has no format."""
    reader = _reader(module, name)
    if reader is not None:
        return reader(module, name)
    w = getattr(module, name)
    return w.mT if module.is_transposed else w


def quantized_weights(module: Any) -> dict[str, QuantizedWeight]:
    readers = {name: _reader(module, name) for name in projections_of(module)}
    return {name: reader(module, name) for name, reader in readers.items() if reader is not None}


def parameters_of(module: Any) -> Parameters:
    """They are read on every call, because PEFT and FSDP put new tensors in their place."""
    up, down = projections_of(module)
    biases = (getattr(module, up + "_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    return Parameters(weight_of(module, up), weight_of(module, down), *biases)
