"""A linear head's logits, reduced in the epilogue of their GEMM to partial results for each row.

A class that holds nearly all of a row's probability would round the others out of any sum. So the label is kept out
of the sums, and where the entropy or the argmax is wanted, so is the greatest of the other classes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Runner, block_for, cdiv
from ..._values.head import Head
from ..common.tiles import banded, halves, open_output, quarters, store_rows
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


class Partials(NamedTuple):
    """`[T, SPLITS]` each, over a split's classes other than the label. All but the first two may be `None`."""

    peak: Any
    mass: Any  # the sum of e = exp(logit - peak); with `best`, that class's 1 is left out
    picked: Any  # the label's logit before the cap, or 0
    total: Any  # of the logits, the label's included
    best: Any  # the argmax, counted from the split's first class
    moment: Any  # the sum of e * (logit - peak)
    squares: Any  # the sum of e * e, without the best class


class Layout(NamedTuple):
    N: int
    WIDTH: int  # of a stored row
    SPAN: int  # the tiles in a split
    SPLITS: int
    SPLIT_WIDTH: int
    BLOCK: int  # a power of two that covers the splits


@triton.jit
def _narrow(tile: tl.tensor, place: tl.tensor) -> tl.tensor:
    low, high = halves(tile)
    return tl.where((place & low.shape[1]) != 0, high, low)


