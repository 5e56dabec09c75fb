"""The fp8 weight gradient.

fp8 products want their reduction axis dense, and here that axis is the rows. So both operands are laid out
*by columns*: transposed, with each group padded by zeros to whole tiles of 128 rows. No scale spans two groups.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._fusion import FP8_BLOCK, column_tiles
from . import schedule, tuning
from .product import source_rows
from .quantize import magnitudes, raise_peak, scale_for, to_fp8
from .runner import Config, Runner, block_for, cdiv
from .schedule import draw_tile, locate
from .tiles import quarters
from .wgrad import open_gradient, queued_tile, store_gradient

# The most rows in a run.
_RUN_ROWS = 3072


@triton.jit(do_not_specialize=["x_rows", "num_tiles"])
def by_columns_kernel(
    x: tl.tensor,
    table: tl.tensor,
    slot_of_row: tl.tensor,
    peaks: tl.tensor,
    q: tl.tensor,
    scales: tl.tensor,
    x_rows: tl.tensor,
    num_tiles: tl.tensor,
    strides: tl.tuple,
    N: tl.constexpr,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    LARGEST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Each column has a scale per tile, or per group if there are `peaks`, which a launch without `q` raises.

    Without `scales`, `x` is fp8 already and only moves.
    """
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    tile = tl.program_id(0) // COL_TILES
    cols = tl.program_id(0) % COL_TILES * BN + tl.arange(0, BN)
    expert, first, end = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    if tile < tl.load(table):
        expert, first, end, _ = locate(table, tile, 1, BM)
    rows, live = source_rows(slot_of_row, first, end, x_rows, TOP_K, BM)
    pointers = x + rows.to(tl.int64)[:, None] * strides[0] + cols.to(tl.int64)[None, :] * strides[1]
    values = tl.load(pointers, live[:, None] & (cols < N)[None, :], other=0.0)

    if q is None:
        raise_peak(peaks + expert.to(tl.int64) * N + cols, tl.max(magnitudes(values.to(tl.float32)), 0), cols < N)
    else:
        if scales is None:
            moved = values
        else:
            own = tile.to(tl.int64) * N + cols
            if peaks is None:
                scale = scale_for(tl.max(magnitudes(values.to(tl.float32)), 0), LARGEST)
                tl.store(scales + own, scale, cols < N)
            else:
                # There are at least as many tiles as groups, so tile `e` writes the scales of group `e`.
                if tile < E:
                    found = tl.load(peaks + own, cols < N, other=0).to(tl.float32, bitcast=True)
                    tl.store(scales + own, scale_for(found, LARGEST), cols < N)
                peak = tl.load(peaks + expert.to(tl.int64) * N + cols, cols < N, other=0)
                scale = scale_for(peak.to(tl.float32, bitcast=True), LARGEST)
            moved = to_fp8(values.to(tl.float32), scale[None, :], q.dtype.element_ty)
        places = (cols.to(tl.int64)[None, :] * num_tiles + tile) * BM + tl.arange(0, BM)[:, None]
        tl.store(q + places, moved, (cols < N)[None, :])


