"""How a kernel sees the operands of `x[R, K] @ w[E, K, N]`, and loads their tiles. `P` is a `Product`.

A format's device functions have these names in scope.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime.scoping import constants_key
from ..common.fp8 import widen  # noqa: F401
from ..common.tiles import below, finished, slots_of


class Left(NamedTuple):
    """The rows, or the tokens behind them if there is a row map."""

    data: Any
    strides: Any
    slot_of_row: Any
    scales: Any
    scale_strides: Any
    adapter: Any = None  # [R, RANK], contiguous and in expert order


class Right(NamedTuple):
    data: Any
    strides: Any
    bias: Any
    scales: Any
    scale_strides: Any
    adapter: Any = None  # [E, RANK, N], dense, in the product's `ADAPTER_ORDER`
    # Of a quantised weight, whose tensors all lie as `[E, out, in]`: a factor for each `[E, out]`.
    row_scales: Any = None
    gate: Any = None  # the first half of the columns, with the strides of `data`, which then holds the second
    zero_points: Any = None


class Product(NamedTuple):
    """All that is constant about a product."""

    E: int
    K: int
    N: int
    TOP_K: int
    X_LOAD: str  # "tma" or "pointers"
    W_LOAD: str  # "tma_nk", "tma_kn" or "pointers"
    # Whether a tile takes half of its columns from each half of the weight, so that gate and up meet in it.
    PAIRED: bool
    TMA_STORE: bool
    SUM: Any
    PRECISION: str
    WIDEN: bool
    # The format's device functions.
    DECODE: Any
    STEP_SCALES: Any
    RESCALE: Any
    BM: int
    BN: int
    BK: int
    FLATTEN: bool
    # An adapter's padded rank, and whether its product is further steps of the main loop rather than a loop after it.
    RANK: int = 0
    JOINED: bool = False
    ADAPTER_ORDER: str = "nk"  # or "kn"
    # A quantised weight's `Coding`, and whether the reduction runs along its `out`.
    CODING: Any = None
    BACK: bool = False
    # The neighbouring weights that each thread decodes, or 0 to take them as the tensor cores deal them.
    RUN: int = 0
    # Whether the sums start from the bias, as those of the warp-specialised kernels do.
    BIAS_FIRST: bool = False
    # Whether a decoding product gives the bits of a dense one. For that, the neighbours along K that Triton deals to a
    # thread, or 0 if it keeps their order, and whether the operands can be loaded four values to an element.
    AS_DENSE: bool = False
    DEALT: int = 0
    BY_FOURS: bool = False
    FOURS_BY_TMA: bool = False  # the weight's

    @property
    def cache_key(self) -> str:
        return constants_key(self)


class Operands(NamedTuple):
    """Triton 3.6 cannot return a tuple that holds `None`, so each kernel builds this itself."""

    x: Left
    w: Right
    x_rows: Any
    left: Any  # from `open_rows`
    right: Any  # from `open_weights`


class Tile(NamedTuple):
    expert: Any
    first: Any
    end: Any  # of the group
    col: Any  # counted in tiles
    # The rows of `x` behind the tile's rows, and which of them exist.
    sources: Any
    live: Any


@triton.jit
def open_rows(x: Left, x_rows: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A pointer or a descriptor, and with the latter a joined adapter's."""
    if P.X_LOAD == "tma":
        height = tl.cast(x_rows, tl.int32)
        own = tl.make_tensor_descriptor(x.data, [height, P.K], [x.strides[0], 1], [P.BM, P.BK])
        if P.JOINED:
            return own, tl.make_tensor_descriptor(x.adapter, [height, P.RANK], [P.RANK, 1], [P.BM, P.BK])
        else:
            return own
    else:
        return x.data


