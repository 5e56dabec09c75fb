"""Modules over the ops, from one grouped product to a whole Mixture-of-Experts layer."""

from ._experts import Experts
from ._grouped_linear import GroupedLinear
from ._loss import LinearCrossEntropyLoss
from ._moe import MoE, MoEOutput
from ._prequantized import prequantized
from ._router import Router, RouterOutput

__all__ = [
    "Experts",
    "GroupedLinear",
    "LinearCrossEntropyLoss",
    "MoE",
    "MoEOutput",
    "Router",
    "RouterOutput",
    "prequantized",
]
