"""Epilogues that also write their result in fp8, with a scale for each 128 columns of a row, for the next product.

A tile must hold whole blocks, as those of the warp-specialised kernels do.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._formats.fp8 import E4M3, FP8_BLOCK
from ..._runtime.runner import Runner, cdiv
from ..._values.operands import Rows
from ..common.epilogue import Derivatives, Epilogue, activation_gradient, weighted_activation
from ..common.tiles import Patch, store_patch
from .quantize import scale_for


class Quantized(NamedTuple):
    """Where the result goes, and the activation's own numbers."""

    data: Any
    scales: Any
    alpha: Any
    limit: Any


@triton.jit
def _reciprocals(sizes: tl.tensor, patch: Patch, scales: tl.tensor, SPAN: tl.constexpr, A: tl.constexpr) -> tl.tensor:
    """Stores the scale of each `SPAN` columns of a tile of magnitudes, and returns what its elements are multiplied by.

    Gluon cannot reshape a tile and keep its layout, so masks pick the blocks. The compiler resolves most of them.
    """
    BLOCKS: tl.constexpr = sizes.shape[1] // SPAN
    factors = sizes
    for block in tl.static_range(BLOCKS):
        own = (patch.cols & (sizes.shape[1] - SPAN)) == block * SPAN
        # A GPU's maximum passes over a NaN, which so takes no part in the scale.
        scale = scale_for(tl.maximum(tl.max(tl.where(own, sizes, 0.0), 1), 0.0), 448.0)[:, None]
        leads = patch.live & ((patch.cols & (sizes.shape[1] - 1)) == block * SPAN) & (patch.cols < A.WIDTH)
        tl.store(scales + (patch.cols >> (7 if SPAN == 128 else 6)), scale, leads)
        factors = tl.where(own, 1 / scale, factors)
    return factors


@triton.jit
def _store(
    out: Quantized, tile: tl.tensor, patch: Patch, COL: tl.constexpr, STRIDE: tl.constexpr, A: tl.constexpr
) -> None:
    """Into the `A.WIDTH` columns from `COL` on."""
    scales = out.scales + patch.rows * ((STRIDE + 127) // 128) + COL // 128
    store_patch(out.data + COL, tile * _reciprocals(tl.abs(tile), patch, scales, 128, A), patch, STRIDE, A.WIDTH, "")


@triton.jit
def _store_pairs(out: Quantized, even: tl.tensor, odd: tl.tensor, patch: Patch, A: tl.constexpr) -> None:
    """Two tiles, interleaved."""
    scales = out.scales + patch.rows * ((A.WIDTH + 63) // 64)
    factors = _reciprocals(tl.maximum(tl.abs(even), tl.abs(odd)), patch, scales, 64, A)
    PAIR: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
    pairs = tl.inline_asm_elementwise(PAIR, "=h,f,f", [even * factors, odd * factors], tl.int16, True, 1)
    store_patch(out.data.to(tl.pointer_type(tl.int16)), pairs, patch, A.WIDTH, A.WIDTH, "")


@triton.jit
def _quantized_activation(
    gate: tl.tensor, up: tl.tensor, weight: tl.tensor, patch: Patch, extras: Quantized, A: tl.constexpr
) -> tl.tensor:
    value = weighted_activation(gate, up, weight, patch, None if extras.alpha is None else extras, A)
    _store(extras, value, patch, 0, A.WIDTH, A)
    return value


@triton.jit
def _quantized_gradient(
    upstream: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    weight: tl.tensor,
    patch: Patch,
    extras: Quantized,
    A: tl.constexpr,
) -> Derivatives:
    found = activation_gradient(upstream, gate, up, weight, patch, None if extras.alpha is None else extras, A)
    if A.layout == "interleaved":
        _store_pairs(extras, found.of_gate, found.of_up, patch, A)
    elif A.layout == "halves":
        _store(extras, found.of_gate, patch, 0, 2 * A.WIDTH, A)
        _store(extras, found.of_up, patch, A.WIDTH, 2 * A.WIDTH, A)
    else:
        _store(extras, found.of_gate, patch, 0, A.WIDTH, A)
    return found


def quantizing(run: Runner, epilogue: Epilogue, num_rows: int, width: int) -> tuple[Epilogue, Rows]:
    """`activating` or `differentiating` for an activation of `width` columns, and the fp8 rows that it then writes."""
    is_forward = epilogue.formula.APPLY is weighted_activation
    cols = width if is_forward else width * epilogue.inputs
    rows = Rows(run.empty((num_rows, cols), E4M3), scales=run.empty((num_rows, cdiv(cols, FP8_BLOCK)), torch.float32))
    formula = epilogue.formula._replace(APPLY=_quantized_activation if is_forward else _quantized_gradient, WIDTH=width)
    extras = Quantized(rows.data, rows.scales, *(epilogue.extras or (None, None)))
    return epilogue._replace(formula=formula, extras=extras), rows
