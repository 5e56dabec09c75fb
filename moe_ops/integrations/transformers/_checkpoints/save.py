"""`save_packed`: any library's quantised experts, in the layout that `load_packed` reads."""

import copy
import os
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from transformers import PreTrainedModel

from .._packed import parts_of, storage_of
from .._weights import is_dense, quantized_weights
from .quantizer import PackedConfig, weights_of_experts

_WHO = "moe_ops.integrations.transformers.save_packed"


def save_packed(model: Any, folder: str | os.PathLike[str]) -> None:
    """Save a model whose experts are quantised, by any library, so that `load_packed` gives the same weights back."""
    if not isinstance(model, PreTrainedModel) or any(hasattr(each, "base_layer") for each in model.modules()):
        raise TypeError(f"{_WHO}: model must be a transformers model without adapters; PEFT's unload() gives one")
    state, packed, storages = model.state_dict(), {}, {}
    for key, (module, name) in weights_of_experts(model).items():
        w = quantized_weights(module).get(name)
        if w is not None:
            state = {other: value for other, value in state.items() if not other.startswith(key) or "_bias" in other}
            for other, part in {key: torch.empty(0, device="cpu"), **parts_of(key, w)}.items():
                packed[other] = part if part.is_contiguous() else part.cpu().contiguous()
            storages[key] = storage_of(w)._asdict()
    if not storages:
        raise ValueError(f"{_WHO}: the model has no quantised experts; use save_pretrained")
    for key, parameter in model.named_parameters():
        if key in state and not is_dense(parameter):
            raise NotImplementedError(f"{_WHO}: only the experts may be quantised, but {key} is too")
    config = copy.deepcopy(model.config)
    config.quantization_config, config.dtype = PackedConfig(storages), model.get_input_embeddings().weight.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    save_torch_state_dict(state | packed, os.fspath(folder), shared_tensors_to_discard=[*model.all_tied_weights_keys])
