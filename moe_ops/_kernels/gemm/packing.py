"""Casts, scales, pads and reorders several stacks of matrices in one launch: adapters' factors, or their gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.operands import Packed, Weight
from ..common.tiles import sum_type

# The elements that a CTA moves, and the run that it takes along the dense dimension of each side.
_ELEMENTS, _RUN = 4096, 32


class Move(NamedTuple):
    """`target = scale * source`, with zeros where `target` has more rows or columns.

    `target` is fresh and contiguous.
    """

    source: Tensor
    target: Tensor
    scale: float = 1.0
    # The dimensions of `source`, in the order in which `target` has them.
    order: tuple[int, ...] = (0, 1, 2)


class Ends(NamedTuple):
    """The source's strides follow the dimensions of the target."""

    source: Any
    stack_stride: Any
    row_stride: Any
    col_stride: Any
    target: Any


class Moving(NamedTuple):
    """All that is constant about a move."""

    FIRST: int  # of its CTAs
    SCALE: float
    SUM: Any
    # The target's shape, the part of it that the source fills, and a CTA's block.
    STACK: int
    ROWS: int
    COLS: int
    FILLED_ROWS: int
    FILLED_COLS: int
    BS: int
    BM: int
    BN: int


@triton.jit
def _move_block(ends: Ends, M: tl.constexpr) -> None:
    ROW_BLOCKS: tl.constexpr = (M.ROWS + M.BM - 1) // M.BM
    COL_BLOCKS: tl.constexpr = (M.COLS + M.BN - 1) // M.BN
    index = tl.program_id(0) - M.FIRST
    if (index >= 0) & (index < (M.STACK + M.BS - 1) // M.BS * ROW_BLOCKS * COL_BLOCKS):
        stack = (index // (ROW_BLOCKS * COL_BLOCKS) * M.BS + tl.arange(0, M.BS))[:, None, None].to(tl.int64)
        rows = (index // COL_BLOCKS % ROW_BLOCKS * M.BM + tl.arange(0, M.BM))[None, :, None].to(tl.int64)
        cols = (index % COL_BLOCKS * M.BN + tl.arange(0, M.BN))[None, None, :].to(tl.int64)
        pointers = ends.source + stack * ends.stack_stride + rows * ends.row_stride + cols * ends.col_stride
        values = tl.load(pointers, (stack < M.STACK) & (rows < M.FILLED_ROWS) & (cols < M.FILLED_COLS), other=0.0)
        scaled = (values.to(M.SUM) * tl.full((), M.SCALE, M.SUM)).to(ends.target.dtype.element_ty)
        inside = (stack < M.STACK) & (rows < M.ROWS) & (cols < M.COLS)
        tl.store(ends.target + (stack * M.ROWS + rows) * M.COLS + cols, scaled, inside)


@triton.jit
def repack_kernel(
    job0: Ends,
    job1: Ends,
    job2: Ends,
    job3: Ends,
    J0: tl.constexpr,
    J1: tl.constexpr,
    J2: tl.constexpr,
    J3: tl.constexpr,
) -> None:
    _move_block(job0, J0)
    if J1 is not None:
        _move_block(job1, J1)
    if J2 is not None:
        _move_block(job2, J2)
    if J3 is not None:
        _move_block(job3, J3)


def four_jobs(jobs: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
    """One to four pairs of a job and its constants, as arguments. Triton 3.6 mishandles tuples of such tuples."""
    assert 1 <= len(jobs) <= 4
    arguments = {}
    for place, (job, constants) in enumerate([*jobs, *[(None, None)] * (4 - len(jobs))]):
        arguments.update({f"job{place}": job, f"J{place}": constants})
    return arguments


def _block(shape: Sequence[int], dense: int) -> tuple[int, ...]:
    """Runs along the source's `dense` dimension and the target's last, filled up from the inside out."""
    block = [block_for(size, _RUN) if dim in (dense, 2) else 1 for dim, size in enumerate(shape)]
    for dim in (2, 1, 0):
        block[dim] = block_for(shape[dim], block[dim] * _ELEMENTS // math.prod(block))
    return tuple(block)


def repack(run: Runner, moves: Sequence[Move]) -> None:
    """Nothing may be empty."""
    jobs, ctas = [], 0
    for source, target, scale, order in moves:
        strides, (_, rows, cols) = ([each[dim] for dim in order] for each in (source.stride(), source.shape))
        block = _block(target.shape, next((dim for dim in (2, 1, 0) if run.known(strides[dim] == 1)), 2))
        (stack, height, width), (layers, down, across) = target.shape, block
        constants = Moving(
            FIRST=ctas,
            SCALE=scale,
            SUM=sum_type(target.dtype),
            STACK=stack,
            ROWS=height,
            COLS=width,
            FILLED_ROWS=rows,
            FILLED_COLS=cols,
            BS=layers,
            BM=down,
            BN=across,
        )
        jobs.append((Ends._make([source, *strides, target]), constants))
        ctas += math.prod(map(cdiv, target.shape, block))
    if jobs:
        run.launch(repack_kernel, four_jobs(jobs), [Config(ctas, {})])


def pack(
    run: Runner, weights: Sequence[Weight], dtype: torch.dtype, transposed: bool
) -> tuple[list[Packed | None], list[Weight]]:
    """Each weight's adapter packed, if it has one, and the weights with those in the place of their own."""
    packed, moves = list[Packed | None](), list[Move]()
    order = (0, 2, 1) if transposed else (0, 1, 2)
    for adapter in (weight.adapter for weight in weights):
        if adapter is None:
            packed.append(None)
            continue
        a, b = (run.empty(shape, dtype) for shape in Packed.shapes(adapter, transposed))
        packed.append(Packed(a, b))
        moves += [Move(adapter.a, a, adapter.scale, order), Move(adapter.b, b, order=order)]
    repack(run, moves)
    pairs = zip(weights, packed, strict=True)
    return packed, [weight._replace(adapter=each and each.adapter(transposed)) for weight, each in pairs]
