"""`optimize(model, compile=True)`: a decoder's layers, and the steps of `generate`, replay CUDA graphs."""

import collections
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from ..._declining import Declined, warn_once
from ..._patching import Undo, check_forward, is_patched, patch_forward, unpatch_forwards
from ..._pickling import Redo, Unstored
from .._attention import REGISTRATION, check_function
from .._compat import COMPILED_CALL, WOULD_COMPILE, cache_keyword
from .._stack import capture, decoding, layers
from .._stack.checks import FAMILIES, arguments_of, check_parts, check_settings, find_decoders, is_known, tokens_of
from .._stack.packing import layout_of
from .._taps import followed, prepare_routers
from . import padding
from .base import Patch

KIND = "compile"
_STATE = "_moe_ops_graphs"
# The keyword by which a call of `generate` hands its `Steps` to the decoder.
STEPS_KEYWORD = "moe_ops_steps"


class _State(Unstored):
    """A decoder's graphs. A copy of the decoder starts without any."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.graphs: dict[torch.device, layers.LayerGraphs] = {}
        self.recorders: dict[torch.device, list[capture.Recorder]] = {}
        self.declined: collections.Counter[str] = collections.Counter()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _State(memo[id(self.module)])

    def redo(self) -> Redo:
        return {}, ()


class _Generating(Unstored):
    """Stands among a model's attributes for the two methods that it has been given."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def redo(self) -> Redo:
        return dict.fromkeys((WOULD_COMPILE, COMPILED_CALL)), ()


def _decline(declined: collections.Counter[str], reason: str) -> None:
    declined[reason] += 1
    warn_once("moe_ops runs a call without CUDA graphs, because " + reason)


@torch.compiler.disable
def _replayed(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], steps: decoding.Steps | None) -> Any:
    state = vars(decoder)[_STATE]
    try:
        if state.module is not decoder:
            raise Declined("the model is a replica")
        followed(decoder)
        given = arguments_of(decoder, args, kwargs)
        if steps is not None:
            return steps.step(decoder, given)
        if given.get(cache_keyword(decoder)) is not None and not torch.is_grad_enabled():
            prepare_routers(decoder)
            return None  # a prompt, which is read once
        capture.check_device(device := tokens_of(given).device)
        layout = layout_of(decoder, given, may_skip=is_patched(decoder, padding.KIND))
        layers.check_call(decoder, given, layout)
    except Declined as reason:
        _decline(state.declined, str(reason))
        prepare_routers(decoder)
        return None
    if device not in state.graphs:
        state.graphs.setdefault(device, layers.LayerGraphs(device, functools.partial(_decline, state.declined)))
    return state.graphs[device].run(decoder, given, layout)


def _wrapper(stock: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    steps = kwargs.pop(STEPS_KEYWORD, None)
    output = None if torch.compiler.is_compiling() else _replayed(decoder, args, kwargs, steps)
    return stock(decoder, *args, **kwargs) if output is None else output


def _serves(model: Any, cache: Any = ...) -> bool:
    try:
        decoding.check_decoder(model.model)
        if cache is not ...:
            decoding.check_cache(cache)
    except Declined as reason:
        _decline(vars(model.model)[_STATE].declined, str(reason))
        return False
    return True


def _would_compile(model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
    """A `compile_config` asks for transformers' own compilation, and `disable_compile` for none."""
    is_ours = not generation_config.disable_compile and generation_config.compile_config is None
    # Beam search replaces the cache's tensors in each step, and an assistant makes only a few steps in a call.
    is_ours = is_ours and (generation_config.num_beams or 1) == 1 and not generation_config.is_assistant
    if is_ours and _serves(model, model_kwargs.get(cache_keyword(model.model))):
        return True
    return getattr(type(model), WOULD_COMPILE)(model, model_kwargs, generation_config)


def _compiled_call(model: Any, compile_config: Any = None) -> Callable[..., Any]:
    if compile_config is None and _serves(model):
        device = model.model.device
        steps = decoding.Steps(device, vars(model.model)[_STATE].recorders.setdefault(device, []))
        return functools.partial(model.__call__, **{STEPS_KEYWORD: steps})
    return getattr(type(model), COMPILED_CALL)(model, compile_config)


# Pickle stores a bound method by its function's name.
_would_compile.__name__, _compiled_call.__name__ = WOULD_COMPILE, COMPILED_CALL


def _find(model: Any) -> dict[str, Any]:
    return find_decoders(model) or {type(model).__name__: model}


def _check(model: Any, decoder: Any) -> str:
    if not is_known(decoder):
        raise Declined("CUDA graphs are for the decoders " + ", ".join(FAMILIES))
    check_forward(decoder, KIND)
    check_function(decoder)
    check_settings(decoder)
    check_parts(decoder, decoder.layers, decoder.norm, decoder.rotary_emb, only_kernels=True)
    return "CUDA graphs of its layers, and of generate's steps in greedy search and sampling"


def declined_calls(model: Any) -> tuple[collections.Counter[str], ...]:
    """For each decoder, how often each reason has kept a call from the graphs. The counts go on."""
    return tuple(vars(each)[_STATE].declined for each in model.modules() if type(vars(each).get(_STATE)) is _State)


def _undo(model: Any) -> None:
    unpatch_forwards(model, KIND)
    for module in model.modules():
        if type(vars(module).pop(_STATE, None)) is _Generating:
            del vars(module)[WOULD_COMPILE], vars(module)[COMPILED_CALL]


def _apply(model: Any, decoders: list[Any]) -> Undo:
    for decoder in decoders:
        REGISTRATION.apply()
        vars(decoder)[_STATE] = _State(decoder)
        with padding.within(decoder):
            patch_forward(decoder, KIND, _wrapper)
    for module in model.modules():
        if module._modules.get("model") in decoders and all(
            hasattr(module, each) for each in (WOULD_COMPILE, COMPILED_CALL)
        ):
            methods = {
                WOULD_COMPILE: MethodType(_would_compile, module),
                COMPILED_CALL: MethodType(_compiled_call, module),
            }
            vars(module).update(methods | {_STATE: _Generating(module)})
    return functools.partial(_undo, model)


PATCH = Patch(KIND, _find, _check, _apply)
