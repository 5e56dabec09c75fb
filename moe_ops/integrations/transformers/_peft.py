"""Hands the adapters that PEFT puts on experts' weights to the ops, in place of a merged weight.

PEFT wraps the experts once for each adapted parameter, and each wrapper passes its keywords on. So a wrapper around our
experts adds its adapter as a keyword, and nothing is stored between calls.
"""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats.operands import LoRA
from ..._ops.adapters import FlatLoRA, Folding
from ..._ops.dtensor import is_dtensor
from ...nn import Experts, GroupedLinear
from ._swap import own_forward, swapped_in
from ._weights import is_packed, weight_of

_OF_MODULES = {Experts: {"w_up": "up_lora", "w_down": "down_lora"}, GroupedLinear: {"weight": "lora"}}
_OF_TRANSFORMERS = {"gate_up_proj": "up_lora", "up_proj": "up_lora", "down_proj": "down_lora"}
# By the name of the forward that `optimize` swaps in: its keywords, and whether the weights lie as `[E, in, out]`.
_OF_SWAPPED = {"_llama4_experts": (_OF_TRANSFORMERS, True), "_jetmoe_linear": ({"weight": "lora"}, False)}
# The values of `experts_implementation` that are ours.
_implementations: set[str] = set()
# By a module's `is_transposed`: whether PEFT's `B @ A` is `[in, out]`. Its releases differ in this.
_flipped: dict[bool, bool] = {}
_said: set[str] = set()


def _say_once(reason: str) -> None:
    if reason not in _said:
        _said.add(reason)
        warnings.warn(
            f"moe_ops leaves an adapter on experts to PEFT's own code, which is slower, because {reason}.", stacklevel=2
        )


def runs_on_ours(module: Any) -> bool:
    """Under any name that `register` was given."""
    return getattr(getattr(module, "config", None), "_experts_implementation", None) in _implementations


def _keywords_of(module: Any) -> dict[str, str] | None:
    """The keyword that takes each weight's adapter, if the module runs on these ops."""
    if runs_on_ours(module):
        return _OF_TRANSFORMERS if hasattr(module, "has_gate") else None
    return next((keywords for kind, keywords in _OF_MODULES.items() if isinstance(module, kind)), None)


def _takes_keywords(module: Any) -> bool:
    """Whether `forward` is one of ours, or the wrapper through which transformers calls an implementation.

    Any other may drop the adapter without a word.
    """
    forward, own = type(module).forward, own_forward(module)
    if own is not None and not (isinstance(own, MethodType) and own.__func__ is forward):
        return False
    if forward is Experts.forward or forward is GroupedLinear.forward:
        return True
    # `functools.wraps` copies `__module__`, but not the globals.
    return hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith("transformers.")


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


def _obstacle(wrapper: Any, active: list[_Active], keywords: dict[str, str], stock_type: Any) -> str | None:
    kind = type(wrapper)
    # `fully_shard` gives a module a subclass that computes the same.
    if kind is not stock_type and not (kind.__name__ == f"FSDP{stock_type.__name__}" and stock_type in kind.__bases__):
        return f"{kind.__name__} may compute something other than {stock_type.__name__} does"
    if wrapper.parameter_name not in keywords:
        return f"{wrapper.parameter_name} is not the weight of a projection"
    for each in active:
        if each.name in wrapper.lora_variant or each.bias is not None:
            return "it has a bias or is a variant of LoRA"
        if is_dtensor(each.lora_a) or is_dtensor(each.lora_b):
            return "its factors are DTensors"
    return None


def _adapts_packed(wrapper: Any) -> bool:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    return name in (_keywords_of(module) or ()) and is_packed(module, name)


