"""A decoder's layers take a cheaper checkpoint in place of transformers' default one."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from ..._declining import Declined
from ..._patching import Undo, check_forward
from .._attention import SEQUENCES, check_function
from .._stack.checkpoint import with_checkpoints
from .._stack.checks import arguments_of, check_parts, check_settings, find_decoders
from .base import Patch, patch_parts

KIND = "checkpointing"
_log = logging.getLogger("moe_ops")


@torch.compiler.disable
def _checkpointed(stock: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        # A packed call has been checked, and has a mask that stands for none.
        given = kwargs if SEQUENCES in kwargs else arguments_of(decoder, args, kwargs)
        twin = with_checkpoints(decoder, given)
    except Declined as reason:
        _log.debug("%s keeps its own checkpoints, because %s", type(decoder).__name__, reason)
        return None
    return stock(twin, **given)


def wrapper(stock: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_ours = not torch.compiler.is_compiling() and decoder.gradient_checkpointing and decoder.training
    output = _checkpointed(stock, decoder, args, kwargs) if is_ours and torch.is_grad_enabled() else None
    return stock(decoder, *args, **kwargs) if output is None else output


def _check(model: Any, decoder: Any) -> str:
    check_forward(decoder, KIND)
    check_function(decoder)
    check_settings(decoder)
    check_parts(decoder, decoder.layers, decoder.rotary_emb, only_kernels=True)
    return "one node for each layer, in eager calls with transformers' default checkpoints"


def _apply(model: Any, decoders: list[Any]) -> Undo:
    return patch_parts(model, [(each, KIND, wrapper) for each in decoders])


PATCH = Patch(KIND, find_decoders, _check, _apply)
