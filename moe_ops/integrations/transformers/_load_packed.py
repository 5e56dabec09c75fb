"""Loads gpt-oss's MXFP4 checkpoints without expanding their experts, through transformers' quantizer interface."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import ExpertsInterface
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._experts import register
from ._packed import PackedGptOssExperts

_METHOD = "moe_ops_mxfp4"
_FINDING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    """It is saved as it was in the checkpoint, so that transformers alone can load the model again."""

    def __init__(self, original: dict[str, Any], **unused: Any) -> None:
        self.quant_method, self.original = _METHOD, original  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        return dict(self.original)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Any

    def _process_model_before_weight_loading(self, model: Any, **unused: Any) -> None:
        skipped = self.quantization_config.original.get("modules_to_not_convert")
        for name, module in list(model.named_modules()):
            if type(module) is GptOssExperts and should_convert_module(name, skipped):
                with torch.device("meta"):
                    model.set_submodule(name, PackedGptOssExperts(module.config, module))

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        for module in model.modules():
            if isinstance(module, PackedGptOssExperts):
                module.add_targets()
        return model

    def is_serializable(self, *unused: Any, **also_unused: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def load_packed(name_or_path: str | os.PathLike[str], **options: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained` for a gpt-oss checkpoint, whose experts stay in MXFP4 on these ops."""
    who = "moe_ops.integrations.transformers.load_packed"
    for name in ("config", "quantization_config", "experts_implementation"):
        if name in options:
            raise TypeError(f"{who}: {name} is set by this function, and cannot be passed")
    config = AutoConfig.from_pretrained(name_or_path, **{name: options[name] for name in _FINDING if name in options})
    original = getattr(config, "quantization_config", None) or {}
    if config.model_type != "gpt_oss" or original.get("quant_method") != "mxfp4":
        got = f"{config.model_type} with the quant_method {original.get('quant_method')!r}"
        raise NotImplementedError(f"{who}: the checkpoint must be gpt_oss in 'mxfp4', got {got}")
    config.quantization_config = {"quant_method": _METHOD, "original": original}
    if "moe_ops" not in ExpertsInterface():
        register()
    model, report = AutoModelForCausalLM.from_pretrained(
        name_or_path, config=config, experts_implementation="moe_ops", **{**options, "output_loading_info": True}
    )
    # transformers would leave them uninitialised.
    missing = sorted(key for key in report["missing_keys"] if ".experts." in key)
    if missing:
        raise ValueError(
            f"{who}: the checkpoint lacks {missing[0]}, and {len(missing) - 1} more of the experts' tensors"
        )
    return (model, report) if options.get("output_loading_info") else model
