"""The rotary embedding of queries and keys in one launch each way, where transformers takes thirty in all.

A family's attention calls a function of its Python module, which all of that family's models share. So an optimised
model marks its cosines, and only a call with those leaves the stock code.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...._ops.layer.rotary import can_rotate, rotate
from ..._declining import Declined
from ..._patching import LibraryPatch, Undo, patch_attributes
from ..._probing import random_tensors, trial
from .._compat import is_stock
from .base import Patch, patch_parts

_KIND, _MARK, _FUNCTION = "rotary", "_moe_ops_rotary", "apply_rotary_pos_emb"
# A family that has this function too calls it instead, unless its config says otherwise.
_INTERLEAVED = _FUNCTION + "_interleave"
# By the name of the family's Python module.
PATCHES: dict[str, LibraryPatch] = {}


@trial
def _agrees(function: Callable[..., Any], turned: int) -> bool:
    """Whether it pairs each of the first `turned` columns of 8 with the one half as many further on."""
    random, half = random_tensors(), turned // 2
    query, key, cos, sin = random(2, 4, 3, 8), random(2, 2, 3, 8), random(2, 3, turned), random(2, 3, turned)
    try:
        results = function(query, key, cos, sin)
    except (RuntimeError, TypeError):
        return False
    for x, result in zip((query, key), results, strict=True):
        partners = torch.cat([-x[..., half:turned], x[..., :half]], 3)
        expected = torch.cat([x[..., :turned] * cos[:, None] + partners * sin[:, None], x[..., turned:]], 3)
        if result.shape != x.shape or not torch.allclose(result, expected):
            return False
    return True


def _fusing(stock: Callable[..., Any]) -> Callable[..., Any]:
    takes_part = _agrees(stock, 4)

    @functools.wraps(stock)
    def fused(*args: Any, **kwargs: Any) -> Any:
        is_usual = not (torch.compiler.is_compiling() or kwargs) and len(args) == 4 and hasattr(args[2], _MARK)
        return rotate(*args, False) if is_usual and can_rotate(*args, takes_part=takes_part) else stock(*args, **kwargs)

    return fused


def _marking(stock: Callable[..., Any], embedding: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tables = stock(embedding, *args, **kwargs)
    if not torch.compiler.is_compiling() and type(tables) is tuple and [type(each) for each in tables] == [Tensor] * 2:
        tables = tables[0].contiguous(), tables[1].contiguous()
        vars(tables[0])[_MARK] = True
    return tables


def _family(embedding: Any) -> Any:
    return sys.modules[type(embedding).forward.__module__]


def _is_usual(module: Any) -> bool:
    """Some families pair neighbouring columns, or turn queries and keys in two calls. Vision has its own function."""
    name = type(module).__name__
    if not (name.endswith("RotaryEmbedding") and "Vision" not in name and is_stock(type(module).forward)):
        return False
    if hasattr(_family(module), _INTERLEAVED) and getattr(vars(module).get("config"), "rope_interleave", True):
        return False
    try:
        return hasattr(_family(module), _FUNCTION) and _agrees(getattr(_family(module), _FUNCTION), 8)
    except Declined:
        return False


def _find(model: Any) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if _is_usual(each)}


def _patch(family: Any) -> list[Undo]:
    """Where the package `kernels` is installed, the function is an `nn.Module`."""
    function = getattr(family, _FUNCTION)
    owner, name = (function, "forward") if isinstance(function, nn.Module) else (family, _FUNCTION)
    return [patch_attributes(owner, **{name: _fusing(getattr(owner, name))})]


def _apply(model: Any, passed: list[Any]) -> Undo:
    for name in {type(each).forward.__module__ for each in passed}:
        PATCHES.setdefault(name, LibraryPatch(functools.partial(_patch, sys.modules[name]))).apply()
    return patch_parts(model, [(each, _KIND, _marking) for each in passed])


PATCH = Patch(_KIND, _find, lambda model, embedding: "one launch for queries and keys, in eager calls", _apply)
