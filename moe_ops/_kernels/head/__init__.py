"""A linear head's logits, reduced in the epilogue of their product."""

from . import counted_wgrad, dense, divergence, logit_grad, marks, rows, small_loss

__all__ = ["counted_wgrad", "dense", "divergence", "logit_grad", "marks", "rows", "small_loss"]
