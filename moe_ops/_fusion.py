"""Decisions and layouts on which the ops, the kernels and the plain path must agree."""

# The side of a scale block under the block recipe.
FP8_BLOCK = 128


def column_tiles(num_rows: int, num_experts: int) -> int:
    """Enough tiles of `FP8_BLOCK` rows for any groups, when each is padded to whole tiles."""
    return num_rows // FP8_BLOCK + num_experts


def gathers_in_loads(columns: int) -> bool:
    """Whether products that make `columns` columns in all from each token should gather it in their loads.

    Gathering slows every column tile, while permuting first costs one copy however many there are.
    """
    return columns <= 1536
