"""The fp8 weight gradient, from operands laid out by `by_columns`. `G` is a `ScaledGradient`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats import RECIPES
from ..._formats.fp8 import FP8_BLOCK, Fp8, column_tiles
from ..._runtime.runner import Config, Runner
from ..._values.operands import Rows
from ..architectures import architecture_of
from ..common.fp8 import promoted_dot, widen
from ..gemm.product import broadcast_strides
from ..gemm.wgrad import Corner, Result, open_gradient, queued_tile, store_gradient
from ..problem import Problem
from ..routing.schedule import Groups, draw_tile
from ..select import choose, summing_on
from .by_columns import by_columns


class ScaledGradient(NamedTuple):
    E: int
    M: int
    N: int
    SUMMING: str
    TMA: bool
    STORE: str
    WIDEN: bool
    BM: int
    BN: int
    BK: int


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


@triton.jit(do_not_specialize=["num_tiles"])
def scaled_wgrad_kernel(
    left: Columns, right: Columns, queue: tl.tensor, out: Result, num_tiles: tl.tensor, G: tl.constexpr
) -> None:
    TILES: tl.constexpr = G.E * ((G.M + G.BM - 1) // G.BM) * ((G.N + G.BN - 1) // G.BN)
    pair = Pair(_open_columns(left, num_tiles, G.M, G.BM, G), _open_columns(right, num_tiles, G.N, G.BN, G), num_tiles)
    result = Result(open_gradient(out.target, G), out.strides)

    tile = tl.program_id(0)
    while tile < TILES:
        corner = queued_tile(queue, tile, G)
        total = tl.zeros((G.BM, G.BN), tl.float32)
        for step in range(corner.start, corner.end):
            if G.SUMMING == "blockwise":
                scales = _both_scales(pair, corner, step, G)
            a, b = _load_step(pair, corner, step, G)
            if G.SUMMING == "blockwise":
                total += _scaled(tl.dot(a, b), scales)
            elif G.SUMMING == "promoted":
                total += promoted_dot(a, b)
            else:
                total = tl.dot(a, b, total)
        if G.SUMMING != "blockwise":
            total = _scaled(total, _both_scales(pair, corner, corner.expert, G))
        store_gradient(result, total, corner, G)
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
    num_tiles, summing = column_tiles(num_rows, experts), summing_on(run.card, "blockwise" if blockwise else "promoted")
    Groups(run, offsets, num_rows).table(FP8_BLOCK, tile_ends)
    left, right = run.contiguous(left), run.contiguous(right)
    tma = run.card.tma and run.aligned(left) and run.aligned(right)
    problem = Problem("scaled_wgrad", experts, run.hint(num_rows), rows, cols, 1, out_dtype.itemsize)
    choice = choose(run, problem._replace(aligned_rows=tma, other_order="nk", summing=summing))
    tiles, steps = choice.tiles, Groups(run, tile_ends, num_tiles)
    arguments = dict(
        left=Columns(left, left_scales, broadcast_strides(run, left_scales)),
        right=Columns(right, right_scales, broadcast_strides(run, right_scales)),
        queue=steps.queue(),
        out=Result(out, out.stride()),
        num_tiles=num_tiles,
    )
    if choice.warp_specialized:
        architecture_of(run.card).launcher.launch_fp8_wgrad(run, choice, dict(arguments, tickets=steps.tickets()))
        return out
    constants = ScaledGradient(
        *shape,
        SUMMING=summing,
        TMA=tma,
        STORE="tma" if run.tma_reads(out, widest=4) else "pointers",
        WIDEN=not run.card.fp8,
        BM=tiles.rows,
        BN=tiles.cols,
        BK=tiles.K,
    )
    config = Config(run.card.sms * tiles.residents, dict(G=constants), tiles.warps, tiles.stages)
    run.launch(scaled_wgrad_kernel, arguments, [config], updates=("queue",))
    return out


def sum_in_fp8(groups: Groups, sides: tuple[Rows, Rows], recipe: Fp8, out_dtype: torch.dtype) -> Tensor:
    """A weight gradient of the layer. Each column has a scale for each expert, so the main loop has none to apply.

    Rows that are in fp8 under a single scale already only move.
    """
    run, offsets = groups.run, groups.offsets

    def columns(rows: Rows) -> tuple[Tensor, Tensor]:
        if rows.scales is not None and recipe.gradient_rows is None:
            return by_columns(run, Rows(*rows[:3]), offsets, recipe)[0], rows.scales
        return by_columns(run, rows.exact, offsets, RECIPES["row"])

    (left, left_scales), (right, right_scales) = map(columns, sides)
    return scaled_wgrad(run, left, right, left_scales, right_scales, offsets, groups.num_rows, False, out_dtype)
