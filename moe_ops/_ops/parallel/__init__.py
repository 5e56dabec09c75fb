"""The parts of expert and vocabulary parallelism that are ops."""

from . import dispatch, fp8, sharded_loss, symmetric

__all__ = ["dispatch", "fp8", "sharded_loss", "symmetric"]
