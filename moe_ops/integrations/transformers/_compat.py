"""The private names of transformers that `optimize` and `fuse_loss` rely on, and how they know transformers' code."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations import finegrained_fp8, moe
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.utils import output_capturing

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
# The Python module of the hooks through which a model collects its layers' outputs.
CAPTURING_HOOKS = output_capturing.__name__
# The methods by which `generate` decides whether to compile its steps, and gets the function for them.
WOULD_COMPILE, COMPILED_CALL = "_valid_auto_compile_criteria", "get_compiled_call"


def unregister(name: str) -> None:
    for interface in INTERFACES:
        interface._global_mapping.pop(name, None)


def experts_implementation(module: Any) -> str | None:
    return getattr(module.__dict__.get("config"), IMPLEMENTATION, None)


def attention_implementation(model: Any) -> str | None:
    return model.config._attn_implementation


def registered_attention(name: str) -> Callable[..., Any]:
    return AttentionInterface._global_mapping[name]


def is_torchs_attention() -> bool:
    """Context parallelism, for one, replaces it."""
    return F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


@functools.cache
def parameters_of(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)


def cache_keyword(decoder: Any) -> str:
    return "cache" if "cache" in parameters_of(type(decoder).forward) else "past_key_values"


def scores_by_labels(model: Any) -> bool:
    """Whether it has transformers' own causal `forward` and loss, which read only where a label counts."""
    forward = type(model).forward
    if not (is_stock(forward) and forward.__qualname__.endswith("ForCausalLM.forward")):
        return False
    loss = model.loss_function  # a fused loss knows the function that it stands for
    return (loss.own_function() if hasattr(loss, "own_function") else loss) is ForCausalLMLoss


def targets_of_caller(decoder: Any, shape: tuple[int, int]) -> Tensor | None:
    """For each position, whether a label counts its prediction. `None` unless the decoder's caller is known to say.

    Neither a causal language model nor TRL's head, which goes around that model's `forward`, hands the labels on to the
    decoder. So they are read from the frame of whichever has made the call.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        if (module, name) in ((type(decoder).forward.__module__, "forward"), ("trl.trainer.utils", "_fused_forward")):
            break
        frame = frame.f_back if module.startswith(("moe_ops.", "torch.", "transformers.utils.")) else None
    names = {} if frame is None else {**frame.f_locals.get("kwargs", {}), **frame.f_locals}
    model, shifted = names.get("self"), names.get("shift_labels")
    if getattr(model, "model", None) is not decoder or not scores_by_labels(model):
        return None
    # Indices may reorder the logits, and an auxiliary loss that does not get the mask reads every position.
    if isinstance(names.get("logits_to_keep"), Tensor) or names.get("attention_mask") is None:
        return None
    labels = names.get("labels") if shifted is None else shifted
    if type(labels) is not Tensor or labels.shape != shape:
        return None
    counts = labels != names.get("ignore_index", -100)
    return F.pad(counts[:, 1:], (0, 1)) if shifted is None else counts


def checkpoints_plainly(decoder: Any) -> bool:
    """Whether its checkpoints, if it makes any, are PyTorch's. Another function may move them to the host."""
    function = vars(decoder).get(CHECKPOINT, checkpoint)
    while isinstance(function, functools.partial):
        function = function.func
    return function is checkpoint


def install_capturing_hooks(decoder: Any) -> None:
    output_capturing.maybe_install_capturing_hooks(decoder)


def collected_router_logits() -> list[Tensor] | None:
    """The list to which the running call's routers add their logits, if it has asked for them."""
    return (output_capturing._active_collector.get() or {}).get("router_logits")


@contextlib.contextmanager
def collecting_router_logits() -> Iterator[list[Tensor]]:
    """Takes them from the running call."""
    logits: list[Tensor] = []
    token = output_capturing._active_collector.set({"router_logits": logits})
    try:
        yield logits
    finally:
        output_capturing._active_collector.reset(token)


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
