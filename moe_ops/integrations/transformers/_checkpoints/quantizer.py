"""The transformers quantizer behind `load_packed`. It packs the experts before the loader fills them."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...._formats.encoded import quantize_weight
from .._experts import FP8_OF, runs_on_ours
from .._packed import Storage, bits_of, on_its_device, pack, packed_weight, parts_of, unpack, usual_storage
from .._register import register
from .files import WHO, Source
from .offloading import leave_on_host
from .places import weights_of_experts
from .precision import keep_wider
from .save import METHOD, save_pretrained_atomically

_STACK = re.compile(r"\bexperts\.(gate_up|up|down)_proj\b")


@dataclass
class Origin:
    """What a model was loaded from, and how."""

    source: Source
    # The checkpoint's own settings, if a publisher has quantised it.
    settings: dict[str, Any] | None = None
    # The format to which a dense checkpoint's experts are rounded.
    quantize: str | None = None
    # The tensors that stay in more bits than the others.
    wider: dict[str, torch.dtype] = field(default_factory=dict)
    # The experts modules whose parts stay on the host, and the device that they run on.
    offloaded: tuple[str, ...] = ()
    device: Any = None


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """The `Storage` of each packed weight."""

    def __init__(self, weights: dict[str, Any] | None = None, origin: Origin | None = None, **unused: Any) -> None:
        self.quant_method: Any = METHOD
        self.weights, self.origin = weights or {}, origin

    def to_dict(self) -> dict[str, Any]:
        """gpt-oss is saved as it came, so that transformers alone can load it again."""
        settings = (self.origin and self.origin.settings) or {}
        return (
            dict(settings)
            if settings.get("quant_method") == "mxfp4"
            else {"quant_method": METHOD, "weights": self.weights}
        )


def prepare_process() -> None:
    """All that a packed model needs outside itself."""
    register(METHOD, fp8=FP8_OF.get(METHOD))
    save_pretrained_atomically()


def _require_ours(module: Any, arguments: Any) -> None:
    if module.packed_weights and not runs_on_ours(module):
        raise NotImplementedError("moe_ops: packed experts run only with experts_implementation='moe_ops'")


class _Quantize(ConversionOps):
    """The loader calls it with one layer's dense weight at a time, and then drops that."""

    def convert(self, input_dict: dict[str, Any], *unused: Any, **context: Any) -> dict[str, Tensor]:
        loaded: dict[str, Tensor] = {}
        for key, value in input_dict.items():
            dense, (path, _, name) = value[0] if isinstance(value, list) else value, key.rpartition(".")
            module = context["model"].get_submodule(path)
            w = quantize_weight(dense.mT if module.is_transposed else dense, module.packed_weights[name].format)
            loaded[key] = dense.new_empty(0)
            for each, part in parts_of(name, w).items():
                if each in vars(module):  # it is offloaded
                    vars(module)[each].copy_(bits_of(part))
                else:
                    loaded[f"{path}.{each}"] = bits_of(part)
        return loaded


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled model may be the first in its process."""
        self.__dict__.update(state)
        prepare_process()

    def validate_environment(self, *unused: Any, **options: Any) -> None:
        if self.quantization_config.origin is None:
            raise NotImplementedError(f"This checkpoint's experts are packed: load it with {WHO}")
        device_map = options.get("device_map")
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise NotImplementedError(f"{WHO}: packed models cannot be offloaded to disk")

    def _process_model_before_weight_loading(self, model: Any, **unused: Any) -> None:
        config, weights = self.quantization_config, weights_of_experts(model)
        if (format := config.origin.quantize) is not None:
            config.weights = {
                key: usual_storage(format, getattr(*each).dtype)._asdict() for key, each in weights.items()
            }
        for key, fields in config.weights.items():
            pack(*weights[key], Storage(**fields))
        leave_on_host(map(model.get_submodule, config.origin.offloaded), config.origin.device)
        keep_wider(model, config.origin.wider, model.config.dtype)
        self.wanted = {key: (each.shape, each.is_floating_point()) for key, each in model.state_dict().items()}

    def param_needs_quantization(self, model: Any, param_name: str, **unused: Any) -> bool:
        return self.quantization_config.origin.quantize is not None and param_name in self.quantization_config.weights

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def update_weight_conversions(self, weight_conversions: list[Any], *unused: Any, **also_unused: Any) -> list[Any]:
        """The plan has brought the experts' stacks into the model's layout, and in our own layout all else too."""
        origin = self.quantization_config.origin

        def is_done(conversion: Any) -> bool:
            makes_stack = isinstance(conversion, WeightConverter) and _STACK.search(conversion.target_patterns[0])
            return bool(makes_stack) and (origin.quantize is None or "*" not in conversion.source_patterns[0])

        return [each for each in weight_conversions if (origin.settings or origin.quantize) and not is_done(each)]

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        # Older releases of transformers check no shape under a quantizer.
        wanted = self.__dict__.pop("wanted")
        for key, tensor in model.state_dict().items():
            if not tensor.is_meta and (tensor.shape, tensor.is_floating_point()) != wanted[key]:
                raise ValueError(
                    f"{WHO}: by the config {key} is {[*wanted[key][0]]}, got {tensor.dtype} {[*tensor.shape]}"
                )
        packed = [each for key, each in weights_of_experts(model).items() if key in self.quantization_config.weights]
        for module, name in packed:
            getattr(module, name).requires_grad_(False)
        for module in dict(packed):
            module.register_forward_pre_hook(_require_ours)
        # With this set, transformers refuses `half()` and `float()`, and the training of the dense layers.
        model.is_quantized = False
        # A dense save has the names of the family's dense checkpoints, whatever this one had.
        model._weight_conversions = None
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        weights = [(module, name) for module in model.modules() for name in vars(module).get("packed_weights", ())]
        dense = [on_its_device(*each, packed_weight(*each)).dequantize(dtype) for each in weights]
        for module, name in weights:
            unpack(module, name, dense.pop(0))
        vars(model).pop("unquantized_parts", None)
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """The model's dtype may have changed since its config was written."""
        return super().dequantize(model, dtype or model.get_input_embeddings().weight.dtype)

    def is_serializable(self, *unused: Any, **also_unused: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` should compile unasked. Offloaded experts would break its graph in each layer."""
        return not self.quantization_config.origin.offloaded
