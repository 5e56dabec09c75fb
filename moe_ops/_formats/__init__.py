"""How a stack of weights is stored: one class for each format. Nothing here imports Triton."""

from .dense import DENSE, Format
from .fp8 import Fp8
from .fp8_block import Fp8Block
from .fp8_row import Fp8Row
from .fp8_tensor import Fp8Tensor

# What `fp8=` accepts.
RECIPES: dict[str, Fp8] = {each.name: each for each in (Fp8Tensor(), Fp8Row(), Fp8Block())}
FP8_OPTIONS = (None, *RECIPES)


def format_summed_by(summing: str) -> Fp8:
    """The format that a scaled product's `summing` stands for. Tensor scales are row scales that broadcast."""
    return RECIPES["block" if summing == Fp8Block.summing else "row"]


__all__ = ["DENSE", "FP8_OPTIONS", "RECIPES", "Format", "Fp8", "format_summed_by"]
