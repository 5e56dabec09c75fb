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
_NUMBER, _ABSENT, _OTHER = "number", "absent", "other"


def _kind(value: Any) -> Any:
    """All that a method may branch on."""
    if value is None or value is _ABSENT or isinstance(value, bool):
        return value
    return _NUMBER if isinstance(value, (int, float)) and value > 0 else _OTHER


@trial
def _tried(gate: Callable[..., Any], has_silu: bool, *kinds: Any) -> int:
    if not getattr(gate, "__module__", "").startswith("transformers."):
        return -1
    numbers = _ALPHAS | _LIMITS
    known = {name: kind for name, kind in zip(_SETTINGS, kinds, strict=True) if kind not in (_ABSENT, _OTHER)}
    settings = {name: numbers.get(name) if kind == _NUMBER else kind for name, kind in known.items()}
    if _OTHER in kinds or any(kind == _NUMBER and name not in numbers for name, kind in known.items()):
        return -1
    hidden = (torch.arange(1024.0, dtype=torch.float32, device="cpu").square() * math.e).sin().view(-1, 8) * 6
    try:
        result = gate(SimpleNamespace(**settings, **{"act_fn": F.silu} if has_silu else {}), hidden.clone())
    except Exception:  # whatever it raises for the attributes that it lacks
        return -1
    for place, (name, alpha, limit) in enumerate(_READINGS):
        expected = activate(hidden, activation_of(name, numbers[alpha], numbers[limit]))[0]
        if result.shape == expected.shape and torch.allclose(result, expected, rtol=1e-5, atol=1e-5):
            return place
    return -1


@torch.compiler.assume_constant_result
def _reading(gate: Any, has_silu: bool, *kinds: Any) -> int:
    """A place in `_READINGS`, or -1."""
    return _tried(gate, has_silu, *kinds)


def swiglu_variant(module: Any, *, has_silu: bool) -> dict[str, Any] | None:
    """The keywords of `experts` for the module's own gate, if that is SwiGLU or a clamped form of it."""
    place = _reading(class_gate_of(module), has_silu, *[_kind(getattr(module, name, _ABSENT)) for name in _SETTINGS])
    if place < 0:
        return None
    name, alpha, limit = _READINGS[place]
    keywords = {"activation": name, "limit": getattr(module, limit)} if name in CLAMPED else {"activation": name}
    return {**keywords, "alpha": getattr(module, alpha)} if "oss" in name else keywords
