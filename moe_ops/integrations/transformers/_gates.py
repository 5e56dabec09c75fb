"""Finds the named activation that one of transformers' own `_apply_gate` methods computes, by running it once.

The families spell the same few functions in many ways, and their releases change the spelling.
"""

import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from ..._plain.activations import activate
from ..._values.activations import CLAMPED, activation_of
from .._probing import trial
from ._compat import class_gate_of

# The attributes that may hold each number, and a value for each that tells it from the others.
_ALPHAS, _LIMITS = {"alpha": 1.3, "swiglu_alpha": 2.1}, {"limit": 1.7, "swiglu_limit": 2.6}
# A method that reads any other attribute is not understood. Of these, the soft caps must be `None`.
_SETTINGS = (*_ALPHAS, *_LIMITS, "limit_after_act", "gate_softcap", "up_softcap")
_READINGS = list(itertools.product(("swiglu", *CLAMPED), _ALPHAS, _LIMITS))
_NUMBERS, _ABSENT, _OTHER = _ALPHAS | _LIMITS, "absent", "other"


def _stand_in(name: str, value: Any) -> Any:
    """A setting's value in the trial, which keeps all that a method may branch on."""
    if value is None or value is _ABSENT or isinstance(value, bool):
        return value
    return _NUMBERS.get(name, _OTHER) if isinstance(value, (int, float)) and value > 0 else _OTHER


@trial
def _tried(gate: Callable[..., Any], has_silu: bool, *values: Any) -> int:
    if _OTHER in values or not getattr(gate, "__module__", "").startswith("transformers."):
        return -1
    settings = {name: value for name, value in zip(_SETTINGS, values, strict=True) if value != _ABSENT}
    hidden = (torch.arange(1024.0, dtype=torch.float32, device="cpu").square() * math.e).sin().view(-1, 8) * 6
    try:
        result = gate(SimpleNamespace(**settings, **{"act_fn": F.silu} if has_silu else {}), hidden.clone())
    except Exception:  # whatever it raises for the attributes that it lacks
        return -1
    for place, (name, alpha, limit) in enumerate(_READINGS):
        expected = activate(hidden, activation_of(name, _NUMBERS[alpha], _NUMBERS[limit]))[0]
        if result.shape == expected.shape and torch.allclose(result, expected, rtol=1e-5, atol=1e-5):
            return place
    return -1


@torch.compiler.assume_constant_result
def _reading(gate: Any, has_silu: bool, *values: Any) -> int:
    """A place in `_READINGS`, or -1."""
    return _tried(gate, has_silu, *values)


def swiglu_variant(module: Any, *, has_silu: bool) -> dict[str, Any] | None:
    """The keywords of `experts` for the module's own gate, if that is SwiGLU or a clamped form of it."""
    values = [_stand_in(name, getattr(module, name, _ABSENT)) for name in _SETTINGS]
    if (place := _reading(class_gate_of(module), has_silu, *values)) < 0:
        return None
    name, alpha, limit = _READINGS[place]
    keywords = {"activation": name, "limit": getattr(module, limit)} if name in CLAMPED else {"activation": name}
    return {**keywords, "alpha": getattr(module, alpha)} if "oss" in name else keywords
