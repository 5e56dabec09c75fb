"""Bias gradients: sums over each group's rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.operands import Rows
from ..common.tiles import Slots, group_bounds, row_probs, sum_type
from .loading import Left
from .product import left_of
from .wgrad import Side, load_side


class Summing(NamedTuple):
    N: int
    TOP_K: int
    SUM: Any
    BK: int
    BN: int


@triton.jit(do_not_specialize=["num_rows", "x_rows"])
def group_sum_kernel(
    x: Left,
    offsets: tl.tensor,
    probs: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    x_rows: tl.tensor,
    G: tl.constexpr,
) -> None:
    COL_TILES: tl.constexpr = (G.N + G.BN - 1) // G.BN
    expert = tl.program_id(0) // COL_TILES
    col = tl.program_id(0) % COL_TILES * G.BN
    start, end = group_bounds(offsets, expert, expert >= 0, num_rows)
    side, weights = Side(x, x_rows, x.data), Slots(probs, x.slot_of_row)
    total = tl.zeros((G.BK, G.BN), G.SUM)
    for first in range(start, end, G.BK):
        values = load_side(side, (first, end), col, G.N, G.BN, G).to(G.SUM)
        total += values * row_probs(weights, first + tl.arange(0, G.BK), end, x_rows * G.TOP_K, G.SUM)
    cols = col + tl.arange(0, G.BN)
    tl.store(out + expert.to(tl.int64) * G.N + cols, tl.sum(total, 0).to(out.dtype.element_ty), cols < G.N)


def group_sum(run: Runner, rows: Rows, offsets: Tensor, out_dtype: torch.dtype, probs: Tensor | None) -> Tensor:
    """Each group's column sums. If the rows are tokens behind a map, `probs` may weight them."""
    experts, width = offsets.shape[0], rows.data.shape[1]
    if run.is_empty(rows.data):
        return run.zeros((experts, width), out_dtype)
    out = run.empty((experts, width), out_dtype)
    arguments = dict(
        x=left_of(run, rows),
        offsets=run.contiguous(offsets),
        probs=run.dense(probs),
        out=out,
        num_rows=rows.num_rows,
        x_rows=rows.data.shape[0],
    )
    summing = Summing(N=width, TOP_K=rows.top_k, SUM=sum_type(rows.data.dtype), BK=128, BN=block_for(width, 64))
    run.launch(group_sum_kernel, arguments, [Config(experts * cdiv(width, summing.BN), dict(G=summing), warps=8)])
    return out
