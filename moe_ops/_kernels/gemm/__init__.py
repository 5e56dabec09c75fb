"""The grouped products and their one main loop."""

from . import adapted, group_sum, grouped_mm, wgrad

__all__ = ["adapted", "group_sum", "grouped_mm", "wgrad"]
