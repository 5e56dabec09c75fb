"""Backward through the down projection, with the activation's gradient in the product's epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._plain.activations import ACTIVATIONS
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.activation import (
    activation_backward,
    activation_constants,
    differentiate,
    gradient_outputs,
    load_gate_and_up,
)
from ..common.tiles import quarters, row_probs
from ..gemm.grouped_mm import plan_product, product
from ..gemm.product import multiply, open_rows, open_weights
from ..routing.schedule import locate


@triton.jit(do_not_specialize=["x_rows", "num_slots"])
def down_backward_kernel(
    x: tl.tensor,
    w: tl.tensor,
    table: tl.tensor,
    hidden: tl.tensor,
    slot_of_row: tl.tensor,
    probs: tl.tensor,
    d_hidden: tl.tensor,
    weighted: tl.tensor,
    partials: tl.tensor,
    x_rows: tl.tensor,
    num_slots: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    E: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    X_LOAD: tl.constexpr,
    W_LOAD: tl.constexpr,
    CURVE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Leaves the rows past the last group unwritten: only grouped products read the results."""
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    PART: tl.constexpr = BN // 4
    NARROW: tl.constexpr = hidden.dtype.element_ty
    left = open_rows(x, x_rows, x_strides, K, BM, BK, X_LOAD)
    right = open_weights(w, w_strides, E, K, N, BK, BN, W_LOAD, False)

    for tile in tl.range(tl.program_id(0), tl.load(table) * COL_TILES, tl.num_programs(0), flatten=FLATTEN):
        expert, first, end, col_tile = locate(table, tile, COL_TILES, BM)
        index = first + tl.arange(0, BM)
        total = multiply(
            left, x_strides, first, index, index < end, right, w_strides, expert, col_tile,
            K, N, BK, BN, X_LOAD, W_LOAD, False, SUM, PRECISION,
        )  # fmt: skip
        rows, live = index.to(tl.int64)[:, None], (index < end)[:, None]
        # Each quarter's pre-activation is loaded one quarter early, which is all that the registers hold.
        next_gate, next_up = load_gate_and_up(hidden, rows, live, col_tile * BN, N, PART, LAYOUT, NARROW)
        weight = row_probs(probs, slot_of_row, index, end, num_slots, SUM)
        parts = quarters(total.to(NARROW))
        dots = tl.zeros((BM,), SUM)
        for part in tl.static_range(4):
            col = col_tile * BN + part * PART
            gate, up = next_gate, next_up
            if part < 3:
                next_gate, next_up = load_gate_and_up(hidden, rows, live, col + PART, N, PART, LAYOUT, NARROW)
            terms = differentiate(
                parts[part].to(SUM), gate.to(SUM), up.to(SUM), weight, d_hidden, weighted, rows, live, col,
                N, CURVE, LAYOUT, ALPHA, LIMIT,
            )  # fmt: skip
            dots += tl.sum(terms, 1)
        if partials is not None:
            tl.store(partials + index.to(tl.int64) * COL_TILES + col_tile, dots, index < end)


@triton.jit(do_not_specialize=["num_rows"])
def sum_partials_kernel(
    partials: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    total = tl.zeros((BM, BN), tl.float32)
    for col in range(0, N, BN):
        cols = (col + tl.arange(0, BN))[None, :]
        total += tl.load(
            partials + rows[:, None] * N + cols, (rows < tl.load(table + 1))[:, None] & (cols < N), other=0.0
        )
    tl.store(out + rows, tl.sum(total, 1), rows < num_rows)


def down_backward(
    run: Runner,
    hidden: Tensor,
    grad: Tensor,
    w_down: Tensor,
    offsets: Tensor,
    slot_of_row: Tensor,
    probs: Tensor | None,
    num_slots: int,
    activation: str,
    alpha: float,
    limit: float,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    """`activation_backward` of `grad @ w_down`. The fused form is tuned to Hopper's registers."""
    fuses = run.card.capability == 90 and run.tma_reads(grad) and ACTIVATIONS[activation].layout != "interleaved"
    if not fuses or run.is_empty(hidden, grad):
        upstream = product(run, grad, w_down, offsets, None, hidden.dtype)
        return activation_backward(
            run, hidden, upstream, slot_of_row, probs, num_slots, activation, alpha, limit, wanted
        )

    num_rows, width = hidden.shape[0], w_down.shape[2]
    d_hidden, weighted, d_probs = gradient_outputs(run, hidden, width, wanted)
    arguments, (tiles, *_), _ = plan_product(run, grad, w_down, offsets, None, 1)
    col_tiles = cdiv(width, tiles.cols)
    partials = run.empty((num_rows, col_tiles), torch.float32) if wanted[2] else None
    del arguments["num_rows"], arguments["TOP_K"]
    arguments.update(
        hidden=run.contiguous(hidden),
        slot_of_row=run.contiguous(slot_of_row),
        probs=run.dense(probs),
        d_hidden=d_hidden if wanted[0] else None,
        weighted=weighted if wanted[1] else None,
        partials=partials,
        num_slots=num_slots,
        **activation_constants(activation, alpha, limit),
    )
    run.launch(down_backward_kernel, arguments, [tiles.config(run.card, FLATTEN=tiles.flatten)])
    if partials is not None:
        summing = dict(partials=partials, table=arguments["table"], out=d_probs, num_rows=num_rows, N=col_tiles)
        run.launch(
            sum_partials_kernel, summing, [Config(cdiv(num_rows, 128), dict(BM=128, BN=block_for(col_tiles, 32)))]
        )
    return d_hidden, weighted, d_probs
