"""Turns a checkpoint's tensors into a state dict with packed experts and dense other layers, and checks it first."""

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from .._owners import refuse
from .._packed import Storage, bits_of
from .files import WHO, Stored
from .pieces import Piece
from .places import Place, Places
from .readers import Reader
from .readers.reader import Tensors, is_quantized, lacks
from .stacks import Found, Spot, dense_stack, lies_flipped, packed_stack, spots_of, upright_shape

# What only quantised activations and caches need.
_OF_ACTIVATIONS = re.compile(
    r"[._]((input|output|activation|act_quant)_(global_scale|scale|scale_ub|zero_point|amax)|qscale_act)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point|bias)$|_quantizer\._?amax$"
)


@dataclass
class Plan:
    # What transformers' loader gets: the experts under their names in the model, and the rest under the checkpoint's.
    state: dict[str, Stored] = field(default_factory=dict)
    storages: dict[str, Storage] = field(default_factory=dict)
    # By their names in the model, the dtypes in which the checkpoint has its dense tensors.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # By their names in the model, the tensors that make each of the experts' stacks.
    stacks: dict[str, list[tuple[Found, Spot]]] = field(default_factory=dict)
    # The names in `state` for which the model has no place.
    unwanted: set[str] = field(default_factory=set)
    # The other quantised weights.
    others: dict[str, Piece] = field(default_factory=dict)

    def add_packed(self, key: str, storage: Storage, parts: dict[str, Stored]) -> None:
        self.storages[key], self.state[key] = storage, Stored((0,), torch.float32, lambda out: None)
        for suffix, part in parts.items():
            bits = bits_of(torch.empty(part.shape, dtype=part.dtype, device="meta"))
            self.state[key + suffix] = part.viewed(bits.shape, bits.dtype)

    def take_parts(self, modules: list[str]) -> dict[str, Stored]:
        """Removes the parts of these modules' packed weights from the state."""
        keys = [key for key in self.storages if key.rpartition(".")[0] in modules]
        return {key + suffix: self.state.pop(key + suffix) for key in keys for suffix in self.storages[key].dtypes}

    def add_dense(self, name: str, tensor: Stored, place: Place | None, places: Places, resizes: bool) -> None:
        if place is not None and not place.steps and tensor.shape != (wanted := places.wanted[place.key].shape):
            if resizes and not places.is_experts(place.key):
                return
            raise ValueError(f"{WHO}: by the config {name} is {[*wanted]}, but the checkpoint's is {[*tensor.shape]}")
        self.state[name] = tensor
        if place is None:
            self.unwanted.add(name)
        elif name not in self.others:
            self.dtypes[place.key] = tensor.dtype


def _check_rest(rest: dict[str, Stored], pieces: Iterable[Piece], places: Places, reader: Reader) -> None:
    """Nothing that the reader has left may be part of a quantised weight."""
    owners = {each.data_name.rpartition(".")[0] for each in pieces}
    data, scale = reader.data_suffix, reader.scale_suffix
    for name, tensor in rest.items():
        place = places.of(name)
        if place is not None:
            if is_quantized(tensor) and places.wanted[place.key].is_floating_point():
                lacks(
                    name,
                    name.removesuffix("weight") + (scale if name.endswith("weight") else scale.removeprefix("weight")),
                )
            continue
        for own, other in ((data, scale), (scale, data)):
            # Stacks that are no module's `weight` end in the same way.
            for weight in ("weight", ""):
                ends = [weight + each[6:] if each.startswith("weight") else each for each in (own, other)]
                if ends[0] and name.endswith(ends[0]) and places.of((stem := name.removesuffix(ends[0])) + weight):
                    lacks(name, stem + ends[1] if stem + ends[1] not in rest else f"quantised data in {stem + ends[1]}")
        if name.rpartition(".")[0] in owners and not name.endswith(".bias"):
            refuse(reader.title, f"the tensor {name}")


