"""Hands the adapters that PEFT puts on experts' weights to the ops, in place of a merged weight.

PEFT wraps the experts once for each adapted parameter, and each wrapper passes its keywords on. So a wrapper around our
experts adds its adapter as a keyword, and nothing is stored between calls.
"""

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.common.adapters import FlatLoRA, Folding
from ..._ops.common.dtensor import is_dtensor
from ..._values.operands import LoRA
from ...nn import Experts, GroupedLinear
from .._declining import Declined, defaults_of, is_default, name_of, warn_once
from .._probing import trial

DECLINED = "moe_ops leaves an adapter on experts to PEFT's own code, which is slower, because "


class Target(NamedTuple):
    """How a module that runs on these ops takes its adapters."""

    # The keyword of its `forward` for each weight's adapter.
    keywords: Mapping[str, str]
    # Whether the weights lie as `[E, in, out]`.
    is_transposed: bool = False
    # Our own modules may shard the factors, for which they need them as stacks.
    needs_stacks: bool = False
    # Why this call cannot take them.
    obstacle: str | None = None


# Finds the `Target` of a module of another library, from the module and a call's arguments after the first.
FindTarget = Callable[[Any, tuple[Any, ...], dict[str, Any]], Target | None]
_OUR_MODULES: dict[Any, Any] = {Experts: {"w_up": "up_lora", "w_down": "down_lora"}, GroupedLinear: {"weight": "lora"}}


def obstacle_in_forward(module: Any, is_known: bool) -> str | None:
    """Any other `forward` than the known one of the module's class may drop an adapter without a word."""
    own = module.__dict__.get("_old_forward", module.__dict__.get("forward"))
    if is_known and (own is None or (isinstance(own, MethodType) and own.__func__ is type(module).forward)):
        return None
    return name_of(type(module)).rpartition(".")[2] + " has a forward of its own"


def _our_target(module: Any) -> Target | None:
    kind: Any = type(module)
    for ours, keywords in _OUR_MODULES.items():
        if issubclass(kind, ours):
            return Target(keywords, False, True, obstacle_in_forward(module, kind.forward is ours.forward))
    return None


class _Active(NamedTuple):
    """One of a wrapper's adapters. Looking up a module's parts is slow, so it is done once for each call."""

    name: str
    lora_a: Tensor
    lora_b: Tensor
    bias: Tensor | None

    def adapter(self, wrapper: Any, flipped: bool) -> FlatLoRA:
        a, b = (self.lora_b, self.lora_a) if flipped else (self.lora_a, self.lora_b)
        folding = Folding(wrapper.r[self.name], flipped)
        return FlatLoRA(a.contiguous(), b.contiguous(), wrapper.scaling[self.name], folding)


def _active(wrapper: Any) -> list[_Active]:
    firsts, seconds = wrapper.lora_A, wrapper.lora_B
    layers = [(name, firsts[name], seconds[name]) for name in wrapper.active_adapters if name in firsts]
    return [_Active(name, first.weight, second.weight, second.bias) for name, first, second in layers]


def _summed(adapters: list[Any]) -> LoRA:
    """Adapters that add up are one of their ranks together."""
    adapters = [each.unfolded() if isinstance(each, FlatLoRA) else each for each in adapters]
    if len(adapters) == 1:
        return adapters[0]
    return LoRA(torch.cat([each.a * each.scale for each in adapters], 1), torch.cat([each.b for each in adapters], 2))


def _obstacle(wrapper: Any, active: list[_Active], keywords: Mapping[str, str], stock_type: Any) -> str | None:
    kind = type(wrapper)
    # `fully_shard` gives a module a subclass that computes the same.
    if kind is not stock_type and not (name_of(kind).endswith(".FSDPParamWrapper") and stock_type in kind.__bases__):
        return name_of(kind) + " may compute something other than ParamWrapper does"
    if wrapper.parameter_name not in keywords:
        return wrapper.parameter_name + " is not the weight of a projection"
    for each in active:
        if each.name in wrapper.lora_variant or each.bias is not None:
            return "it has a bias or is a variant of LoRA"
        if is_dtensor(each.lora_a) or is_dtensor(each.lora_b):
            return "its factors are DTensors"
    return None


