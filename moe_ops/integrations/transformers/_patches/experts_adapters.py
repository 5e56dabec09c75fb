"""Tells PEFT's wrappers which of transformers' modules take an adapter as a keyword, and what packed weights hold."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._declining import Declined, warn_once
from ..._patching import LibraryPatch, Undo, patch_attributes, runs_alone
from ...peft import experts
from ...peft.experts import Target
from .._compat import is_dispatcher
from .._experts import obstacle_in_call, runs_on_ours
from .._weights import is_packed, weight_of

# The kinds of `blocks.py`'s patches on the modules that hold the weights.
LLAMA4_EXPERTS, JETMOE_LINEAR = "llama4 experts", "jetmoe linear"
_KEYWORDS = {"gate_up_proj": "up_lora", "up_proj": "up_lora", "down_proj": "down_lora"}
_OF_BLOCKS = {LLAMA4_EXPERTS: Target(_KEYWORDS, True), JETMOE_LINEAR: Target({"weight": "lora"}, needs_stacks=True)}


def _is_ours(module: Any) -> bool:
    return runs_on_ours(module) and hasattr(module, "has_gate")


def _target(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target | None:
    if _is_ours(module):
        obstacle = experts.obstacle_in_forward(module, is_dispatcher(type(module).forward))
        return Target(_KEYWORDS, module.is_transposed, False, obstacle or obstacle_in_call(module, args[2:], kwargs))
    # These run the stock forward unless our block gives them a tensor of its routing.
    for kind, target in _OF_BLOCKS.items():
        if runs_alone(module, kind) and args and isinstance(args[0], Tensor):
            return target
    return None


def _adapts_packed(wrapper: Any) -> bool:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    return _is_ours(module) and name in _KEYWORDS and is_packed(module, name)


def _showing_shapes(get_param: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PEFT gives an adapter the sizes and the dtype of the parameter, which a quantised one would misstate."""

    @functools.wraps(get_param)
    def shown(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not _adapts_packed(self):
            return get_param(self, *args, **kwargs)
        module = self.get_base_layer()
        w = weight_of(module, self.parameter_name)
        # `save_pretrained` leaves the dtype's name in the config.
        dtype = getattr(torch, str(module.config.dtype or torch.float32).removeprefix("torch."))
        like = torch.empty((), dtype=dtype, device=w.device)
        if self.parameter_name in getattr(module, "packed_weights", ()):  # its empty parameter follows casts and moves
            empty = getattr(module, self.parameter_name)
            like = torch.empty((), dtype=empty.dtype, device=empty.device)
        like = like.expand(w.shape)
        return like.mT if module.is_transposed else like

    return shown


def warn_if_unknown() -> None:
    try:
        if importlib.util.find_spec("peft") is not None:
            experts.wrapper_type()
    except Declined as reason:
        warn_once(experts.DECLINED + str(reason))


def _patch() -> list[Undo]:
    try:
        kind = experts.wrapper_type()
    except Declined:
        return []
    forward = experts.fusing(kind, _target, _adapts_packed)
    undo = patch_attributes(kind, forward=forward, get_param=_showing_shapes(kind.get_param))
    return [undo, *experts.refuse_merges(kind, _adapts_packed)]


PATCH = LibraryPatch(_patch)
