"""The `torch.ops.moe` operators. Each file holds an op's schema, checks, fake and backward."""

from . import experts, fp8, grouped_mm, loss, permute, quantize, route

__all__ = ["experts", "fp8", "grouped_mm", "loss", "permute", "quantize", "route"]
