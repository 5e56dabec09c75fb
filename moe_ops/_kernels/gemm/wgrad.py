"""Weight gradients: `left.T @ right` over each group's rows. `G` is a `Gradient`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner
from ..._values.operands import Rows
from ..architectures import architecture_of
from ..common.tiles import banded, below, group_corner, halves, open_groups, quarters, sum_type
from ..problem import Problem, Tiles
from ..routing.schedule import Groups, dealt_tiles, draw_tile
from ..select import choose
from .loading import Left, source_rows
from .product import left_of, precision


class Gradient(NamedTuple):
    """All that is constant about a weight gradient of `[E, M, N]`."""

    E: int
    M: int
    N: int
    TOP_K: int
    LEFT_TMA: bool
    RIGHT_TMA: bool
    STORE: str  # "tma", "pointers" or "add"
    SUM: Any
    PRECISION: str
    BM: int
    BN: int
    BK: int
    FLATTEN: bool


class Side(NamedTuple):
    operand: Left
    num_rows: Any
    source: Any  # a descriptor from `open_groups`, or a pointer


class Result(NamedTuple):
    target: Any  # a pointer, or a descriptor from `open_gradient`
    strides: Any


class Corner(NamedTuple):
    """A tile of the result, and the rows that are summed in it."""

    expert: Any
    start: Any
    end: Any
    row: Any
    col: Any


@triton.jit
def load_side(
    side: Side, rows: tl.tuple, col: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    """`BK` rows from `rows[0]` on. Those from `rows[1]` on read as zeros, so another group's NaN cannot leak in."""
    first, end = rows
    if isinstance(side.source, tl.tensor):
        strides = side.operand.strides
        sources, live = source_rows(side.operand, side.num_rows, first + tl.arange(0, G.BK), end, G.TOP_K)
        cols = (col + tl.arange(0, BLOCK))[None, :]
        pointers = side.source + sources.to(tl.int64)[:, None] * strides[0] + cols.to(tl.int64) * strides[1]
        return tl.load(pointers, live[:, None] & below(cols, WIDTH, BLOCK), other=0.0)
    else:
        return tl.reshape(side.source.load(group_corner(first, end, col)), (G.BK, BLOCK))


