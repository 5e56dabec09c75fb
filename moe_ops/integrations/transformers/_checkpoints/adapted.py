"""Reads a model through its wrappers: each tensor under its stock name, and the adapters that PEFT has put on it."""

import collections
import copy
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ...._formats.encoded import QuantizedWeight
from ...._values.operands import LoRA
from ..._modules import shallow_copy
from .._compat import model_inside
from .._packed import on_its_device
from .._weights import is_dense, projections_of, uses_interface
from .files import empty
from .places import Place, Places
from .skeleton import skeleton_of
from .writing import whole, whole_weight

# The children under which torch's wrappers, and PEFT's around trained tokens, hold a module.
_INNER = ("_orig_mod", "_checkpoint_wrapped_module", "token_adapter")
_LAYER = re.compile(r".*?\.\d+\.")


class Layer(NamedTuple):
    module: Any
    # PEFT's layers around it, the outermost first.
    tuners: tuple[Any, ...]
    # Whether it is, or lies in, one of `modules_to_save`.
    is_copy: bool


def _stripped(module: Any, is_copy: bool) -> Layer:
    tuners = []
    while True:
        children = dict(module.named_children())
        if inner := [name for name in _INNER if name in children]:
            module = children[inner[0]]
        elif "modules_to_save" in children:
            active = [name for name in module.active_adapters if name in module.modules_to_save]
            is_active = bool(active) and not module.disable_adapters
            module, is_copy = (
                module.modules_to_save[active[0]] if is_active else module.original_module,
                is_copy or is_active,
            )
        elif "base_layer" in children:
            tuners += [] if module.disable_adapters else [module]
            module = module.base_layer
        else:
            return Layer(module, tuple(tuners), is_copy)


def _layers(stock: nn.Module, module: Any, path: str, is_copy: bool = False) -> Iterator[tuple[str, Layer]]:
    layer = _stripped(module, is_copy)
    yield path, layer
    for name, child in stock._modules.items():
        if child is not None:
            yield from _layers(child, getattr(layer.module, name), f"{path}.{name}".lstrip("."), layer.is_copy)


def _in_fp32(module: nn.Module) -> Any:
    """A copy on the host, whole, which PEFT can merge without touching the model."""
    copied = shallow_copy(module)
    vars(copied).update({name: copy.copy(each) for name, each in vars(module).items() if type(each) in (list, dict)})
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        tensor = whole(module, name)
        tensor = tensor.to(
            "cpu", torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else None, copy=True
        )
        if name in module._parameters:
            copied._parameters[name] = nn.Parameter(tensor, requires_grad=False)
        else:
            copied._buffers[name] = tensor
    copied._modules = {name: None if each is None else _in_fp32(each) for name, each in module._modules.items()}
    return copied


def factors_of(tuner: Any, name: str) -> LoRA:
    """One of a layer's LoRA adapters, as stacks `[E, r, in]` and `[E, out, r]`. A linear layer has one matrix."""
    if name in tuner.lora_embedding_A:
        a, b = whole(tuner.lora_embedding_A, name), whole(tuner.lora_embedding_B, name)
    else:
        a, b = whole(tuner.lora_A[name], "weight"), whole(tuner.lora_B[name], "weight")
    rank = tuner.r[name]
    return LoRA(a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1), tuner.scaling[name])


def active_adapters(tuner: Any) -> list[str]:
    return [name for name in tuner.active_adapters if name in tuner.r]


