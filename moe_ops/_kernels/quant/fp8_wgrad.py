"""The fp8 weight gradient, from operands laid out by `by_columns`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import FP8_BLOCK, column_tiles
from ..._runtime.runner import Runner
from .. import select
from ..common.tiles import quarters
from ..gemm.wgrad import open_gradient, queued_tile, store_gradient
from ..routing import schedule
from ..routing.schedule import dealt_tiles, draw_tile, largest_group

# The most rows in a run.
_RUN_ROWS = 2560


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
def _scaled(
    total: tl.tensor,
    left_scales: tl.tensor,
    left_strides: tl.tuple,
    right_scales: tl.tensor,
    right_strides: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    down = _load_scales(left_scales, left_strides, expert, row, M, total.shape[0])
    across = _load_scales(right_scales, right_strides, expert, col, N, total.shape[1])
    return total * down[:, None] * across[None, :]


@triton.jit
def _sum_run(
    left: tl.tensor,
    right: tl.tensor,
    num_tiles: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    start: tl.tensor,
    steps: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        a = _load_columns(left, num_tiles, row, start + step, M, BM, BK, TMA)
        b = _load_columns(right, num_tiles, col, start + step, N, BN, BK, TMA)
        total = tl.dot(a, b.T, total)
    return total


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
    FLATTEN: tl.constexpr,
) -> None:
    """Hopper's fp8 accumulator keeps about 14 bits. A long group is summed in runs, which add up in `carries`."""
    TILES: tl.constexpr = E * ((M + BM - 1) // BM) * ((N + BN - 1) // BN)
    lefts = _open_columns(left, num_tiles, M, BM, BK, TMA)
    rights = _open_columns(right, num_tiles, N, BN, BK, TMA)
    target = open_gradient(out, E, M, N, BM, BN, STORE)

    dealt = 0
    if FLATTEN:
        dealt = tl.where(largest_group(queue) <= RUN, dealt_tiles(queue, E, TILES // E), 0)
        for turn in tl.range(tl.program_id(0), dealt, tl.num_programs(0), flatten=True):
            owner, first, last, top, side = queued_tile(queue, turn, M, N, BM, BN)
            steps = last - first
            tl.assume(steps > 0)
            whole = _sum_run(lefts, rights, num_tiles, top, side, first, steps, M, N, TMA, BM, BN, BK)
            whole = _scaled(whole, left_scales, left_strides, right_scales, right_strides, owner, top, side, M, N)
            store_gradient(target, out_strides, whole, owner, top, side, M, N, STORE)

    tile = dealt + tl.program_id(0)
    zero = tl.zeros((), tl.int32)
    done = zero
    while tile < TILES:
        expert, start, end, row, col = queued_tile(queue, tile, M, N, BM, BN)
        begin = start + done
        stop = end if BLOCKWISE else tl.minimum(begin + RUN, end)
        if BLOCKWISE:
            total = tl.zeros((BM, BN), tl.float32)
            for step in range(start, end):
                a_scale = _load_scales(left_scales, left_strides, step, row, M, BM)
                b_scale = _load_scales(right_scales, right_strides, step, col, N, BN)
                a = _load_columns(lefts, num_tiles, row, step, M, BM, BK, TMA)
                b = _load_columns(rights, num_tiles, col, step, N, BN, BK, TMA)
                total += tl.dot(a, b.T) * a_scale[:, None] * b_scale[None, :]
        else:
            total = _sum_run(lefts, rights, num_tiles, row, col, begin, stop - begin, M, N, TMA, BM, BN, BK)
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
                total = _scaled(total, left_scales, left_strides, right_scales, right_strides, expert, row, col, M, N)
            store_gradient(target, out_strides, total, expert, row, col, M, N, STORE)
            done = zero
            tile = draw_tile(queue, dealt, TILES)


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
    choice = select.scaled_wgrad_tiles(run, rows, cols, blockwise=blockwise)
    carries = (run.card.sms * choice.residents, choice.rows, choice.cols)
    arguments["carries"] = None if blockwise else run.empty(carries, torch.float32)
    arguments["carry_strides"] = (0, choice.cols, 1)
    run.launch(
        scaled_wgrad_kernel,
        arguments,
        [choice.config(run.card, RUN=_RUN_ROWS // FP8_BLOCK, FLATTEN=choice.flatten)],
        updates=("queue",),
    )
    return out
