"""The dense model that a quantised one stands for, without any weights."""

import copy
from typing import Any

import torch
from transformers import PretrainedConfig


def configs_in(config: Any) -> list[Any]:
    """The config, and all those within it."""
    inner = (each for each in vars(config).values() if isinstance(each, PretrainedConfig))
    return [config, *(found for each in inner for found in configs_in(each))]


def take_settings(config: Any) -> dict[str, Any]:
    """Takes the quantiser's settings out of a config, wherever they are, and returns the outermost."""
    found = []
    for each in configs_in(config):
        found += [vars(each).pop(name, None) for name in ("quantization_config", "compression_config")]
        vars(each).pop("_is_quantized", None)
    return next(filter(None, found), {})


def stock_class(model: Any) -> Any:
    """`fully_shard` gives a model a subclass."""
    return next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))


def skeleton_of(model: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    take_settings(config)
    vars(config).pop("transformers_weights", None)
    config.dtype, config.architectures = dtype, [stock_class(model).__name__]
    with torch.device("meta"):
        return stock_class(model)._from_config(config, experts_implementation="eager", attn_implementation="eager")