def _plan(found: Iterable[tuple[str, Any]], places: Places, title: str, resizes: bool) -> Plan:
    plan, stacks = Plan(), collections.defaultdict(list)
    for name, tensor in found:
        place = places.of(name)
        if place is not None and places.is_experts(place.key):
            stacks[place.key].append(Found(name, place, tensor))
            continue
        if isinstance(tensor, Piece):
            assert place is not None
            plan.others[name], tensor = tensor, tensor.dequantized(places.wanted[place.key].dtype)
        plan.add_dense(name, tensor, place, places, resizes)

    modules = {key: places.experts[key.removesuffix("_bias")][0] for key in stacks}
    shapes = {key: upright_shape(module, places.wanted[key]) for key, module in modules.items()}
    answers = ((modules[key], lies_flipped(parts[0], shapes[key])) for key, parts in stacks.items())
    flipped = {module: answer for module, answer in answers if answer is not None}
    for key, parts in stacks.items():
        spots = spots_of(key, modules[key], shapes[key], parts, flipped.get(modules[key]))
        plan.stacks[key] = list(zip(parts, spots, strict=True))
        if packed := packed_stack(key, shapes[key], parts, spots, title):
            plan.add_packed(key, *packed)
        else:
            plan.state[key] = dense_stack(modules[key], shapes[key], places.wanted[key].dtype, parts, spots)
    return plan


def plan_published(tensors: dict[str, Stored], places: Places, reader: Reader, resizes: bool = False) -> Plan:
    """With `resizes`, a dense tensor of the wrong shape is left out, as `ignore_mismatched_sizes` asks."""
    rest = {name: each for name, each in tensors.items() if not _OF_ACTIVATIONS.search(name) or places.of(name)}
    pieces = list(reader.pieces(Tensors(rest, lambda name: places.of(name) is not None)))
    _check_rest(rest, pieces, places, reader)
    return _plan([*rest.items(), *((each.name, each) for each in pieces)], places, reader.title, resizes)


def plan_dense(tensors: dict[str, Stored], places: Places, resizes: bool) -> Plan:
    """Where transformers stacks a family's experts itself, it does so on the device that then quantises them."""
    for name, tensor in tensors.items():
        if is_quantized(tensor) and (place := places.of(name)) and places.wanted[place.key].is_floating_point():
            raise ValueError(f"{WHO}: quantize needs a dense checkpoint, got one with {name} in {tensor.dtype}")
    plan = _plan(tensors.items(), places, "dense checkpoints", resizes)
    for key, parts in plan.stacks.items():
        if all(found.place.steps and found.place.expert is not None for found, _ in parts):
            del plan.state[key]
            plan.state |= {found.name: tensors[found.name] for found, _ in parts}
    return plan


def plan_own(tensors: dict[str, Stored], places: Places, weights: dict[str, Any], resizes: bool) -> Plan:
    """What `save_packed` writes has every tensor under its name in the model."""
    plan, rest = Plan(), dict(tensors)
    for key, fields in weights.items():
        if key not in places.experts:
            raise ValueError(f"{WHO}: the checkpoint's config names {key}, which the model does not have")
        storage, parts = Storage(**fields), {}
        for suffix, shape in storage.shapes(*upright_shape(places.experts[key][0], places.wanted[key])).items():
            part, dtype = rest.pop(key + suffix, None) or lacks(f"{key} packed", key + suffix), storage.dtypes[suffix]
            if part.shape != shape or not (
                part.dtype == dtype or (part.dtype.is_floating_point and dtype.is_floating_point)
            ):
                raise ValueError(
                    f"{WHO}: by the config {key + suffix} is {dtype} {[*shape]}, "
                    f"but the checkpoint's is {part.dtype} {[*part.shape]}"
                )
            parts[suffix] = part.to(dtype)
        rest.pop(key, None)
        plan.add_packed(key, storage, parts)
    for name, tensor in rest.items():
        plan.add_dense(name, tensor, Place(name) if name in places.wanted else None, places, resizes)
    return plan
