"""Weight and bias gradients: sums over each group's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv, sum_type
from .. import select
from ..common.tiles import banded, below, group_bounds, group_corner, halves, open_groups, quarters, slots_of
from ..routing import schedule
from ..routing.schedule import dealt_tiles, draw_tile
from .product import precision, source_rows


@triton.jit
def _load(
    matrix: tl.tensor,
    slot_of_row: tl.tensor,
    num_rows: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,
    BLOCK: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """`BK` rows from `first` on. Those past `end` read as zeros, so another group's NaN cannot leak in."""
    if TMA:
        return tl.reshape(matrix.load(group_corner(first, end, col)), (BK, BLOCK))
    else:
        rows, live = source_rows(slot_of_row, first, end, num_rows, TOP_K, BK)
        cols = (col + tl.arange(0, BLOCK))[None, :]
        pointers = matrix + rows.to(tl.int64)[:, None] * strides[0] + cols.to(tl.int64) * strides[1]
        return tl.load(pointers, live[:, None] & below(cols, WIDTH, BLOCK), other=0.0)


@triton.jit
def open_gradient(
    out: tl.tensor,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STORE: tl.constexpr,
) -> tl.tensor:
    if STORE == "tma":
        return tl.make_tensor_descriptor(
            out, [E, M, N], [M * N, N, 1], [1, BM, BN // (2 if out.dtype.element_ty.primitive_bitwidth == 16 else 4)]
        )
    else:
        return out


@triton.jit
def store_gradient(
    target: tl.tensor,
    strides: tl.tuple,
    total: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    STORE: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = total.shape[1] // target.block_shape[2] if STORE == "tma" else 4
    parts = halves(total) if COUNT == 2 else quarters(total)
    for side in tl.static_range(COUNT):
        part = parts[side]
        if STORE == "tma":
            block = tl.reshape(part.to(target.dtype), (1, part.shape[0], part.shape[1]))
            target.store([expert, row, col + side * part.shape[1]], block)
        else:
            rows = (row + tl.arange(0, part.shape[0]))[:, None]
            cols = (col + side * part.shape[1] + tl.arange(0, part.shape[1]))[None, :]
            base = target + expert.to(tl.int64) * strides[0]
            pointers = base + rows.to(tl.int64) * strides[1] + cols.to(tl.int64) * strides[2]
            mask = (rows < M) & (cols < N)
            if STORE == "add":
                part += tl.load(pointers, mask)
            tl.store(pointers, part.to(target.dtype.element_ty), mask)


@triton.jit
def queued_tile(
    queue: tl.tensor, tile: tl.tensor, M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> tl.tuple:
    """The expert, its bounds, and the corner of the `tile`-th output tile."""
    ROW_TILES: tl.constexpr = (M + BM - 1) // BM
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    entry = queue + 4 * (1 + tile // (ROW_TILES * COL_TILES))
    row_tile, col_tile = banded(tile % (ROW_TILES * COL_TILES), ROW_TILES, COL_TILES, 16)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), row_tile * BM, col_tile * BN


@triton.jit
def _wgrad_tile(
    queue: tl.tensor,
    tile: tl.tensor,
    left: tl.tensor,
    left_slots: tl.tensor,
    left_rows: tl.tensor,
    left_strides: tl.tuple,
    right: tl.tensor,
    right_slots: tl.tensor,
    right_rows: tl.tensor,
    right_strides: tl.tuple,
    target: tl.tensor,
    out_strides: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    LEFT_TMA: tl.constexpr,
    RIGHT_TMA: tl.constexpr,
    STORE: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    DEALT: tl.constexpr,
) -> None:
    expert, start, end, row, col = queued_tile(queue, tile, M, N, BM, BN)
    total = tl.zeros((BM, BN), SUM)
    steps = tl.cdiv(end - start, BK)
    if DEALT:  # no empty group is dealt, and a loop that may not run flattens badly
        tl.assume(steps > 0)
    for step in range(steps):
        first = start + step * BK
        a = _load(left, left_slots, left_rows, left_strides, first, end, row, M, TOP_K, BK, BM, LEFT_TMA)
        b = _load(right, right_slots, right_rows, right_strides, first, end, col, N, TOP_K, BK, BN, RIGHT_TMA)
        total = tl.dot(a.T, b, total, input_precision=PRECISION, out_dtype=SUM)
    store_gradient(target, out_strides, total, expert, row, col, M, N, STORE)


@triton.jit(do_not_specialize=["left_rows", "right_rows"])
def wgrad_kernel(
    left: tl.tensor,
    right: tl.tensor,
    queue: tl.tensor,
    left_slots: tl.tensor,
    right_slots: tl.tensor,
    out: tl.tensor,
    left_rows: tl.tensor,
    right_rows: tl.tensor,
    left_strides: tl.tuple,
    right_strides: tl.tuple,
    out_strides: tl.tuple,
    E: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    LEFT_TMA: tl.constexpr,
    RIGHT_TMA: tl.constexpr,
    STORE: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Most tiles are dealt out in a loop that Triton flattens. The rest are drawn, to even out unequal groups."""
    TILES_EACH: tl.constexpr = ((M + BM - 1) // BM) * ((N + BN - 1) // BN)
    lefts = open_groups(left, left_strides[0], M, BK, BM) if LEFT_TMA else left
    rights = open_groups(right, right_strides[0], N, BK, BN) if RIGHT_TMA else right
    target = open_gradient(out, E, M, N, BM, BN, STORE)

    dealt = 0
    if FLATTEN:
        dealt = dealt_tiles(queue, E, TILES_EACH)
        for turn in tl.range(tl.program_id(0), dealt, tl.num_programs(0), flatten=True):
            _wgrad_tile(
                queue, turn, lefts, left_slots, left_rows, left_strides, rights, right_slots, right_rows, right_strides,
                target, out_strides, M, N, TOP_K, LEFT_TMA, RIGHT_TMA, STORE, SUM, PRECISION, BM, BN, BK, True,
            )  # fmt: skip
    tile = dealt + tl.program_id(0)
    while tile < E * TILES_EACH:
        _wgrad_tile(
            queue, tile, lefts, left_slots, left_rows, left_strides, rights, right_slots, right_rows, right_strides,
            target, out_strides, M, N, TOP_K, LEFT_TMA, RIGHT_TMA, STORE, SUM, PRECISION, BM, BN, BK, False,
        )  # fmt: skip
        tile = draw_tile(queue, dealt, E * TILES_EACH)


def _launch(
    run: Runner,
    out: Tensor,
    left: Tensor,
    right: Tensor,
    offsets: Tensor,
    left_slots: Tensor | None,
    right_slots: Tensor | None,
    top_k: int,
    store: str,
) -> None:
    experts, rows, cols = out.shape
    num_rows = (left if left_slots is None else right).shape[0]
    gathered = "left" if left_slots is not None else "right" if right_slots is not None else None
    arguments = dict(
        left=left,
        right=right,
        queue=schedule.group_queue(run, offsets, num_rows),
        left_slots=run.dense(left_slots),
        right_slots=run.dense(right_slots),
        out=out,
        left_rows=left.shape[0],
        right_rows=right.shape[0],
        left_strides=left.stride(),
        right_strides=right.stride(),
        out_strides=out.stride(),
        E=experts,
        M=rows,
        N=cols,
        TOP_K=top_k,
        LEFT_TMA=left_slots is None and run.tma_reads(left),
        RIGHT_TMA=right_slots is None and run.tma_reads(right),
        STORE=store,
        SUM=sum_type(left.dtype),
        PRECISION=precision(left.dtype),
    )
    choices = select.wgrad_tiles(run, rows, cols, left.element_size(), gathered=gathered)
    samples = {
        "queue": lambda: schedule.sample_queue(run, num_rows, experts),
        f"{gathered}_slots": lambda: schedule.sample_slots(run, num_rows),
    }
    updates = ("queue", "out") if store == "add" else ("queue",)
    run.launch(
        wgrad_kernel,
        arguments,
        [tiles.config(run.card, FLATTEN=tiles.flatten) for tiles in choices],
        updates=updates,
        samples=samples,
    )


def wgrad(
    run: Runner,
    left: Tensor,
    right: Tensor,
    offsets: Tensor,
    out_dtype: torch.dtype,
    left_slots: Tensor | None = None,
    right_slots: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """`left.T @ right` for each group. An operand with a row map holds tokens, and the loads gather them."""
    shape = (offsets.shape[0], left.shape[1], right.shape[1])
    if run.is_empty(left, right):
        return run.zeros(shape, out_dtype)
    out = run.empty(shape, out_dtype)
    _launch(
        run,
        out,
        left,
        right,
        offsets,
        left_slots,
        right_slots,
        top_k,
        "tma" if run.tma_reads(out, widest=4) else "pointers",
    )
    return out


def wgrad_add(run: Runner, out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    if run.is_empty(left, right):
        return
    if run.known(out.stride(1) == 1) and not run.known(out.stride(2) == 1):
        out, left, right = out.mT, right, left
    _launch(run, out, left, right, offsets, None, None, 1, "add")


@triton.jit(do_not_specialize=["num_rows", "x_rows"])
def group_sum_kernel(
    x: tl.tensor,
    offsets: tl.tensor,
    slot_of_row: tl.tensor,
    probs: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    x_rows: tl.tensor,
    strides: tl.tuple,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    SUM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    expert = tl.program_id(0) // COL_TILES
    col = tl.program_id(0) % COL_TILES * BN
    start, end = group_bounds(offsets, expert, expert >= 0, num_rows)
    total = tl.zeros((BM, BN), SUM)
    for first in range(start, end, BM):
        values = _load(x, slot_of_row, x_rows, strides, first, end, col, N, TOP_K, BM, BN, False).to(SUM)
        if probs is not None:
            rows = first + tl.arange(0, BM)
            slots, live = slots_of(slot_of_row, rows, rows < end, x_rows * TOP_K)
            values *= tl.load(probs + slots, live, other=0.0).to(SUM)[:, None]
        total += values
    cols = col + tl.arange(0, BN)
    tl.store(out + expert.to(tl.int64) * N + cols, tl.sum(total, 0).to(out.dtype.element_ty), cols < N)


def group_sum(
    run: Runner,
    x: Tensor,
    offsets: Tensor,
    out_dtype: torch.dtype,
    slot_of_row: Tensor | None = None,
    probs: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """Each group's column sums. With a row map, `x` holds tokens, which `probs` may weight."""
    experts, width = offsets.shape[0], x.shape[1]
    if run.is_empty(x):
        return run.zeros((experts, width), out_dtype)
    out = run.empty((experts, width), out_dtype)
    arguments = dict(
        x=x,
        offsets=run.contiguous(offsets),
        slot_of_row=run.dense(slot_of_row),
        probs=run.dense(probs),
        out=out,
        num_rows=(x if slot_of_row is None else slot_of_row).shape[0],
        x_rows=x.shape[0],
        strides=x.stride(),
        N=width,
        TOP_K=top_k,
        SUM=sum_type(x.dtype),
    )
    cols = block_for(width, 64)
    run.launch(group_sum_kernel, arguments, [Config(experts * cdiv(width, cols), dict(BM=128, BN=cols), warps=8)])
    return out