@triton.jit
def _pick(tile: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Each row's element at `place`, or 0 if that is outside. Halving costs a third of comparing every element."""
    if tile.shape[1] >= 128:
        near = _narrow(_narrow(_narrow(tile, place), place), place)
    else:
        near = tile
    wanted = tl.where((place >= 0) & (place < tile.shape[1]), place % near.shape[1], -1)
    return tl.sum(tl.where(tl.arange(0, near.shape[1])[None, :] == wanted, near, 0.0), 1)


@triton.jit
def _capped_unless_marked(masked: tl.tensor, cap: tl.tensor) -> tl.tensor:
    logits = masked
    if cap is not None:
        logits = tl.where(masked == -(2.0**102), masked, capped(masked, cap))
    return logits


@triton.jit
def stored_shift(peak: tl.tensor) -> tl.tensor:
    """Exponentials of ordinary logits fit bf16 unshifted, so a row's tiles nearly always agree on a shift."""
    return tl.where(tl.abs(peak) < 40, 0.0, peak)


@triton.jit(do_not_specialize=["x_rows"])
def logit_stats_kernel(
    x: Left,
    w: Right,
    head: Settings,
    class_weight: tl.tensor,
    partials: Partials,
    exps: tl.tensor,
    raw: tl.tensor,
    x_rows: tl.tensor,
    L: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """A CTA folds `SPAN` neighbouring tiles into one partial result, as an online softmax.

    `exps` receives the exponentials times the cap's slope, with 0 for the label, and `raw` the logits before the cap.
    """
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))
    if exps is not None:
        tl.static_assert(L.SPAN == 1)
        output = open_output(exps, L.WIDTH, L.WIDTH, P)
    if raw is not None:
        if P.TMA_STORE:
            shape = [tl.cast(x_rows, tl.int32), L.WIDTH]
            raw_tiles = tl.make_tensor_descriptor(raw, shape, [L.WIDTH, 1], [P.BM, P.BN // 4])
    end = counted_rows(head.live, x_rows)
    row_tiles = tl.cdiv(end, P.BM)
    spans = tl.cdiv(tl.maximum(row_tiles * L.SPLITS - tl.program_id(0), 0), tl.num_programs(0))

    peak = tl.zeros((P.BM,), P.SUM)
    mass = tl.zeros((P.BM,), P.SUM)
    picked = tl.zeros((P.BM,), P.SUM)
    summed = tl.zeros((P.BM,), P.SUM)
    moment = tl.zeros((P.BM,), P.SUM)
    squares = tl.zeros((P.BM,), P.SUM)
    best = tl.zeros((P.BM,), tl.int32)
    for step in tl.range(0, spans * L.SPAN, flatten=P.FLATTEN):
        turn = tl.program_id(0) + step // L.SPAN * tl.num_programs(0)
        row_tile, split = banded(turn, row_tiles, L.SPLITS, 16)
        col_tile = split * L.SPAN + step % L.SPAN
        tile = dense_tile(row_tile, col_tile, end, P)
        rows = tile.sources
        # No branch may read the product first: Triton would wait for it only there, and ptxas would serialise the loop.
        uncapped = times(multiply(operands, tile, P), head.scale)
        lanes = tl.arange(0, P.BN)[None, :]
        edge = P.N - col_tile * P.BN
        fresh = True if L.SPAN == 1 else step % L.SPAN == 0
        spot = rows.to(tl.int64) * L.SPLITS + split
        done = (rows < end) & (step % L.SPAN == L.SPAN - 1)

        if raw is not None:
            parts = quarters(uncapped)
            for part in tl.static_range(4):
                first_col = col_tile * P.BN + part * (P.BN // 4)
                if P.TMA_STORE:
                    raw_tiles.store([tile.first, first_col], parts[part])
                else:
                    part_cols = (first_col + tl.arange(0, P.BN // 4))[None, :]
                    pointers = raw + rows.to(tl.int64)[:, None] * L.WIDTH + part_cols
                    tl.store(pointers, parts[part], tile.live[:, None] & (part_cols < L.WIDTH))

        # Only one tile is cut, and at a known column, so this costs no comparison for each element.
        exists = tl.where(lanes < P.N % P.BN, edge > 0, edge >= P.BN)
        kept = exists
        others = tl.minimum(edge, P.BN)
        if head.labels is not None:
            place = load_labels(head.labels, rows, rows < end, P.N) - col_tile * P.BN
            others -= ((place >= 0) & (place < P.BN)).to(tl.int32)
            if L.SPLITS * L.SPAN * P.BN == P.N:
                kept = ~is_column(lanes, place)
            else:
                kept = exists & ~is_column(lanes, place)
            if partials.picked is not None:
                picked = tl.where(fresh, 0.0, picked) + _pick(uncapped, place[:, None])
                tl.store(partials.picked + spot, picked, done)

        # The cap rises, so the peak is found before it, and only one tile stays in registers.
        # The mark of a class that is left out is exact in any dtype, below the floor of peaks, and not a bias of -inf.
        masked = tl.where(kept, uncapped, -(2.0**102))
        greatest = tl.max(masked, 1)
        if partials.best is not None:
            is_best = masked == greatest[:, None]
            if head.cap is not None:
                if w.bias is not None:  # a cap lifts -inf above the mark
                    is_best = (is_best | (greatest < -1e30)[:, None]) & kept
            lane = tl.min(tl.where(is_best, lanes, P.BN - 1), 1)
        if head.cap is not None:
            greatest = tl.where(others > 0, capped(greatest, head.cap), float("-inf"))
        if partials.total is not None:
            counted = capped(uncapped, head.cap)
            if class_weight is not None:
                counted *= tl.load(class_weight + col_tile * P.BN + lanes, lanes < edge, other=0.0)
            summed = tl.where(fresh, 0.0, summed) + tl.sum(tl.where(exists, counted, 0.0), 1)
            tl.store(partials.total + spot, summed, done)

        # A finite floor keeps a tile of -inf logits from giving NaN.
        tile_peak = tl.maximum(greatest, -1e30)
        old_peak = tl.where(fresh, -1e30, peak)
        old_mass = tl.where(fresh, 0.0, mass)
        peak = tl.maximum(old_peak, tile_peak)
        if partials.best is None:
            if exps is not None:
                peak = stored_shift(peak)
            mass = old_mass * tl.exp(old_peak - peak) if L.SPAN > 1 else tl.zeros_like(peak)
            # Half a tile at a time leaves registers for the parts of the cap.
            sides = halves(masked)
            for side in tl.static_range(2):
                powers = power(_capped_unless_marked(sides[side], head.cap) - peak[:, None])
                if exps is not None:
                    stored = through_cap(powers, sides[side], head.cap).to(exps.dtype.element_ty)
                mass += tl.sum(powers, 1)
                if exps is not None:
                    store_rows(output, stored, tile.first, end, col_tile * P.BN + side * (P.BN // 2))
        else:
            gaps = _capped_unless_marked(masked, head.cap) - tile_peak[:, None]
            powers = power(gaps)
            if exps is not None:
                lifted = powers * tl.exp(tile_peak - stored_shift(tile_peak))[:, None]
                low, high = halves(through_cap(lifted, masked, head.cap).to(exps.dtype.element_ty))
            lesser = tl.where(is_column(lanes, lane), 0.0, powers)
            tile_mass = tl.sum(lesser, 1)
            old_decay, decay = tl.exp(old_peak - peak), tl.exp(tile_peak - peak)
            # Of the two best classes, the lower joins the sums.
            beaten = tl.minimum(old_decay, decay)
            mass = old_mass * old_decay + tile_mass * decay + beaten
            best = tl.where(fresh | (tile_peak > old_peak), step % L.SPAN * P.BN + lane, best)
            tl.store(partials.best + spot, best, done)
            if partials.moment is not None:
                finite = gaps if w.bias is None else tl.maximum(gaps, -1e30)
                tile_moment = tl.sum(lesser * finite, 1) + (tile_peak - peak) * (tile_mass + 1)
                old_moment = tl.where(fresh, 0.0, moment) + (old_peak - peak) * (old_mass + 1)
                moment = old_moment * old_decay + tile_moment * decay
                tl.store(partials.moment + spot, moment, done)
            if partials.squares is not None:
                squares = tl.where(fresh, 0.0, squares) * old_decay * old_decay
                squares += tl.sum(lesser * lesser, 1) * decay * decay + beaten * beaten
                tl.store(partials.squares + spot, squares, done)
            if exps is not None:
                store_rows(output, low, tile.first, end, col_tile * P.BN)
                store_rows(output, high, tile.first, end, col_tile * P.BN + P.BN // 2)
        tl.store(partials.peak + spot, peak, done)
        tl.store(partials.mass + spot, mass, done)


def _span(col_tiles: int, row_tiles: int, ctas: int) -> int:
    """Up to 16 tiles per partial result: fewer if CTAs would go idle, and a count that wastes few tiles."""
    longest = block_for(col_tiles * row_tiles // (16 * ctas), 16)
    return min(range(longest, longest // 2, -1), key=lambda span: cdiv(col_tiles, span) * span)


def partial_results(
    run: Runner,
    head: Head,
    fields: set[str],
    *,
    class_weight: Tensor | None = None,
    exps: Tensor | None = None,
    raw: Tensor | None = None,
) -> tuple[Partials, Layout]:
    """Launches the GEMM. `fields` names the optional `Partials` to make."""
    tokens, vocabulary = head.x.shape[0], head.w.shape[0]
    # Under a cap, these would spill a wide tile's registers.
    crowded = head.cap is not None and "moment" in fields and (exps is not None or "total" in fields)
    stored, narrow = raw if exps is None else exps, crowded or class_weight is not None
    tma_store = stored is not None and head.x.element_size() == 2 and run.tma_reads(stored, widest=4)
    is_bare = head.cap is None and head.scale is None and head.labels is not None
    only_exps = is_bare and tma_store and raw is None and not fields
    product, choice, arguments = plan_head(run, "logit_stats", head, narrow, only_exps=only_exps)
    tiles = choice.tiles
    width = vocabulary if stored is None else stored.shape[1]
    col_tiles = cdiv(width, tiles.cols)
    span = _span(col_tiles, cdiv(run.hint(tokens), tiles.rows), run.card.sms) if stored is None else 1
    splits = cdiv(col_tiles, span)
    layout = Layout(vocabulary, width, span, splits, span * tiles.cols, triton.next_power_of_2(splits))
    made = {"peak", "mass", *fields}
    partials = Partials._make(
        run.empty((tokens, splits), sum_dtype(head.x.dtype)) if name in made else None for name in Partials._fields
    )
    arguments.update(class_weight=run.dense(class_weight), partials=partials, exps=exps, raw=raw, L=layout)
    product.launch(logit_stats_kernel, choice, arguments, tma_store=tma_store)
    return partials, layout
