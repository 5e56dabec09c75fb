"""The grouped products and their one main loop."""

from . import group_sum, grouped_mm, wgrad

__all__ = ["group_sum", "grouped_mm", "wgrad"]
