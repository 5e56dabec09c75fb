"""Presents a block-fp8 or compressed-tensors checkpoint as a state dict with packed experts and dense other layers.

The checkpoint's tensors are mapped from their files. Nothing is stacked or decoded until the loader asks for it.
"""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ...._formats.encoded import QuantizedWeight
from .._owners import refuse
from .._packed import storage_of
from .quantizer import WHO, weights_of_experts


class Scheme(NamedTuple):
    """A checkpoint has the weight `w` as the tensors `w + data` and `w + scale`."""

    title: str
    format: str
    data: str
    scale: str


def _block_fp8(config: dict[str, Any]) -> Scheme:
    scheme = Scheme("fp8 checkpoints", "fp8", "", "_scale_inv")
    if config.get("activation_scheme", "dynamic") != "dynamic":
        refuse(scheme.title, f"activation_scheme={config['activation_scheme']!r}")
    if list(config.get("weight_block_size", (128, 128)) or ()) != [128, 128]:
        refuse(scheme.title, f"weight_block_size={config['weight_block_size']}")
    return scheme


def _compressed_int4(config: dict[str, Any]) -> Scheme:
    scheme = Scheme("compressed-tensors checkpoints", "int4", "_packed", "_scale")

    def require(settings: dict[str, Any], name: str, *allowed: Any) -> None:
        """The first that is allowed is the default."""
        if settings.get(name, allowed[0]) not in allowed:
            refuse(scheme.title, f"{name}={settings[name]!r}")

    require(config, "format", "pack-quantized")
    require(config, "quantization_status", "compressed")
    for name in ("kv_cache_scheme", "transform_config", "sparsity_config"):
        require(config, name, None, {})
    for group in config.get("config_groups", {}).values():
        require(group, "format", None, "pack-quantized")
        require(group, "input_activations", None)
        require(group, "output_activations", None)
        weights = {"num_bits": 8} | (group.get("weights") or {})
        require(weights, "type", "int")
        require(weights, "num_bits", 4)
        require(weights, "symmetric", True)
        require(weights, "strategy", None, "group", "channel")
        require(weights, "group_size", None, -1, 32, 64, 128)
        require(weights, "actorder", None, False, "weight", "static")
    return scheme


SCHEMES = {"fp8": _block_fp8, "compressed-tensors": _compressed_int4}


@dataclass
class _Deferred:
    """The loader reads a tensor as `value[...]`, as it does those of a safetensors file."""

    make: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.make()[index]


def _take_weight(state: dict[str, Any], key: str, scheme: Scheme) -> QuantizedWeight:
    """Takes its tensors out of `state`. One matrix becomes a stack of one."""
    if key + scheme.data not in state:
        raise ValueError(f"{WHO}: the checkpoint has {key + scheme.scale}, but lacks {key + scheme.data}")
    data, scale = state.pop(key + scheme.data), state.pop(key + scheme.scale)
    if data.dtype not in (torch.float8_e4m3fn, torch.int32):
        refuse(scheme.title, f"{key} in {data.dtype}")
    if scale.dtype == torch.float8_e8m0fnu:
        scale = scale.float()
    try:
        return QuantizedWeight(scheme.format, *(part[None] if part.ndim == 2 else part for part in (data, scale)))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{WHO}: the tensors of {key} do not fit: {error}") from error


def _dense(w: QuantizedWeight, cols: int) -> Tensor:
    return w.dequantize(torch.float32)[0, :, :cols].contiguous()


def _stacked(sides: list[list[QuantizedWeight]], part: str) -> Tensor:
    return torch.cat([torch.cat([getattr(w, part) for w in side]) for side in sides], 1)


def _check_stacking(key: str, converter: Any, scheme: Scheme) -> None:
    """Packed rows can be stacked and joined, but not rearranged."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    stacking = [("MergeModulelist", 0), ("Concatenate", 1)]
    if steps not in (stacking, stacking[:1]) or len(converter.target_patterns) != 1:
        refuse(scheme.title, f"{key} made by {' and '.join(name for name, _ in steps)}")


def _check_sides(key: str, sides: list[list[QuantizedWeight]], shape: torch.Size, scheme: Scheme) -> None:
    first = sides[0][0]
    if len(sides) > 1 and first.shape[1] % max(first._block[0], 1):
        refuse(scheme.title, f"an intermediate size of {first.shape[1]}, which {first._block[0]} does not divide")
    if len({(w.shape, storage_of(w)) for side in sides for w in side}) > 1:
        refuse(scheme.title, f"experts of different shapes or blocks in {key}")
    for side in sides:
        got = [len(side) * first.shape[0], len(sides) * first.shape[1], first.shape[2]]
        if got != [*shape]:
            raise ValueError(f"{WHO}: {key} is {[*shape]}, but the checkpoint's quantised tensors make {got}")


def repack(state: dict[str, Any], skeleton: Any, scheme: Scheme) -> dict[str, Any]:
    """Rewrites `state` in place for the model `skeleton`, and returns the `Storage` of each packed weight."""
    conversions, wanted = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}

    def place(key: str) -> tuple[str, Any]:
        """Its name in the model, and the pattern by which it is converted."""
        return rename_source_key(key, renamings, converters, skeleton.base_model_prefix, wanted)

    experts, layers = weights_of_experts(skeleton), set()
    pieces: dict[str, dict[Any, list[QuantizedWeight]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    keys = [key.removesuffix(scheme.scale) for key in state if key.endswith(scheme.scale)]
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = place(key)
        if target not in wanted:
            continue
        w, shape = _take_weight(state, key, scheme), state.pop(key + "_shape", None)
        layers.add(key.removesuffix("weight"))
        if target in experts:
            pieces[target][pattern].append(w)
        elif w.shape[0] == 1:
            state[key] = _Deferred(functools.partial(_dense, w, w.shape[2] if shape is None else int(shape[-1])))
        else:
            refuse(scheme.title, f"a stack of matrices outside the experts interface, {key}")
    for key, value in state.items():
        if isinstance(value, _Deferred) or key.endswith("bias"):
            continue
        if key.rpartition(".")[0] + "." in layers:
            refuse(scheme.title, f"the tensor {key}")
        if (value.dtype == torch.float8_e4m3fn and place(key)[0] in wanted) or (
            key.endswith("_packed") and place(key.removesuffix("_packed"))[0] in wanted
        ):
            raise ValueError(f"{WHO}: the checkpoint has {key}, but lacks {key.removesuffix('_packed')}{scheme.scale}")

    storages = {}
    for key, by_pattern in pieces.items():
        converter = converter_of.get(next(iter(by_pattern)))
        if converter is not None:
            _check_stacking(key, converter, scheme)
        sides = [
            by_pattern[each] for each in (converter.source_patterns if converter else [None]) if each in by_pattern
        ]
        _check_sides(key, sides, wanted[key].shape, scheme)
        storages[key] = storage_of(sides[0][0])._replace(transposed=experts[key][0].is_transposed)._asdict()
        state[key] = torch.empty(0, device="cpu")
        state[key + "_blocks"] = _Deferred(functools.partial(_stacked, sides, "data"))
        state[key + "_scales"] = _Deferred(functools.partial(_stacked, sides, "scale"))
    return storages
