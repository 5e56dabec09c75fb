"""`quantize`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _kernels
from ..._formats.fp8 import count_blocks
from ..._plain import fp8 as plain
from ..._runtime.dtypes import FP8_DTYPES
from ..._values.activations import Activation, activation_of
from ..common.checks import FLOATS, Checks
from ..common.dtypes import is_transposed
from ..common.library import call, composite, inner, pin


def _curve(activation: str | None, alpha: float, limit: float, clamp: Tensor | None = None) -> Activation | None:
    return None if activation is None else activation_of(activation, alpha, limit, clamp)


@inner(
    "_quantize(Tensor x, int[] block, ScalarType dtype, bool transposed, Tensor? offsets, str? activation, float alpha,"
    " float limit, Tensor? clamp=None) -> (Tensor, Tensor)",
    plain=plain.quantize,
    program=lambda: _kernels.quant.quantize.quantize,
    varying=dict(x=1, alpha=0, limit=0),
    bundles={"curve": _curve},
)
def _quantize(
    x: Tensor, block: list[int], dtype: torch.dtype, transposed: bool, offsets: Tensor | None, curve: Activation | None
) -> tuple[Tensor, Tensor]:
    """Quantises a stack of matrices, or the activation of one. Rows past `offsets[-1]` read as zeros.

    `transposed` transposes the data, but not the scales.
    """
    pin(x.shape[2], *(() if offsets is None else offsets.shape))
    count, rows, cols = x.shape
    cols //= 1 if curve is None else curve.inputs
    q = x.new_empty((count, cols, rows) if transposed else (count, rows, cols), dtype=dtype)
    return q, x.new_empty(count, *count_blocks(block, rows, cols), dtype=torch.float32)


@inner("_peaks(Tensor x) -> Tensor", plain=plain.find_peaks, program=lambda: _kernels.quant.quantize.find_peaks)
def _peaks(x: Tensor) -> Tensor:
    """The bits of each matrix's largest magnitude in fp32, in which a NaN has no part."""
    pin(*x.shape)
    return x.new_empty(x.shape[0], 1, 1, dtype=torch.int32)


def quantize_stack(x: Tensor, block: Sequence[int], dtype: torch.dtype, *, transposed: bool) -> tuple[Tensor, Tensor]:
    """Quantises `[B, M, N]`, reading along the dense dimension. `transposed` makes the result's `M` the dense one."""
    x = x.detach()
    if is_transposed(x):
        q, scale = call("_quantize", x.mT, [block[1], block[0]], dtype, not transposed, None, None, 0.0, 0.0)
        scale = scale.mT
    else:
        q, scale = call("_quantize", x, list(block), dtype, transposed, None, None, 0.0, 0.0)
    return q.mT if transposed else q, scale


def quantize_rows(
    x: Tensor,
    block: Sequence[int],
    dtype: torch.dtype,
    offsets: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 0.0,
    limit: float = 0.0,
    clamp: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    # Batched gradients cannot be detached, and need not be.
    stack = (x.detach() if x.requires_grad else x).unsqueeze(0)
    q, scale = call("_quantize", stack, list(block), dtype, False, offsets, activation, alpha, limit, clamp)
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
