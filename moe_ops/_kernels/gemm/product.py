"""The main loop that every row-by-weight product shares: a tile of `x[R, K] @ w[E, K, N]`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Runner, sum_type
from ..common.tiles import below, slots_of


@triton.jit
def open_rows(
    x: tl.tensor,
    x_rows: tl.tensor,
    strides: tl.tuple,
    K: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    X_LOAD: tl.constexpr,
) -> tl.tensor:
    if X_LOAD == "tma":
        return tl.make_tensor_descriptor(x, [tl.cast(x_rows, tl.int32), K], [strides[0], 1], [BM, BK])
    else:
        return x


@triton.jit
def open_weights(
    w: tl.tensor,
    strides: tl.tuple,
    E: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    W_LOAD: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """With `PAIRED`, a tile takes half of its columns from each half of the weight, so gate and up meet in it."""
    if W_LOAD == "pointers":
        return w
    elif W_LOAD == "tma_nk":
        if PAIRED:
            half = tl.cast(strides[2], tl.int64) * (N // 2)
            return tl.make_tensor_descriptor(
                w, [E, 2, N // 2, K], [strides[0], half, strides[2], 1], [1, 2, BN // 2, BK]
            )
        else:
            return tl.make_tensor_descriptor(w, [E, N, K], [strides[0], strides[2], 1], [1, BN, BK])
    else:
        return tl.make_tensor_descriptor(w, [E, K, N], [strides[0], strides[1], 1], [1, BK, BN])


@triton.jit
def source_rows(
    slot_of_row: tl.tensor, first: tl.tensor, end: tl.tensor, x_rows: tl.tensor, TOP_K: tl.constexpr, BM: tl.constexpr
) -> tl.tuple:
    """The rows of `x` behind a tile's rows, and which of them exist: tokens if there is a map, else themselves."""
    rows = first + tl.arange(0, BM)
    if slot_of_row is None:
        return rows, rows < end
    else:
        slots, live = slots_of(slot_of_row, rows, rows < end, x_rows * TOP_K)
        return slots // TOP_K, live


@triton.jit
def load_rows(
    x: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    depth: tl.tensor,
    K: tl.constexpr,
    BK: tl.constexpr,
    X_LOAD: tl.constexpr,
) -> tl.tensor:
    """A `[BM, BK]` tile. TMA also brings rows of the next group, whose results are never stored."""
    if X_LOAD == "tma":
        return x.load([first, depth])
    else:
        ks = (depth + tl.arange(0, BK))[None, :]
        pointers = x + rows.to(tl.int64)[:, None] * strides[0] + ks.to(tl.int64) * strides[1]
        return tl.load(pointers, live[:, None] & below(ks, K, BK), other=0.0)


