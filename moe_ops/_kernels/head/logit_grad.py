"""The gradient of recomputed logits, and the row scaling around the loss's dense products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import banded, halves, open_output, store_rows, store_tile
from ..gemm.product import multiply, open_rows, open_weights
from .operands import load_labels, plan_head, through_softcap, to_logits


@triton.jit(do_not_specialize=["x_rows"])
def logit_grad_kernel(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    lse: tl.tensor,
    d_lse: tl.tensor,
    d_picked: tl.tensor,
    d_total: tl.tensor,
    d_entropy: tl.tensor,
    out: tl.tensor,
    x_rows: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    X_LOAD: tl.constexpr,
    W_LOAD: tl.constexpr,
    TMA_STORE: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    left = open_rows(x, x_rows, x_strides, K, BM, BK, X_LOAD)
    right = open_weights(w, w_strides, 1, K, N, BK, BN, W_LOAD, False)
    target = open_output(out, N, N, BM, BN // 2, TMA_STORE)
    end = tl.cast(x_rows, tl.int32)
    row_tiles = tl.cdiv(end, BM)

    for tile in tl.range(tl.program_id(0), row_tiles * COL_TILES, tl.num_programs(0), flatten=FLATTEN):
        row_tile, col_tile = banded(tile, row_tiles, COL_TILES, 16)
        first = row_tile * BM
        rows = first + tl.arange(0, BM)
        live = rows < end
        total = multiply(
            left, x_strides, first, rows, live, right, w_strides, 0, col_tile,
            K, N, BK, BN, X_LOAD, W_LOAD, False, SUM, PRECISION,
        )  # fmt: skip
        lanes = tl.arange(0, BN)[None, :]
        cols = col_tile * BN + lanes
        logits = to_logits(total, bias, cols, N, SOFTCAP, SCALE, x.dtype.element_ty)
        log_probs = logits - tl.load(lse + rows, live, other=0.0)[:, None]
        probs = tl.exp2(log_probs * 1.4426950408889634)
        grad = probs * tl.load(d_lse + rows, live, other=0.0)[:, None]
        if d_entropy is not None:
            grad -= tl.where(probs == 0, 0.0, probs * log_probs) * tl.load(d_entropy + rows, live, other=0.0)[:, None]
        if d_total is not None:
            spread = tl.load(d_total + rows, live, other=0.0)[:, None]
            grad += spread if class_weight is None else spread * tl.load(class_weight + cols, cols < N, other=0.0)
        place = load_labels(labels, rows, live, N) - col_tile * BN
        grad = tl.where(lanes == place[:, None], grad + tl.load(d_picked + rows, live, other=0.0)[:, None], grad)
        low, high = halves(through_softcap(grad, logits, SOFTCAP))
        store_rows(target, low, first, end, col_tile * BN, N, N, TMA_STORE)
        store_rows(target, high, first, end, col_tile * BN + BN // 2, N, N, TMA_STORE)


def logit_grad(
    run: Runner,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softcap: float,
    scale: float,
    class_weight: Tensor | None,
    *vectors: Tensor | None,
) -> Tensor:
    out = run.empty((x.shape[0], w.shape[0]), x.dtype)
    arguments, tiles = plan_head(run, x, w, bias, labels, softcap, scale, class_weight)
    for name, vector in zip(("lse", "d_lse", "d_picked", "d_total", "d_entropy"), vectors, strict=True):
        arguments[name] = run.dense(vector)
    arguments.update(out=out, TMA_STORE=run.tma_reads(out))
    run.launch(logit_grad_kernel, arguments, [tiles.config(run.card, FLATTEN=tiles.flatten)])
    return out


@triton.jit(do_not_specialize=["num_rows"])
def scale_rows_kernel(
    matrix: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    strides: tl.tuple,
    factor_stride: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM))[:, None]
    factor = tl.load(factors + rows * factor_stride, rows < num_rows)
    for col in range(0, N, BN):
        cols = (col + tl.arange(0, BN))[None, :]
        mask = (rows < num_rows) & (cols < N)
        values = tl.load(matrix + rows * strides[0] + cols.to(tl.int64) * strides[1], mask)
        store_tile(out, rows, cols, values.to(factor.dtype) * factor, mask, N)


def scale_rows(run: Runner, matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    num_rows, width = matrix.shape
    out = run.empty((num_rows, width), dtype)
    if not run.is_empty(out):
        arguments = dict(
            matrix=matrix,
            factors=factors,
            out=out,
            num_rows=num_rows,
            strides=matrix.stride(),
            factor_stride=factors.stride(0),
            N=width,
        )
        cols = block_for(width, 256)
        config = Config(cdiv(num_rows, 2048 // cols), dict(BM=2048 // cols, BN=cols))
        run.launch(scale_rows_kernel, arguments, [config], result="out")
    return out
