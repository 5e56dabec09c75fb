"""Quantisation to fp8, and products of fp8 operands."""

from . import fp8, quantize, scaled_mm

__all__ = ["fp8", "quantize", "scaled_mm"]
