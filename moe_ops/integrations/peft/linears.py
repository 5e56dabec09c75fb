"""Hands a frozen linear layer and PEFT's LoRA on it to `adapted_linear`.

With adapters on the attention, PEFT's own code takes a quarter of a step's host time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._ops.common.fast_path import are_unwatched
from ..._ops.layer.linear import adapted_linear
from .._declining import Declined
from .._modules import are_bare, has_global_hooks
from .._patching import LibraryPatch, patch_attributes
from .._probing import trial

# The attribute that marks the linear layers whose adapters are ours to run, since PEFT may wrap them later.
MARK = "_moe_ops_takes_adapters"
_LINEAR = nn.Linear.forward


def operands_of(wrapper: Any) -> tuple[Any, ...] | str:
    """The dropout, the weight, the bias, the factors and the scale, or why the layer is not one for us."""
    names, parts = wrapper.active_adapters, wrapper._modules  # an attribute takes ten times as long
    firsts = parts["lora_A"]._modules
    if wrapper.disable_adapters or wrapper.merged or len(names) != 1 or (name := names[0]) not in firsts:
        return "it does not have exactly one active adapter"
    base, first = parts["base_layer"], firsts[name]
    second, dropout = parts["lora_B"]._modules[name], parts["lora_dropout"]._modules[name]
    if not (type(base) is type(first) is type(second) is nn.Linear and are_bare(base, first, second, dropout)):
        return "a part of it is wrapped, has a hook, or is not a plain nn.Linear"
    w, bias, a, b, scale = base.weight, base.bias, first.weight, second.weight, wrapper.scaling[name]
    if name in wrapper.lora_variant or type(scale) not in (int, float) or not (first.bias is second.bias is None):
        return "its adapter has a bias or is a variant of LoRA"
    if w.requires_grad or (bias is not None and bias.requires_grad):
        return "its linear layer is trained too"
    return dropout, w, bias, a, b, scale


def _at_once(wrapper: Any, x: Tensor) -> Tensor | None:
    """The wrapper's result, or `None` for a call that is in any way unusual."""
    operands: Any = operands_of(wrapper)
    if type(operands) is str or has_global_hooks() or nn.Linear.forward is not _LINEAR:
        return None
    dropout, w, bias, a, b, scale = operands
    if not (type(w) is type(a) is type(b) is nn.Parameter and are_unwatched(x, w, a, b)):
        return None
    # Without autocast, PEFT multiplies in the adapter's own dtype.
    kind, dtype = x.device.type, w.dtype
    casts = torch.is_autocast_enabled(kind)
    if casts and torch.get_autocast_dtype(kind) is not dtype:
        return None
    if not {x.dtype, a.dtype, b.dtype} <= {dtype, torch.float32 if casts else dtype}:
        return None
    dropped = None if type(dropout) is nn.Identity else dropout(x.to(a.dtype))
    return adapted_linear(x, dropped, w, bias, a, b, float(scale))


def _fusing(stock_type: Any) -> Callable[..., Tensor]:
    stock_forward = stock_type.forward

    @functools.wraps(stock_forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_usual = not (torch.compiler.is_compiling() or args or kwargs) and type(self) is stock_type
        out = _at_once(self, x) if is_usual and MARK in self.base_layer.__dict__ else None
        return stock_forward(self, x, *args, **kwargs) if out is None else out

    return forward


@trial
def _compare(forward: Callable[..., Tensor]) -> None:
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["layer"], init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        layers = peft.inject_adapter_in_model(config, nn.ModuleDict({"layer": nn.Linear(4, 5)})).double()
        wrapper, x = layers["layer"], torch.randn(3, 4, dtype=torch.float64)
    operands: Any = operands_of(wrapper)
    _, w, bias, a, b, scale = operands
    if not torch.allclose(F.linear(x, w + scale * b @ a, bias), forward(wrapper, x)):
        raise Declined("in this release of PEFT a trial adapter gives another result than ours")


def is_pefts_forward(forward: Callable[..., Tensor]) -> bool:
    """Whether it is that of PEFT's LoRA on a linear layer, with no patch but ours."""
    if (names := getattr(forward, "__globals__", {})) is globals():
        return is_pefts_forward(vars(forward)["__wrapped__"])
    return names.get("__name__") == "peft.tuners.lora.layer" and forward.__qualname__ == "Linear.forward"


def wrapper_type() -> Any:
    """PEFT's wrapper of a linear layer. Raises `Declined` unless it computes what ours does."""
    try:
        from peft.tuners.lora import Linear
    except Exception as error:  # whatever a missing or broken installation raises
        raise Declined(f"PEFT cannot be imported ({error})") from error
    _compare(Linear.forward)
    return Linear


PATCH = LibraryPatch(lambda: [patch_attributes(kind := wrapper_type(), forward=_fusing(kind))])
