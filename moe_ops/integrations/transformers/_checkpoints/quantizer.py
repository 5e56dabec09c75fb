"""The transformers quantizer behind `load_packed`. It packs the experts before the loader fills them."""

from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...._formats.encoded import quantize_weight
from .._experts import runs_on_ours
from .._packed import Storage, pack, packed_weight, parts_of, usual_storage
from .._weights import projections_of, uses_interface

METHOD = "moe_ops"
WHO = "moe_ops.integrations.transformers.load_packed"


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """One of three: the `Storage` of each packed weight, a format to `quantize` to, or gpt-oss's `original` config."""

    def __init__(
        self,
        weights: dict[str, Any] | None = None,
        quantize: str | None = None,
        original: dict[str, Any] | None = None,
        **unused: Any,
    ) -> None:
        self.quant_method: Any = METHOD
        self.weights, self.quantize, self.original = weights or {}, quantize, original

    def to_dict(self) -> dict[str, Any]:
        """gpt-oss is saved as it came, so that transformers alone can load it again."""
        return dict(self.original or {"quant_method": METHOD, "weights": self.weights})


def weights_of_experts(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """By its name in the model, each weight's module and its name there."""
    experts = [(path, module) for path, module in model.named_modules() if uses_interface(module)]
    return {f"{path}.{name}": (module, name) for path, module in experts for name in projections_of(module)}


def _without_empty(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in module.packed_weights:
        del state[prefix + name]


def _with_empty(module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name in module.packed_weights:
        state.setdefault(prefix + name, getattr(module, name))


def _require_ours(module: Any, arguments: Any) -> None:
    if not runs_on_ours(module):
        raise NotImplementedError("moe_ops: packed experts run only with experts_implementation='moe_ops'")


class _Quantize(ConversionOps):
    """The loader calls it with one layer's dense weight at a time, and then drops that."""

    def convert(self, input_dict: dict[str, Any], *unused: Any, **context: Any) -> dict[str, Tensor]:
        loaded: dict[str, Tensor] = {}
        for key, value in input_dict.items():
            dense, (path, _, name) = value[0] if isinstance(value, list) else value, key.rpartition(".")
            module = context["model"].get_submodule(path)
            w = quantize_weight(dense.mT if module.is_transposed else dense, module.packed_weights[name].format)
            loaded |= {key: dense.new_empty(0), **parts_of(key, w)}
        return loaded


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: Any

    def _storages(self, weights: dict[str, tuple[Any, str]]) -> dict[str, Storage]:
        config = self.quantization_config
        if config.quantize is None and config.original is None:
            return {key: Storage(**fields) for key, fields in config.weights.items()}
        format, skipped = config.quantize or "mxfp4", (config.original or {}).get("modules_to_not_convert")
        return {
            key: usual_storage(format, getattr(*weight).dtype)
            for key, weight in weights.items()
            if should_convert_module(key.rpartition(".")[0], skipped)
        }

    def _process_model_before_weight_loading(self, model: Any, **unused: Any) -> None:
        config, weights = self.quantization_config, weights_of_experts(model)
        if not weights:
            raise NotImplementedError(f"{WHO}: {type(model).__name__} does not use transformers' experts interface")
        storages, self.shapes = self._storages(weights), {}
        if not storages:
            raise ValueError(f"{WHO}: none of the checkpoint's experts are quantised; use from_pretrained")
        config.weights = {key: storage._asdict() for key, storage in storages.items()}
        for key, storage in storages.items():
            if key not in weights:
                raise ValueError(f"{WHO}: the checkpoint's config names {key}, which the model does not have")
            module, name = weights[key]
            pack(module, name, storage)
            self.shapes[key] = packed_weight(module, name).shape
            if config.original is not None:
                blocks = getattr(module, name + "_blocks").unflatten(2, (-1, 16))
                setattr(module, name + "_blocks", nn.Parameter(blocks, requires_grad=False))
        if config.original is not None:
            empty = (key + "$" for key in storages)
            model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *empty}

    def validate_environment(self, *unused: Any, **options: Any) -> None:
        device_map = options.get("device_map")
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise NotImplementedError(f"{WHO}: packed models cannot be offloaded to disk")

    def param_needs_quantization(self, model: Any, param_name: str, **unused: Any) -> bool:
        return self.quantization_config.quantize is not None and param_name in self.shapes

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def update_weight_conversions(self, weight_conversions: list[Any], *unused: Any, **also_unused: Any) -> list[Any]:
        """A model that was saved in our own layout has every tensor as the model holds it."""
        return [] if self.pre_quantized and self.quantization_config.original is None else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        weights = weights_of_experts(model)
        for key, shape in self.shapes.items():
            module, name = weights[key]
            w = packed_weight(module, name)
            if w.shape != shape:
                raise ValueError(f"{WHO}: {key} must hold [E, out, in] = {[*shape]}, got {[*w.shape]}")
            for part in (name, *parts_of(name, w)):
                getattr(module, part).requires_grad_(False)
        as_it_came = self.quantization_config.original is not None
        for module in {weights[key][0] for key in self.shapes}:
            module.register_forward_pre_hook(_require_ours)
            if as_it_came:
                module.register_state_dict_post_hook(_without_empty)
                module.register_load_state_dict_pre_hook(_with_empty)
        if not as_it_came:
            # `save_pretrained` would undo them, and split the experts as the first checkpoint had them.
            model._weight_conversions = []
        return model

    def is_serializable(self, *unused: Any, **also_unused: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
