"""The `torch.ops.moe` operators. Each file holds an op's schema, checks, fake and backward."""

from . import experts, grouped_mm, loss, permute, route

__all__ = ["experts", "grouped_mm", "loss", "permute", "route"]
