"""Whether a decoder, as it is now, may get its tokens in another arrangement without anyone being able to tell."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._declining import Declined, name_of
from ..._modules import has_global_hooks
from ..._patching import foreign_forward
from .._attention import PACKING_KEYWORDS
from .._compat import CAPTURING_HOOKS, is_stock, parameters_of

# In these, tokens meet only in causal attention, which gets the decoder's keywords, and positions enter only through
# the rotary embedding. No trial on one layer can show that, so each is tested whole.
FAMILIES = (
    "DeepseekV3Model", "Dots1Model", "Ernie4_5_MoeModel", "Glm4MoeModel", "GraniteMoeModel", "GraniteMoeSharedModel",
    "HunYuanMoEV1Model", "MiniMaxM2Model", "MixtralModel", "OlmoeModel", "Qwen2MoeModel", "Qwen3MoeModel",
)  # fmt: skip
# The Python modules, beside the family's own, whose classes treat each token by itself.
_TOKENWISE = (
    "torch.nn.modules.linear", "torch.nn.modules.activation", "torch.nn.modules.dropout", "torch.nn.modules.module",
    "transformers.activations", "transformers.integrations.finegrained_fp8", "peft.tuners.lora.layer",
    "peft.tuners.lora.dora", "peft.utils.other",
)  # fmt: skip
# Those whose classes and hooks do not look at the tokens either, but do more than launch kernels.
_ON_THE_HOST = (
    "torch.distributed.fsdp.", "torch.distributed.algorithms._checkpoint.", "torch.nn.utils.parametrize",
    "bitsandbytes.", "peft.tuners.lora.bnb", "peft.tuners.lora.torchao",
)  # fmt: skip
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
_OF_PACKED_MODELS = "moe_ops.integrations.transformers._checkpoints."
_INPUTS = ("input_ids", "attention_mask", "position_ids", "inputs_embeds")
# The arguments that may have any value. Any other must be `None` or `False`.
_UNDERSTOOD = {
    *_INPUTS, "past_key_values", "cache", "use_cache", "output_hidden_states", "output_router_logits", "return_dict",
    "num_items_in_batch", "shift_labels", "ignore_index", *PACKING_KEYWORDS,
}  # fmt: skip


def is_known(module: Any) -> bool:
    kind = type(module)
    return is_stock(kind.forward) and kind.__name__.removeprefix("FSDP") in FAMILIES


def find_decoders(model: Any) -> dict[str, Any]:
    return {name or type(model).__name__: each for name, each in model.named_modules() if is_known(each)}


def parts_of(*modules: nn.Module) -> Iterator[Any]:
    """As `modules()` without the containers that hold no weight themselves, in a fifth of the time."""
    pending: list[Any] = list(modules)
    for module in pending:
        if module is not None:
            pending += module._modules.values()
            if module._parameters or type(module) not in _CONTAINERS:
                yield module


def trained_in(*modules: nn.Module) -> list[Tensor]:
    """Their parameters that require gradients. Raises `Declined` if they hold any other tensor that does."""
    found: dict[int, Any] = {}
    for part in parts_of(*modules):
        state = part.__dict__
        scales = state["scaling"].values() if type(state.get("scaling")) is dict else ()  # PEFT's
        held = [*state.values(), *state["_buffers"].values(), *scales]
        if _has_tensors(*map(type, held)) and any([isinstance(each, Tensor) and each.requires_grad for each in held]):
            raise Declined(f"its {type(part).__name__} holds a tensor that requires a gradient, and is no parameter")
        for each in state["_parameters"].values():
            if each is not None and each.requires_grad:
                found[id(each)] = each
    if not all([type(each) is nn.Parameter for each in found.values()]):
        raise Declined("a trained weight is not an ordinary parameter")
    return list(found.values())


@functools.lru_cache
def _has_tensors(*kinds: type) -> bool:
    return any(issubclass(kind, Tensor) for kind in kinds)


def _origin(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__module__", None) or ""


def check_parts(decoder: Any, *modules: nn.Module, only_kernels: bool = False) -> None:
    """Raises `Declined` if foreign code would see these modules' inputs or results.

    With `only_kernels`, it does so too if any code would miss a call that a CUDA graph replays, or could tell
    that a call builds no graph.
    """
    others = () if only_kernels else _ON_THE_HOST
    classes, hooks = (
        (type(decoder).forward.__module__, *_TOKENWISE, *others),
        (CAPTURING_HOOKS, _OF_PACKED_MODELS, *others),
    )
    if has_global_hooks():
        raise Declined("there is a hook on all modules")
    passed = set()
    for module in parts_of(*modules):
        state, kind = module.__dict__, type(module)
        if kind not in passed and not _origin(kind.forward).startswith(classes):
            raise Declined(f"it holds a {name_of(kind)}")
        passed.add(kind)
        tables = state["_forward_pre_hooks"], state["_forward_hooks"], state["_backward_pre_hooks"]
        if any(tables) or state["_backward_hooks"]:
            for table in (*tables, state["_backward_hooks"]):
                if not all([_origin(hook).startswith(hooks) for hook in table.values()]):
                    raise Declined(f"its {kind.__name__} has a hook")
        if "forward" in state and (foreign_forward(module) is not None or "_hf_hook" in state):
            raise Declined(f"the forward of its {kind.__name__} has been replaced")
        if state.get("_compiled_call_impl") is not None:
            raise Declined(f"its {kind.__name__} is compiled")
        for variant in state.get("lora_variant", {}).values():  # some keep statistics of the batch
            if not type(variant).__name__.startswith("Dora"):
                raise Declined(f"it holds a {name_of(type(variant))}")
        if only_kernels and state.get("host_layer") is not None:
            raise Declined("its experts are in host memory")
        if state.get("jitter_noise") and module.training:
            raise Declined("its routers add noise")


def arguments_of(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. Raises `Declined` unless it is an ordinary one."""
    if not is_known(decoder) or foreign_forward(decoder) is not None:
        raise Declined("its forward has been replaced")
    if len(args) > 3 or (args and parameters_of(type(decoder).forward)[1:4] != _INPUTS[:3]):
        raise Declined("the call has other arguments by position than the tokens, the mask and the positions")
    given = dict(zip(_INPUTS, args, strict=False))
    if given.keys() & kwargs.keys():
        raise Declined("the call gives an argument twice")
    given |= kwargs
    for name, value in given.items():
        is_ours = name.startswith("moe_ops_")
        if name == "is_causal" or not (name in _UNDERSTOOD or is_ours or value is None or value is False):
            raise Declined(f"the call sets `{name}`")
    tensors = [given[name] for name in _INPUTS if given.get(name) is not None]
    if (given.get("input_ids") is None) == (given.get("inputs_embeds") is None):
        raise Declined("the call has both tokens and embeddings, or neither")
    if not all([type(each) is Tensor and each.numel() and not each.is_meta for each in tensors]):
        raise Declined("an input is not an ordinary tensor")
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise Declined("the call is being captured in a CUDA graph")
    if option(decoder, given, "output_attentions"):
        raise Declined("its attention is returned")
    check_settings(decoder)
    return given


def check_settings(decoder: Any) -> None:
    """Raises `Declined` if the config rules out every call."""
    if not getattr(decoder.config, "is_causal", True):
        raise Declined("its attention is not causal")
    if "dynamic" in (kind := decoder.rotary_emb.rope_type) or kind == "longrope":
        raise Declined("its rotary embedding depends on the batch's length")


def option(decoder: Any, given: dict[str, Any], name: str) -> Any:
    """What the call says, or else the config."""
    return getattr(decoder.config, name, None) if given.get(name) is None else given[name]


def asks_for_hidden_states(decoder: Any, given: dict[str, Any]) -> bool:
    """The option may also be an index, such as 0."""
    asked = option(decoder, given, "output_hidden_states")
    return asked is not None and asked is not False


def tokens_of(given: dict[str, Any]) -> Tensor:
    """The ids or the embeddings."""
    return given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
