"""Attention without a mask, in compiled calls whose mask could only be the causal one.

Eager transformers sees that such a call needs none. Traced, it builds one, and attention takes several times as long.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..._declining import Declined, defaults_of, set_among
from ..._patching import Undo, Wrapper, foreign_forward
from ..._probing import run_trial
from .._compat import attention_implementation, is_stock
from .base import Patch, patch_parts
from .layers import CAUSAL, part_for

# The starts of the keywords that cannot shape a mask, and the settings that can.
_HARMLESS = ("input_ids", "inputs_embeds", "use_cache", "output_", "return_dict", "num_items_in_batch", "shift_labels")
_WINDOWS = ("sliding_window", "attention_chunk_size")
_KIND = "mask"


def _attends_to_all_before(decoder: Any) -> bool:
    config = decoder.config
    is_causal = attention_implementation(decoder) == "sdpa" and getattr(config, "is_causal", True)
    return is_causal and not any([getattr(config, name, None) for name in _WINDOWS])


@functools.cache
def _flagging(verified: Callable[..., Any]) -> Wrapper:
    defaults = defaults_of(verified)

    def wrapper(stock: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() and len(args) <= 1 and type(decoder).forward is verified:
            others = [name for name in kwargs if not name.startswith(_HARMLESS)]
            if not set_among(others, kwargs, dict.fromkeys(others) | defaults) and _attends_to_all_before(decoder):
                kwargs = {**kwargs, CAUSAL: True}
        return stock(decoder, *args, **kwargs)

    return wrapper


def _passes_no_mask(decoder: Any) -> bool:
    """Whether its forward, run eagerly around stand-ins, hands each layer the flag and a mask of `None`."""
    calls = []

    def layer(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        calls.append(kwargs.get("attention_mask", "by position") is None and CAUSAL in kwargs)
        return hidden_states

    parts = dict(layers=[layer] * len(decoder.layers), rotary_emb=lambda *args, **kwargs: None, norm=torch.clone)
    inputs = {"inputs_embeds": torch.zeros(2, 3, 8), "use_cache": False, CAUSAL: True}
    inspect.unwrap(type(decoder).forward)(SimpleNamespace(**vars(decoder) | parts), **inputs)
    return bool(calls) and all(calls)


def _is_causal_stack(module: Any) -> bool:
    """As far as its config says, which only transformers' own forward is known to follow."""
    if not (isinstance(module, PreTrainedModel) and isinstance(getattr(module, "layers", None), nn.ModuleList)):
        return False
    try:
        is_own = foreign_forward(module) is None and is_stock(type(module).forward)
        return is_own and _attends_to_all_before(module) and run_trial(_passes_no_mask, module)
    except Declined:
        return False


def _find(model: Any) -> dict[str, Any]:
    return {name or type(model).__name__: each for name, each in model.named_modules() if _is_causal_stack(each)}


def _apply(model: Any, decoders: list[Any]) -> Undo:
    layers = [part_for(layer) for decoder in decoders for layer in decoder.layers]
    return patch_parts(model, [(each, _KIND, _flagging(type(each).forward)) for each in decoders] + layers)


PATCH = Patch(_KIND, _find, lambda model, decoder: "left out, in compiled calls that pass none", _apply)
