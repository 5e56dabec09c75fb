"""The private names of transformers that `optimize` and `fuse_loss` rely on, and how they know transformers' code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import finegrained_fp8, moe
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

INTERFACES = (moe.ExpertsInterface, finegrained_fp8.FP8ExpertsInterface)
# If transformers renames this, gated experts take the general path.
DEFAULT_GATE = getattr(moe, "_default_apply_gate", None)
GPT_OSS_GATE = GptOssExperts._apply_gate
# Where a model keeps a `loss_function` that was assigned to it.
ASSIGNED_LOSS = "_loss_function"
# Where a config keeps its experts implementation. Setting the one without the suffix would set its sub-configs' too.
IMPLEMENTATION = "_experts_implementation_internal"
# Where a layer keeps the function that checkpoints it.
CHECKPOINT = "_gradient_checkpointing_func"
# What the releases call a model's cache.
CACHE_NAMES = ("cache", "past_key_values")


def unregister(name: str) -> None:
    for interface in INTERFACES:
        interface._global_mapping.pop(name, None)


def experts_implementation(module: Any) -> str | None:
    return getattr(module.__dict__.get("config"), IMPLEMENTATION, None)


def attention_implementation(model: Any) -> str | None:
    return model.config._attn_implementation


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate


def class_gate_of(experts: Any) -> Callable[..., Tensor] | None:
    """`None` if the instance has a gate of its own."""
    return None if "_apply_gate" in experts.__dict__ else type(experts)._apply_gate


def post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


@torch.compiler.assume_constant_result
def is_dispatcher(forward: Callable[..., Any]) -> bool:
    """Whether this is the `forward` through which transformers calls an implementation of the experts."""
    # `functools.wraps` copies `__module__`, but not the globals.
    return getattr(forward, "__globals__", None) is vars(moe)


def is_stock(forward: Callable[..., Any]) -> bool:
    """Whether this is the `forward` of one of transformers' own models."""
    return (getattr(forward, "__module__", None) or "").startswith("transformers.models.")


def model_inside(function: str, model: nn.Module) -> Any:
    """The transformers model inside any wrappers: PEFT's, `torch.compile`'s, DDP's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"moe_ops.integrations.transformers.{function}: model must be a transformers model or a wrapper around one, "
        f"got {type(model).__name__}"
    )
