"""How a kernel sees the operands of `x[R, K] @ w[E, K, N]`, and loads their tiles. `P` is a `Product`.

A format's device functions have these names in scope.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.fp8 import widen  # noqa: F401
from ..common.tiles import below, slots_of


class Left(NamedTuple):
    """The rows, or the tokens behind them if there is a row map."""

    data: Any
    strides: Any
    slot_of_row: Any
    scales: Any
    scale_strides: Any


class Right(NamedTuple):
    data: Any
    strides: Any
    bias: Any
    scales: Any
    scale_strides: Any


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

    @property
    def cache_key(self) -> str:
        """Triton's cache would know the device functions by their names alone."""
        return repr([getattr(part, "cache_key", part) for part in self])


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
    if P.X_LOAD == "tma":
        return tl.make_tensor_descriptor(x.data, [tl.cast(x_rows, tl.int32), P.K], [x.strides[0], 1], [P.BM, P.BK])
    else:
        return x.data


@triton.jit
def open_weights(w: Right, P: tl.constexpr) -> tl.tensor:
    strides = w.strides
    if P.W_LOAD == "pointers":
        return w.data
    elif P.W_LOAD == "tma_kn":
        return tl.make_tensor_descriptor(w.data, [P.E, P.K, P.N], [strides[0], strides[1], 1], [1, P.BK, P.BN])
    elif P.PAIRED:
        half = tl.cast(strides[2], tl.int64) * (P.N // 2)
        return tl.make_tensor_descriptor(
            w.data, [P.E, 2, P.N // 2, P.K], [strides[0], half, strides[2], 1], [1, 2, P.BN // 2, P.BK]
        )
    else:
        return tl.make_tensor_descriptor(w.data, [P.E, P.N, P.K], [strides[0], strides[2], 1], [1, P.BN, P.BK])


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
def load_rows(operands: Operands, tile: Tile, depth: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A `[BM, BK]` tile. TMA also brings rows of the next group, whose results are never stored."""
    if P.X_LOAD == "tma":
        return operands.left.load([tile.first, depth])
    else:
        strides = operands.x.strides
        ks = (depth + tl.arange(0, P.BK))[None, :]
        pointers = operands.left + tile.sources.to(tl.int64)[:, None] * strides[0] + ks.to(tl.int64) * strides[1]
        return tl.load(pointers, tile.live[:, None] & below(ks, P.K, P.BK), other=0.0)


@triton.jit
def load_weights(operands: Operands, tile: Tile, depth: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A `[BK, BN]` tile as it is stored, with zeros outside the weight."""
    w = operands.right
    if P.W_LOAD == "pointers":
        strides = operands.w.strides
        ks = (depth + tl.arange(0, P.BK))[:, None]
        cols, inside = tile_columns(tile, P)
        base = w + tl.cast(tile.expert, tl.int64) * strides[0]
        pointers = base + ks.to(tl.int64) * strides[1] + cols.to(tl.int64) * strides[2]
        return tl.load(pointers, below(ks, P.K, P.BK) & inside, other=0.0)
    elif P.W_LOAD == "tma_kn":
        return tl.reshape(w.load([tile.expert, depth, tile.col * P.BN]), (P.BK, P.BN))
    elif P.PAIRED:
        return tl.reshape(w.load([tile.expert, 0, tile.col * (P.BN // 2), depth]), (P.BN, P.BK)).T
    else:
        return tl.reshape(w.load([tile.expert, tile.col * P.BN, depth]), (P.BN, P.BK)).T


@triton.jit
def row_scales(operands: Operands, tile: Tile) -> tl.tensor:
    """Pointers to each row's first scale."""
    return operands.x.scales + tile.sources.to(tl.int64) * operands.x.scale_strides[0]


@triton.jit
def expert_scales(operands: Operands, tile: Tile) -> tl.tensor:
    """A pointer to the expert's first scale."""
    return operands.w.scales + tl.cast(tile.expert, tl.int64) * operands.w.scale_strides[0]
