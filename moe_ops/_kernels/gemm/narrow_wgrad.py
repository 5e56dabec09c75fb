"""The gradients of adapters' factors, `wide.T @ narrow` over each group's rows, several in one launch.

One CTA sums a tile over all of its group's rows, so the sums have a fixed order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, cdiv
from ..._values.operands import FactorTarget, Rows
from ..common.tiles import group_bounds, sum_type
from ..problem import Problem
from ..routing.schedule import Groups
from ..select import choose
from .loading import Left
from .packing import Move, four_jobs, repack
from .product import precision
from .wgrad import Corner, Side, load_side


class Factor(NamedTuple):
    """A gradient `[E, M, r]`, or none if there is no `target`. `narrow` has the padded rank."""

    wide: Rows
    narrow: Tensor | None
    target: FactorTarget | None


class OneGroup(NamedTuple):
    """Stands for the `Groups` of a dense layer."""

    run: Runner
    num_rows: int
    experts: int = 1
    offsets: None = None


class Sum(NamedTuple):
    wide: Any
    row_stride: Any
    col_stride: Any
    slot_of_row: Any
    narrow: Any
    out: Any


class NarrowGradient(NamedTuple):
    """All that is constant about one of the gradients."""

    FIRST: int  # of its CTAs
    PROGRAMS: int
    E: int
    M: int
    RANK: int
    PADDED: int
    EXPERT_STRIDE: int
    ROW_STRIDE: int
    RANK_STRIDE: int
    SCALE: float
    TOP_K: int
    SUM: Any
    PRECISION: str
    BM: int
    BN: int
    BK: int
    STAGES: int


@triton.jit
def _sum_rows(job: Sum, corner: Corner, num_tokens: tl.tensor, G: tl.constexpr) -> tl.tensor:
    wide = Side(
        Left(job.wide, (job.row_stride, job.col_stride), job.slot_of_row, None, None, None), num_tokens, job.wide
    )
    narrow = Side(Left(job.narrow, (G.PADDED, 1), None, None, None, None), num_tokens, job.narrow)
    total = tl.zeros((G.BM, G.BN), G.SUM)
    for first in tl.range(corner.start, corner.end, G.BK, num_stages=G.STAGES):
        left = load_side(wide, (first, corner.end), corner.row, G.M, G.BM, G)
        right = load_side(narrow, (first, corner.end), corner.col, G.PADDED, G.BN, G)
        total = tl.dot(left.T, right, total, input_precision=G.PRECISION, out_dtype=G.SUM)
    return total


@triton.jit
def _sum_factor_tile(job: Sum, offsets: tl.tensor, num_rows: tl.tensor, num_tokens: tl.tensor, G: tl.constexpr) -> None:
    """Programs that run together take the same columns for different experts, so gathered tokens stay in L2."""
    COL_TILES: tl.constexpr = (G.RANK + G.BN - 1) // G.BN
    index = tl.program_id(0) - G.FIRST
    if (index >= 0) & (index < G.PROGRAMS):
        col, expert, row = index % COL_TILES * G.BN, index // COL_TILES % G.E, index // (COL_TILES * G.E) * G.BM
        if offsets is None:
            start, end = tl.zeros_like(num_rows), num_rows
        else:
            start, end = group_bounds(offsets, expert, expert >= 0, num_rows)
        total = _sum_rows(job, Corner(expert, start, end, row, col), num_tokens, G)
        rows = (row + tl.arange(0, G.BM))[:, None].to(tl.int64)
        cols = (col + tl.arange(0, G.BN))[None, :].to(tl.int64)
        pointers = job.out + expert.to(tl.int64) * G.EXPERT_STRIDE + rows * G.ROW_STRIDE + cols * G.RANK_STRIDE
        scaled = (total * tl.full((), G.SCALE, G.SUM)).to(job.out.dtype.element_ty)
        tl.store(pointers, scaled, (rows < G.M) & (cols < G.RANK))


@triton.jit(do_not_specialize=["num_rows", "num_tokens"])
def narrow_wgrad_kernel(
    job0: Sum,
    job1: Sum,
    job2: Sum,
    job3: Sum,
    offsets: tl.tensor,
    num_rows: tl.tensor,
    num_tokens: tl.tensor,
    J0: tl.constexpr,
    J1: tl.constexpr,
    J2: tl.constexpr,
    J3: tl.constexpr,
) -> None:
    _sum_factor_tile(job0, offsets, num_rows, num_tokens, J0)
    if J1 is not None:
        _sum_factor_tile(job1, offsets, num_rows, num_tokens, J1)
    if J2 is not None:
        _sum_factor_tile(job2, offsets, num_rows, num_tokens, J2)
    if J3 is not None:
        _sum_factor_tile(job3, offsets, num_rows, num_tokens, J3)


def _problem(groups: Groups | OneGroup, wide: Rows, target: FactorTarget) -> Problem:
    return Problem(
        kind="narrow_wgrad",
        groups=groups.experts,
        rows=groups.run.hint(groups.num_rows),
        K=target.shape[1],
        cols=target.shape[2],
        width=wide.data.element_size(),
        out_width=target.dtype.itemsize,
        gathered=None if wide.slot_of_row is None else "left",
    )


def factor_gradients(groups: Groups | OneGroup, factors: Sequence[Factor]) -> list[Tensor | None]:
    """Each as its target stores it. Nothing may be empty, and all gathered operands have the same number of tokens."""
    run, results = groups.run, list[Tensor | None]()
    jobs, moves = list[tuple[Sum, NarrowGradient]](), list[Move]()
    ctas = num_tokens = warps = 0
    for wide, narrow, target in factors:
        if target is None:
            results.append(None)
            continue
        assert narrow is not None
        results.append(out := run.empty(target.stored_shape, target.dtype))
        if target.order[2] == 0 and groups.experts > 1:
            # With the expert innermost, as PEFT has it, each CTA would write lone elements.
            order, target = target.order, target._replace(order=(0, 1, 2))
            moves.append(Move(run.empty(target.shape, target.dtype), out, order=order))
            out = moves[-1].source
        tiles = choose(run, _problem(groups, wide, target)).tiles
        gathered, (experts, width, rank) = wide.slot_of_row is not None, target.shape
        count = experts * cdiv(width, tiles.rows) * cdiv(rank, tiles.cols)
        (row_stride, col_stride), (by_expert, by_row, by_rank) = wide.data.stride(), target.strides
        job = Sum(wide.data, row_stride, col_stride, run.dense(wide.slot_of_row), run.contiguous(narrow), out)
        constants = NarrowGradient(
            FIRST=ctas,
            PROGRAMS=count,
            E=experts,
            M=width,
            RANK=rank,
            PADDED=narrow.shape[1],
            EXPERT_STRIDE=by_expert,
            ROW_STRIDE=by_row,
            RANK_STRIDE=by_rank,
            SCALE=target.scale,
            TOP_K=wide.top_k,
            SUM=sum_type(narrow.dtype),
            PRECISION=precision(narrow.dtype),
            BM=tiles.rows,
            BN=tiles.cols,
            BK=tiles.K,
            # Triton shares the stages between the row map and the rows that it names.
            STAGES=2 * tiles.stages - 1 if gathered else tiles.stages,
        )
        jobs.append((job, constants))
        ctas, warps = ctas + count, max(warps, tiles.warps)
        num_tokens = wide.data.shape[0] if gathered else num_tokens
    if jobs:
        arguments = dict(four_jobs(jobs), offsets=groups.offsets, num_rows=groups.num_rows, num_tokens=num_tokens)
        run.launch(narrow_wgrad_kernel, arguments, [Config(ctas, {}, warps, stages=2)])
    repack(run, moves)
    return results
