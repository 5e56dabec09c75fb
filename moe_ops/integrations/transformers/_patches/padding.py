"""A decoder's layers skip the padding of a batch, and attend within each sequence without a mask."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._declining import Declined
from ..._patching import Undo, check_forward, patch_forward, unpatch_forwards
from .._attention import REGISTRATION, check_function, takes_sequences
from .._compat import experts_implementation, scores_by_labels
from .._stack.checks import arguments_of, check_parts, check_settings, find_decoders
from .._stack.packing import layout_of, run_packed
from .._taps import followed
from . import checkpointing
from .base import Patch, lying_around

KIND = "padding"
_log = logging.getLogger("moe_ops")


def _check_repeat(decoder: Any, experts: Any, grad: Tensor) -> None:
    """The checkpoints hold packed tokens, which transformers' own attention cannot take."""
    if not takes_sequences() or experts_implementation(decoder) != experts:
        raise RuntimeError(
            "moe_ops: checkpointing cannot repeat this forward pass, because unoptimize has been called since, or the "
            "model's experts or attention have been replaced; call backward first"
        )


@torch.compiler.disable
def _packed(stock: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        followed(decoder)
        given = arguments_of(decoder, args, kwargs)
        if (layout := layout_of(decoder, given)).is_plain:
            return None
        check_parts(decoder, decoder.layers, decoder.norm, decoder.rotary_emb)
    except Declined as reason:
        _log.debug("%s computes all positions, because %s", type(decoder).__name__, reason)
        return None
    output = run_packed(functools.partial(stock, decoder), decoder, given, layout)
    if decoder.gradient_checkpointing and decoder.training and (hidden := output[0]).requires_grad:
        hidden.register_hook(functools.partial(_check_repeat, decoder, experts_implementation(decoder)))
    return output


def _wrapper(stock: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = None if torch.compiler.is_compiling() else _packed(stock, decoder, args, kwargs)
    return stock(decoder, *args, **kwargs) if output is None else output


@contextlib.contextmanager
def within(decoder: Any) -> Iterator[None]:
    """A patch that is made in this block lies around this one, which lies around the checkpoints'."""
    with lying_around(decoder, checkpointing.KIND, checkpointing.wrapper), lying_around(decoder, KIND, _wrapper):
        yield


def _check(model: Any, decoder: Any) -> str:
    check_forward(decoder, KIND)
    check_function(decoder)
    check_settings(decoder)
    check_parts(decoder, decoder.layers, decoder.norm, decoder.rotary_emb)
    if not all(scores_by_labels(each) for each in model.modules() if decoder in each._modules.values()):
        return "computed, since this forward or loss may read it; sequences that come packed get no mask"
    return "skipped, in eager calls with labels and without a cache"


def _apply(model: Any, decoders: list[Any]) -> Undo:
    for decoder in decoders:
        REGISTRATION.apply()
        with lying_around(decoder, checkpointing.KIND, checkpointing.wrapper):
            patch_forward(decoder, KIND, _wrapper)
    return functools.partial(unpatch_forwards, model, KIND)


PATCH = Patch(KIND, find_decoders, _check, _apply)
