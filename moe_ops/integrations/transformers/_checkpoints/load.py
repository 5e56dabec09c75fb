"""`load_packed`: a checkpoint's experts stay quantised, or become so while they load."""

import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME

from ...._formats.quantized import FORMATS
from ...._ops.common.checks import Checks
from .._packed import usual_storage
from .ahead import read_ahead
from .files import FINDING, SETTINGS_FILES, WHO, Source
from .offloading import Offload, choose_layers, offload_of, read_layers
from .places import Places
from .plan import plan_dense, plan_own, plan_published
from .precision import usual_dtype, wider_tensors
from .quantizer import Origin, PackedConfig, prepare_process
from .readers import reader_for
from .save import METHOD
from .skeleton import take_settings

_SET_HERE = ("config", "quantization_config", "experts_implementation", "state_dict")
_UNSUPPORTED = ("distributed_config", "tp_plan", "tp_size", "gguf_file", "key_mapping", "variant")


def _among(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _settings_in_files(source: Source) -> Iterator[dict[str, Any]]:
    for name, method in SETTINGS_FILES.items():
        if settings := source.json(name):
            yield {"quant_method": method} | settings


def _skeleton(config: Any, remote: dict[str, Any]) -> Any:
    """An empty model of the checkpoint's own class."""
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    own = next((each for each in named if getattr(each, "config_class", None) is type(config)), None)
    has_towers = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and any(named)
    with torch.device("meta"):
        if own is not None and not (remote.get("trust_remote_code") and hasattr(config, "auto_map")):
            return own._from_config(config)
        auto = AutoModelForImageTextToText if has_towers and not is_text else AutoModelForCausalLM
        return auto.from_config(config, **remote)


def _dtype(options: dict[str, Any]) -> torch.dtype | None:
    """Takes it out of the options."""
    dtype = options.pop("dtype", None) or options.get("torch_dtype")
    options.pop("torch_dtype", None)
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto") and not isinstance(named, torch.dtype):
        raise ValueError(f"{WHO}: dtype must be a dtype, the name of one or 'auto', got {dtype!r}")
    return named


def _load(source: Source, quantize: str | None, offload: Offload | None, options: dict[str, Any]) -> tuple[Any, Any]:
    remote = _among(options, "trust_remote_code")
    config, dtype = AutoConfig.from_pretrained(source.name, **source.finding, **remote), _dtype(options)
    # `from_pretrained` applies such settings only to a config that it reads itself.
    for name in _among(options, *config.to_dict()):
        setattr(config, name, options.pop(name))
    settings = take_settings(config) or next(_settings_in_files(source), {})
    if quantize is not None and settings:
        raise ValueError(
            f"{WHO}: quantize needs a dense checkpoint, got one with the quant_method {settings.get('quant_method')!r}"
        )
    if not settings and quantize is None and config.model_type.startswith("inkling2_loop"):
        settings = {"quant_method": "fp8"}  # its config does not say
    if offload is not None and not settings and quantize is None:
        raise ValueError(f"{WHO}: offload needs frozen, packed experts, got a dense checkpoint; set quantize")
    is_own = settings.get("quant_method") == METHOD
    reader = None if is_own or quantize is not None else reader_for(settings, config.model_type)
    dtype = dtype or config.dtype
    config.dtype = dtype or torch.float32
    skeleton = _skeleton(config, remote)
    places, resizes = Places(skeleton), bool(options.get("ignore_mismatched_sizes"))
    if not places.experts:
        raise NotImplementedError(f"{WHO}: {type(skeleton).__name__} does not use transformers' experts interface")

    with source.tensors(vars(config).pop("transformers_weights", None)) as tensors:
        if reader is not None:
            plan = plan_published(tensors, places, reader, resizes)
        else:
            plan = (
                plan_own(tensors, places, settings["weights"], resizes)
                if is_own
                else plan_dense(tensors, places, resizes)
            )
        if quantize is None and not plan.storages:
            raise ValueError(f"{WHO}: none of the checkpoint's experts are quantised; use from_pretrained")
        dtype = dtype or usual_dtype(skeleton, plan.dtypes) or torch.bfloat16
        origin = Origin(
            source.as_found(),
            None if reader is None else settings,
            quantize,
            wider_tensors(skeleton, plan.dtypes, dtype),
        )
        on_host = {}
        if offload is not None:
            rounded = dict.fromkeys(places.experts, usual_storage(quantize, dtype)) if quantize else None
            names = choose_layers(offload, places, rounded or plan.storages, {"": dtype} | origin.wider, bool(rounded))
            origin.offloaded, origin.device, options["device_map"] = tuple(names), offload.device, offload.device
            on_host = plan.take_parts(names)
        packed = PackedConfig({key: each._asdict() for key, each in plan.storages.items()}, origin)
        options |= dict(experts_implementation=METHOD, output_loading_info=True, quantization_config=packed)
        with read_ahead(plan.state, plan.unwanted) as state:
            model, report = type(skeleton).from_pretrained(
                None, config=skeleton.config, state_dict=state, dtype=dtype, **options
            )
        read_layers(model, origin.offloaded, on_host)
    # transformers would leave them uninitialised.
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(tuple(places.experts))):
        raise ValueError(
            f"{WHO}: the checkpoint lacks {missing[0]}, and {len(missing) - 1} more of the experts' tensors"
        )
    model.name_or_path = model.config.name_or_path = source.name
    if reader is not None:
        model.unquantized_parts = ("activations",) * reader.activations + ("cache",) * reader.cache
    if "generation_config" not in options and model.can_generate() and source.file(GENERATION_CONFIG_NAME):
        model.generation_config = GenerationConfig.from_pretrained(source.name, **source.finding)
    return model, report