@triton.jit
def load_weights(
    w: tl.tensor,
    strides: tl.tuple,
    expert: tl.tensor,
    depth: tl.tensor,
    col_tile: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    W_LOAD: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """A `[BK, BN]` tile, with zeros outside the weight."""
    if W_LOAD == "tma_kn":
        return tl.reshape(w.load([expert, depth, col_tile * BN]), (BK, BN))
    elif W_LOAD == "tma_nk":
        if PAIRED:
            return tl.reshape(w.load([expert, 0, col_tile * (BN // 2), depth]), (BN, BK)).T
        else:
            return tl.reshape(w.load([expert, col_tile * BN, depth]), (BN, BK)).T
    else:
        ks = (depth + tl.arange(0, BK))[:, None]
        lanes = tl.arange(0, BN)[None, :]
        if PAIRED:
            within = col_tile * (BN // 2) + lanes % (BN // 2)
            cols = lanes // (BN // 2) * (N // 2) + within
            inside = below(within, N // 2, BN // 2)
        else:
            cols = col_tile * BN + lanes
            inside = cols < N
        base = w + tl.cast(expert, tl.int64) * strides[0]
        pointers = base + ks.to(tl.int64) * strides[1] + cols.to(tl.int64) * strides[2]
        return tl.load(pointers, below(ks, K, BK) & inside, other=0.0)


@triton.jit
def multiply(
    x: tl.tensor,
    x_strides: tl.tuple,
    first: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    expert: tl.tensor,
    col_tile: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    X_LOAD: tl.constexpr,
    W_LOAD: tl.constexpr,
    PAIRED: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((rows.shape[0], BN), SUM)
    for step in range((K + BK - 1) // BK):
        left = load_rows(x, x_strides, first, rows, live, step * BK, K, BK, X_LOAD)
        right = load_weights(w, w_strides, expert, step * BK, col_tile, K, N, BK, BN, W_LOAD, PAIRED)
        if PRECISION == "promoted":
            # Hopper's fp8 accumulator keeps about 14 bits, so each step's product is added in fp32.
            total = tl.dot(left, right, total, max_num_imprecise_acc=BK)
        else:
            total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=SUM)
    return total


@triton.jit
def multiply_blocks(
    x: tl.tensor,
    x_strides: tl.tuple,
    first: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    w_strides: tl.tuple,
    expert: tl.tensor,
    col_tile: tl.tensor,
    x_scales: tl.tensor,
    x_step: tl.tensor,
    w_scales: tl.tensor,
    w_scale_strides: tl.tuple,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    X_LOAD: tl.constexpr,
    W_LOAD: tl.constexpr,
) -> tl.tensor:
    """`multiply` with new scales at each step. `x_scales` points at each row's first, `w_scales` at the expert's."""
    tl.static_assert(BK == 128 and BN <= 128)
    STEPS: tl.constexpr = (K + BK - 1) // BK
    tile_scales = w_scales + col_tile * BN // 128 * w_scale_strides[2]
    total = tl.zeros((rows.shape[0], BN), tl.float32)
    if STEPS > 0:
        # Triton pipelines only loads that feed a product, so each step fetches the next one's scales by hand.
        x_next, w_next = tl.load(x_scales, live, other=0.0), tl.load(tile_scales)
        for step in range(STEPS):
            factor = x_next * w_next
            ahead = tl.minimum(step + 1, STEPS - 1)
            x_next = tl.load(x_scales + ahead * x_step, live, other=0.0)
            w_next = tl.load(tile_scales + ahead * w_scale_strides[1])
            left = load_rows(x, x_strides, first, rows, live, step * BK, K, BK, X_LOAD)
            right = load_weights(w, w_strides, expert, step * BK, col_tile, K, N, BK, BN, W_LOAD, False)
            total += tl.dot(left, right) * factor[:, None]
    return total


@triton.jit
def load_bias(
    bias: tl.tensor, expert: tl.tensor, cols: tl.tensor, mask: tl.tensor, N: tl.constexpr, ROUND: tl.constexpr
) -> tl.tensor:
    """One row of a contiguous `[E, N]` bias, rounded to the operands' type as a cast of the parameter would."""
    return tl.load(bias + tl.cast(expert, tl.int64) * N + cols, mask, other=0.0).to(ROUND)


def precision(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def operands(run: Runner, x: Tensor, w: Tensor, *, gathered: bool = False, paired: bool = False) -> dict[str, Any]:
    """The kernel arguments that describe both operands and how to load them. `w` is `[E, K, N]` or `[K, N]`."""
    # A lone matrix is one expert, with any stride that a descriptor accepts.
    experts, strides = (w.shape[0], w.stride()) if len(w.shape) == 3 else (1, (16, *w.stride()))
    if run.tma_reads(w.mT):
        w_load = "tma_nk"
    elif run.tma_reads(w) and not paired:
        w_load = "tma_kn"
    else:
        w_load = "pointers"
    return dict(
        x=x,
        x_rows=x.shape[0],
        x_strides=x.stride(),
        w=w,
        w_strides=strides,
        E=experts,
        K=w.shape[-2],
        N=w.shape[-1],
        X_LOAD="tma" if not gathered and run.tma_reads(x) else "pointers",
        W_LOAD=w_load,
        SUM=sum_type(x.dtype),
        PRECISION=precision(x.dtype),
    )
