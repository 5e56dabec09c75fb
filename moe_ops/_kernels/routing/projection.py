"""A router's three products, on the tensor cores, without rounding their fp32 operands to 16 bits.

A tile is split in registers into bf16 parts, each of which holds eight more of its bits. Products of parts are exact.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv

_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
# The least depth for which a split of the sum is worth its partial result.
_SPLIT_DEPTH = 256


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
    return total


@triton.jit
def router_product_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    N: tl.constexpr,
    LEFT_ROW: tl.constexpr,
    LEFT_COL: tl.constexpr,
    RIGHT_ROW: tl.constexpr,
    RIGHT_COL: tl.constexpr,
    SPLITS: tl.constexpr,
    P: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """`out[s]` is the product over every `SPLITS`-th block of the depth, from block `s` on."""
    COL_TILES: tl.constexpr = (N + P.BN - 1) // P.BN
    split = tl.program_id(0) // COL_TILES % SPLITS
    rows = (tl.program_id(0) // (COL_TILES * SPLITS) * P.BM + tl.arange(0, P.BM))[:, None]
    cols = (tl.program_id(0) % COL_TILES * P.BN + tl.arange(0, P.BN))[None, :]
    left_rows, right_cols = left + rows.to(tl.int64) * LEFT_ROW, right + cols.to(tl.int64) * RIGHT_COL
    total = tl.zeros((P.BM, P.BN), tl.float32)
    for block in range(split, (depth + P.BK - 1) // P.BK, SPLITS):
        inner = block * P.BK + tl.arange(0, P.BK)
        wide, within = inner.to(tl.int64), inner < depth
        left_tile = tl.load(left_rows + wide[None, :] * LEFT_COL, (rows < height) & within[None, :], other=0.0)
        right_tile = tl.load(right_cols + wide[:, None] * RIGHT_ROW, within[:, None] & (cols < N), other=0.0)
        total = _add_parts(total, left_tile, right_tile, P, PART)
    places = (split.to(tl.int64) * height + rows) * N + cols
    tl.store(out + places, total.to(out.dtype.element_ty), (rows < height) & (cols < N))


@triton.jit
def add_splits_kernel(
    partial: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partial + split * SIZE + places, places < SIZE, other=0.0)
    tl.store(out + places, total.to(out.dtype.element_ty), places < SIZE)


def _product(
    run: Runner, left: Tensor, right: Tensor, strides: dict[str, int], dtype: torch.dtype, *, splits_depth: bool = False
) -> Tensor:
    """`left @ right` as `dtype`. `strides` are those of the two, which are dense in one order or the other."""
    (height, depth), width = left.shape, right.shape[1]
    if run.known(depth == 0):
        return run.zeros((height, width), dtype)
    out = run.empty((height, width), dtype)
    if run.is_empty(out):
        return out
    native, orders = left.dtype == right.dtype != torch.float32, 3 if dtype == torch.float32 else 2
    lefts, rights = (1 if native else min(_PARTS[each.dtype], orders) for each in (left, right))
    # Tall tiles read the right operand less often, but there must be enough of them to fill the card.
    tall = run.hint(height) > (64 if splits_depth else 64 * run.card.sms // cdiv(width, 128))
    parts = Parts(lefts, rights, orders, BM=128 if tall else 64, BN=block_for(width, 128, 16), BK=64 if native else 32)
    tiles, splits = cdiv(height, parts.BM) * cdiv(width, parts.BN), 1
    if splits_depth:
        wanted = min(2 * run.card.sms // tiles, run.hint(depth) // _SPLIT_DEPTH)
        splits = block_for(wanted // 2 + 1, 32)
    partial = out if splits == 1 else run.empty((splits, height, width), torch.float32)
    part = tl.float16 if native and left.dtype == torch.float16 else tl.bfloat16
    constants = dict(strides, N=width, SPLITS=splits, P=parts, PART=part)
    stages = 4 if native and run.card.shared_memory > 160_000 else 3
    config = Config(tiles * splits, constants, warps=8 if tall else 4, stages=stages)
    run.launch(router_product_kernel, dict(left=left, right=right, out=partial, height=height, depth=depth), [config])
    if splits > 1:
        adding = Config(cdiv(height * width, 512), dict(SIZE=height * width, SPLITS=splits, BLOCK=512))
        run.launch(add_splits_kernel, dict(partial=partial, out=out), [adding])
    return out


def logits(run: Runner, tokens: Tensor, weight: Tensor) -> Tensor:
    hidden = weight.shape[1]
    strides = dict(LEFT_ROW=hidden, LEFT_COL=1, RIGHT_ROW=1, RIGHT_COL=hidden)
    return _product(run, run.contiguous(tokens), run.contiguous(weight).mT, strides, torch.float32)


def token_grad(run: Runner, grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    strides = dict(LEFT_ROW=grad.shape[1], LEFT_COL=1, RIGHT_ROW=weight.shape[1], RIGHT_COL=1)
    return _product(run, run.contiguous(grad), run.contiguous(weight), strides, dtype)


def weight_grad(run: Runner, grad: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    strides = dict(LEFT_ROW=1, LEFT_COL=grad.shape[1], RIGHT_ROW=tokens.shape[1], RIGHT_COL=1)
    return _product(run, run.contiguous(grad).mT, run.contiguous(tokens), strides, dtype, splits_depth=True)
