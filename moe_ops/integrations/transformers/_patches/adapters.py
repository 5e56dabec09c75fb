"""PEFT's LoRA on the model's linear layers, whether PEFT has wrapped them already or does so later."""

import contextlib
import functools
from typing import Any

from torch import nn

from ..._declining import Declined, name_of
from ..._patching import Undo
from ...peft import linears
from .base import Patch, unmark


def _below_head(model: Any) -> dict[str, Any]:
    """The head's adapter is part of the loss."""
    head = model.get_output_embeddings()
    of_head = set(head.modules()) if isinstance(head, nn.Module) else set()
    return {name: module for name, module in model.named_modules() if module not in of_head}


def _find(model: Any) -> dict[str, Any]:
    found = _below_head(model).items()
    return {name: each for name, each in found if name_of(type(each)) == "peft.tuners.lora.layer.Linear"}


def _check(model: Any, wrapper: Any) -> str:
    linears.wrapper_type()
    if isinstance(reason := linears.operands_of(wrapper), str):
        raise Declined(reason)
    return "one step with its linear layer, in eager calls that multiply in the layer's dtype"


def _apply(model: Any, wrappers: list[Any]) -> Undo:
    """Every linear layer is marked, as each call decides anew whether its adapter is one for us."""
    with contextlib.suppress(Declined):
        linears.PATCH.apply()
    for module in _below_head(model).values():
        if type(module) is nn.Linear:
            vars(module)[linears.MARK] = True
    return functools.partial(unmark, model, linears.MARK)


PATCH = Patch("adapter", _find, _check, _apply)