@triton.jit
def _describe_weights(data: tl.tensor, strides: tl.tuple, K: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """Of the last two strides it reads only the outer one."""
    if P.W_LOAD == "tma_kn":
        return tl.make_tensor_descriptor(data, [P.E, K, P.N], [strides[0], strides[1], 1], [1, P.BK, P.BN])
    elif P.PAIRED:
        half = tl.cast(strides[2], tl.int64) * (P.N // 2)
        return tl.make_tensor_descriptor(
            data, [P.E, 2, P.N // 2, K], [strides[0], half, strides[2], 1], [1, 2, P.BN // 2, P.BK]
        )
    else:
        return tl.make_tensor_descriptor(data, [P.E, P.N, K], [strides[0], strides[2], 1], [1, P.BN, P.BK])


@triton.jit
def open_weights(w: Right, P: tl.constexpr) -> tl.tensor:
    """A pointer or a descriptor, and with the latter a joined adapter's."""
    if P.W_LOAD == "pointers":
        return w.data
    elif P.JOINED:
        own = _describe_weights(w.data, w.strides, P.K, P)
        return own, _describe_weights(w.adapter, (P.RANK * P.N, P.N, P.RANK), P.RANK, P)
    else:
        return _describe_weights(w.data, w.strides, P.K, P)


@triton.jit
def _source_at(opened: tl.tuple, k: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Where the step at `k` reads, and its `k` there. A joined adapter follows the operand's last step.

    Choosing the address keeps one load and one product in the loop, which is then pipelined as without an adapter.
    """
    if P.JOINED:
        END: tl.constexpr = (P.K + P.BK - 1) // P.BK * P.BK
        source = opened[0]
        if k >= END:
            source = opened[1]
            k -= END
        return source, k
    else:
        return opened, k


@triton.jit
def source_rows(x: Left, x_rows: tl.tensor, rows: tl.tensor, end: tl.tensor, TOP_K: tl.constexpr) -> tl.tuple:
    """The rows of `x` behind some rows, and which of them exist: tokens if there is a map, else themselves."""
    if x.slot_of_row is None:
        return rows, rows < end
    else:
        slots, live = slots_of(x.slot_of_row, rows, rows < end, x_rows * TOP_K)
        return slots // TOP_K, live


@triton.jit
def tile_columns(tile: Tile, P: tl.constexpr) -> tl.tuple:
    """The weight's columns in a tile, `[1, BN]`, and which of them exist."""
    lanes = tl.arange(0, P.BN)[None, :]
    HALF: tl.constexpr = P.BN // 2
    if P.PAIRED:
        within = tile.col * HALF + lanes % HALF
        return lanes // HALF * (P.N // 2) + within, below(within, P.N // 2, HALF)
    else:
        cols = tile.col * P.BN + lanes
        return cols, cols < P.N


@triton.jit
def load_rows(operands: Operands, tile: Tile, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A `[BM, BK]` tile. TMA also brings rows of the next group, whose results are never stored."""
    if P.X_LOAD == "tma":
        source, start = _source_at(operands.left, k, P)
        return source.load([tile.first, start])
    elif P.JOINED:
        x, own = operands.x, k < P.K
        source, start = _source_at((x.data, x.adapter), k, P)
        ks = (start + tl.arange(0, P.BK))[None, :]
        rows = tl.where(own, tile.sources, tile.first + tl.arange(0, P.BM)).to(tl.int64)[:, None]
        pointers = source + rows * tl.where(own, x.strides[0], P.RANK) + ks
        return tl.load(pointers, tile.live[:, None] & (ks < tl.where(own, P.K, P.RANK)), other=0.0)
    else:
        strides = operands.x.strides
        ks = (k + tl.arange(0, P.BK))[None, :]
        pointers = operands.left + tile.sources.to(tl.int64)[:, None] * strides[0] + ks.to(tl.int64) * strides[1]
        return tl.load(pointers, tile.live[:, None] & below(ks, P.K, P.BK), other=0.0)


@triton.jit
def load_weights(operands: Operands, tile: Tile, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A `[BK, BN]` tile as it is stored, with zeros outside the weight."""
    w, k = _source_at(operands.right, k, P)
    if P.W_LOAD == "pointers":
        strides = operands.w.strides
        ks = (k + tl.arange(0, P.BK))[:, None]
        cols, inside = tile_columns(tile, P)
        start = tl.cast(tile.expert, tl.int64) * strides[0]
        pointers = w + start + ks.to(tl.int64) * strides[1] + cols.to(tl.int64) * strides[2]
        if operands.w.gate is not None:
            # Given a choice between the bare addresses, Triton 3.9 forgets their alignment.
            lanes = tl.arange(0, P.BN)[None, :]
            within = (tile.col * (P.BN // 2) + lanes % (P.BN // 2)).to(tl.int64)
            offsets = start + ks.to(tl.int64) * strides[1] + within * strides[2]
            pointers = tl.where(lanes < P.BN // 2, operands.w.gate + offsets, w + offsets)
        return tl.load(pointers, below(ks, P.K, P.BK) & inside, other=0.0)
    elif P.W_LOAD == "tma_kn":
        return tl.reshape(w.load([tile.expert, k, tile.col * P.BN]), (P.BK, P.BN))
    elif P.PAIRED:
        return tl.reshape(w.load([tile.expert, 0, tile.col * (P.BN // 2), k]), (P.BN, P.BK)).T
    else:
        return tl.reshape(w.load([tile.expert, tile.col * P.BN, k]), (P.BN, P.BK)).T


@triton.jit
def add_adapter(total: tl.tensor, operands: Operands, tile: Tile, P: tl.constexpr) -> tl.tensor:
    """Adds the product of an adapter that is not joined."""
    STEP: tl.constexpr = 16 if P.RANK % 32 else 32
    K_STRIDE: tl.constexpr = 1 if P.ADAPTER_ORDER == "nk" else P.N
    N_STRIDE: tl.constexpr = P.RANK if P.ADAPTER_ORDER == "nk" else 1
    rows = (tile.first + tl.arange(0, P.BM)).to(tl.int64)[:, None]
    cols, inside = tile_columns(tile, P)
    factor = operands.w.adapter + tl.cast(tile.expert, tl.int64) * (P.RANK * P.N) + cols.to(tl.int64) * N_STRIDE
    # Beside fp8 it is summed by itself, as its dtype may differ from the sums'.
    APART: tl.constexpr = operands.x.scales is not None
    update = tl.zeros(total.shape, tl.float64 if factor.dtype.element_ty == tl.float64 else P.SUM) if APART else total
    for k in range(0, P.RANK, STEP):
        ks = (k + tl.arange(0, STEP)).to(tl.int64)
        left = tl.load(operands.x.adapter + rows * P.RANK + ks[None, :], tile.live[:, None], other=0.0)
        right = tl.load(factor + ks[:, None] * K_STRIDE, inside, other=0.0)
        update = tl.dot(left, right, update, input_precision="ieee" if APART else P.PRECISION, out_dtype=update.dtype)
    return total + finished(update.to(P.SUM)) if APART else update


@triton.jit
def row_scales(operands: Operands, tile: Tile) -> tl.tensor:
    """Pointers to each row's first scale."""
    return operands.x.scales + tile.sources.to(tl.int64) * operands.x.scale_strides[0]


@triton.jit
def expert_scales(operands: Operands, tile: Tile) -> tl.tensor:
    """A pointer to the expert's first scale."""
    return operands.w.scales + tl.cast(tile.expert, tl.int64) * operands.w.scale_strides[0]
