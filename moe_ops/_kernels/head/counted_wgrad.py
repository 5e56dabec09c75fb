"""Adds a chunk's weight gradient to a sum. A chunk without counted rows neither reads nor writes that sum."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner
from ..._values.operands import Rows
from ..common.tiles import banded, open_groups, sum_type
from ..gemm.loading import Left
from ..gemm.product import left_of, precision
from ..gemm.wgrad import (
    Corner,
    Gradient,
    Result,
    Side,
    load_side,
    store_gradient,
    takes_tma_sums,
    wgrad_add,
    wgrad_problem,
)
from ..problem import Problem
from ..routing.schedule import Groups
from ..select import choose, select
from .operands import counted_rows


@triton.jit(do_not_specialize=["num_rows"])
def counted_wgrad_kernel(
    left: Left, right: Left, count: tl.tensor, out: Result, num_rows: tl.tensor, G: tl.constexpr
) -> None:
    ROW_TILES: tl.constexpr = (G.M + G.BM - 1) // G.BM
    COL_TILES: tl.constexpr = (G.N + G.BN - 1) // G.BN
    lefts = Side(left, num_rows, open_groups(left.data, left.strides[0], G.M, G.BK, G.BM) if G.LEFT_TMA else left.data)
    rights = Side(
        right, num_rows, open_groups(right.data, right.strides[0], G.N, G.BK, G.BN) if G.RIGHT_TMA else right.data
    )
    end = counted_rows(count, num_rows)
    tiles = tl.where(end > 0, ROW_TILES * COL_TILES, 0)
    steps = tl.maximum(tl.cdiv(end, G.BK), 1)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=G.FLATTEN):
        row_tile, col_tile = banded(index, ROW_TILES, COL_TILES, 16)
        corner = Corner(tl.full((), 0, tl.int32), 0, end, row_tile * G.BM, col_tile * G.BN)
        total = tl.zeros((G.BM, G.BN), G.SUM)
        tl.assume(steps > 0)  # a loop that may not run flattens badly
        for step in range(steps):
            a = load_side(lefts, (step * G.BK, end), corner.row, G.M, G.BM, G)
            b = load_side(rights, (step * G.BK, end), corner.col, G.N, G.BN, G)
            total = tl.dot(a.T, b, total, input_precision=G.PRECISION, out_dtype=G.SUM)
        store_gradient(out, total, corner, G)


def add_counted_wgrad(run: Runner, total: Tensor, left: Tensor, right: Tensor, count: Tensor) -> None:
    (classes, width), left_tma, right_tma = total.shape, run.tma_reads(left), run.tma_reads(right)
    as_group = wgrad_problem(Groups(run, count, left.shape[0]), (Rows(left), Rows(right)), total.dtype)
    if takes_tma_sums(run, total) and select(as_group, run.card).warp_specialized:
        return wgrad_add(run, total, left, right, count)
    # The tiles of a dense product with this result, which are never those of a warp-specialised kernel.
    problem = Problem(
        kind="logit_grad",
        groups=1,
        rows=classes,
        K=run.hint(left.shape[0]),
        cols=width,
        width=left.element_size(),
        out_width=total.element_size(),
        aligned_rows=left_tma,
        other_order="kn" if right_tma else None,
    )
    tiles = choose(run, problem).tiles
    constants = Gradient(
        E=1,
        M=classes,
        N=width,
        TOP_K=1,
        LEFT_TMA=left_tma,
        RIGHT_TMA=right_tma,
        STORE="add",
        SUM=sum_type(left.dtype),
        PRECISION=precision(left.dtype),
        BM=tiles.rows,
        BN=tiles.cols,
        BK=tiles.K,
        FLATTEN=tiles.flatten,
    )
    arguments = dict(
        left=left_of(run, Rows(left)),
        right=left_of(run, Rows(right)),
        count=count,
        out=Result(total, (0, *total.stride())),
        num_rows=left.shape[0],
    )
    config = Config(run.card.sms * tiles.residents, dict(G=constants), tiles.warps, tiles.stages)
    run.launch(counted_wgrad_kernel, arguments, [config], updates=("out_target",))
