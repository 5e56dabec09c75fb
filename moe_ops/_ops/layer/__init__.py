"""The expert layer."""

from . import backward, experts, forward, grouped_mlp

__all__ = ["backward", "experts", "forward", "grouped_mlp"]
