"""Experts and vocabularies that are sharded over ranks, on `torch.distributed`. `W` is the number of ranks."""

from ._experts import experts
from ._loss import linear_cross_entropy
from ._style import ExpertParallel

__all__ = ["ExpertParallel", "experts", "linear_cross_entropy"]
