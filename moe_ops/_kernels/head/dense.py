"""Row scaling, and a deep product whose row count lies on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.operands import Rows, Weight
from ..common.tiles import banded, quarters, store_tile
from ..gemm.loading import Left, Operands, Right, load_rows, load_weights, open_rows, open_weights
from ..gemm.product import Multiplication
from ..select import choose
from .operands import counted_rows, dense_tile, k_splits, times


@triton.jit(do_not_specialize=["num_rows"])
def scale_rows_kernel(
    matrix: tl.tensor,
    factors: tl.tensor,
    gain: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    strides: tl.tuple,
    factor_stride: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM))[:, None]
    sources = rows
    if order is not None:
        sources = tl.load(order + rows, rows < num_rows, other=0)
    if factors is not None:
        factor = times(tl.load(factors + sources * factor_stride, rows < num_rows), gain)
    elif gain is not None:
        factor = tl.load(gain)
    else:
        factor = tl.full((), 1, matrix.dtype.element_ty)
    for col in range(0, N, BN):
        cols = (col + tl.arange(0, BN))[None, :]
        mask = (rows < num_rows) & (cols < N)
        values = tl.load(matrix + sources * strides[0] + cols.to(tl.int64) * strides[1], mask)
        store_tile(out, rows, cols, values.to(factor.dtype) * factor, mask, N)


def scale_rows(
    run: Runner,
    matrix: Tensor,
    factors: Tensor | None,
    dtype: torch.dtype,
    gain: Tensor | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """With `order`, a permutation in int64, the scaled rows come in that order."""
    num_rows, width = matrix.shape
    out = run.empty((num_rows, width), dtype)
    if not run.is_empty(out):
        arguments = dict(
            matrix=matrix,
            factors=factors,
            gain=gain,
            order=order,
            out=out,
            num_rows=num_rows,
            strides=matrix.stride(),
            factor_stride=0 if factors is None else factors.stride(0),
            N=width,
        )
        cols = block_for(width, 256)
        config = Config(cdiv(num_rows, 2048 // cols), dict(BM=2048 // cols, BN=cols))
        run.launch(scale_rows_kernel, arguments, [config], result="out")
    return out


@triton.jit(do_not_specialize=["x_rows"])
def split_product_kernel(
    x: Left, w: Right, count: tl.tensor, parts: tl.tensor, x_rows: tl.tensor, ROOM: tl.constexpr, P: tl.constexpr
) -> None:
    """`parts` receives one matrix of whole row tiles for each split. It has room for at least `ROOM` row tiles."""
    COL_TILES: tl.constexpr = (P.N + P.BN - 1) // P.BN
    STEPS: tl.constexpr = (P.K + P.BK - 1) // P.BK
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))
    end = counted_rows(count, x_rows)
    row_tiles = tl.cdiv(end, P.BM)
    splits, steps = k_splits(row_tiles, ROOM, STEPS)
    for index in range(tl.program_id(0), splits * row_tiles * COL_TILES, tl.num_programs(0)):
        split = index // (row_tiles * COL_TILES)
        row_tile, col_tile = banded(index % (row_tiles * COL_TILES), row_tiles, COL_TILES, 16)
        tile = dense_tile(row_tile, col_tile, end, P)
        total = tl.zeros((P.BM, P.BN), P.SUM)
        for step in range(split * steps, tl.minimum(split * steps + steps, STEPS)):
            left, right = load_rows(operands, tile, step * P.BK, P), load_weights(operands, tile, step * P.BK, P)
            total = tl.dot(left, right, total, input_precision=P.PRECISION, out_dtype=P.SUM)
        rows = (split * row_tiles * P.BM + tile.sources).to(tl.int64)[:, None]
        pieces = quarters(total)
        for piece in tl.static_range(4):
            cols = (col_tile * P.BN + piece * (P.BN // 4) + tl.arange(0, P.BN // 4))[None, :]
            tl.store(parts + rows * P.N + cols, pieces[piece], tile.live[:, None] & (cols < P.N))


@triton.jit(do_not_specialize=["num_rows"])
def add_splits_kernel(
    parts: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
    num_rows: tl.tensor,
    FIRST: tl.constexpr,
    ROOM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    P: tl.constexpr,
) -> None:
    end = counted_rows(count, num_rows)
    splits, _ = k_splits(tl.cdiv(end, P.BM), ROOM, (P.K + P.BK - 1) // P.BK)
    height = (tl.cdiv(end, P.BM) * P.BM).to(tl.int64)
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    written = rows < (num_rows if FIRST else end)
    for col in range(0, P.N, COLS):
        cols = (col + tl.arange(0, COLS))[None, :]
        live = (rows < end) & (cols < P.N)
        if FIRST:
            summed = tl.zeros((ROWS, COLS), P.SUM)
        else:
            summed = tl.load(total + rows * P.N + cols, live, other=0.0)
        for split in range(splits):
            summed += tl.load(parts + (split * height + rows) * P.N + cols, live, other=0.0)
        tl.store(total + rows * P.N + cols, summed, written & (cols < P.N))


def add_counted_product(run: Runner, total: Tensor, a: Tensor, b: Tensor, count: Tensor, first: bool) -> None:
    num_rows, width = total.shape
    product = Multiplication(run, Rows(a), Weight(b))
    choice = choose(run, product.problem("split_product", total.dtype))
    tiles = choice.tiles
    room = max(1, 4 * run.card.sms * tiles.residents // cdiv(width, tiles.cols))
    parts = run.empty((run.larger(cdiv(num_rows, tiles.rows), room) * tiles.rows, width), total.dtype)
    arguments = dict(product.arguments(), count=count, parts=parts, ROOM=room)
    product.launch(split_product_kernel, choice, arguments)

    cols = block_for(width, 2048)
    arguments = dict(parts=parts, count=count, total=total, num_rows=num_rows, FIRST=first, ROOM=room)
    constants = dict(ROWS=2048 // cols, COLS=cols, P=product.constants(tiles))
    run.launch(add_splits_kernel, arguments, [Config(cdiv(num_rows, 2048 // cols), constants)], updates=("total",))
