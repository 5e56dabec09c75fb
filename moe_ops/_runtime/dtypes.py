"""Decisions and layouts on which the ops, the kernels and the plain path must agree."""

import torch

# The side of a scale block under the block recipe.
FP8_BLOCK = 128


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def column_tiles(num_rows: int, num_experts: int) -> int:
    """Enough tiles of `FP8_BLOCK` rows for any groups, when each is padded to whole tiles."""
    return num_rows // FP8_BLOCK + num_experts


def gathers_in_loads(product_columns: int = 0, wgrad_columns: int = 0) -> bool:
    """Whether the products that read each token, making so many columns from it, should gather it in their loads.

    Permuting first costs one copy. Gathering slows every column tile, and those of a weight gradient the most.
    """
    return product_columns + 3 * wgrad_columns <= 2048
