"""An implementation of transformers' experts interface."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import finegrained_fp8, moe
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ... import _functions as functions
from ..._formats import FP8_OPTIONS
from ..._formats.operands import LoRA, Maps
from ..._ops.adapters import adapters_of
from ..._ops.checks import Checks
from ..._ops.layer import Options, run_layer
from ..._plain.activations import ACTIVATIONS
from ._gates import swiglu_variant
from ._packed import has_plain_fp8_gate
from ._peft import fuse_adapters
from ._weights import parameters_of

# Exact types, and exact methods below: a subclass or an override may compute anything.
_CURVES: dict[type, str] = {
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}
_NAMES = {(activation.curve, activation.layout): name for name, activation in ACTIVATIONS.items()}
# If transformers renames this, gated experts take the general path.
_DEFAULT_GATE = getattr(moe, "_default_apply_gate", None)
_GPT_OSS_GATE = GptOssExperts._apply_gate


def register(name: str = "moe_ops", *, fp8: str | None = None) -> None:
    """Make `experts_implementation=name` run a model's experts on these ops. Call it before loading the model.

    With `fp8` set to `"tensor"`, `"row"` or `"block"`, that name runs the experts' products in fp8. If PEFT is
    installed, its LoRA adapters on those experts, and on `moe_ops.nn`'s, run fused from then on.
    """
    Checks("integrations.transformers.register").option("fp8", fp8, FP8_OPTIONS)
    for interface in (moe.ExpertsInterface, finegrained_fp8.FP8ExpertsInterface):
        interface.register(name, functools.partial(_forward, fp8=fp8))
    fuse_adapters(name)


def _named_activation(module: Any) -> dict[str, Any] | None:
    """The keywords with which `experts` fuses the module's activation, if it is one of those."""
    if module.has_gate and "_apply_gate" in module.__dict__:
        return None
    gate = type(module)._apply_gate if module.has_gate else None
    if gate is _GPT_OSS_GATE:
        return {"activation": "swiglu_oss", "alpha": module.alpha, "limit": module.limit}
    act_fn = getattr(module, "act_fn", None)
    curve = "silu" if act_fn is F.silu else _CURVES.get(type(act_fn))
    if module.has_gate and gate is not _DEFAULT_GATE and not has_plain_fp8_gate(module):
        return swiglu_variant(module, has_silu=curve == "silu")
    name = None if curve is None else _NAMES.get((curve, "halves" if module.has_gate else "ungated"))
    return None if name is None else {"activation": name}


def _forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    fp8: str | None,
    up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    parameters = parameters_of(module)
    w_up, w_down, up_bias, down_bias = parameters

    normalises = getattr(module, "has_post_expert_norm", False)
    named = None if normalises else _named_activation(module)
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
    activation = module._apply_gate if module.has_gate else module.act_fn
    finish = functools.partial(_normalise, module) if normalises else None
    options = Options(activation, 0.0, 0.0, fp8, finish=finish, adapters=adapters_of("experts", up_lora, down_lora))
    return run_layer("experts", hidden_states, Maps(*maps), top_k_weights, parameters, options).to(hidden_states.dtype)


def _normalise(module: Any, rows: Tensor, offsets: Tensor) -> Tensor:
    places = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    # Unused rows lie past the last group. They need some valid expert, and `unpermute` ignores them.
    expert_of_row = torch.searchsorted(offsets, places, right=True).clamp(max=offsets.shape[0] - 1)
    return module._apply_post_expert_norm(rows, expert_of_row)
