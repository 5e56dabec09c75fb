"""A weight together with its fp8 copies."""

from typing import Any

import torch
from torch import Tensor

from .._formats.encoded import QuantizedWeight
from .operands import Fp8Copies

STALE = "has changed since prequantize made its fp8 copies; make them again after each optimiser step"


def version_of(w: Any) -> int | None:
    tensor = w.data if isinstance(w, QuantizedWeight) else w
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


class Prequantized:
    """What `prequantize` returns: `weight`, which receives the gradient, and its fp8 copies under `recipe`."""

    def __init__(self, weight: Any, recipe: str, copies: Fp8Copies, sample: Tensor, version: int | None) -> None:
        self.weight, self.recipe, self.copies, self.sample, self.version = weight, recipe, copies, sample, version

    def __repr__(self) -> str:
        return f"Prequantized({self.recipe!r}, shape={[*self.shape]}, device={str(self.weight.device)!r})"

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    def check_version(self, op: str, name: str) -> None:
        now = version_of(self.weight)
        if now is not None and self.version not in (None, now):
            raise RuntimeError(f"moe_ops.{op}: {name} {STALE}")


def unwrapped(w: Any) -> Any:
    return w.weight if isinstance(w, Prequantized) else w