def fusing(stock_type: Any, find_target: FindTarget, is_packed: Callable[[Any], bool]) -> Callable[..., Tensor]:
    """A `forward` for PEFT's wrapper that is fused around our own modules and around those that `find_target` knows.

    `is_packed` says of a wrapper whether its weight is quantised, which leaves PEFT's own code nothing to merge into.
    """
    stock_forward, layouts = stock_type.forward, _layouts(stock_type, stock_type.forward)
    # What PEFT's forward keeps for itself, rather than passing it on.
    options = {"adapter_names": None, **defaults_of(stock_forward)}

    @functools.wraps(stock_forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        module = self.get_base_layer()
        passed, set_options = kwargs, []
        if kwargs and any([name in options for name in kwargs]):
            passed = {name: value for name, value in kwargs.items() if name not in options}
            set_options = [name for name in options if name in kwargs and not is_default(kwargs[name], options[name])]
        target = find_target(module, args, passed) or _our_target(module)
        if target is None or self.disable_adapters or self.merged:
            return stock_forward(self, x, *args, **kwargs)
        active = _active(self)
        obstacle = target.obstacle or _obstacle(self, active, target.keywords, stock_type)
        obstacle = "the call sets `" + set_options[0] + "`" if set_options else obstacle
        if obstacle is not None:
            if active and is_packed(self):
                raise NotImplementedError("moe_ops cannot run an adapter on quantised experts, because " + obstacle)
            if active:
                warn_once(DECLINED + obstacle)
            return stock_forward(self, x, *args, **kwargs)
        if active:
            # PEFT goes by what the module says of its layout.
            says_transposed = bool(getattr(module, "is_transposed", False))
            flipped = layouts[int(says_transposed)] != (target.is_transposed != says_transposed)
            keyword = target.keywords[self.parameter_name]
            given = [] if passed.get(keyword) is None else [passed[keyword]]
            adapters = given + [each.adapter(self, flipped) for each in active]
            passed[keyword] = adapters[0] if len(adapters) == 1 and not target.needs_stacks else _summed(adapters)
        return self.base_layer(x, *args, **passed)

    return forward


class _Probe(torch.nn.Module):
    """Returns its weight as a call sees it, as `[E, out, in]`."""

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed, self.stack = is_transposed, torch.nn.Parameter(torch.zeros(3, 4, 5))

    def forward(self, x: Tensor, *, keyword: None) -> Tensor:
        return self.stack.mT if self.is_transposed else self.stack + 0


def _is_flipped(stock_type: type, is_transposed: bool) -> bool:
    """Whether the `B @ A` that PEFT's own code merges is `[in, out]`. Its releases differ in this."""
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=[], target_parameters=["stack"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"experts": _Probe(is_transposed)})).double()
    wrapper = model["experts"]
    merged = wrapper(torch.zeros(1), keyword=None)
    active = _active(wrapper)
    idle = wrapper.disable_adapters or wrapper.merged or [each.name for each in active] != ["default"]
    if not idle and _obstacle(wrapper, active, {"stack": ""}, stock_type) is None:
        for flipped in (False, True):
            a, b, scale = active[0].adapter(wrapper, flipped).unfolded()
            if (b @ a).shape == merged.shape and merged.any() and torch.allclose(scale * b @ a, merged):
                return flipped
    raise Declined("its factors have an unknown layout")


@trial
def _layouts(stock_type: type, forward: Callable[..., Tensor]) -> tuple[bool, bool]:
    """`_is_flipped`, by a module's `is_transposed`."""
    with torch.random.fork_rng(devices=[]):
        return _is_flipped(stock_type, False), _is_flipped(stock_type, True)


def wrapper_type() -> Any:
    """PEFT's wrapper of a parameter. Raises `Declined` unless we can read its factors."""
    try:
        from peft.tuners.lora.layer import ParamWrapper

        _layouts(ParamWrapper, ParamWrapper.forward)
    except Exception as reason:  # a trial's refusal, or whatever a broken installation raises
        raise Declined(f"this release of PEFT is not understood: {reason}") from reason
    return ParamWrapper
