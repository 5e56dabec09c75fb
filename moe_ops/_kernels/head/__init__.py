"""A linear head's logits, reduced in the epilogue of their product."""

from . import logit_grad, logits

__all__ = ["logit_grad", "logits"]
