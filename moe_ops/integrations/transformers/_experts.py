"""An implementation of transformers' experts interface."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from ... import _functions as functions
from ..._ops.common.adapters import Adapters, adapters_of
from ..._ops.layer.routed import run_layer
from ..._ops.layer.steps import Options, Parameters
from ..._values.activations import ACTIVATIONS
from ..._values.operands import LoRA, Maps
from ...nn._prequantized import KINDS, Kind, with_copies
from .._declining import Arguments, Declined, warn_once
from .._modules import are_bare
from .._patching import LibraryPatch, Undo
from . import _compat
from ._gates import swiglu_variant
from ._offload.modules import run_offloaded
from ._packed import has_plain_fp8_gate, host_layer
from ._weights import parameters_of, quantized_weights, uses_interface

NAME = "moe_ops"
# The values of `experts_implementation` that are ours, each with its `fp8` option.
FP8_OF: dict[Any, str | None] = {}
# Exact types, and exact methods below: a subclass or an override may compute anything.
_CURVES: dict[Any, str] = {
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}
_FORWARDS = {kind: kind.forward for kind in _CURVES}
_NAMES = {(activation.curve, activation.layout): name for name, activation in ACTIVATIONS.items()}
_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_WEIGHTS = "w_up", "w_down"
_KEYWORDS = {*_ARGUMENTS, "up_lora", "down_lora"}


def add_implementation(name: str, fp8: str | None) -> Undo:
    FP8_OF[name] = fp8
    for interface in _compat.INTERFACES:
        interface.register(name, functools.partial(_forward, fp8=fp8))

    def undo() -> None:
        del FP8_OF[name]
        _compat.unregister(name)

    return undo


REGISTRATION = LibraryPatch(lambda: [add_implementation(NAME, None)])


def runs_on_ours(module: Any) -> bool:
    """Under any name that `register` was given."""
    return _compat.experts_implementation(module) in FP8_OF


def prequantized(module: Any, parameters: Parameters) -> Parameters:
    """With the copies that `nn.prequantized` has given the module, if any."""
    return parameters._replace(**{name: with_copies(module, name, getattr(parameters, name)) for name in _WEIGHTS})


def _resident_weights(module: Any) -> dict[str, Any]:
    if host_layer(module) is not None:
        raise NotImplementedError("moe_ops.nn.prequantized: experts that offload= keeps on the host have no copies")
    return dict(zip(_WEIGHTS, parameters_of(module), strict=False))


KINDS.append(
    Kind(
        lambda module: FP8_OF.get(_compat.experts_implementation(module)) if uses_interface(module) else None,
        _resident_weights,
    )
)


def curve_of(act_fn: Any) -> str | None:
    """The name of the function, unless a hook or a patch makes it necessary to call the module."""
    kind = type(act_fn)
    if kind in _CURVES:
        return _CURVES[kind] if kind.forward is _FORWARDS[kind] and are_bare(act_fn) else None
    return "silu" if act_fn is F.silu else None


def named_activation(module: Any) -> dict[str, Any] | None:
    """The keywords with which `experts` fuses the module's activation, if it is one of those."""
    gate, act_fn = _compat.class_gate_of(module) if module.has_gate else None, getattr(module, "act_fn", None)
    if (module.has_gate and gate is None) or getattr(module, "has_post_expert_norm", False):
        return None
    if gate is _compat.GPT_OSS_GATE:
        return {"activation": "swiglu_oss", "alpha": module.alpha, "limit": module.limit}
    curve = curve_of(act_fn)
    if module.has_gate and gate is not _compat.DEFAULT_GATE and not has_plain_fp8_gate(module):
        return swiglu_variant(module, has_silu=curve == "silu")
    name = None if curve is None else _NAMES.get((curve, "halves" if module.has_gate else "ungated"))
    return None if name is None else {"activation": name}


def obstacle_in_call(module: Any, further: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
    """Why ours cannot serve a call that has these arguments beyond the usual three by position."""
    if not further and keywords.keys() <= _KEYWORDS:
        return None
    try:
        others = {name: value for name, value in keywords.items() if name not in _KEYWORDS}
        Arguments(type(module).forward, _ARGUMENTS, skip=1)((None, None, None, *further), others)
    except Declined as reason:
        return reason.args[0]
    return None


def _forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *further: Any,
    fp8: str | None,
    up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
    **keywords: Any,
) -> Tensor:
    if (further or keywords) and (obstacle := obstacle_in_call(module, further, keywords)) is not None:
        if up_lora is not None or down_lora is not None or quantized_weights(module):
            raise NotImplementedError("moe_ops cannot run adapted or quantised experts in this call: " + obstacle)
        warn_once("moe_ops leaves a call to transformers' own experts, because " + obstacle)
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights, *further, **keywords)
    call = module, hidden_states, top_k_index, top_k_weights, fp8, up_lora, down_lora
    if host_layer(module) is not None:
        return run_offloaded(module, hidden_states, top_k_index, functools.partial(_run, *call))
    return _run(*call, parameters_of(module))


def _run(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    fp8: str | None,
    up_lora: LoRA | None,
    down_lora: LoRA | None,
    parameters: Parameters,
) -> Tensor:
    parameters = parameters if fp8 is None else prequantized(module, parameters)
    (w_up, w_down, up_bias, down_bias), named = parameters, named_activation(module)
    if named is not None:
        layer = (hidden_states, top_k_index, top_k_weights, w_up, w_down)
        y = functions.experts(
            *layer,
            up_bias=up_bias,
            down_bias=down_bias,
            fp8=fp8,
            up_lora=up_lora,
            down_lora=down_lora,
            **named,
        )
        return y.to(hidden_states.dtype)

    *maps, _ = functions.route(top_k_index, w_up.shape[0])
    options = unfused_options(module, fp8, adapters_of("experts", up_lora, down_lora))
    return run_layer("experts", hidden_states, Maps(*maps), top_k_weights, parameters, options).to(hidden_states.dtype)


def unfused_options(module: Any, fp8: str | None, adapters: Adapters | None = None) -> Options:
    """With the module's own activation, and its norm after the experts if it has one."""
    activation = _compat.gate_of(module) if module.has_gate else module.act_fn
    finish = functools.partial(_normalise, module) if getattr(module, "has_post_expert_norm", False) else None
    return Options(activation, 0.0, 0.0, fp8, finish=finish, adapters=adapters)


def _normalise(module: Any, rows: Tensor, offsets: Tensor) -> Tensor:
    places = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    # Unused rows lie past the last group. They need some valid expert, and `unpermute` ignores them.
    expert_of_row = torch.searchsorted(offsets, places, right=True).clamp(max=offsets.shape[0] - 1)
    return _compat.post_expert_norm(module, rows, expert_of_row)
