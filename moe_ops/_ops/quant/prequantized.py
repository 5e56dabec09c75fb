"""`prequantize`: a weight's fp8 copies, made once for many calls, and the checks that they are still the weight's."""

from typing import Any

import torch
from torch import Tensor

from ..._formats import RECIPES
from ..._formats.encoded import QuantizedWeight
from ..._formats.fp8 import E4M3
from ..._values.operands import Fp8Copies
from ..._values.prequantized import STALE, Prequantized, version_of
from ..common.checks import FLOATS, Checks
from ..common.encodings import check_recipe
from ..common.library import call, composite, ops
from .quantize import quantize_stack

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _sample(w: Tensor) -> Tensor:
    """The bits of a few hundred of each expert's elements."""
    return w.detach()[:, :: max(w.shape[1] // 16, 1), :32].view(_BITS[w.element_size()])


@composite("_prequantize(Tensor w, str recipe) -> (Tensor, Tensor, Tensor, Tensor)")
def _prequantize(w: Tensor, recipe: str) -> tuple[Tensor, ...]:
    check = Checks("prequantize")
    check.tensor("w", w, FLOATS, "E, out, in")
    check.option("recipe", recipe, RECIPES)
    format = RECIPES[recipe]
    data, scale = (each.mT for each in quantize_stack(w.mT, format.weight_block, E4M3, transposed=True))
    if format.transposes:
        return data, scale, call("_transpose", data), scale.mT.clone()
    back, back_scale = quantize_stack(w, format.weight_block, E4M3, transposed=True)
    return data, scale, back.mT, back_scale.mT


def prequantize(w: Tensor | QuantizedWeight, recipe: str) -> Prequantized:
    """The fp8 copies of `w` `[E, out, in]` that `experts(..., fp8=recipe)` makes in each call, to pass in its place.

    Gradients reach `w` itself. The copies take two bytes for each weight, and a call raises once `w` has changed. Of a
    `QuantizedWeight` in block fp8, the one copy is the transpose that backward reads.
    """
    if isinstance(w, QuantizedWeight):
        check = Checks("prequantize")
        check.that(recipe == "block", lambda: f"a QuantizedWeight has a copy only under 'block', got {recipe!r}")
        check.that(not w.transposed, lambda: "pass a QuantizedWeight as it is stored, not its mT")
        check_recipe(check, w.mT, recipe)
        copies = Fp8Copies(None, None, ops._transpose(w.data), w.scale.float().mT.clone())
        return Prequantized(w, recipe, copies, _sample(w.data).clone(), version_of(w))
    if not isinstance(w, Tensor):
        raise TypeError(f"moe_ops.prequantize: w must be a tensor or a QuantizedWeight, got {type(w).__name__}")
    return Prequantized(w, recipe, Fp8Copies(*ops._prequantize(w, recipe)), _sample(w).clone(), version_of(w))


def opened(op: str, name: str, w: Any, fp8: str | None) -> tuple[Any, Fp8Copies]:
    """A weight and its copies, if it has any, once they are known to fit it and the recipe."""
    if not isinstance(w, Prequantized):
        return w, Fp8Copies()
    if w.recipe != fp8:
        raise ValueError(f"moe_ops.{op}: {name} was prequantised for fp8={w.recipe!r}, got fp8={fp8!r}")
    weight, back = w.weight, w.copies.back
    if back.mT.shape != weight.shape or back.device != weight.device:
        raise ValueError(
            f"moe_ops.{op}: {name} has shape {[*weight.shape]} on {weight.device}, but its fp8 copies were made of "
            f"{[*back.mT.shape]} on {back.device}"
        )
    w.check_version(op, name)
    now = _sample(weight if isinstance(weight, Tensor) else weight.data)
    if now.dtype != w.sample.dtype:
        raise RuntimeError(f"moe_ops.{op}: {name} {STALE}")
    # A version stands still under `.data`, FSDP and some optimisers, and compiled code cannot read it.
    torch._assert_async((now == w.sample).all(), f"moe_ops.{op}: {name} {STALE}")
    return weight, w.copies
