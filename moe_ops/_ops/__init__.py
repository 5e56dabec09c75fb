"""The `torch.ops.moe` operators, in the same families as their kernels.

Each file holds an op's schema, checks, fake and backward. Importing this defines every one, so that any exported
program can load.
"""

from . import common, gemm, head, layer, parallel, quant, routing

__all__ = ["common", "gemm", "head", "layer", "parallel", "quant", "routing"]
