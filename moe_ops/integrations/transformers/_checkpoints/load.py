"""`load_packed`: a checkpoint's experts stay quantised, or become so while they load."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.integrations.moe import ExpertsInterface
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ...._formats.quantized import FORMATS
from ...._ops.common.checks import Checks
from .._register import register
from .quantizer import METHOD, WHO, PackedConfig, weights_of_experts
from .repack import SCHEMES, Scheme, repack

_FINDING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SET_HERE = ("config", "quantization_config", "experts_implementation")
_UNSUPPORTED = ("distributed_config", "tp_plan", "tp_size", "gguf_file", "key_mapping", "variant")


def _among(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _file(source: Any, name: str, options: dict[str, Any], *, required: bool = True) -> Any:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=required, **_among(options, *_FINDING))


def _load_repacked(source: Any, config: Any, scheme: Scheme, options: dict[str, Any]) -> tuple[Any, Any]:
    index = _file(source, SAFE_WEIGHTS_INDEX_NAME, options, required=False)
    names = json.loads(Path(index).read_text())["weight_map"].values() if index else [SAFE_WEIGHTS_NAME]
    state: dict[str, Any] = {}
    for name in sorted(set(names)):
        state |= load_file(_file(source, name, options))
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    config.dtype = config.dtype or torch.bfloat16
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, **_among(options, "trust_remote_code"))
    packed = PackedConfig(repack(state, skeleton, scheme))
    model, report = type(skeleton).from_pretrained(
        None, config=skeleton.config, state_dict=state, quantization_config=packed, **options
    )
    model.name_or_path = model.config.name_or_path = str(source)
    if "generation_config" not in options and _file(source, GENERATION_CONFIG_NAME, options, required=False):
        model.generation_config = GenerationConfig.from_pretrained(source, **_among(options, *_FINDING))
    return model, report


def _load(source: Any, config: Any, quantize: str | None, options: dict[str, Any]) -> tuple[Any, Any]:
    holders = (config, config.get_text_config(decoder=True))
    original: dict[str, Any] = next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), {})
    method = original.get("quant_method")
    if quantize is not None:
        if original:
            raise ValueError(f"{WHO}: quantize needs a dense checkpoint, got one with the quant_method {method!r}")
        options = {**options, "quantization_config": PackedConfig(quantize=quantize)}
    elif method in SCHEMES:
        return _load_repacked(source, config, SCHEMES[method](original), options)
    elif method == "mxfp4" and config.model_type == "gpt_oss":
        config.quantization_config = {"quant_method": METHOD, "original": original}
    elif method != METHOD:
        raise NotImplementedError(
            f"{WHO}: the checkpoint must be in 'fp8', 'compressed-tensors' or gpt_oss's 'mxfp4', or dense with "
            f"quantize set, got {config.model_type} with the quant_method {method!r}"
        )
    return AutoModelForCausalLM.from_pretrained(source, config=config, **options)


def load_packed(name_or_path: str | os.PathLike[str], *, quantize: str | None = None, **options: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained`, with the experts quantised and on these ops.

    The checkpoint is in block fp8, compressed-tensors' int4 or gpt-oss's MXFP4, or was saved from a packed model. Or it
    is dense, and `quantize` names the format of `quantize_weight` to which each layer's experts are rounded as they
    are read. All other layers are dense.
    """
    if quantize is not None:
        Checks(WHO.removeprefix("moe_ops.")).option("quantize", quantize, FORMATS)
    for name in _among(options, *_SET_HERE):
        raise TypeError(f"{WHO}: {name} is set by this function, and cannot be passed")
    for name in _among(options, *_UNSUPPORTED):
        raise NotImplementedError(f"{WHO}: {name} is not supported")
    config = AutoConfig.from_pretrained(name_or_path, **_among(options, *_FINDING, "trust_remote_code"))
    # `from_pretrained` applies such settings only to a config that it reads itself.
    for name in _among(options, *config.to_dict().keys() - {"dtype"}):
        setattr(config, name, options.pop(name))
    if METHOD not in ExpertsInterface():
        register(METHOD)
    model, report = _load(
        name_or_path, config, quantize, {**options, "experts_implementation": METHOD, "output_loading_info": True}
    )
    # transformers would leave them uninitialised.
    weights = tuple(weights_of_experts(model))
    missing = sorted(key for key in report["missing_keys"] if key.startswith(weights))
    if missing:
        raise ValueError(
            f"{WHO}: the checkpoint lacks {missing[0]}, and {len(missing) - 1} more of the experts' tensors"
        )
    return (model, report) if options.get("output_loading_info") else model
