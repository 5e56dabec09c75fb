"""The parts of expert and vocabulary parallelism that are ops."""

from . import dispatch, sharded_loss

__all__ = ["dispatch", "sharded_loss"]
