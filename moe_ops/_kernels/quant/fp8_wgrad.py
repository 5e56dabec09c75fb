"""The fp8 weight gradient, from operands laid out by `by_columns`. `G` is a `ScaledGradient`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats.fp8 import FP8_BLOCK, column_tiles
from ..._runtime.runner import Config, Runner
from ..common.fp8 import widen
from ..common.tiles import quarters
from ..gemm.wgrad import Corner, Result, open_gradient, queued_tile, store_gradient
from ..problem import Problem
from ..routing.schedule import Groups, dealt_tiles, draw_tile, largest_group
from ..select import choose, widens_fp8

# The most rows in a run.
_RUN_ROWS = 2560


class ScaledGradient(NamedTuple):
    E: int
    M: int
    N: int
    BLOCKWISE: bool
    TMA: bool
    STORE: str
    WIDEN: bool
    RUN: int
    BM: int
    BN: int
    BK: int
    FLATTEN: bool


class Columns(NamedTuple):
    """An operand: its data as a pointer or a descriptor, and its scales."""

    source: Any
    scales: Any
    scale_strides: Any


class Pair(NamedTuple):
    left: Columns
    right: Columns
    num_tiles: Any


@triton.jit
def _open_columns(
    side: Columns, num_tiles: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr
) -> Columns:
    if G.TMA:
        length = tl.cast(num_tiles, tl.int32) * G.BK
        source = tl.make_tensor_descriptor(side.source, [WIDTH, length], [length, 1], [BLOCK, G.BK])
        return Columns(source, side.scales, side.scale_strides)
    else:
        return side


@triton.jit
def _load_step(pair: Pair, corner: Corner, step: tl.tensor, G: tl.constexpr) -> tl.tuple:
    if G.TMA:
        a, b = pair.left.source.load([corner.row, step * G.BK]), pair.right.source.load([corner.col, step * G.BK])
    else:
        rows, cols = (corner.row + tl.arange(0, G.BM))[:, None], (corner.col + tl.arange(0, G.BN))[:, None]
        ks = tl.arange(0, G.BK)[None, :]
        a = tl.load(pair.left.source + (rows.to(tl.int64) * pair.num_tiles + step) * G.BK + ks, rows < G.M, other=0.0)
        b = tl.load(pair.right.source + (cols.to(tl.int64) * pair.num_tiles + step) * G.BK + ks, cols < G.N, other=0.0)
    return widen(a, G.WIDEN), widen(b, G.WIDEN).T


@triton.jit
def _load_scales(side: Columns, key: tl.tensor, col: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    cols, strides = col + tl.arange(0, BLOCK), side.scale_strides
    return tl.load(side.scales + tl.cast(key, tl.int64) * strides[0] + cols * strides[1], cols < WIDTH, other=0.0)


@triton.jit
def _both_scales(pair: Pair, corner: Corner, key: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Those of a tile's rows and of its columns. `key` is an expert, or a step if the scales are by blocks."""
    return _load_scales(pair.left, key, corner.row, G.M, G.BM), _load_scales(pair.right, key, corner.col, G.N, G.BN)


@triton.jit
def _scaled(total: tl.tensor, scales: tl.tuple) -> tl.tensor:
    return total * scales[0][:, None] * scales[1][None, :]


@triton.jit
def _sum_run(pair: Pair, corner: Corner, start: tl.tensor, steps: tl.tensor, G: tl.constexpr) -> tl.tensor:
    total = tl.zeros((G.BM, G.BN), tl.float32)
    for step in range(steps):
        a, b = _load_step(pair, corner, start + step, G)
        total = tl.dot(a, b, total)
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


@triton.jit
def _store_carry(total: tl.tensor, carry: tl.tensor) -> None:
    WIDTH: tl.constexpr = total.shape[1] // 4
    pointers = carry + tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, WIDTH)[None, :]
    parts = quarters(total)
    for part in tl.static_range(4):
        tl.store(pointers + part * WIDTH, parts[part])
    tl.debug_barrier()


