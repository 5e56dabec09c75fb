"""`save_packed` and a packed model's `save_pretrained`: quantised experts, in the layout that `load_packed` reads."""

import copy
import functools
import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..._modules import shallow_copy
from .._packed import Storage, parts_of, storage_of
from .._weights import is_dense, is_packed
from .atomic import replacing
from .places import weights_of_experts
from .readers.gpt_oss import BLOCK_BYTES
from .skeleton import stock_class, take_settings
from .writing import Groups, whole, whole_weight, without_overlaps, write_model

METHOD = "moe_ops"
_WHO = "moe_ops.integrations.transformers.save_packed"


def _is_tied(model: Any, key: str) -> bool:
    source = model.all_tied_weights_keys.get(key)
    return source is not None and model.get_parameter_or_buffer(key) is model.get_parameter_or_buffer(source)


def save_packed(model: Any, folder: str | os.PathLike[str]) -> None:
    """Save a model whose experts are quantised, by any library, so that `load_packed` gives the same weights back.

    After a failure or a kill, the folder holds the old checkpoint or the new one, whole.
    """
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel) or any(hasattr(each, "base_layer") for each in model.modules()):
        raise TypeError(
            f"{_WHO}: model must be a transformers model without adapters; see save_merged and save_adapter"
        )
    # FSDP's activation checkpointing wraps layers, but keeps their names in the state dict.
    weights = {key.replace("._checkpoint_wrapped_module", ""): each for key, each in weights_of_experts(model).items()}
    packed = {key: each for key, each in weights.items() if is_packed(*each)}
    if not packed:
        raise ValueError(f"{_WHO}: the model has no quantised experts; use save_pretrained")
    dense = [key for key in model.state_dict() if not key.startswith(tuple(packed)) or key.endswith("_bias")]
    for key, parameter in model.named_parameters():
        if key in dense and not is_dense(parameter):
            raise NotImplementedError(f"{_WHO}: only the experts may be quantised, but {key} is too")

    def groups() -> Groups:
        for key in dense:
            if not _is_tied(model, key):
                path, _, name = key.rpartition(".")
                yield {key: whole(model.get_submodule(path), name)}
        for key, weight in packed.items():
            yield {key: torch.empty(0, device="cpu"), **parts_of(key, whole_weight(*weight))}

    def storage(module: Any, name: str) -> Storage:
        return vars(module).get("packed_weights", {}).get(name) or storage_of(whole_weight(module, name))

    config = copy.deepcopy(model.config)
    take_settings(config)
    config.quantization_config = {
        "quant_method": METHOD,
        "weights": {key: storage(*each)._asdict() for key, each in packed.items()},
    }
    config.dtype, config.architectures = model.get_input_embeddings().weight.dtype, [stock_class(model).__name__]
    write_model(model, folder, config, groups())


def _as_stored(model: Any, state: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """In files, the parts of a packed weight have their own dtypes."""
    state, as_it_came = dict(state), config.to_dict()["quant_method"] != METHOD
    for key, fields in config.weights.items():
        for suffix, dtype in Storage(**fields).dtypes.items():
            if key + suffix in state:
                path, _, name = (key + suffix).rpartition(".")
                bits = whole(model.get_submodule(path), name) if state[key + suffix].is_meta else state[key + suffix]
                state[key + suffix] = bits.view(dtype)
        if as_it_came and state.pop(key, None) is not None:
            state[key + "_blocks"] = state[key + "_blocks"].unflatten(2, (-1, BLOCK_BYTES))
    return state


@functools.cache
def save_pretrained_atomically() -> None:
    """transformers writes the config over the old one, deletes the old shards, and only then writes the new ones.

    It has no hook around that, so its method is wrapped. Models that are not packed go straight through.
    """
    stock = PreTrainedModel.save_pretrained
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = getattr(getattr(self, "hf_quantizer", None), "quantization_config", None)
        if getattr(config, "quant_method", None) != METHOD:
            return stock(self, *args, **kwargs)
        call = signature.bind(shallow_copy(self), *args, **kwargs)
        given, folder = call.arguments, call.arguments["save_directory"]
        # With a quantizer, transformers would drop the state dict that it is given.
        vars(given["self"]).update(hf_quantizer=None, config=copy.deepcopy(self.config))
        state = _as_stored(self, given.get("state_dict") or self.state_dict(), config)
        untied = {key: each for key, each in state.items() if not _is_tied(self, key)}
        given.update(state_dict=without_overlaps(untied), save_original_format=False)
        if not self.should_save_on_this_rank(given.get("is_main_process", True)):
            return stock(*call.args, **call.kwargs)
        if given.get("push_to_hub"):
            given.setdefault("kwargs", {}).setdefault("repo_id", Path(folder).name)
        with replacing(folder) as given["save_directory"]:
            return stock(*call.args, **call.kwargs)

    PreTrainedModel.save_pretrained = save_pretrained
