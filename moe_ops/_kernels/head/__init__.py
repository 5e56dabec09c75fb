"""A linear head's logits, reduced in the epilogue of their product."""

from . import dense, divergence, logit_grad, marks, rows, small_loss

__all__ = ["dense", "divergence", "logit_grad", "marks", "rows", "small_loss"]
