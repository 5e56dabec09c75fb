"""Quantisation, and the products of quantised operands."""

from . import by_columns, fp8_wgrad, quantize

__all__ = ["by_columns", "fp8_wgrad", "quantize"]
