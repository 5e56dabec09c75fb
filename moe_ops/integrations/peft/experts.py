"""Hands the adapters that PEFT puts on experts' weights to the ops, in place of a merged weight.

PEFT wraps the experts once for each adapted parameter, and each wrapper passes its keywords on. So a wrapper around our
experts adds its adapter as a keyword, and nothing is stored between calls.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.common.adapters import FlatLoRA, Folding
from ..._ops.common.dtensor import is_dtensor
from ..._values.operands import LoRA
from ...nn import Experts, GroupedLinear
from .._declining import Declined, defaults_of, name_of, set_among, warn_once
from .._patching import Undo, own_function, patch_attributes
from .._probing import trial

DECLINED = "moe_ops leaves an adapter on experts to PEFT's own code, which is slower, because "
_NO_MERGE = (
    "moe_ops cannot merge an adapter into quantised experts, and has changed nothing. "
    "Use save_merged(model, folder), or for a model from load_packed call model.dequantize() first."
)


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
    if is_known and own_function(module) is type(module).forward:
        return None
    return name_of(type(module)).rpartition(".")[2] + " has a forward of its own"


def _our_target(module: Any) -> Target | None:
    kind: Any = type(module)
    for ours, keywords in _OUR_MODULES.items():
        if issubclass(kind, ours):
            return Target(keywords, False, True, obstacle_in_forward(module, kind.forward is ours.forward))
    return None


def _adapters(wrapper: Any, flipped: bool) -> dict[str, FlatLoRA]:
    """The active ones, by name. If `flipped`, PEFT has taken the weight's inputs for its outputs."""
    found, firsts, seconds = {}, wrapper.lora_A, wrapper.lora_B
    for name in wrapper.active_adapters:
        if name in firsts:
            a, b = firsts[name].weight.contiguous(), seconds[name].weight.contiguous()
            a, b = (b, a) if flipped else (a, b)
            found[name] = FlatLoRA(a, b, wrapper.scaling[name], Folding(wrapper.r[name], flipped))
    return found


def _summed(adapters: list[Any]) -> LoRA:
    """Adapters that add up are one of their ranks together."""
    adapters = [each.unfolded() if isinstance(each, FlatLoRA) else each for each in adapters]
    if len(adapters) == 1:
        return adapters[0]
    return LoRA(torch.cat([each.a * each.scale for each in adapters], 1), torch.cat([each.b for each in adapters], 2))


def _obstacle(wrapper: Any, active: dict[str, FlatLoRA], keywords: Mapping[str, str], stock_type: Any) -> str | None:
    kind = type(wrapper)
    # `fully_shard` gives a module a subclass that computes the same.
    if kind is not stock_type and not (name_of(kind).endswith(".FSDPParamWrapper") and stock_type in kind.__bases__):
        return name_of(kind) + " may compute something other than ParamWrapper does"
    if wrapper.parameter_name not in keywords:
        return wrapper.parameter_name + " is not the weight of a projection"
    for name, adapter in active.items():
        if name in wrapper.lora_variant or wrapper.lora_bias[name]:
            return "it has a bias or is a variant of LoRA"
        if is_dtensor(adapter.a) or is_dtensor(adapter.b):
            return "its factors are DTensors"
    return None