@triton.jit
def open_gradient(out: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.STORE == "tma":
        PARTS: tl.constexpr = 2 if out.dtype.element_ty.primitive_bitwidth == 16 else 4
        return tl.make_tensor_descriptor(out, [G.E, G.M, G.N], [G.M * G.N, G.N, 1], [1, G.BM, G.BN // PARTS])
    else:
        return out


@triton.jit
def store_gradient(result: Result, total: tl.tensor, corner: Corner, G: tl.constexpr) -> None:
    target, strides = result
    COUNT: tl.constexpr = G.BN // target.block_shape[2] if G.STORE == "tma" else 4
    parts = halves(total) if COUNT == 2 else quarters(total)
    for side in tl.static_range(COUNT):
        part, col = parts[side], corner.col + side * (G.BN // COUNT)
        if G.STORE == "tma":
            target.store([corner.expert, corner.row, col], tl.reshape(part.to(target.dtype), (1, G.BM, G.BN // COUNT)))
        else:
            rows = (corner.row + tl.arange(0, G.BM))[:, None]
            cols = (col + tl.arange(0, G.BN // COUNT))[None, :]
            base = target + corner.expert.to(tl.int64) * strides[0]
            pointers = base + rows.to(tl.int64) * strides[1] + cols.to(tl.int64) * strides[2]
            mask = (rows < G.M) & (cols < G.N)
            if G.STORE == "add":
                part += tl.load(pointers, mask)
            tl.store(pointers, part.to(target.dtype.element_ty), mask)


@triton.jit
def queued_tile(queue: tl.tensor, tile: tl.tensor, G: tl.constexpr) -> Corner:
    ROW_TILES: tl.constexpr = (G.M + G.BM - 1) // G.BM
    COL_TILES: tl.constexpr = (G.N + G.BN - 1) // G.BN
    entry = queue + 4 * (1 + tile // (ROW_TILES * COL_TILES))
    row_tile, col_tile = banded(tile % (ROW_TILES * COL_TILES), ROW_TILES, COL_TILES, 16)
    return Corner(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), row_tile * G.BM, col_tile * G.BN)


@triton.jit
def _sum_tile(left: Side, right: Side, corner: Corner, DEALT: tl.constexpr, G: tl.constexpr) -> tl.tensor:
    total = tl.zeros((G.BM, G.BN), G.SUM)
    steps = tl.cdiv(corner.end - corner.start, G.BK)
    if DEALT:  # no empty group is dealt, and a loop that may not run flattens badly
        tl.assume(steps > 0)
    for step in range(steps):
        rows = (corner.start + step * G.BK, corner.end)
        a = load_side(left, rows, corner.row, G.M, G.BM, G)
        b = load_side(right, rows, corner.col, G.N, G.BN, G)
        total = tl.dot(a.T, b, total, input_precision=G.PRECISION, out_dtype=G.SUM)
    return total


@triton.jit(do_not_specialize=["left_rows", "right_rows"])
def wgrad_kernel(
    left: Left,
    right: Left,
    queue: tl.tensor,
    out: Result,
    left_rows: tl.tensor,
    right_rows: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Most tiles are dealt out in a loop that Triton flattens. The rest are drawn, to even out unequal groups."""
    TILES_EACH: tl.constexpr = ((G.M + G.BM - 1) // G.BM) * ((G.N + G.BN - 1) // G.BN)
    lefts = Side(left, left_rows, open_groups(left.data, left.strides[0], G.M, G.BK, G.BM) if G.LEFT_TMA else left.data)
    rights = Side(
        right, right_rows, open_groups(right.data, right.strides[0], G.N, G.BK, G.BN) if G.RIGHT_TMA else right.data
    )
    result = Result(open_gradient(out.target, G), out.strides)

    dealt = 0
    if G.FLATTEN:
        dealt = dealt_tiles(queue, tl.arange(0, 128), G.E, TILES_EACH)
        for turn in tl.range(tl.program_id(0), dealt, tl.num_programs(0), flatten=True):
            own = queued_tile(queue, turn, G)
            store_gradient(result, _sum_tile(lefts, rights, own, True, G), own, G)
    tile = dealt + tl.program_id(0)
    while tile < G.E * TILES_EACH:
        drawn = queued_tile(queue, tile, G)
        if G.STORE != "add" or drawn.end > drawn.start:  # an empty group leaves its sum unread
            store_gradient(result, _sum_tile(lefts, rights, drawn, False, G), drawn, G)
        tile = draw_tile(queue, dealt, G.E * TILES_EACH)


def wgrad_problem(groups: Groups, sides: tuple[Rows, Rows], out_dtype: torch.dtype) -> Problem:
    run, (left, right) = groups.run, sides
    return Problem(
        kind="wgrad",
        groups=groups.experts,
        rows=run.hint(groups.num_rows),
        K=left.data.shape[1],
        cols=right.data.shape[1],
        width=left.data.element_size(),
        out_width=out_dtype.itemsize,
        aligned_rows=run.tma_reads(left.data),
        other_order="kn" if run.tma_reads(right.data) else None,
        gathered="left" if left.slot_of_row is not None else "right" if right.slot_of_row is not None else None,
    )


def _takes_tma_sums(run: Runner, out: Tensor) -> bool:
    """Whether a warp-specialised kernel can add to this stack. In 16 bits it would round twice."""
    rows, cols = out.shape[-2:]
    dense = all(run.known(a == b) for a, b in zip(out.stride()[::-1], (1, cols, rows * cols), strict=False))
    return out.dtype == torch.float32 and dense and run.tma_reads(out, widest=4)


def _launch(groups: Groups, sides: tuple[Rows, Rows], out: Tensor, store: str) -> None:
    run, (left, right) = groups.run, sides
    fused = store == "add" and not _takes_tma_sums(run, out)
    choice = choose(run, wgrad_problem(groups, sides, out.dtype)._replace(fused=fused))
    arguments = dict(
        left=left_of(run, left),
        right=left_of(run, right),
        queue=groups.queue(),
        out=Result(out, out.stride()),
        left_rows=left.data.shape[0],
        right_rows=right.data.shape[0],
    )

    def config(tiles: Tiles) -> Config:
        constants = Gradient(
            E=groups.experts,
            M=out.shape[-2],
            N=out.shape[-1],
            TOP_K=max(left.top_k, right.top_k),
            LEFT_TMA=left.slot_of_row is None and run.tma_reads(left.data),
            RIGHT_TMA=right.slot_of_row is None and run.tma_reads(right.data),
            STORE=store,
            SUM=sum_type(left.data.dtype),
            PRECISION=precision(left.data.dtype),
            BM=tiles.rows,
            BN=tiles.cols,
            BK=tiles.K,
            FLATTEN=tiles.flatten,
        )
        return Config(run.card.sms * tiles.residents, dict(G=constants), tiles.warps, tiles.stages)

    configs = [config(tiles) for tiles in (choice.tiles, *choice.variants)]
    if choice.warp_specialized:
        arguments["tickets"] = groups.tickets()
        return architecture_of(run.card).launcher.launch_wgrad(run, choice, arguments, configs[0].constants["G"])
    updates = ("queue", "out_target") if store == "add" else ("queue",)
    run.launch(wgrad_kernel, arguments, configs, updates=updates, samples=groups.samples())


def sum_groups(groups: Groups, sides: tuple[Rows, Rows], out_dtype: torch.dtype) -> Tensor:
    run, (left, right) = groups.run, (side.data for side in sides)
    shape = (groups.experts, left.shape[1], right.shape[1])
    if run.is_empty(left, right):
        return run.zeros(shape, out_dtype)
    out = run.empty(shape, out_dtype)
    _launch(groups, sides, out, "tma" if run.tma_reads(out, widest=4) else "pointers")
    return out


def wgrad(run: Runner, sides: tuple[Rows, Rows], offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    return sum_groups(Groups(run, offsets, sides[0].num_rows), sides, out_dtype)


def wgrad_add(run: Runner, out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    if run.is_empty(left, right):
        return
    if run.known(out.stride(-2) == 1) and not run.known(out.stride(-1) == 1):
        out, left, right = out.mT, right, left
    _launch(Groups(run, offsets, left.shape[0]), (Rows(left), Rows(right)), out, "add")
