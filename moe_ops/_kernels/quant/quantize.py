"""Quantisation to fp8, optionally of an activation computed on the way."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats.fp8 import WHOLE, count_blocks
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.activations import Activation
from ..common.activation import Clamp, activate, activation_arguments, load_gate_and_up
from ..common.fp8 import narrow


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """A NaN takes no part in a scale. It stays a NaN in the data."""
    return tl.where(values == values, tl.abs(values), 0.0)


@triton.jit
def raise_peak(peaks: tl.tensor, peak: tl.tensor, mask: tl.tensor) -> None:
    """Non-negative floats order as their bits do, and an integer maximum does not depend on who comes first."""
    tl.atomic_max(peaks, peak.to(tl.int32, bitcast=True), mask, sem="relaxed")


@triton.jit
def scale_for(peak: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Finite, and with a finite reciprocal, for any peak from 0 to infinity."""
    return tl.where(peak == 0, 1.0, tl.maximum(tl.minimum(peak, 3e38) * (1 / LARGEST), 2e-38))


@triton.jit
def to_fp8(values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The conversion saturates."""
    return narrow(values * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale), DTYPE)


@triton.jit
def _load_values(
    x: tl.tensor, strides: tl.tuple, place: tl.tuple, clamp: Clamp, N: tl.constexpr, BN: tl.constexpr, A: tl.constexpr
) -> tl.tensor:
    """A tile in fp32, with zeros outside the matrix: every activation maps zeros to zero."""
    rows, live, col = place
    if A is None:
        cols = (col + tl.arange(0, BN))[None, :]
        pointers = x + rows * strides[1] + cols.to(tl.int64) * strides[2]
        return tl.load(pointers, live & (cols < N), other=0.0).to(tl.float32)
    else:
        gate, up = load_gate_and_up(x, (rows, live), col, N, BN, A)
        return activate(gate.to(tl.float32), up.to(tl.float32), clamp, A)[0]


@triton.jit(do_not_specialize=["num_rows", "block_rows", "scale_rows"])
def quantize_kernel(
    x: tl.tensor,
    offsets: tl.tensor,
    row_of_slot: tl.tensor,
    peaks: tl.tensor,
    q: tl.tensor,
    scales: tl.tensor,
    num_rows: tl.tensor,
    block_rows: tl.tensor,
    scale_rows: tl.tensor,
    strides: tl.tuple,
    q_strides: tl.tuple,
    clamp: Clamp,
    N: tl.constexpr,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    LARGEST: tl.constexpr,
    A: tl.constexpr,
    SHARED_ROWS: tl.constexpr,
    SHARED_COLS: tl.constexpr,
    SPAN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A CTA covers `BM` rows and `SPAN` columns. `SHARED_*` say along which of these it lies in one scale block.

    If it holds whole blocks it finds their peaks itself, and its second read comes from the cache. Otherwise there
    are two launches: one without `q` raises `peaks`, and one with `q` reads them.
    """
    SPANS: tl.constexpr = (N + SPAN - 1) // SPAN
    SCALE_COLS: tl.constexpr = (N + BLOCK_COLS - 1) // BLOCK_COLS
    row_tiles = tl.cdiv(num_rows, BM)
    matrix = (tl.program_id(0) // SPANS // row_tiles).to(tl.int64)
    first = (tl.program_id(0) // SPANS % row_tiles).to(tl.int32) * BM
    start = tl.program_id(0) % SPANS * SPAN
    rows = (first + tl.arange(0, BM))[:, None].to(tl.int64)
    live = rows < (num_rows if offsets is None else tl.minimum(tl.load(offsets + E - 1), num_rows))
    if row_of_slot is not None:
        routed = tl.zeros((BM, 1), tl.int1)
        for choice in range(TOP_K):
            routed |= tl.load(row_of_slot + rows * TOP_K + choice, live, other=-1) >= 0
        live = routed
    source = x + matrix * strides[0]

    key_rows = first + tl.arange(0, 1 if SHARED_ROWS else BM)[:, None]
    key_cols = start + tl.arange(0, 1 if SHARED_COLS else BN)[None, :]
    keys = (matrix * scale_rows + key_rows // block_rows) * SCALE_COLS + key_cols // BLOCK_COLS
    keyed = (key_rows < num_rows) & (key_cols < N)
    if SPAN <= BN:
        values = _load_values(source, strides, (rows, live, start), clamp, N, BN, A)

    if peaks is not None and q is not None:
        peak = tl.load(peaks + keys, keyed, other=0).to(tl.float32, bitcast=True)
    else:
        if SPAN <= BN:
            peak = magnitudes(values)
        else:
            peak = tl.zeros((BM, BN), tl.float32)
            for step in range(0, SPAN, BN):
                part = _load_values(source, strides, (rows, live, start + step), clamp, N, BN, A)
                peak = tl.maximum(peak, magnitudes(part))
        if SHARED_COLS:
            peak = tl.max(peak, 1, keep_dims=True)
        if SHARED_ROWS:
            peak = tl.max(peak, 0, keep_dims=True)

    if q is None:
        raise_peak(peaks + keys, peak, keyed)
    else:
        # The stride of a transposed result is its row count, with the divisibility that wide stores need.
        q_rows = q_strides[2] if TRANSPOSED else num_rows
        scale = scale_for(peak, LARGEST)
        tl.store(scales + keys, scale, keyed & (key_rows % block_rows == 0) & (key_cols % BLOCK_COLS == 0))
        for step in range(0, SPAN, BN):
            if SPAN > BN:
                part = _load_values(source, strides, (rows, live, start + step), clamp, N, BN, A)
            else:
                part = values
            cols = (start + step + tl.arange(0, BN))[None, :]
            pointers = q + matrix * q_strides[0] + rows * q_strides[1] + cols.to(tl.int64) * q_strides[2]
            tl.store(pointers, to_fp8(part, scale, q.dtype.element_ty), (rows < q_rows) & (cols < N))


def _side(block: int | None, size: int, longest: int) -> tuple[int, bool]:
    """A tile's length along one dimension, and whether the tile lies in one block. `None` is the whole dimension."""
    if block is None:
        return block_for(size, longest), True
    divisor = block & -block
    return (min(divisor, longest), True) if divisor >= 16 else (block_for(size, min(longest, 64)), False)


def _tiles(block_rows: int | None, block_cols: int | None, width: int, transposed: bool) -> tuple[dict[str, Any], bool]:
    """The kernel's tile constants, and whether a CTA holds whole blocks."""
    if block_rows == 1 and not transposed:
        cols, shared_cols = _side(block_cols, width, 512 if width % 2048 else 2048)
        rows, shared_rows = (2048 if block_cols is None else 8192) // cols, False
    else:
        cols, shared_cols = _side(block_cols, width, 128)
        rows, shared_rows = _side(block_rows, 128, 128 if transposed or block_rows else 32)
    whole = (block_rows == 1 or block_rows == rows) and (shared_cols or block_cols == 1)
    span = (block_cols or width) if whole and shared_cols else cols
    return dict(BM=min(rows, 256), BN=cols, SPAN=span, SHARED_ROWS=shared_rows, SHARED_COLS=shared_cols), whole


def _arguments(x: Tensor, block: Sequence[int], width: int) -> dict[str, Any]:
    """Those of a launch that reads all of `x`, and has nowhere to write."""
    absent = dict.fromkeys(("offsets", "row_of_slot", "peaks", "q", "scales", "q_strides", "clamp", "A"))
    return dict(
        absent,
        x=x,
        num_rows=x.shape[-2],
        block_rows=1 << 30 if block[0] == WHOLE else block[0],
        scale_rows=count_blocks(block, x.shape[-2], width)[0],
        strides=(0, *x.stride())[-3:],
        N=width,
        E=0,
        TOP_K=0,
        BLOCK_COLS=width if block[1] == WHOLE else block[1],
        TRANSPOSED=False,
        LARGEST=0.0,
    )


def _launch(run: Runner, arguments: dict[str, Any], tiles: dict[str, Any], updated: str) -> None:
    x = arguments["x"]
    ctas = math.prod(x.shape[:-2]) * cdiv(x.shape[-2], tiles["BM"]) * cdiv(arguments["N"], tiles["SPAN"])
    warps = min(max(tiles["BM"] * tiles["BN"] // 1024, 4), 8 if arguments["TRANSPOSED"] else 16)
    run.launch(quantize_kernel, arguments, [Config(ctas, tiles, warps=warps)], updates=(updated,))


def _under_one_scale(width: int) -> dict[str, Any]:
    """The tiles that find its peak. Atomics on one address queue up, so each CTA covers several."""
    return dict(BM=32, BN=128, SPAN=min(cdiv(width, 128), 32) * 128, SHARED_ROWS=True, SHARED_COLS=True)


def find_peaks(run: Runner, x: Tensor) -> Tensor:
    """The bits of each matrix's largest magnitude in fp32."""
    peaks = run.zeros((x.shape[0], 1, 1), torch.int32)
    if not run.is_empty(x):
        x = x.mT if run.known(x.stride(1) == 1) else x
        arguments = dict(_arguments(x, (WHOLE, WHOLE), x.shape[2]), peaks=peaks)
        _launch(run, arguments, _under_one_scale(x.shape[2]), "peaks")
    return peaks


def quantize(
    run: Runner,
    x: Tensor,
    block: Sequence[int],
    dtype: torch.dtype,
    transposed: bool,
    offsets: Tensor | None,
    curve: Activation | None = None,
    row_of_slot: Tensor | None = None,
    peaks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Of a matrix or a stack. Rows past `offsets[-1]` read as zeros, as do tokens without a row in `row_of_slot`.

    `peaks` from `find_peaks` spare a pass.
    """
    *stack, num_rows, width = x.shape
    if curve is not None:
        x, width = run.contiguous(x), width // curve.inputs
    block_rows, block_cols = (None if size == WHOLE else size for size in block)
    scale_shape = (*stack, *count_blocks(block, num_rows, width))
    q = run.empty((*stack, width, num_rows) if transposed else (*stack, num_rows, width), dtype)
    if run.is_empty(q):
        return q, run.full(scale_shape, 1.0, torch.float32)
    tiles, whole = _tiles(block_rows, block_cols, width, transposed)
    # A row count that is 0 only at run time starts no CTA, and must still leave a finite scale.
    may_vanish = block_rows is None and not run.known(num_rows > 0)
    scales = run.full(scale_shape, 1.0, torch.float32) if may_vanish else run.empty(scale_shape, torch.float32)
    q_strides = (0, *q.stride())[-3:]
    formula, clamp = (None, None) if curve is None else activation_arguments(run, curve, torch.float32)
    arguments = dict(
        _arguments(x, block, width),
        offsets=run.dense(offsets),
        row_of_slot=run.dense(row_of_slot),
        peaks=run.dense(peaks),
        q_strides=(q_strides[0], q_strides[2], q_strides[1]) if transposed else q_strides,
        E=0 if offsets is None else offsets.shape[0],
        TOP_K=0 if row_of_slot is None else row_of_slot.shape[1],
        TRANSPOSED=transposed,
        LARGEST=torch.finfo(dtype).max,
        A=formula,
        clamp=clamp,
    )
    if not whole and peaks is None:
        arguments["peaks"] = run.zeros(scale_shape, torch.int32)
        _launch(run, arguments, _under_one_scale(width) if max(block) == WHOLE else tiles, "peaks")
    _launch(run, dict(arguments, q=q, scales=scales), tiles, "scales")
    return q, scales


@triton.jit
def transpose_kernel(
    x: tl.tensor, out: tl.tensor, M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> None:
    ROW_TILES: tl.constexpr = (M + BM - 1) // BM
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    base = (tl.program_id(0) // (ROW_TILES * COL_TILES)).to(tl.int64) * (M * N)
    rows = (tl.program_id(0) // COL_TILES % ROW_TILES * BM + tl.arange(0, BM))[:, None].to(tl.int64)
    cols = (tl.program_id(0) % COL_TILES * BN + tl.arange(0, BN))[None, :].to(tl.int64)
    mask = (rows < M) & (cols < N)
    tl.store(out + base + cols * M + rows, tl.load(x + base + rows * N + cols, mask), mask)


def transpose(run: Runner, x: Tensor) -> Tensor:
    count, rows, cols = x.shape
    out = run.empty((count, cols, rows), x.dtype)
    if not run.is_empty(out):
        config = Config(count * cdiv(rows, 128) * cdiv(cols, 128), dict(BM=128, BN=128))
        run.launch(transpose_kernel, dict(x=run.contiguous(x), out=out, M=rows, N=cols), [config])
    return out
