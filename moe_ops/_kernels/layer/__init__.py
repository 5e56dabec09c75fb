"""The expert layer's fused kernels."""

from . import activation_backward, backward, few_tokens, forward

__all__ = ["activation_backward", "backward", "few_tokens", "forward"]