def _showing_shapes(get_param: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """PEFT gives an adapter the sizes and the dtype of the parameter, which a quantised one would misstate."""

    @functools.wraps(get_param)
    def shown(self: Any) -> Tensor:
        if not _adapts_packed(self):
            return get_param(self)
        module = self.get_base_layer()
        w = weight_of(module, self.parameter_name)
        # `save_pretrained` leaves the dtype's name in the config.
        dtype = getattr(torch, str(module.config.dtype or torch.float32).removeprefix("torch."))
        like = torch.empty((), dtype=dtype, device=w.device).expand(w.shape)
        return like.mT if module.is_transposed else like

    return shown


def _refusing_packed(merge: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(merge)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> None:
        if _adapts_packed(self):
            raise NotImplementedError("moe_ops cannot merge an adapter into quantised experts; load them dequantised")
        merge(self, *args, **kwargs)

    return guarded


def _fusing(stock_type: Any) -> Callable[..., Tensor]:
    stock_forward = stock_type.forward

    @functools.wraps(stock_forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        module = self.get_base_layer()
        keywords, says_transposed = _keywords_of(module), bool(getattr(module, "is_transposed", False))
        flipped, swapped = _flipped[says_transposed], swapped_in(module) if keywords is None else None
        # Such a forward runs the stock one unless our block gives it a tensor of its routing.
        if swapped is not None and swapped in _OF_SWAPPED and args and isinstance(args[0], Tensor):
            keywords, lies_transposed = _OF_SWAPPED[swapped]
            flipped ^= lies_transposed != says_transposed  # PEFT goes by what the module says
        if keywords is None or self.disable_adapters or self.merged or "adapter_names" in kwargs:
            return stock_forward(self, x, *args, **kwargs)
        active = _active(self)
        if not active:
            return self.base_layer(x, *args, **kwargs)
        obstacle = _obstacle(self, active, keywords, stock_type)
        if swapped is None and not _takes_keywords(module):
            obstacle = f"{type(module).__name__} has a forward of its own"
        if obstacle is not None:
            if _adapts_packed(self):
                raise NotImplementedError(f"moe_ops cannot run an adapter on quantised experts, because {obstacle}")
            _say_once(obstacle)
            return stock_forward(self, x, *args, **kwargs)
        keyword = keywords[self.parameter_name]
        given = [] if kwargs.get(keyword) is None else [kwargs[keyword]]
        adapters = given + [each.adapter(self, flipped) for each in active]
        # Our modules may shard the factors, for which they need them as stacks.
        kwargs[keyword] = adapters[0] if len(adapters) == 1 and keywords is _OF_TRANSFORMERS else _summed(adapters)
        return self.base_layer(x, *args, **kwargs)

    return forward


class _Probe(torch.nn.Module):
    """Returns its weight as a call sees it, as `[E, out, in]`."""

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed, self.stack = is_transposed, torch.nn.Parameter(torch.zeros(3, 4, 5))

    def forward(self, x: Tensor, *, keyword: None) -> Tensor:
        return self.stack.mT if self.is_transposed else self.stack + 0


def _learn_layout(peft: Any, stock_type: type, is_transposed: bool) -> bool:
    """Which reading of the factors gives the weight that PEFT's own code merges."""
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
    raise ValueError("its factors have an unknown layout")


def fuse_adapters(*implementations: str) -> None:
    """From now on PEFT's wrappers take the fused path around our modules, and around experts of these names."""
    _implementations.update(implementations)
    if _flipped or importlib.util.find_spec("peft") is None:
        return
    try:
        import peft
        from peft.tuners.lora.layer import ParamWrapper

        get_param, merge = _showing_shapes(ParamWrapper.get_param), _refusing_packed(ParamWrapper.merge)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            _flipped.update({each: _learn_layout(peft, ParamWrapper, each) for each in (False, True)})
    except Exception as error:  # whatever an unknown release raises
        return _say_once(f"this release of PEFT is not understood ({error!r})")
    ParamWrapper.forward = _fusing(ParamWrapper)  # type: ignore[method-assign]
    ParamWrapper.get_param, ParamWrapper.merge = get_param, merge  # type: ignore[method-assign, assignment]