class Adapted:
    """`who` is the public function that errors name."""

    def __init__(self, who: str, model: Any) -> None:
        self.who, self.model = who, model_inside(who.rpartition(".")[2], model)
        configs = (each for module in model.modules() for each in (vars(module).get("_peft_config") or {}).values())
        if any(each.is_prompt_learning for each in configs):
            raise NotImplementedError(f"{who}: a learned prompt is no change of the weights")
        embeddings = _stripped(self.model.get_input_embeddings(), False).module
        self.dtype = embeddings.weight.dtype
        self.skeleton = skeleton_of(self.model, self.dtype)
        # The names go back to those of the checkpoint that it came from, unless a quantizer had a hand in them.
        if getattr(self.model, "hf_quantizer", None) is None:
            self.skeleton._weight_conversions = getattr(self.model, "_weight_conversions", None)
        self.layers = dict(_layers(self.skeleton, self.model, ""))
        self.wanted: dict[str, Tensor] = self.skeleton.state_dict()

    def owner(self, key: str) -> tuple[Layer, str]:
        path, _, name = key.rpartition(".")
        return self.layers[path], name

    def is_stack(self, key: str) -> bool:
        layer, name = self.owner(key)
        return uses_interface(layer.module) and name in projections_of(layer.module)

    def tuners_of(self, key: str) -> list[Any]:
        layer, name = self.owner(key)
        return [each for each in layer.tuners if getattr(each, "parameter_name", name) == name]

    def is_tied(self, key: str) -> bool:
        """Whether it is still the same as the tensor to which the stock model ties it."""
        source = self.skeleton.all_tied_weights_keys.get(key)
        if source is None or self.tuners_of(key) or self.tuners_of(source):
            return False
        one, other = (getattr(layer.module, name) for layer, name in map(self.owner, (key, source)))
        return one is other

    def check_mergeable(self) -> None:
        for key, stock in self.wanted.items():
            if self.is_stack(key):
                continue
            layer, name = self.owner(key)
            tensor = getattr(layer.module, name)
            if stock.is_floating_point() and not is_dense(tensor):
                raise NotImplementedError(f"{self.who}: only the experts may be quantised, but {key} is too")
            if tensor.shape != stock.shape:
                raise ValueError(f"{self.who}: by the config {key} is {[*stock.shape]}, got {[*tensor.shape]}")
            if uses_interface(layer.module) and self.tuners_of(key):
                raise NotImplementedError(f"{self.who}: the adapter on {key} is not on a weight")

    def matrices(self, key: str) -> Iterator[Tensor]:
        """Each expert's merged `[out, in]`, in fp32 or more."""
        layer, name = self.owner(key)
        w: Any = whole_weight(layer.module, name)
        if w is None:
            w = whole(layer.module, name)
            w = w.mT if layer.module.is_transposed else w
        w = on_its_device(layer.module, name, w)
        unmerged = [
            (each, name)
            for each in self.tuners_of(key)
            for name in active_adapters(each)
            if name not in each.merged_adapters
        ]
        adapters = [factors_of(*each) for each in unmerged]
        for expert in range(w.shape[0]):
            is_packed = isinstance(w, QuantizedWeight)
            matrix = w._matrix(expert, torch.float32) if is_packed else w[expert]
            matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32), copy=not is_packed)
            for a, b, scale in adapters:
                matrix.addmm_(b[expert].to(matrix), a[expert].to(matrix), alpha=scale)
            yield matrix

    def tensor(self, key: str, dtype: torch.dtype | None) -> Tensor:
        """Merged, and rounded once. Without a `dtype`, as it comes."""
        layer, name = self.owner(key)
        if self.is_stack(key):
            stack = empty(self.wanted[key].shape, dtype or self.dtype)
            for out, matrix in zip(stack.mT if layer.module.is_transposed else stack, self.matrices(key), strict=True):
                out.copy_(matrix.to(out.dtype))
            return stack
        if not self.tuners_of(key):
            return whole(layer.module, name).to("cpu", dtype)
        merged = _stripped(_in_fp32(layer.tuners[0]), False)
        for tuner in merged.tuners:
            if not set(tuner.active_adapters) <= set(tuner.merged_adapters):
                tuner.merge()
        return getattr(merged.module, name).detach().to(dtype or getattr(merged.module, name).dtype)

    def groups(self) -> list[list[str]]:
        """Keys that a conversion may need together: a layer's stacks of one name, and the rest of that layer."""
        groups: dict[Any, list[str]] = {}
        for key in self.wanted:
            layer = match[0] if (match := _LAYER.match(key)) else key.rpartition(".")[0]
            groups.setdefault((layer, self.is_stack(key) and self.owner(key)[1]), []).append(key)
        return list(groups.values())

    @functools.cached_property
    def names(self) -> dict[str, list[tuple[str, Place]]]:
        """By their keys, what the family's checkpoints call the tensors, or their parts."""
        places, names = Places(self.skeleton), collections.defaultdict(list)
        for name in self.as_checkpoint(self.wanted):
            if place := places.of(name):
                names[place.key].append((name, place))
        return names

    def is_split(self, key: str) -> bool:
        """Whether the family's checkpoints have each of this stack's matrices by itself."""
        return (
            self.is_stack(key)
            and bool(self.names[key])
            and all(place.expert is not None for _, place in self.names[key])
        )

    def side_of(self, key: str, rows: Tensor, side: int | None) -> Tensor:
        """The gate's or up's among the rows of one of the stack's matrices."""
        if side is None:
            return rows
        return rows.chunk(2)[side] if self.owner(key)[0].module.is_concatenated else rows[side::2]

    def as_checkpoint(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under the names, and in the layout, of the family's dense checkpoints."""
        return revert_weight_conversion(self.skeleton, tensors)
