"""Where a checkpoint's tensor goes in a model.

transformers' own conversions say so for the layout of the family's dense checkpoints. Quantisers also write each
expert's each projection as a linear layer, or each stack as a layer's `weight`, whatever the family.
"""

import functools
import re
from typing import Any, NamedTuple

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .._weights import projections_of, uses_interface

_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")
_SIDES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "gate_up_proj": None, "down_proj": None, "w2": None}
_LINEAR = re.compile(rf"(.+?)(\.0)?\.({'|'.join(_SIDES)})(?:\.weight|(\.bias))?")


def weights_of_experts(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """By its name in the model, each weight's module and its name there."""
    experts = [(path, module) for path, module in model.named_modules() if uses_interface(module)]
    return {f"{path}.{name}": (module, name) for path, module in experts for name in projections_of(module)}


class Place(NamedTuple):
    # The name in the model.
    key: str
    # The expert, unless the tensor holds them all.
    expert: int | None = None
    # 0 for the gate and 1 for up, unless the tensor holds both, or neither.
    side: int | None = None
    # What transformers would do to the tensor on its way.
    steps: tuple[Any, ...] = ()


class Places:
    def __init__(self, skeleton: Any) -> None:
        self.skeleton, self.wanted, self.experts = skeleton, skeleton.state_dict(), weights_of_experts(skeleton)
        self.conversions = get_model_conversion_mapping(skeleton)
        self._renamings = [each for each in self.conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in self.conversions if isinstance(each, WeightConverter)]
        self._converter_of = {pattern: each for each in self._converters for pattern in each.source_patterns}
        # All of a layer's experts go the same way.
        self._of_first = functools.cache(self._find)

    def is_experts(self, key: str) -> bool:
        """Whether it is one of the experts' stacks, of weights or of biases."""
        return key.removesuffix("_bias") in self.experts

    def _renamed(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        key, pattern = rename_source_key(
            name, self._renamings, converters, self.skeleton.base_model_prefix, self.wanted
        )
        return (name, None) if key not in self.wanted and name in self.wanted else (key, pattern)

    def _of_linear(self, name: str) -> Place | None:
        match = _LINEAR.fullmatch(name)
        down = match and self._renamed(match[1] + ".down_proj", [])[0]
        if not match or down not in self.experts:
            return None
        module, is_down = self.experts[down][0], match[3] in ("down_proj", "w2")
        key = down.removesuffix("down_proj") + projections_of(module)[is_down] + ("_bias" if match[4] else "")
        side = _SIDES[match[3]] if module.has_gate else None
        return Place(key, 0 if match[2] else None, side) if key in self.wanted else None

    def _find(self, name: str) -> Place | None:
        key, pattern = self._renamed(name, self._converters)
        if key not in self.wanted:
            return self._of_linear(name)
        if pattern is None:
            return Place(key)
        converter = self._converter_of[pattern]
        has_sides = len(converter.source_patterns) == 2
        side = converter.source_patterns.index(pattern) if has_sides else None
        return Place(key, 0 if _NUMBER.search(name) else None, side, tuple(converter.operations))

    def of(self, name: str) -> Place | None:
        number = _NUMBER.search(name)
        place = self._of_first(_NUMBER.sub("0", name, 1)) if number else None
        if place is None or not self.is_experts(place.key):
            return self._of_first(name) if place is not None or not number else None
        assert number is not None
        key, expert = place.key, int(number[0])
        # ERNIE numbers its experts for images on from those for text.
        if ".text_moe." in key and expert >= (count := len(self.wanted[key])):
            key, expert = key.replace(".text_moe.", ".vision_moe."), expert - count
        return place._replace(key=key, expert=expert)