def by_columns(
    run: Runner, x: Tensor, offsets: Tensor, slot_of_row: Tensor | None, top_k: int, recipe: str
) -> tuple[Tensor, Tensor]:
    experts, width = offsets.shape[0], x.shape[1]
    num_rows = (x if slot_of_row is None else slot_of_row).shape[0]
    tiles = column_tiles(num_rows, experts)
    dtype = x.dtype if recipe == "tensor" else torch.float8_e4m3fn
    q = run.empty((width, tiles * FP8_BLOCK), dtype)
    scales = run.empty(({"tensor": 0, "row": experts, "block": tiles}[recipe], width), torch.float32)
    if run.is_empty(q):
        return q, scales
    arguments = dict(
        x=x,
        table=schedule.row_tiles(run, offsets, num_rows, FP8_BLOCK),
        slot_of_row=run.dense(slot_of_row),
        peaks=run.zeros((experts, width), torch.int32) if recipe == "row" else None,
        x_rows=x.shape[0],
        num_tiles=tiles,
        strides=x.stride(),
        N=width,
        E=experts,
        TOP_K=top_k,
        LARGEST=torch.finfo(dtype).max,
    )
    cols = block_for(width, 128 // x.element_size(), 16)
    configs = [Config(tiles * cdiv(width, cols), dict(BM=FP8_BLOCK, BN=cols))]
    if recipe == "row":
        run.launch(by_columns_kernel, dict(arguments, q=None, scales=None), configs, updates=("peaks",))
    run.launch(by_columns_kernel, dict(arguments, q=q, scales=None if recipe == "tensor" else scales), configs)
    return q, scales


@triton.jit
def _open_columns(
    q: tl.tensor, num_tiles: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor:
    if TMA:
        length = tl.cast(num_tiles, tl.int32) * BK
        return tl.make_tensor_descriptor(q, [WIDTH, length], [length, 1], [BLOCK, BK])
    else:
        return q


@triton.jit
def _load_columns(
    q: tl.tensor,
    num_tiles: tl.tensor,
    col: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        return q.load([col, tile * BK])
    else:
        cols = (col + tl.arange(0, BLOCK))[:, None]
        return tl.load(
            q + (cols.to(tl.int64) * num_tiles + tile) * BK + tl.arange(0, BK)[None, :], cols < WIDTH, other=0.0
        )


@triton.jit
def _load_scales(
    scales: tl.tensor, strides: tl.tuple, key: tl.tensor, col: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    cols = col + tl.arange(0, BLOCK)
    return tl.load(scales + tl.cast(key, tl.int64) * strides[0] + cols * strides[1], cols < WIDTH, other=0.0)


@triton.jit
def _side_by_side(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (low.shape[0], 2 * low.shape[1]))


@triton.jit
def _with_carry(total: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """Adds a stored tile a quarter at a time, since registers cannot hold two whole ones."""
    WIDTH: tl.constexpr = total.shape[1] // 4
    pointers = carry + tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, WIDTH)[None, :]
    parts = quarters(total)
    low = _side_by_side(parts[0] + tl.load(pointers), parts[1] + tl.load(pointers + WIDTH))
    high = _side_by_side(parts[2] + tl.load(pointers + 2 * WIDTH), parts[3] + tl.load(pointers + 3 * WIDTH))
    return _side_by_side(low, high)


@triton.jit(do_not_specialize=["num_tiles"])
def scaled_wgrad_kernel(
    left: tl.tensor,
    right: tl.tensor,
    left_scales: tl.tensor,
    right_scales: tl.tensor,
    queue: tl.tensor,
    carries: tl.tensor,
    out: tl.tensor,
    num_tiles: tl.tensor,
    left_strides: tl.tuple,
    right_strides: tl.tuple,
    out_strides: tl.tuple,
    carry_strides: tl.tuple,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    TMA: tl.constexpr,
    STORE: tl.constexpr,
    RUN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Hopper's fp8 accumulator keeps about 14 bits. A long group is summed in runs, which add up in `carries`."""
    TILES: tl.constexpr = E * ((M + BM - 1) // BM) * ((N + BN - 1) // BN)
    lefts = _open_columns(left, num_tiles, M, BM, BK, TMA)
    rights = _open_columns(right, num_tiles, N, BN, BK, TMA)
    target = open_gradient(out, E, M, N, BM, BN, STORE)

    tile = tl.program_id(0)
    zero = tl.zeros((), tl.int32)
    done = zero
    while tile < TILES:
        expert, start, end, row, col = queued_tile(queue, tile, M, N, BM, BN)
        stop = end if BLOCKWISE else tl.minimum(start + done + RUN, end)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(start + done, stop):
            if BLOCKWISE:
                a_scale = _load_scales(left_scales, left_strides, step, row, M, BM)
                b_scale = _load_scales(right_scales, right_strides, step, col, N, BN)
            a = _load_columns(lefts, num_tiles, row, step, M, BM, BK, TMA)
            b = _load_columns(rights, num_tiles, col, step, N, BN, BK, TMA)
            if BLOCKWISE:
                total += tl.dot(a, b.T) * a_scale[:, None] * b_scale[None, :]
            else:
                total = tl.dot(a, b.T, total)

        if not BLOCKWISE:
            own = carries + tl.program_id(0) * (BM * BN)
            if done > 0:
                total = _with_carry(total, own)
            if stop < end:
                store_gradient(own, carry_strides, total, zero, zero, zero, BM, BN, "pointers")
                tl.debug_barrier()
        if stop < end:
            done += RUN
        else:
            if not BLOCKWISE:
                total *= _load_scales(left_scales, left_strides, expert, row, M, BM)[:, None]
                total *= _load_scales(right_scales, right_strides, expert, col, N, BN)[None, :]
            store_gradient(target, out_strides, total, expert, row, col, M, N, STORE)
            done = zero
            tile = draw_tile(queue, 0, TILES)


def scaled_wgrad(
    run: Runner,
    left: Tensor,
    right: Tensor,
    left_scales: Tensor,
    right_scales: Tensor,
    offsets: Tensor,
    num_rows: int,
    blockwise: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    shape = experts, rows, cols = offsets.shape[0], left.shape[0], right.shape[0]
    if run.is_empty(left, right) or run.known(num_rows == 0):
        return run.zeros(shape, out_dtype)
    out, tile_ends = run.empty(shape, out_dtype), run.empty((experts,), torch.int32)
    tiles = column_tiles(num_rows, experts)
    schedule.row_tiles(run, offsets, num_rows, FP8_BLOCK, tile_ends)
    left, right = run.contiguous(left), run.contiguous(right)
    arguments = dict(
        left=left,
        right=right,
        left_scales=left_scales,
        right_scales=right_scales,
        queue=schedule.group_queue(run, tile_ends, tiles),
        out=out,
        num_tiles=tiles,
        left_strides=left_scales.stride(),
        right_strides=right_scales.stride(),
        out_strides=out.stride(),
        E=experts,
        M=rows,
        N=cols,
        BLOCKWISE=blockwise,
        TMA=run.card.tma and run.aligned(left) and run.aligned(right),
        STORE="tma" if run.tma_reads(out, widest=4) else "pointers",
    )
    choice = tuning.scaled_wgrad_tiles(run, rows, cols, blockwise=blockwise)
    carries = (run.card.sms * choice.residents, choice.rows, choice.cols)
    arguments["carries"] = None if blockwise else run.empty(carries, torch.float32)
    arguments["carry_strides"] = (0, choice.cols, 1)
    run.launch(
        scaled_wgrad_kernel, arguments, [choice.config(run.card, RUN=_RUN_ROWS // FP8_BLOCK)], updates=("queue",)
    )
    return out
