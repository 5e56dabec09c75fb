"""Marks a model's attention for the function of `_attention.py`."""

import functools
from typing import Any

from ..._patching import Undo
from .._attention import MARK, REGISTRATION, check_function
from .._compat import attention_implementation
from .base import Patch, unmark


def _is_attention(module: Any) -> bool:
    return {"is_causal", "config"} <= vars(module).keys() and attention_implementation(module) == "sdpa"


def _find(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if _is_attention(module)}


def _check(model: Any, module: Any) -> str:
    check_function(module)
    return "on a GPU, kernels that need no plan for a new length"


def _apply(model: Any, passed: list[Any]) -> Undo:
    if passed:
        REGISTRATION.apply()
    for module in passed:
        vars(module)[MARK] = len(passed)
    return functools.partial(unmark, model, MARK)


PATCH = Patch("attention", _find, _check, _apply)
