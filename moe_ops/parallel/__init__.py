"""Experts and vocabularies that are sharded over ranks, on `torch.distributed`. `W` is the number of ranks."""

from ._all_to_all import AllToAll
from ._exchange import Exchange
from ._experts import experts
from ._fsdp import fully_shard
from ._loss import linear_cross_entropy
from ._style import ExpertParallel
from ._symmetric import Symmetric

__all__ = ["AllToAll", "Exchange", "ExpertParallel", "Symmetric", "experts", "fully_shard", "linear_cross_entropy"]
