"""The expert layer's fused kernels."""

from . import activation_backward, backward, few_tokens, forward, low_rank, norm, rotary

__all__ = ["activation_backward", "backward", "few_tokens", "forward", "low_rank", "norm", "rotary"]
