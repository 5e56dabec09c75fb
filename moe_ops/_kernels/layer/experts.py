"""The expert layer's forward pass, and its up projection with the activation in the epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from ..._plain.activations import ACTIVATIONS
from ..._runtime.dtypes import gathers_in_loads
from ..._runtime.runner import Runner
from ..common.activation import activate, activation_constants
from ..common.tiles import alternate_columns, halves, open_output, row_probs, store_rows
from ..gemm.grouped_mm import plan_product, product
from ..gemm.product import load_bias, multiply, open_rows, open_weights, source_rows
from ..routing.permute import permute, unpermute
from ..routing.schedule import locate


@triton.jit(do_not_specialize=["x_rows", "num_rows", "num_slots"])
def up_projection_kernel(
    x: tl.tensor,
    w: tl.tensor,
    table: tl.tensor,
    slot_of_row: tl.tensor,
    bias: tl.tensor,
    probs: tl.tensor,
    prob_slots: tl.tensor,
    hidden: tl.tensor,
    out: tl.tensor,
    x_rows: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    E: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    X_LOAD: tl.constexpr,
    W_LOAD: tl.constexpr,
    TMA_STORE: tl.constexpr,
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
    """Writes the activation to `out`, whose rows past the last group nothing reads, and its input to `hidden`."""
    PAIRED: tl.constexpr = LAYOUT == "halves"
    I: tl.constexpr = N if LAYOUT == "ungated" else N // 2
    HALF: tl.constexpr = BN // 2
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    left = open_rows(x, x_rows, x_strides, K, BM, BK, X_LOAD)
    right = open_weights(w, w_strides, E, K, N, BK, BN, W_LOAD, PAIRED)
    target = open_output(out, I, I, BM, HALF, TMA_STORE)
    if hidden is not None:
        if PAIRED:
            gates = open_output(hidden, N, I, BM, HALF, TMA_STORE)
            ups = open_output(hidden + I, N, I, BM, HALF, TMA_STORE)
        else:
            saved = open_output(hidden, N, N, BM, HALF, TMA_STORE)

    for tile in tl.range(tl.program_id(0), tl.load(table) * COL_TILES, tl.num_programs(0), flatten=FLATTEN):
        expert, first, end, col_tile = locate(table, tile, COL_TILES, BM)
        sources, live = source_rows(slot_of_row, first, end, x_rows, TOP_K, BM)
        total = multiply(
            left, x_strides, first, sources, live, right, w_strides, expert, col_tile,
            K, N, BK, BN, X_LOAD, W_LOAD, PAIRED, SUM, PRECISION,
        )  # fmt: skip
        if bias is not None:
            lanes = tl.arange(0, BN)[None, :]
            cols = (col_tile * HALF + lanes % HALF + lanes // HALF * I) if PAIRED else (col_tile * BN + lanes)
            total += load_bias(bias, expert, cols, cols < N, N, x.dtype.element_ty).to(SUM)

        low, high = halves(total)
        if hidden is not None:
            if PAIRED:
                store_rows(gates, low, first, end, col_tile * HALF, N, I, TMA_STORE)
                store_rows(ups, high, first, end, col_tile * HALF, N, I, TMA_STORE)
            else:
                store_rows(saved, low, first, end, col_tile * BN, N, N, TMA_STORE)
                store_rows(saved, high, first, end, col_tile * BN + HALF, N, N, TMA_STORE)

        weight = row_probs(probs, prob_slots, first + tl.arange(0, BM), end, num_slots, SUM)
        if LAYOUT == "ungated":
            value = activate(low, low, CURVE, LAYOUT, ALPHA, LIMIT)[0] * weight
            store_rows(target, value, first, end, col_tile * BN, I, I, TMA_STORE)
            value = activate(high, high, CURVE, LAYOUT, ALPHA, LIMIT)[0] * weight
            store_rows(target, value, first, end, col_tile * BN + HALF, I, I, TMA_STORE)
        else:
            if not PAIRED:
                low, high = alternate_columns(total)
            value = activate(low, high, CURVE, LAYOUT, ALPHA, LIMIT)[0] * weight
            store_rows(target, value, first, end, col_tile * HALF, I, I, TMA_STORE)

    if hidden is not None:
        for spare in range(tl.load(table + 1) + 16 * tl.program_id(0), num_rows, 16 * tl.num_programs(0)):
            for col in range(0, N, BN):
                store_rows(hidden, tl.zeros((16, BN), SUM), spare, num_rows, col, N, N, False)


def experts(
    run: Runner,
    x: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    offsets: Tensor,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_master: Tensor | None,
    down_master: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    probs_first: bool,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """The layer's output, and the pre-activation if `save` asks for it."""
    num_rows, top_k = slot_of_row.shape[0], row_of_slot.shape[1]
    hidden_shape = (num_rows if save else 0, w_up.shape[1])
    if run.is_empty(row_of_slot, slot_of_row):
        return run.zeros((x.shape[0], w_down.shape[1]), x.dtype), run.zeros(hidden_shape, x.dtype)

    gathers = gathers_in_loads(w_up.shape[1])
    arguments, choices, samples = plan_product(
        run,
        x if gathers else permute(run, x, row_of_slot, slot_of_row),
        w_up.mT,
        offsets,
        slot_of_row if gathers else None,
        top_k,
        paired=ACTIVATIONS[activation].layout == "halves",
    )
    hidden = run.empty(hidden_shape, x.dtype)
    activated = run.empty((num_rows, w_down.shape[2]), x.dtype)
    early = probs if probs_first else None
    arguments.update(
        bias=run.dense(up_bias),
        probs=run.dense(early),
        prob_slots=None if early is None else run.contiguous(slot_of_row),
        num_slots=x.shape[0] * top_k,
        hidden=hidden if save else None,
        out=activated,
        TMA_STORE=run.tma_reads(activated),
        **activation_constants(activation, alpha, limit),
    )
    configs = [tiles.config(run.card, FLATTEN=tiles.flatten) for tiles in choices]
    run.launch(up_projection_kernel, arguments, configs, samples=samples)

    rows = product(run, activated, w_down.mT, offsets, down_bias, x.dtype)
    return unpermute(run, rows, row_of_slot, slot_of_row, None if probs_first else probs), hidden
