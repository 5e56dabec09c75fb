"""A router's three products, on the tensor cores, without rounding their fp32 operands to 16 bits.

A tile is split in registers into bf16 parts, each of which holds eight more of its bits. Products of parts are exact.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import finished
from ..problem import Problem
from ..select import choose

_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
# The least K for which a split of the sum is worth its partial result.
_SPLIT_K = 256


class Parts(NamedTuple):
    LEFT: int
    RIGHT: int
    # Parts `i` and `j` are multiplied if `i + j` is below this. The others are too small to show in the result.
    ORDERS: int
    BM: int
    BN: int
    BK: int


@triton.jit
def _add_parts(total: tl.tensor, left: tl.tensor, right: tl.tensor, P: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    for i in tl.static_range(P.LEFT):
        left_part = left.to(PART)
        left = left.to(tl.float32) - left_part.to(tl.float32)
        rest = right
        for j in tl.static_range(P.RIGHT):
            if i + j < P.ORDERS:
                right_part = rest.to(PART)
                rest = rest.to(tl.float32) - right_part.to(tl.float32)
                total = tl.dot(left_part, right_part, total)
                if P.LEFT > 1:
                    total = finished(total)
    return total


@triton.jit
def _add_splits(partial: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, SPLITS: tl.constexpr) -> None:
    for first in range(tl.program_id(0) * 1024, SIZE, tl.num_programs(0) * 1024):
        places = first + tl.arange(0, 1024)
        pointers, total = partial + places, tl.zeros((1024,), tl.float32)
        for _ in tl.static_range(SPLITS):
            total += tl.load(pointers, places < SIZE, other=0.0)
            pointers += SIZE
        tl.store(out + places, total.to(out.dtype.element_ty), places < SIZE)


@triton.jit
def router_product_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    K: tl.tensor,
    earlier_partial: tl.tensor,
    earlier_out: tl.tensor,
    EARLIER_SIZE: tl.constexpr,
    EARLIER_SPLITS: tl.constexpr,
    N: tl.constexpr,
    LEFT_ROW: tl.constexpr,
    LEFT_COL: tl.constexpr,
    RIGHT_ROW: tl.constexpr,
    RIGHT_COL: tl.constexpr,
    SPLITS: tl.constexpr,
    P: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """`out[s]` is the product over every `SPLITS`-th block of K, from block `s` on.

    It also adds up the splits of an earlier product, if given, which spares the host a launch.
    """
    if earlier_partial is not None:
        _add_splits(earlier_partial, earlier_out, EARLIER_SIZE, EARLIER_SPLITS)
    COL_TILES: tl.constexpr = (N + P.BN - 1) // P.BN
    split = tl.program_id(0) // COL_TILES % SPLITS
    rows = (tl.program_id(0) // (COL_TILES * SPLITS) * P.BM + tl.arange(0, P.BM))[:, None]
    cols = (tl.program_id(0) % COL_TILES * P.BN + tl.arange(0, P.BN))[None, :]
    left_rows, right_cols = left + rows.to(tl.int64) * LEFT_ROW, right + cols.to(tl.int64) * RIGHT_COL
    total = tl.zeros((P.BM, P.BN), tl.float32)
    steps = tl.maximum(((K + P.BK - 1) // P.BK - split + SPLITS - 1) // SPLITS, 1)
    tl.assume(steps > 0)  # ptxas serialises the products of a loop that may not run
    for step in range(steps):
        inner = (split + step * SPLITS) * P.BK + tl.arange(0, P.BK)
        wide, within = inner.to(tl.int64), inner < K
        left_tile = tl.load(left_rows + wide[None, :] * LEFT_COL, (rows < height) & within[None, :], other=0.0)
        right_tile = tl.load(right_cols + wide[:, None] * RIGHT_ROW, within[:, None] & (cols < N), other=0.0)
        total = _add_parts(total, left_tile, right_tile, P, PART)
    places = (split.to(tl.int64) * height + rows) * N + cols
    tl.store(out + places, total.to(out.dtype.element_ty), (rows < height) & (cols < N))


@triton.jit
def router_sum_kernel(partial: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, SPLITS: tl.constexpr) -> None:
    _add_splits(partial, out, SIZE, SPLITS)


class _Result(NamedTuple):
    out: Tensor
    # `[splits, *out.shape]`, if `out` still waits for their sum.
    partial: Tensor | None = None

    def sizes(self) -> tuple[int, int]:
        return (0, 0) if self.partial is None else (self.out.shape[0] * self.out.shape[1], self.partial.shape[0])


def _product(
    run: Runner,
    left: Tensor,
    right: Tensor,
    strides: dict[str, int],
    dtype: torch.dtype,
    *,
    splits_k: bool = False,
    earlier: _Result | None = None,
) -> _Result:
    """`left @ right` as `dtype`. `strides` are those of the two, which are dense in one order or the other."""
    (height, K), width = left.shape, right.shape[1]
    if run.known(K == 0):
        return _Result(run.zeros((height, width), dtype))
    out = run.empty((height, width), dtype)
    if run.is_empty(out):
        return _Result(out)
    native, orders = left.dtype == right.dtype != torch.float32, 3 if dtype == torch.float32 else 2
    lefts, rights = (1 if native else min(_PARTS[each.dtype], orders) for each in (left, right))
    kind, sizes = "router_wgrad" if splits_k else "router", (run.hint(height), run.hint(K), width)
    shape = choose(run, Problem(kind, 1, *sizes, width=2 if native else 4, out_width=dtype.itemsize)).tiles
    parts = Parts(lefts, rights, orders, BM=shape.rows, BN=shape.cols, BK=shape.K)
    tiles, splits = cdiv(height, parts.BM) * cdiv(width, parts.BN), 1
    if splits_k:
        wanted = min(2 * run.card.sms // tiles, run.hint(K) // _SPLIT_K)
        splits = block_for(wanted // 2 + 1, 32)
    partial = None if splits == 1 else run.empty((splits, height, width), torch.float32)
    part = tl.float16 if native and left.dtype == torch.float16 else tl.bfloat16
    constants = dict(strides, N=width, SPLITS=splits, P=parts, PART=part, EARLIER_SIZE=0, EARLIER_SPLITS=0)
    arguments = dict(left=left, right=right, out=out if partial is None else partial, height=height, K=K)
    arguments.update(earlier_partial=None, earlier_out=None)
    if earlier is not None:
        arguments.update(earlier_partial=earlier.partial, earlier_out=earlier.out)
        constants["EARLIER_SIZE"], constants["EARLIER_SPLITS"] = earlier.sizes()
    run.launch(router_product_kernel, arguments, [Config(tiles * splits, constants, shape.warps, shape.stages)])
    return _Result(out, partial)


def logits(run: Runner, tokens: Tensor, weight: Tensor) -> Tensor:
    hidden = weight.shape[1]
    strides = dict(LEFT_ROW=hidden, LEFT_COL=1, RIGHT_ROW=1, RIGHT_COL=hidden)
    return _product(run, run.contiguous(tokens), run.contiguous(weight).mT, strides, torch.float32).out


def gradients(
    run: Runner, grad: Tensor, tokens: Tensor | None, weight: Tensor | None, dtypes: tuple[torch.dtype, torch.dtype]
) -> tuple[Tensor, Tensor]:
    """Those of the tokens and of the weight, from the logits' contiguous one. Each is empty without its operand."""
    (token_dtype, weight_dtype), experts = dtypes, grad.shape[1]
    if tokens is None:
        d_weight = _Result(run.empty((0,), weight_dtype))
    else:
        strides = dict(LEFT_ROW=1, LEFT_COL=experts, RIGHT_ROW=tokens.shape[1], RIGHT_COL=1)
        d_weight = _product(run, grad.mT, run.contiguous(tokens), strides, weight_dtype, splits_k=True)
    # A graph that does not know its token count may find no CTA to share the sum with.
    shares = weight is not None and d_weight.partial is not None and run.known(grad.shape[0] > 0)
    if d_weight.partial is not None and not shares:
        size, splits = d_weight.sizes()
        adding = Config(cdiv(size, 1024), dict(SIZE=size, SPLITS=splits))
        run.launch(router_sum_kernel, dict(partial=d_weight.partial, out=d_weight.out), [adding])
    if weight is None:
        return run.empty((0,), token_dtype), d_weight.out
    strides = dict(LEFT_ROW=experts, LEFT_COL=1, RIGHT_ROW=weight.shape[1], RIGHT_COL=1)
    d_tokens = _product(run, grad, run.contiguous(weight), strides, token_dtype, earlier=d_weight if shares else None)
    return d_tokens.out, d_weight.out
