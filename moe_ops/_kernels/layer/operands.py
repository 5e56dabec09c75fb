"""What the layer's forward and backward passes both do to their rows before a product."""

from torch import Tensor

from ..._formats import RECIPES
from ..._formats.fp8 import FP8_BLOCK, WHOLE, Fp8
from ..._runtime.runner import Runner
from ..._values.operands import Maps, Rows, Weight
from ..common.tiles import Slots
from ..problem import Problem
from ..routing.permute import permute
from ..select import select


def permuted(run: Runner, tokens: Rows, weight: Weight | None, maps: Maps) -> Rows:
    """A copy in expert order. `weight` is the one for which the tokens may have been quantised."""
    data, scales = permute(run, tokens.data, maps.row_of_slot, maps.slot_of_row), tokens.scales
    if scales is not None and weight and isinstance(weight.format, Fp8) and weight.format.rows_block[0] != WHOLE:
        scales = permute(run, scales, maps.row_of_slot, maps.slot_of_row)
    return Rows(data, scales=scales, unquantized=tokens.unquantized)


def weights_of(run: Runner, probs: Tensor | None, maps: Maps) -> Slots:
    return Slots(None, None) if probs is None else Slots(run.contiguous(probs), run.contiguous(maps.slot_of_row))


def quantizes_in_epilogue(run: Runner, problem: Problem, width: int, reader: Weight) -> bool:
    """Whether the tiles of `problem` hold whole scale blocks of what `reader` multiplies next."""
    if reader.recipe is not RECIPES["block"] or (problem.layout == "halves" and width % FP8_BLOCK):
        return False
    return not problem.invariant and select(problem, run.card).warp_specialized
