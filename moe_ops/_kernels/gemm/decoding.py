"""Decodes tiles of a quantised weight, and multiplies by them. `P` is a `Product`, and `Q` a `Coding`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._formats.encoded import Encoded
from ..._formats.fp8 import WHOLE
from ..._runtime.runner import Runner
from ..._runtime.scoping import constants_key, device_function
from ..common import codes
from ..common.tiles import as_fp32, below, finished
from .loading import Operands, Right, Tile, load_rows, tile_columns
from .ordering import in_order, load_fours, open_fours, raised_in_fp32, rows_by_fours, values_of_fours

# A block's side that no weight exceeds.
_ENDLESS = 2**30
# Where a row's scale waits for the sums, the blocks' scales take a format's exponent, but for so much that waits too.
_LATE = tl.constexpr(8)


class Coding(NamedTuple):
    """How a weight is stored. The strides are constants, which Triton 3.6 could lose in a nested tuple."""

    VALUES: Any
    FACTORS: Any
    EXPONENT: int
    ORIGIN: int
    IN: int
    PER_BYTE: int
    BLOCK_ROWS: int
    BLOCK_COLS: int
    DATA_EXPERT: int
    DATA_ROW: int
    DATA_COL: int
    SCALE_EXPERT: int
    SCALE_ROW: int
    SCALE_COL: int
    FACTOR_EXPERT: int
    FACTOR_ROW: int
    ZERO_EXPERT: int
    ZERO_ROW: int
    ZERO_COL: int

    @property
    def cache_key(self) -> str:
        return constants_key(self)


@triton.jit
def _row_factors(w: Right, expert: tl.tensor, rows: tl.tensor, live: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    pointers = w.row_scales + expert * Q.FACTOR_EXPERT + rows.to(tl.int64) * Q.FACTOR_ROW
    return tl.load(pointers, live, other=0.0).to(tl.float32)


@triton.jit
def raised(values: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    if EXPONENT:
        values *= tl.cast(2.0**EXPONENT, values.dtype)
    return values


@triton.jit
def origins_of(zero_points: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """What `Q.VALUES` makes of weights of 0. bf16 holds the integers up to 256, and so the differences too."""
    return (zero_points.to(tl.float32) + Q.ORIGIN).to(tl.bfloat16)


@triton.jit
def _spread(of_runs: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    runs = tl.broadcast_to(of_runs[:, :, None], (of_runs.shape[0], of_runs.shape[1], COLS // of_runs.shape[1]))
    return tl.reshape(runs, (of_runs.shape[0], COLS))


@triton.jit
def for_product(values: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """A product of two 16-bit floats is exact in fp32, so making it in their own type rounds the same."""
    if values.dtype != DTYPE or factors.dtype != DTYPE:
        values, factors = as_fp32(values), factors.to(tl.float32)
    return values, factors


@triton.jit
def decode_block(
    w: Right,
    expert: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    COLS: tl.constexpr,
    DTYPE: tl.constexpr,
    BY_ROWS: tl.constexpr,
    Q: tl.constexpr,
    fours: tl.tensor = None,
) -> tl.tensor:
    """The `start`-th run of `COLS` weights in the stored `rows`, which lack their rows' scales unless `BY_ROWS`.

    Rows that are not `live` are zeros. Columns past the end hold what the code 0 means. A caller that has
    loaded the run passes it as `fours`.
    """
    data = w.data + expert * Q.DATA_EXPERT
    if fours is not None:
        values = values_of_fours(fours, w.data.dtype.element_ty, Q)
        if w.scales is None or Q.FACTOR_ROW:
            # This always holds, but keeps the loads of the rows' scales and zero points in the loop. Before it they get
            # a layout of their own, from which the decoded tile reaches the product through shared memory.
            live &= start >= 0
    else:
        BYTES: tl.constexpr = COLS // Q.PER_BYTE
        places = (start * BYTES + tl.arange(0, BYTES))[None, :]
        if w.data.dtype.element_ty == tl.int32:
            pointers = data.to(tl.pointer_type(tl.uint8)) + rows.to(tl.int64) * Q.DATA_ROW * 4 + places
        else:
            pointers = data + rows.to(tl.int64) * Q.DATA_ROW + places.to(tl.int64) * Q.DATA_COL
        values = Q.VALUES(tl.load(pointers, live & below(places, Q.IN // Q.PER_BYTE, BYTES), other=0.0))
    if fours is not None and w.row_scales is not None and Q.EXPONENT and values.dtype == tl.bfloat16:
        values = raised_in_fp32(values, Q.EXPONENT)
    elif BY_ROWS or w.row_scales is None:
        values = raised(values, Q.EXPONENT)
    RUN: tl.constexpr = Q.BLOCK_COLS if Q.BLOCK_COLS < COLS else COLS
    COUNT: tl.constexpr = COLS // RUN
    blocks = (start * COUNT // (Q.BLOCK_COLS // RUN) + tl.arange(0, COUNT))[None, :]
    inside = live & below(blocks, (Q.IN + Q.BLOCK_COLS - 1) // Q.BLOCK_COLS, COUNT)
    if w.zero_points is not None:
        zeros = w.zero_points + expert * Q.ZERO_EXPERT + rows.to(tl.int64) * Q.ZERO_ROW
        values -= _spread(origins_of(tl.load(zeros + blocks.to(tl.int64) * Q.ZERO_COL, inside, other=0), Q), COLS)
    elif Q.ORIGIN:
        values -= tl.cast(Q.ORIGIN, values.dtype)
    if w.scales is not None:
        scales = w.scales + expert * Q.SCALE_EXPERT + (rows // Q.BLOCK_ROWS).to(tl.int64) * Q.SCALE_ROW
        factors = Q.FACTORS(tl.load(scales + blocks.to(tl.int64) * Q.SCALE_COL, inside, other=0.0))
        if BY_ROWS and w.row_scales is not None:
            factors = factors.to(tl.float32) * _row_factors(w, expert, rows, live, Q)
        elif w.row_scales is not None and Q.EXPONENT:
            factors = raised(factors.to(tl.float32).to(values.dtype), Q.EXPONENT - _LATE)
        values, factors = for_product(values, factors, DTYPE)
        values = values * _spread(factors, COLS)
    elif fours is not None:
        # Triton would keep a plain broadcast of 16-bit scales in their own layout.
        values = as_fp32(values) * _spread(_row_factors(w, expert, rows, live, Q), COLS)
    elif BY_ROWS:
        values = as_fp32(values) * _row_factors(w, expert, rows, live, Q)
    if values.dtype != DTYPE:
        values = values.to(tl.float32).to(DTYPE)
    return values


@triton.jit
def _dealt(tile: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Reorders the columns so that each thread's part of the operand is runs of `RUN` neighbours in `tile`.

    For a warp's product, Triton deals eight 4-bit weights to each of four threads in turn. A sum may take its terms in
    any order, so if both operands are reordered alike, a thread reads 16 bytes at once, and decodes one scale for them.
    """
    runs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // (4 * P.RUN), 4, P.RUN // 8, 8))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def _dealt_rows(operands: Operands, tile: Tile, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """What `_dealt` would make of `load_rows`."""
    WORDS: tl.constexpr = P.RUN // 8
    strides, places = operands.x.strides, tl.arange(0, P.BK)
    words = places // (4 * P.RUN) * (4 * WORDS) + places // 8 % 4 * WORDS + places // 32 % WORDS
    ks = (k + tl.max_contiguous(tl.multiple_of(8 * words + places % 8, 8), 8))[None, :]
    pointers = operands.left + tile.sources.to(tl.int64)[:, None] * strides[0] + ks.to(tl.int64) * strides[1]
    return tl.load(pointers, tile.live[:, None] & below(ks, P.K, P.BK), other=0.0)


