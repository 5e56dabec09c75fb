"""A linear head's logits, reduced in the epilogue of their GEMM to partial results for each row.

A class that holds nearly all of a row's probability would round the others out of any sum. So the label is kept out
of the sums, and where the entropy or the argmax is wanted, so is the greatest of the other classes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import invariance
from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Runner, cdiv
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
    # Whatever the span, runs of `GROUP` tiles are folded in order, and the `GROUPS` results then merged.
    GROUP: int
    GROUPS: int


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
def _dots(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Of each row. In `a * b + c * d` the compiler fuses either product, and not the same one in every kernel.

    So every other one is rounded first. Writing out the pairs' `fma` spills registers on Triton 3.9.
    """
    is_odd = tl.arange(0, left.shape[1])[None, :] % 2 == 1
    return tl.sum(tl.where(is_odd, tl.fma(left, right, tl.zeros_like(left)), left * right), 1)


@triton.jit
def stored_shift(peak: tl.tensor) -> tl.tensor:
    """Exponentials of ordinary logits fit bf16 unshifted, so a row's tiles nearly always agree on a shift."""
    return tl.where(tl.abs(peak) < 40, 0.0, peak)


@triton.jit
def folded(old: Partials, new: Partials, partials: Partials) -> Partials:
    """Two neighbouring results as one, as in an online softmax. Only the fields that `partials` has mean anything.

    Two kernels fold, and must round alike, so no multiplication is left for the compiler to fuse with an addition.
    """
    peak = tl.maximum(old.peak, new.peak)
    old_decay, decay = tl.exp(old.peak - peak), tl.exp(new.peak - peak)
    # Of the two best classes, the lower joins the sums.
    beaten = tl.zeros_like(peak) if partials.best is None else tl.minimum(old_decay, decay)
    old_moment = tl.fma(old.peak - peak, old.mass + 1, old.moment)
    return Partials(
        peak,
        tl.fma(old.mass, old_decay, tl.fma(new.mass, decay, beaten)),
        old.picked + new.picked,
        old.total + new.total,
        tl.where(new.peak > old.peak, new.best, old.best),
        tl.fma(old_moment, old_decay, tl.fma(new.peak - peak, new.mass + 1, new.moment) * decay),
        tl.fma(old.squares * old_decay, old_decay, tl.fma(new.squares * decay, decay, beaten * beaten)),
    )


@triton.jit
def _either(first: tl.tensor, one: Partials, other: Partials) -> Partials:
    return Partials(
        tl.where(first, one.peak, other.peak),
        tl.where(first, one.mass, other.mass),
        tl.where(first, one.picked, other.picked),
        tl.where(first, one.total, other.total),
        tl.where(first, one.best, other.best),
        tl.where(first, one.moment, other.moment),
        tl.where(first, one.squares, other.squares),
    )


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
    """A CTA folds `SPAN` neighbouring tiles into one partial result.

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

    zero = tl.zeros((P.BM,), P.SUM)
    so_far = Partials(zero, zero, zero, zero, tl.zeros((P.BM,), tl.int32), zero, zero)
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
        picked, summed, best, moment, squares = zero, zero, tl.zeros((P.BM,), tl.int32), zero, zero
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
                picked = _pick(uncapped, place[:, None])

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
            summed = tl.sum(tl.where(exists, counted, 0.0), 1)

        # A finite floor keeps a tile of -inf logits from giving NaN.
        peak = tl.maximum(greatest, -1e30)
        if partials.best is None:
            if exps is not None:
                peak = stored_shift(peak)
            mass = tl.zeros_like(peak)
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
            gaps = _capped_unless_marked(masked, head.cap) - peak[:, None]
            powers = power(gaps)
            if exps is not None:
                lifted = powers * tl.exp(peak - stored_shift(peak))[:, None]
                low, high = halves(through_cap(lifted, masked, head.cap).to(exps.dtype.element_ty))
            lesser = tl.where(is_column(lanes, lane), 0.0, powers)
            mass, best = tl.sum(lesser, 1), step % L.SPAN * P.BN + lane
            if partials.moment is not None:
                moment = _dots(lesser, gaps if w.bias is None else tl.maximum(gaps, -1e30))
            if partials.squares is not None:
                squares = _dots(lesser, lesser)
            if exps is not None:
                store_rows(output, low, tile.first, end, col_tile * P.BN)
                store_rows(output, high, tile.first, end, col_tile * P.BN + P.BN // 2)
        own = Partials(peak, mass, picked, summed, best, moment, squares)
        if L.SPAN > 1:
            so_far = _either(step % L.SPAN == 0, own, folded(so_far, own, partials))
            own = so_far
        for field in tl.static_range(7):
            if partials[field] is not None:
                tl.store(partials[field] + spot, own[field], done)


def _group(col_tiles: int) -> int:
    """Up to 8 tiles, in a count that wastes few. It depends on nothing but the vocabulary."""
    return min(range(min(col_tiles, 8), min(col_tiles, 4) - 1, -1), key=lambda group: cdiv(col_tiles, group) * group)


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
    # Under a cap, these would spill a wide tile's registers. The same bits need the same tile without them.
    crowded = (
        head.cap is not None and "moment" in fields and (exps is not None or "total" in fields or invariance.is_on())
    )
    stored, narrow = raw if exps is None else exps, crowded or class_weight is not None
    tma_store = stored is not None and head.x.element_size() == 2 and run.tma_reads(stored, widest=4)
    is_bare = head.cap is None and head.scale is None and head.labels is not None
    only_exps = is_bare and tma_store and raw is None and not fields
    product, choice, arguments = plan_head(
        run, "logit_stats", head, narrow, only_exps=only_exps, sums_rows="picked" in fields
    )
    tiles = choice.tiles
    width = vocabulary if stored is None else stored.shape[1]
    col_tiles = cdiv(width, tiles.cols)
    group = _group(cdiv(vocabulary, tiles.cols))
    groups = cdiv(vocabulary, group * tiles.cols)
    # With fewer tokens, whole groups would leave CTAs idle.
    span = group if stored is None and cdiv(run.hint(tokens), tiles.rows) * groups >= 16 * run.card.sms else 1
    splits = cdiv(col_tiles, span)
    layout = Layout(vocabulary, width, span, splits, span * tiles.cols, triton.next_power_of_2(splits), group, groups)
    made = {"peak", "mass", *fields}
    partials = Partials._make(
        run.empty((tokens, splits), sum_dtype(head.x.dtype)) if name in made else None for name in Partials._fields
    )
    arguments.update(class_weight=run.dense(class_weight), partials=partials, exps=exps, raw=raw, L=layout)
    product.launch(logit_stats_kernel, choice, arguments, tma_store=tma_store)
    return partials, layout
