"""Attention without a mask, in compiled calls whose mask could only be the causal one.

Eager transformers sees that such a call needs none. Traced, it builds one, and attention takes several times as long.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.compat import guarded

# A model hands its further keywords to its layers. Where no hook takes this one, the mask stays, and is right.
_FLAG = "moe_ops_causal"
# The starts of the keywords that cannot shape a mask, and the settings that can.
_HARMLESS = ("input_ids", "inputs_embeds", "use_cache", "output_", "return_dict", "num_items_in_batch", "shift_labels")
_WINDOWS = ("sliding_window", "attention_chunk_size")
Call = tuple[tuple[Any, ...], dict[str, Any]]


@guarded(lambda module: None)
def _tables(module: Any) -> tuple[dict[int, Callable[..., Any]], dict[int, bool]] | None:
    return module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs


def _attends_to_all_before(model: Any) -> bool:
    """As far as its config says, which only transformers' own forward is known to follow."""
    config = model.config
    if "forward" in model.__dict__ or not type(model).forward.__module__.startswith("transformers.models."):
        return False
    is_causal = config._attn_implementation == "sdpa" and getattr(config, "is_causal", True)
    return is_causal and not any([getattr(config, name, None) for name in _WINDOWS])


def _flag_plain_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if not torch.compiler.is_dynamo_compiling() or len(args) > 1 or not _attends_to_all_before(model):
        return None
    hooks, _ = _tables(model) or ({}, {})
    if list(hooks.values())[-1:] != [_flag_plain_call]:  # a later hook could still add a mask
        return None
    is_plain = all([value is None or name.startswith(_HARMLESS) for name, value in kwargs.items()])
    return (args, {**kwargs, _FLAG: True}) if is_plain else None


def _drop_mask(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if _FLAG not in kwargs:
        return None
    return args, {**{name: value for name, value in kwargs.items() if name != _FLAG}, "attention_mask": None}


def _passes_no_mask(model: Any) -> bool:
    """Whether its forward, run eagerly around stand-ins, hands each layer the flag and a mask of `None`."""
    forward, calls = inspect.unwrap(type(model).forward), []

    def layer(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        calls.append(kwargs.get("attention_mask", "by position") is None and _FLAG in kwargs)
        return hidden_states

    parts = dict(layers=[layer] * len(model.layers), rotary_emb=lambda *args, **kwargs: None, norm=torch.clone)
    try:
        tokens = torch.zeros(2, 3, 8, device="cpu")
        forward(SimpleNamespace(**vars(model) | parts), inputs_embeds=tokens, use_cache=False, **{_FLAG: True})
    except Exception:  # whatever it raises for the parts that the stand-in lacks
        return False
    return bool(calls) and all(calls)


def drop_causal_masks(decoder: Any) -> bool:
    """Says whether the stack of layers is one that this applies to."""
    is_stack = isinstance(getattr(decoder, "layers", None), nn.ModuleList)
    if not (is_stack and _attends_to_all_before(decoder) and _passes_no_mask(decoder) and _tables(decoder)):
        return False
    decoder.register_forward_pre_hook(_flag_plain_call, with_kwargs=True)
    for layer in decoder.layers:
        layer.register_forward_pre_hook(_drop_mask, prepend=True, with_kwargs=True)
    return True


def keep_masks(module: nn.Module) -> None:
    """Removes the module's hook. A handle would not find it in a copy of the model."""
    hooks, with_kwargs = _tables(module) or ({}, {})
    for key in [key for key, hook in hooks.items() if hook in (_flag_plain_call, _drop_mask)]:
        del hooks[key], with_kwargs[key]
