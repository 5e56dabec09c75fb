"""The gradient of recomputed logits, and the row scaling around the loss's dense products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats.operands import Head, Upstream
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import banded, halves, open_output, store_rows, store_tile
from ..gemm.loading import Left, Operands, Right, open_rows, open_weights
from ..gemm.product import multiply
from .operands import dense_tile, load_labels, plan_head, through_softcap, to_logits


@triton.jit(do_not_specialize=["x_rows"])
def logit_grad_kernel(
    x: Left,
    w: Right,
    labels: tl.tensor,
    class_weight: tl.tensor,
    upstream: Upstream,
    out: tl.tensor,
    x_rows: tl.tensor,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    P: tl.constexpr,
) -> None:
    COL_TILES: tl.constexpr = (P.N + P.BN - 1) // P.BN
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))
    output = open_output(out, P.N, P.N, P)
    end = tl.cast(x_rows, tl.int32)
    row_tiles = tl.cdiv(end, P.BM)

    for index in tl.range(tl.program_id(0), row_tiles * COL_TILES, tl.num_programs(0), flatten=P.FLATTEN):
        row_tile, col_tile = banded(index, row_tiles, COL_TILES, 16)
        tile = dense_tile(row_tile, col_tile, end, P)
        rows, live = tile.sources, tile.live
        total = multiply(operands, tile, P)
        lanes = tl.arange(0, P.BN)[None, :]
        cols = col_tile * P.BN + lanes
        logits = to_logits(total, SOFTCAP, SCALE)
        log_probs = logits - tl.load(upstream.lse + rows, live, other=0.0)[:, None]
        probs = tl.exp2(log_probs * 1.4426950408889634)
        grad = probs * tl.load(upstream.d_lse + rows, live, other=0.0)[:, None]
        if upstream.d_entropy is not None:
            grad -= (
                tl.where(probs == 0, 0.0, probs * log_probs)
                * tl.load(upstream.d_entropy + rows, live, other=0.0)[:, None]
            )
        if upstream.d_total is not None:
            spread = tl.load(upstream.d_total + rows, live, other=0.0)[:, None]
            grad += spread if class_weight is None else spread * tl.load(class_weight + cols, cols < P.N, other=0.0)
        place = load_labels(labels, rows, live, P.N) - col_tile * P.BN
        grad = tl.where(
            lanes == place[:, None], grad + tl.load(upstream.d_picked + rows, live, other=0.0)[:, None], grad
        )
        low, high = halves(through_softcap(grad, logits, SOFTCAP))
        store_rows(output, low, tile.first, end, col_tile * P.BN)
        store_rows(output, high, tile.first, end, col_tile * P.BN + P.BN // 2)


def logit_grad(run: Runner, head: Head, class_weight: Tensor | None, upstream: Upstream) -> Tensor:
    out = run.empty((head.x.shape[0], head.w.shape[0]), head.x.dtype)
    product, choice, arguments = plan_head(run, "logit_grad", head, class_weight)
    arguments.update(upstream=Upstream._make(map(run.dense, upstream)), out=out)
    run.launch(logit_grad_kernel, arguments, product.configs(choice, tma_store=run.tma_reads(out)))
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
