"""The gradient of recomputed logits."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Runner
from ..._values.head import Head, Pulls
from ..common.tiles import banded, halves, open_output, store_rows
from ..gemm.loading import Left, Operands, Right, open_rows, open_weights
from ..gemm.product import multiply
from .operands import (
    Settings,
    capped,
    counted_rows,
    dense_tile,
    is_column,
    load_labels,
    plan_head,
    power,
    through_cap,
    times,
)


@triton.jit(do_not_specialize=["x_rows"])
def logit_grad_kernel(
    x: Left,
    w: Right,
    head: Settings,
    class_weight: tl.tensor,
    pulls: Pulls,
    out: tl.tensor,
    x_rows: tl.tensor,
    P: tl.constexpr,
) -> None:
    COL_TILES: tl.constexpr = (P.N + P.BN - 1) // P.BN
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))
    output = open_output(out, P.N, P.N, P)
    end = counted_rows(head.live, x_rows)
    row_tiles = tl.cdiv(end, P.BM)

    for index in tl.range(tl.program_id(0), row_tiles * COL_TILES, tl.num_programs(0), flatten=P.FLATTEN):
        row_tile, col_tile = banded(index, row_tiles, COL_TILES, 16)
        tile = dense_tile(row_tile, col_tile, end, P)
        rows, live = tile.sources, tile.live
        sides = halves(times(multiply(operands, tile, P), head.scale))
        lse = tl.load(pulls.lse + rows, live, other=0.0)[:, None]
        spread = tl.load(pulls.spread + rows, live, other=0.0)[:, None]
        label = load_labels(head.labels, rows, live, P.N)
        at_label = tl.load(pulls.at_label + rows, live, other=0.0)[:, None]
        if pulls.d_entropy is not None:
            d_entropy = tl.load(pulls.d_entropy + rows, live, other=0.0)[:, None]
        if pulls.at_top is not None:
            top = load_labels(pulls.top, rows, live, P.N)
            at_top = tl.load(pulls.at_top + rows, live, other=0.0)[:, None]
        if pulls.d_total is not None:
            even = tl.load(pulls.d_total + rows, live, other=0.0)[:, None]

        # Half a tile at a time leaves registers for the parts of the cap.
        lanes = tl.arange(0, P.BN // 2)[None, :]
        for side in tl.static_range(2):
            first_col = col_tile * P.BN + side * (P.BN // 2)
            log_probs = capped(sides[side], head.cap) - lse
            if pulls.d_entropy is None:
                grad = power(log_probs) * spread
            else:
                # Below the bound the probability is 0 in any dtype, and -inf would make that NaN.
                grad = power(log_probs) * (spread - tl.maximum(log_probs, -1e4) * d_entropy)
            if pulls.at_top is not None:
                grad = tl.where(is_column(lanes, top - first_col), at_top, grad)
            grad = tl.where(is_column(lanes, label - first_col), at_label, grad)
            if pulls.d_total is not None:
                cols = first_col + lanes
                grad += even if class_weight is None else even * tl.load(class_weight + cols, cols < P.N, other=0.0)
            store_rows(output, through_cap(grad, sides[side], head.cap), tile.first, end, first_col)


def stats_grad(run: Runner, head: Head, class_weight: Tensor | None, pulls: Pulls) -> Tensor:
    out = run.empty((head.x.shape[0], head.w.shape[0]), head.x.dtype)
    crowded = head.cap is not None and pulls.at_top is not None
    product, choice, arguments = plan_head(run, "logit_grad", head, narrow=crowded or class_weight is not None)
    arguments.update(class_weight=run.dense(class_weight), pulls=Pulls._make(map(run.dense, pulls)), out=out)
    run.launch(logit_grad_kernel, arguments, product.configs(choice, tma_store=run.tma_reads(out)))
    return out
