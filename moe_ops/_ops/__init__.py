"""The `torch.ops.moe` operators. Each file holds an op's schema, checks, fake and backward.

Importing this defines every one, so that any exported program can load.
"""

from . import (
    dispatch,
    experts,
    external,
    fp8,
    grouped_mlp,
    grouped_mm,
    loss,
    permute,
    quantize,
    quantized_experts,
    route,
    scaled_mm,
    sharded_loss,
)

__all__ = [
    "dispatch",
    "experts",
    "external",
    "fp8",
    "grouped_mlp",
    "grouped_mm",
    "loss",
    "permute",
    "quantize",
    "quantized_experts",
    "route",
    "scaled_mm",
    "sharded_loss",
]
