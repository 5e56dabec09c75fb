"""Finds the named activation that one of transformers' own `_apply_gate` methods computes, by running it once.

The families spell the same few functions in many ways, and their releases change the spelling.
"""

import functools
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from ..._plain.activations import activate
from ..._values.activations import CLAMPED, activation_of, are_caps
from .._modules import are_bare
from .._probing import trial
from ._compat import class_gate_of

# The attributes that may hold each number, and a value for each that tells it from the others.
_ALPHAS = {"alpha": 1.3, "swiglu_alpha": 2.1, "gate_softcap": 3.2}
_LIMITS = {"limit": 1.7, "swiglu_limit": 2.6, "up_softcap": 4.3}
_CAPS = "gate_softcap", "up_softcap"
# A method that reads any other attribute is not understood.
_SETTINGS = (*_ALPHAS, *_LIMITS, "limit_after_act")
_READINGS = list(itertools.product(("swiglu", *CLAMPED), _ALPHAS, _LIMITS))
_NUMBERS, _ABSENT, _OTHER = _ALPHAS | _LIMITS, "absent", "other"


def _stand_in(name: str, value: Any) -> Any:
    """A setting's value in the trial, which keeps all that a method may branch on."""
    if value is None or value is _ABSENT or isinstance(value, bool):
        return value
    return _NUMBERS.get(name, _OTHER) if isinstance(value, (int, float)) and value > 0 else _OTHER


def _caps_in(act_fn: Any) -> list[Any]:
    """The two modules that hold the soft caps, where `act_fn` is a module of gate and up that does the capping."""
    caps = [getattr(act_fn, name, None) for name in _CAPS]
    return caps if all([isinstance(each, torch.nn.Module) for each in caps]) and are_bare(act_fn, *caps) else []


def _capping(forward: Any, *of_caps: Any) -> Callable[..., Any]:
    """Such an `act_fn` for the trial, from its own `forward` and its two modules'."""
    pairs = zip(_CAPS, of_caps, strict=True)
    caps = {name: functools.partial(each, SimpleNamespace(softcap=_NUMBERS[name])) for name, each in pairs}
    return functools.partial(forward, SimpleNamespace(**caps))


@trial
def _tried(gate: Callable[..., Any], has_silu: bool, *given: Any) -> int:
    """`given` is the values of `_SETTINGS`, and then any arguments of `_capping`."""
    values, forwards = given[: len(_SETTINGS)], given[len(_SETTINGS) :]
    is_stock = all(getattr(each, "__module__", "").startswith("transformers.") for each in (gate, *forwards))
    if _OTHER in values or not is_stock:
        return -1
    settings = {name: value for name, value in zip(_SETTINGS, values, strict=True) if value != _ABSENT}
    if forwards or has_silu:
        settings["act_fn"] = _capping(*forwards) if forwards else F.silu
    hidden = (torch.arange(1024.0, dtype=torch.float32, device="cpu").square() * math.e).sin().view(-1, 8) * 6
    try:
        result = gate(SimpleNamespace(**settings), hidden.clone())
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
    """The keywords of `experts` for the module's own gate, if that is SwiGLU or a clamped or capped form of it."""
    numbers: dict[str, Any] = {name: getattr(module, name, _ABSENT) for name in _SETTINGS}
    caps, forwards = _caps_in(getattr(module, "act_fn", None)), []
    if caps:
        numbers.update({name: getattr(each, "softcap", _OTHER) for name, each in zip(_CAPS, caps, strict=True)})
        forwards = [type(each).forward for each in (module.act_fn, *caps)]
    values = [_stand_in(name, numbers[name]) for name in _SETTINGS]
    if (place := _reading(class_gate_of(module), has_silu, *values, *forwards)) < 0:
        return None
    name, alpha, limit = _READINGS[place]
    keywords = {"activation": name, "limit": numbers[limit]} if name in CLAMPED else {"activation": name}
    if name == "swiglu_softcap" and not are_caps(numbers[alpha], numbers[limit]):
        return None
    return {**keywords, "alpha": numbers[alpha]} if "oss" in name or name == "swiglu_softcap" else keywords