def load_packed(
    name_or_path: str | os.PathLike[str], *, quantize: str | None = None, offload: bool | str = False, **options: Any
) -> Any:
    """`from_pretrained` of the checkpoint's own class, with the experts quantised and on these ops.

    The checkpoint is quantised in one of the layouts that the manual lists, or was saved from a packed model. Or it is
    dense, and `quantize` names the format of `quantize_weight` to which each layer's experts are rounded as they are
    read. All other layers are dense. Given an adapter's folder, it loads that adapter's base, and then the adapter.

    With `offload=True` the packed experts stay in host memory, and visit the GPU a layer at a time. A size such as
    `"12GiB"` keeps that much of them on the GPU.
    """
    if quantize is not None:
        Checks(WHO.removeprefix("moe_ops.")).option("quantize", quantize, FORMATS)
    for name in _among(options, *_SET_HERE):
        raise TypeError(f"{WHO}: {name} is set by this function, and cannot be passed")
    for name in _among(options, *_UNSUPPORTED):
        raise NotImplementedError(f"{WHO}: {name} is not supported")
    offloading = offload_of(offload, options)
    prepare_process()
    source = base = Source(os.fspath(name_or_path), _among(options, *FINDING))
    adapter, adapter_name = source.json(ADAPTER_CONFIG_NAME), options.pop("adapter_name", "default")
    if adapter and not source.file(CONFIG_NAME):
        if not adapter.get("base_model_name_or_path"):
            raise ValueError(f"{WHO}: the adapter in {source.name} does not name its base model")
        shared = _among(source.finding, *set(FINDING) - {"revision", "subfolder"})
        base = Source(adapter["base_model_name_or_path"], shared | {"revision": adapter.get("revision")})
    rest = {name: each for name, each in options.items() if name not in FINDING}
    model, report = _load(base, quantize, offloading, rest)
    if adapter:
        loaded = model.load_adapter(source.name, adapter_name, adapter_kwargs=dict(source.finding))
        if strays := sorted({*loaded.missing_keys, *loaded.unexpected_keys}):
            raise ValueError(f"{WHO}: the adapter in {source.name} does not fit its base model, as {strays[0]} shows")
    return (model, report) if options.get("output_loading_info") else model
