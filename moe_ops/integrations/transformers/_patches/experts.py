"""Switches a model's experts to our implementation of transformers' experts interface."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..._declining import Declined
from ..._modules import unwrapped
from ..._patching import Undo, wraps_stock
from ..._pickling import Redo, Unstored
from .._compat import IMPLEMENTATION, experts_implementation, is_dispatcher
from .._experts import FP8_OF, NAME, REGISTRATION, named_activation, runs_on_ours
from .._packed import host_layer
from .._weights import quantized_weights, uses_interface
from . import experts_adapters
from .base import Patch, check_unquantised, find_outermost
from .blocks import block_class

SWITCH = "_moe_ops_switch"


def _is_experts(parent: Any, name: str, module: Any) -> bool:
    return uses_interface(module) or (name == "experts" and not (block_class(parent) or block_class(module)))


def _all_experts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if uses_interface(module)]


def _is_on(model: Any) -> bool:
    return all(map(runs_on_ours, experts := _all_experts(model))) and bool(experts)


def _is_users(model: Any) -> bool:
    return _is_on(model) and (SWITCH not in vars(model) or not vars(model)[SWITCH].redo()[1])


def _formats(experts: Any) -> list[str]:
    try:
        formats = [w.format for w in quantized_weights(experts).values()]
    except NotImplementedError as reason:
        raise Declined(str(reason)) from reason
    if not formats:
        check_unquantised(experts)
    return list(dict.fromkeys(formats))


def _check(model: Any, wrapped: Any) -> str:
    if not uses_interface(experts := unwrapped(wrapped)):
        raise Declined(f"{type(experts).__name__} does not use transformers' experts interface")
    formats = _formats(experts)
    if not (is_dispatcher(type(experts).forward) and wraps_stock(experts)):
        raise Declined(f"the forward of its {type(experts).__name__} has been replaced")
    is_fused = named_activation(experts) is not None
    runs_on = "moe_ops.experts" if is_fused else "moe_ops.grouped_mm, around the model's own activation"
    fp8 = FP8_OF.get(experts_implementation(experts) if runs_on_ours(experts) else NAME)
    weights = f", on {' and '.join(formats)} weights" + (" from host memory" if host_layer(experts) else "")
    return runs_on + (weights if formats else "") + (f", with {fp8=}" if fp8 else "")


def _check_all(model: Any) -> None:
    """The implementation is a setting of the config, so all experts switch or none."""
    for experts in () if _is_users(model) else _all_experts(model):
        _formats(experts)
        if experts_implementation(experts) == "deepgemm_megamoe":
            raise Declined("deepgemm_megamoe has laid the weights out in its own way")
    experts_adapters.warn_if_unknown()


class _Switch(Unstored):
    """The configs that `optimize` has switched, each with its former implementation."""

    def __init__(self, module: Any, former: list[tuple[Any, str | None]]) -> None:
        self.module, self.former = module, former

    def redo(self) -> Redo:
        switched = [(config, name) for config, name in self.former if getattr(config, IMPLEMENTATION) == NAME]
        return {}, [functools.partial(setattr, config, IMPLEMENTATION, name) for config, name in switched]

    def undo(self) -> None:
        del vars(self.module)[SWITCH]
        for switch_back in self.redo()[1]:
            switch_back()


def _apply(model: Any, passed: list[Any]) -> Undo | None:
    if not passed:
        return None
    REGISTRATION.apply()
    experts_adapters.PATCH.apply()
    if _is_on(model):
        return None
    # `generate` passes the setting of an outer model on to the models within it.
    outer = [each for each in model.modules() if isinstance(each, PreTrainedModel) and _all_experts(each)]
    configs = {id(each.config): each.config for each in (*outer, *_all_experts(model)) if not runs_on_ours(each)}
    former = [(config, getattr(config, IMPLEMENTATION, None)) for config in configs.values()]
    for config, _ in former:
        setattr(config, IMPLEMENTATION, NAME)
    switch = vars(model)[SWITCH] = _Switch(model, former)
    return switch.undo


PATCH = Patch(
    "experts", functools.partial(find_outermost, matches=_is_experts), _check, _apply, _is_on, _is_users, _check_all
)
