"""Replacing the `forward` of one module, which keeps its class, parameters, hooks and state-dict keys."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor

from ._calls import NotUnderstood, forward_slot, without_fsdp


class _Swapped:
    """Holds a module's new forward as a real method, so that layers which are compiled one by one share a graph.

    Dynamo guards any other callable by its identity. A method of the module itself would not survive pickling.
    """

    def __init__(self, function: Callable[..., Any], module: Any) -> None:
        self.function, self.module = function, module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)


def unwrapped(module: Any) -> Any:
    """The module inside FSDP's and PEFT's wrappers."""
    module = without_fsdp(module)
    inner = getattr(module, "base_layer", getattr(module, "original_module", None))
    return module if inner is None else unwrapped(inner)


def check_forward(module: Any) -> None:
    forward = vars(module).get(forward_slot(module))
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        raise NotUnderstood(f"the forward of its {type(module).__name__} has been replaced")


def check_stock(module: Any) -> None:
    """Raises `NotUnderstood` unless the module runs transformers' own code on unquantised weights."""
    check_forward(module)
    check_unquantised(module)
    if not type(module).forward.__module__.startswith("transformers.models."):
        raise NotUnderstood(f"{type(module).__name__} does not have one of transformers' own forwards")


def is_dense(weight: Tensor) -> bool:
    ordinary = type(weight).__name__ in ("Parameter", "Tensor", "DTensor", "FakeTensor")
    return ordinary and weight.is_floating_point() and weight.element_size() > 1


def check_unquantised(module: Any) -> None:
    if not all(map(is_dense, module.parameters())):
        raise NotUnderstood("its weights are quantised in a way that is not supported")


def swap(module: Any, forward: Callable[..., Any]) -> None:
    setattr(module, forward_slot(module), _Swapped(forward, module).forward)


def own_forward(module: Any) -> Any:
    """The instance's `forward`, under accelerate's device hooks, if it has one. Dynamo can trace this."""
    return module.__dict__.get("_old_forward", module.__dict__.get("forward"))


def swapped_in(module: Any) -> str | None:
    """The name of the function that `swap` gave the module, unless that has since been wrapped or replaced."""
    own = own_forward(module)
    holder = own.__self__ if isinstance(own, MethodType) else None  # traced, `getattr` gives its default on torch 2.11
    return holder.function.__name__ if isinstance(holder, _Swapped) else None


def unswap(module: Any) -> None:
    slot = forward_slot(module)
    if isinstance(getattr(vars(module).get(slot), "__self__", None), _Swapped):
        if slot == "forward":
            del module.forward
        else:
            setattr(module, slot, MethodType(type(module).forward, module))