@triton.jit(do_not_specialize=["num_tiles"])
def scaled_wgrad_kernel(
    left: Columns,
    right: Columns,
    queue: tl.tensor,
    carries: tl.tensor,
    out: Result,
    num_tiles: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Hopper's fp8 accumulator keeps about 14 bits. A long group is summed in runs, which add up in `carries`."""
    TILES: tl.constexpr = G.E * ((G.M + G.BM - 1) // G.BM) * ((G.N + G.BN - 1) // G.BN)
    pair = Pair(_open_columns(left, num_tiles, G.M, G.BM, G), _open_columns(right, num_tiles, G.N, G.BN, G), num_tiles)
    result = Result(open_gradient(out.target, G), out.strides)

    dealt = 0
    if G.FLATTEN:
        dealt = tl.where(largest_group(queue) <= G.RUN, dealt_tiles(queue, tl.arange(0, 128), G.E, TILES // G.E), 0)
        for turn in tl.range(tl.program_id(0), dealt, tl.num_programs(0), flatten=True):
            own = queued_tile(queue, turn, G)
            steps = own.end - own.start
            tl.assume(steps > 0)
            whole = _sum_run(pair, own, own.start, steps, G)
            store_gradient(result, _scaled(whole, _both_scales(pair, own, own.expert, G)), own, G)

    tile = dealt + tl.program_id(0)
    zero = tl.zeros((), tl.int32)
    done = zero
    while tile < TILES:
        corner = queued_tile(queue, tile, G)
        begin = corner.start + done
        stop = corner.end if G.BLOCKWISE else tl.minimum(begin + G.RUN, corner.end)
        if G.BLOCKWISE:
            total = tl.zeros((G.BM, G.BN), tl.float32)
            for step in range(corner.start, corner.end):
                scales = _both_scales(pair, corner, step, G)
                a, b = _load_step(pair, corner, step, G)
                total += _scaled(tl.dot(a, b), scales)
        else:
            total = _sum_run(pair, corner, begin, stop - begin, G)
            carry = carries + tl.program_id(0) * (G.BM * G.BN)
            if done > 0:
                total = _with_carry(total, carry)
            if stop < corner.end:
                _store_carry(total, carry)
        if stop < corner.end:
            done += G.RUN
        else:
            if not G.BLOCKWISE:
                total = _scaled(total, _both_scales(pair, corner, corner.expert, G))
            store_gradient(result, total, corner, G)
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
    num_tiles, summing = column_tiles(num_rows, experts), "blockwise" if blockwise else "fast"
    Groups(run, offsets, num_rows).table(FP8_BLOCK, tile_ends)
    left, right = run.contiguous(left), run.contiguous(right)
    problem = Problem(
        "scaled_wgrad", experts, run.hint(num_rows), rows, cols, width=1, out_width=out_dtype.itemsize, summing=summing
    )
    tiles = choose(run, problem).tiles
    programs = run.card.sms * tiles.residents
    arguments = dict(
        left=Columns(left, left_scales, left_scales.stride()),
        right=Columns(right, right_scales, right_scales.stride()),
        queue=Groups(run, tile_ends, num_tiles).queue(),
        carries=None if blockwise else run.empty((programs, tiles.rows, tiles.cols), torch.float32),
        out=Result(out, out.stride()),
        num_tiles=num_tiles,
    )
    constants = ScaledGradient(
        *shape,
        BLOCKWISE=blockwise,
        TMA=run.card.tma and run.aligned(left) and run.aligned(right),
        STORE="tma" if run.tma_reads(out, widest=4) else "pointers",
        WIDEN=widens_fp8(run.card, summing),
        RUN=_RUN_ROWS // FP8_BLOCK,
        BM=tiles.rows,
        BN=tiles.cols,
        BK=tiles.depth,
        FLATTEN=tiles.flatten,
    )
    config = Config(programs, dict(G=constants), tiles.warps, tiles.stages)
    run.launch(scaled_wgrad_kernel, arguments, [config], updates=("queue",))
    return out
