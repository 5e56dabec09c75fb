"""`quantize`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._plain import fp8 as plain
from .._plain.activations import ACTIVATIONS
from .checks import FLOATS, Checks
from .dtypes import is_transposed
from .library import FP8_DTYPES, composite, inner, ops, pin


@inner(
    "_quantize(Tensor x, int[] block, ScalarType dtype, bool transposed, Tensor? offsets, str? activation, float alpha,"
    " float limit) -> (Tensor, Tensor)",
    plain=plain.quantize,
    program="quant.quantize.quantize",
)
def _quantize(
    x: Tensor,
    block: list[int],
    dtype: torch.dtype,
    transposed: bool,
    offsets: Tensor | None,
    activation: str | None,
    alpha: float,
    limit: float,
) -> tuple[Tensor, Tensor]:
    """Quantises a stack of matrices, or the activation of one. Rows past `offsets[-1]` read as zeros.

    `transposed` transposes the data, but not the scales.
    """
    pin(x.shape[2], *(() if offsets is None else offsets.shape))
    count, rows, cols = x.shape
    cols //= 1 if activation is None else ACTIVATIONS[activation].inputs
    down, across = (
        1 if each == -1 else (size + (each - 1)) // each for each, size in zip(block, (rows, cols), strict=True)
    )
    q = x.new_empty((count, cols, rows) if transposed else (count, rows, cols), dtype=dtype)
    return q, x.new_empty(count, down, across, dtype=torch.float32)


def quantize_stack(x: Tensor, block: Sequence[int], dtype: torch.dtype, *, transposed: bool) -> tuple[Tensor, Tensor]:
    """Quantises `[B, M, N]`, reading along the dense dimension. `transposed` makes the result's `M` the dense one."""
    x = x.detach()
    if is_transposed(x):
        q, scale = ops._quantize(x.mT, [block[1], block[0]], dtype, not transposed, None, None, 0.0, 0.0)
        scale = scale.mT
    else:
        q, scale = ops._quantize(x, list(block), dtype, transposed, None, None, 0.0, 0.0)
    return q.mT if transposed else q, scale


def quantize_rows(
    x: Tensor,
    block: Sequence[int],
    dtype: torch.dtype,
    offsets: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 0.0,
    limit: float = 0.0,
) -> tuple[Tensor, Tensor]:
    q, scale = ops._quantize(x.detach().unsqueeze(0), list(block), dtype, False, offsets, activation, alpha, limit)
    return q.squeeze(0), scale.squeeze(0)


@composite(
    "_activate_quantize(Tensor hidden, str activation, float alpha, float limit, int[] block, ScalarType dtype)"
    " -> (Tensor, Tensor)"
)
def _activate_quantize(
    hidden: Tensor, activation: str, alpha: float, limit: float, block: list[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return quantize_rows(hidden, block, dtype, None, activation, alpha, limit)


# A schema cannot name an fp8 dtype as a default, so None stands for e4m3.
@composite("quantize(Tensor x, int[] block, ScalarType? dtype=None) -> (Tensor, Tensor)")
def quantize(x: Tensor, block: list[int], dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    dtype = dtype or torch.float8_e4m3fn
    check = Checks("quantize")
    check.tensor("x", x, FLOATS)
    check.at_least("the rank of x", x.ndim, 2)
    check.that(
        len(block) == 2 and all(size == -1 or 0 < size <= 2**30 for size in block),
        lambda: f"block must be two sizes, each positive or -1 for a whole dimension, got {tuple(block)}",
    )
    check.option("dtype", dtype, FP8_DTYPES)
    check.row_limit("each of the last two sizes of x", torch.sym_max(x.shape[-2], x.shape[-1]))
    stack = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    q, scale = quantize_stack(stack, block, dtype, transposed=is_transposed(x))
    return q.view(x.shape), scale.contiguous().view(*x.shape[:-2], *scale.shape[1:])
