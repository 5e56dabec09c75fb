"""The grouped products."""

from . import adapted, grouped_mm, quantized

__all__ = ["adapted", "grouped_mm", "quantized"]
