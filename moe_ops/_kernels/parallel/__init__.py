"""Moving rows between ranks."""

from . import dequantize, symmetric

__all__ = ["dequantize", "symmetric"]
