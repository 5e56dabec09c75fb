"""A linear head and its losses."""

from . import divergence, logits, logprobs, loss, summed_loss

__all__ = ["divergence", "logits", "logprobs", "loss", "summed_loss"]
