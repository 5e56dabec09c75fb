"""`save_adapter`: LoRA as vLLM and SGLang read it, with a pair of factors for each expert's each projection.

The rules here are those of the loaders in vLLM 0.36 (`vllm/lora`) and SGLang 1.0 (`sglang/srt/lora`).
"""

import json
import math
import os
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from ...._values.operands import LoRA
from .._weights import projections_of
from .adapted import Adapted, active_adapters, factors_of
from .writing import save_tensors, write_once

_WHO = "moe_ops.integrations.transformers.save_adapter"
# For families whose checkpoints stack their experts. vLLM wants gpt-oss's under the second names.
_PROJECTIONS, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
# SGLang joins these layers' factors, and fails on a group that lacks one, or drops it. It makes up a `k_proj` itself,
# if no layer has one.
_JOINED = (("q_proj", "v_proj", "k_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))
# The initialisations that leave the base model's weights as they are.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica")


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"{_WHO}: servers read only plain LoRA, and this adapter has {what}; use save_merged")


def _check(adapted: Adapted) -> None:
    for path, layer in adapted.layers.items():
        if layer.is_copy:
            _refuse(f"{path} among its modules_to_save")
        for tuner in layer.tuners:
            if not hasattr(tuner, "lora_A"):
                _refuse(f"a {type(tuner).__name__} on {path}")
            for name in active_adapters(tuner):
                config = adapted.model.peft_config[name]
                if name in tuner.lora_variant:
                    _refuse(f"the variant {type(tuner.lora_variant[name]).__name__}")
                for setting in ("lora_bias", "layer_replication"):
                    if getattr(config, setting):
                        _refuse(f"{setting}={getattr(config, setting)}")
                if config.bias != "none":
                    _refuse(f"bias={config.bias!r}")
                if isinstance(start := config.init_lora_weights, str) and start.lower() not in _PLAIN_STARTS:
                    _refuse(f"init_lora_weights={start!r}, which changes the base model")


def _adapters(adapted: Adapted) -> dict[str, list[LoRA]]:
    """By the weights that they adapt. Those that a server needs beside them have none."""
    found = {}
    for key, stock in adapted.wanted.items():
        tuners = [each for each in adapted.tuners_of(key) if hasattr(each, "parameter_name") or key.endswith("weight")]
        if adapters := [factors_of(tuner, name) for tuner in tuners for name in active_adapters(tuner)]:
            if not adapted.is_stack(key) and not (stock.ndim == 2 and key.endswith(".weight")):
                _refuse(f"factors on {key}, which is neither a linear layer nor in transformers' experts interface")
            found[key] = adapters
    has_keys = any(key.endswith(".k_proj.weight") for key in found)
    for key in list(found):
        layer, name = adapted.owner(key)
        if adapted.is_stack(key):  # vLLM wants all three projections of an expert
            beside = [key.removesuffix(name) + each for each in projections_of(layer.module)]
        else:
            parent, _, own = key.removesuffix(".weight").rpartition(".")
            group = next((each for each in _JOINED if own in each), ())
            beside = [f"{parent}.{each}.weight" for each in group if has_keys or each != "k_proj"]
        found |= {each: [] for each in beside if each in adapted.wanted and each not in found}
    return found


def _joined(
    adapters: list[LoRA], shape: tuple[int, ...], rank: int, scale: float, like: Tensor
) -> tuple[Tensor, Tensor]:
    """One adapter of this rank and scale that equals their sum: SGLang reads only one of each for a whole model."""
    experts, rows, cols = shape
    a = torch.cat([like.new_zeros(experts, 0, cols), *(each.a for each in adapters)], 1)
    seconds = (each.b if each.scale == scale else each.b.float() * (each.scale / scale) for each in adapters)
    b = torch.cat([like.new_zeros(experts, rows, 0), *seconds], 2)
    return F.pad(a, (0, 0, 0, rank - a.shape[1])).cpu(), F.pad(b, (0, rank - b.shape[2])).cpu()


def _names(adapted: Adapted, key: str) -> list[tuple[str, Any, int | None]]:
    """What servers call each of the key's matrices, with its expert and its side."""
    names, own = adapted.names[key], adapted.owner(key)[1]
    if adapted.is_split(key) or (not adapted.is_stack(key) and len(names) == 1 and not names[0][1].steps):
        return [(name.removesuffix(".weight"), place.expert or 0, place.side) for name, place in names]
    if not adapted.is_stack(key):
        _refuse(f"factors on {key}, which the family's checkpoints join, split or reorder")
    (stem,) = adapted.as_checkpoint({key.removesuffix(own) + "0.x": torch.empty(0)})
    gate, up, down = _NUMBERED if adapted.model.config.model_type == "gpt_oss" else _PROJECTIONS
    sides: Any = {gate: 0, up: 1} if own == "gate_up_proj" else {up if own == "up_proj" else down: None}
    experts = range(len(adapted.wanted[key]))
    return [
        (f"{stem.removesuffix('0.x')}{each}.{name}", each, side) for each in experts for name, side in sides.items()
    ]


def save_adapter(model: Any, folder: str | os.PathLike[str]) -> None:
    """Save the active LoRA adapters for vLLM and SGLang, under the names that the base checkpoint gives its matrices.

    The model stays as it is. After a failure or a kill, the folder holds the old adapter or the new one, whole.
    """
    adapted = Adapted(_WHO, model)
    _check(adapted)
    adapters = _adapters(adapted)
    if not adapters:
        raise ValueError(f"{_WHO}: the model has no active adapter")
    first = max((each for some in adapters.values() for each in some), key=lambda each: abs(each.scale))
    rank, scale = max(sum(each.a.shape[1] for each in some) for some in adapters.values()), first.scale or 1.0
    tensors, targets = dict[str, Tensor](), set()
    for key, some in adapters.items():
        module, stock = adapted.owner(key)[0].module, adapted.wanted[key]
        is_embedding = isinstance(module, torch.nn.Embedding)
        upright = stock.mT if is_embedding or (adapted.is_stack(key) and module.is_transposed) else stock
        a, b = _joined(some, (1, *upright.shape)[-3:], rank, scale, first.a)
        ends = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        for name, expert, side in _names(adapted, key):
            rows = adapted.side_of(key, b[expert], side)
            tensors |= {
                f"base_model.model.{name}.{end}": each for end, each in zip(ends, (a[expert], rows), strict=True)
            }
            # SGLang renames `w1` in the tensors' names, but not in the config.
            leaf = name.rpartition(".")[2]
            targets.add(dict(zip(_NUMBERED, _PROJECTIONS, strict=True)).get(leaf, leaf))
    alpha = round(scale * rank) if math.isclose(scale * rank, round(scale * rank), rel_tol=1e-12) else scale * rank
    config = dict(peft_type="LORA", task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=sorted(targets))
    config |= dict(base_model_name_or_path=adapted.model.name_or_path or None, bias="none", inference_mode=True)

    def write(staging: Path) -> None:
        save_tensors(tensors, staging / ADAPTER_SAFE_WEIGHTS_NAME)
        (staging / ADAPTER_CONFIG_NAME).write_text(json.dumps(config, indent=2) + "\n")

    write_once(adapted.model, folder, write)