@triton.jit
def multiply_decoding(total: tl.tensor, operands: Operands, tile: Tile, P: tl.constexpr) -> tl.tensor:
    """Adds a tile of `x @ w`. Rows' scales that wait for the sums multiply `total` too."""
    DTYPE: tl.constexpr = operands.x.data.dtype.element_ty
    STEPS: tl.constexpr = (P.K + P.BK - 1) // P.BK
    Q: tl.constexpr = P.CODING
    expert = tl.cast(tile.expert, tl.int64)
    if P.BACK:
        for step in range(STEPS):
            rows = (step * P.BK + tl.arange(0, P.BK))[:, None]
            right = decode_block(operands.w, expert, rows, below(rows, P.K, P.BK), tile.col, P.BN, DTYPE, True, Q)
            left = load_rows(operands, tile, step * P.BK, P)
            total = tl.dot(left, right, total, input_precision=P.PRECISION, out_dtype=P.SUM)
        return total
    else:
        # Only the left operand can stay in the registers in which it is decoded, so this is the transposed product.
        cols, inside = tile_columns(tile, P)
        rows, live = tl.reshape(cols, (P.BN,))[:, None], tl.reshape(inside, (P.BN,))[:, None]
        total = tl.trans(total) if P.BIAS_FIRST else tl.zeros((P.BN, P.BM), P.SUM)
        if P.BY_FOURS:
            source = open_fours(operands.w.data + expert * Q.DATA_EXPERT, rows, P, Q)
        for step in range(STEPS):
            fours = load_fours(source, tile, live, step, P) if P.BY_FOURS else None
            left = decode_block(operands.w, expert, rows, live, step, P.BK, DTYPE, P.AS_DENSE, Q, fours)
            if P.RUN:
                left, right = _dealt(left, P), _dealt_rows(operands, tile, step * P.BK, P)
            elif P.BY_FOURS:
                left, right = in_order(left, P), in_order(rows_by_fours(operands, tile, step * P.BK, P), P)
            else:
                left, right = in_order(left, P), in_order(load_rows(operands, tile, step * P.BK, P), P)
            total = finished(tl.dot(left, tl.trans(right), total, input_precision=P.PRECISION, out_dtype=P.SUM))
        if operands.w.row_scales is not None and not P.AS_DENSE:
            total = raised(total, _LATE if Q.EXPONENT else 0)
            total *= _row_factors(operands.w, expert, rows, live, Q).to(P.SUM)
        return tl.trans(total)