def fusing(stock_type: Any, find_target: FindTarget, is_packed: Callable[[Any], bool]) -> Callable[..., Tensor]:
    """A `forward` for PEFT's wrapper that is fused around our own modules and around those that `find_target` knows.

    `is_packed` says of a wrapper whether its weight is quantised, which leaves PEFT's own code nothing to merge into.
    """
    stock_forward = stock_type.forward
    # What PEFT's forward keeps for itself, rather than passing it on.
    options = {"adapter_names": None, **defaults_of(stock_forward)}

    @functools.wraps(stock_forward)
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        module = self.get_base_layer()
        passed = kwargs and {name: value for name, value in kwargs.items() if name not in options}
        target = find_target(module, args, passed) or _our_target(module)
        if target is None or self.disable_adapters or self.merged:
            return stock_forward(self, x, *args, **kwargs)
        # PEFT goes by what the module says of its layout.
        active = _adapters(self, target.is_transposed != bool(getattr(module, "is_transposed", False)))
        obstacle = target.obstacle or _obstacle(self, active, target.keywords, stock_type)
        if len(passed) != len(kwargs) and (given := set_among(options, kwargs, options)):
            obstacle = "the call sets `" + given[0] + "`"
        if obstacle is not None:
            if active and is_packed(self):
                raise NotImplementedError("moe_ops cannot run an adapter on quantised experts, because " + obstacle)
            if active:
                warn_once(DECLINED + obstacle)
            return stock_forward(self, x, *args, **kwargs)
        if active:
            keyword = target.keywords[self.parameter_name]
            adapters = [*([] if passed.get(keyword) is None else [passed[keyword]]), *active.values()]
            passed[keyword] = adapters[0] if len(adapters) == 1 and not target.needs_stacks else _summed(adapters)
        return self.base_layer(x, *args, **passed)

    return forward


def refuse_merges(stock_type: Any, is_packed: Callable[[Any], bool]) -> list[Undo]:
    """Refuses to merge an adapter into quantised experts, before PEFT has merged or unloaded any other layer."""
    from peft.tuners.mixed import MixedModel
    from peft.tuners.tuners_utils import BaseTuner

    def refusing(owner: Any, name: str) -> Undo:
        merge = getattr(owner, name)

        @functools.wraps(merge)
        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(merge).bind(self, *args, **kwargs).arguments
            wrappers = (each for each in self.modules() if isinstance(each, stock_type) and is_packed(each))
            for wrapper in wrappers if given.get("merge", True) else ():
                names = wrapper.active_adapters if given.get("adapter_names") is None else given["adapter_names"]
                if any(each in wrapper.lora_A for each in names):
                    raise NotImplementedError(_NO_MERGE)
            return merge(self, *args, **kwargs)

        return patch_attributes(owner, **{name: checked})

    methods = [(stock_type, "merge"), (BaseTuner, "merge_adapter")]
    methods += [(each, "_unload_and_optionally_merge") for each in (BaseTuner, MixedModel)]
    return [refusing(owner, name) for owner, name in methods if name in vars(owner)]


class _Probe(torch.nn.Module):
    """Returns its weight as a call sees it, as `[E, out, in]`."""

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed, self.stack = is_transposed, torch.nn.Parameter(torch.zeros(3, 4, 5))

    def forward(self, x: Tensor, *, keyword: None) -> Tensor:
        return self.stack.mT if self.is_transposed else self.stack + 0


@trial
def _compare(stock_type: type, forward: Callable[..., Tensor], is_transposed: bool) -> None:
    """The update that PEFT's own code merges must be the one that we read from its factors."""
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=[], target_parameters=["stack"], init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        model = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"experts": _Probe(is_transposed)})).double()
    wrapper = model["experts"]
    merged, active = wrapper(torch.zeros(1), keyword=None), _adapters(wrapper, False)
    a, b, scale = active["default"].unfolded()
    is_usual = not (wrapper.disable_adapters or wrapper.merged or _obstacle(wrapper, active, {"stack": ""}, stock_type))
    if not (is_usual and (b @ a).shape == merged.shape and merged.any() and torch.allclose(scale * b @ a, merged)):
        raise Declined("its factors have an unknown layout")


def wrapper_type() -> Any:
    """PEFT's wrapper of a parameter. Raises `Declined` unless we can read its factors."""
    try:
        from peft.tuners.lora.layer import ParamWrapper

        for is_transposed in (False, True):
            _compare(ParamWrapper, ParamWrapper.forward, is_transposed)
    except Exception as reason:  # a trial's refusal, or whatever a broken installation raises
        raise Declined(f"this release of PEFT is not understood: {reason}") from reason
    return ParamWrapper