def _scales_of(w: Encoded) -> tuple[Tensor | None, Tensor | None]:
    """Those of the blocks and of the rows. One that is the same all along a row can wait for the sums."""
    return (None, w.scale) if w._block[1] == WHOLE and w._coding.packing == 1 else (w.scale, w.global_scale)


def _needs_copy(run: Runner, data: Tensor) -> bool:
    """Words are read as bytes."""
    return data.element_size() > 1 and not run.known(data.stride(2) == 1)


def _strides(tensor: Tensor | None) -> list[int]:
    """Three of them, with 0 where the tensor broadcasts."""
    pairs = () if tensor is None else zip(tensor.shape, tensor.stride(), strict=True)
    return [*(0 if size == 1 else int(step) for size, step in pairs), 0, 0, 0][:3]


def coding_of(run: Runner, w: Encoded) -> Coding:
    coding, (rows, cols) = w._coding, (_ENDLESS if side == WHOLE else side for side in w._block)
    data = _strides(run.like(w.data.shape, w.data.dtype) if _needs_copy(run, w.data) else w.data)
    scales, factors, zeros = map(_strides, (*_scales_of(w), w.zero_point))
    return Coding(
        VALUES=device_function(coding.tile_values, codes),
        FACTORS=device_function(coding.tile_factors, codes),
        EXPONENT=coding.tile_exponent,
        ORIGIN=coding.tile_origin,
        IN=w._stored_shape[2],
        PER_BYTE=coding.packing // coding.data_dtype.itemsize,
        BLOCK_ROWS=rows,
        BLOCK_COLS=cols,
        DATA_EXPERT=data[0],
        DATA_ROW=data[1],
        DATA_COL=data[2],
        SCALE_EXPERT=scales[0],
        SCALE_ROW=scales[1],
        SCALE_COL=scales[2],
        FACTOR_EXPERT=factors[0],
        FACTOR_ROW=factors[1],
        ZERO_EXPERT=zeros[0],
        ZERO_ROW=zeros[1],
        ZERO_COL=zeros[2],
    )


def encoded_operand(run: Runner, w: Encoded) -> Right:
    scales, row_scales = _scales_of(w)
    data = run.contiguous(w.data) if _needs_copy(run, w.data) else w.data
    return Right(data, None, None, scales, None, row_scales=row_scales, zero_points=w.zero_point)
