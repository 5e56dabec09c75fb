"""Each row's partial results, merged to its statistics, or to its loss and the factor of its exponentials."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Config, Runner, block_for
from ..._values.head import Head, Stats, Wants, Weighting
from ..gemm.loading import Left, Right
from .dense import add_counted_product, scale_rows
from .logits import Layout, Partials, folded, partial_results, stored_shift
from .operands import (
    Settings,
    capped,
    counted_rows,
    floored,
    load_labels,
    log_one_plus,
    product_of,
    settings_of,
    through_cap,
    times,
)


@triton.jit
def _of_splits(field: tl.tensor, row: tl.tensor, other: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    splits = tl.arange(0, L.BLOCK)
    return tl.load(field + row * L.SPLITS + splits, splits < L.SPLITS, other=other)


@triton.jit
def _at(
    field: tl.tensor, row: tl.tensor, splits: tl.tensor, other: tl.constexpr, like: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    if field is None:
        return tl.zeros(splits.shape, like.dtype.element_ty)
    else:
        return tl.load(field + row * L.SPLITS + splits, splits < L.SPLITS, other=other)


@triton.jit
def _part_of_groups(
    partials: Partials, row: tl.tensor, PART: tl.constexpr, BLOCK: tl.constexpr, L: tl.constexpr
) -> Partials:
    """The `PART`-th partial result in each group, with `best` counted from the first class."""
    # Wide loads would give a thread neighbouring groups, and so change the order of the sums over them.
    splits = tl.max_contiguous(tl.arange(0, BLOCK) * (L.GROUP // L.SPAN) + PART, 1)
    return Partials(
        _at(partials.peak, row, splits, -1e30, partials.peak, L),
        _at(partials.mass, row, splits, 0.0, partials.peak, L),
        _at(partials.picked, row, splits, 0.0, partials.peak, L),
        _at(partials.total, row, splits, 0.0, partials.peak, L),
        _at(partials.best, row, splits, 0.0, partials.peak, L).to(tl.int32) + splits * L.SPLIT_WIDTH,
        _at(partials.moment, row, splits, 0.0, partials.peak, L),
        _at(partials.squares, row, splits, 0.0, partials.peak, L),
    )


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Each product is rounded, where the compiler might fuse some with the sum, and others for another batch."""
    return tl.sum(tl.fma(left, right, tl.zeros_like(left)))


@triton.jit
def merge_stats_kernel(partials: Partials, head: Settings, stats: Stats, BLOCK: tl.constexpr, L: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    live = row < counted_rows(head.live, tl.num_programs(0))
    groups = _part_of_groups(partials, row, 0, BLOCK, L)
    for part in tl.static_range(1, L.GROUP // L.SPAN):
        groups = folded(groups, _part_of_groups(partials, row, part, BLOCK, L), partials)
    peaks, masses, places = groups.peak, groups.mass, groups.best
    zero = tl.sum(tl.zeros_like(masses))
    label, logit = tl.full((), -1, tl.int32), zero
    if head.labels is not None:
        label = load_labels(head.labels, row, live, L.N)
        logit = capped(tl.sum(groups.picked), head.cap)
    own_peak = tl.where(label >= 0, floored(logit), -1e30)
    peak = tl.maximum(tl.max(peaks), own_peak)
    decays, own = tl.exp(peaks - peak), tl.where(label >= 0, tl.exp(own_peak - peak), 0.0)

    top, top_logprob, entropy, total, squares = tl.full((), 0, tl.int32), zero, zero, zero, zero
    if partials.best is None:
        others = _dot(masses, decays)
        log_mass = tl.where(own == 1, log_one_plus(others), tl.log(others + own))
    else:
        top = tl.minimum(tl.min(tl.where(peaks == peak, places, L.N - 1)), L.N - 1)
        label_wins = (label >= 0) & (own_peak == peak) & ((label < top) | (tl.max(peaks) < peak))
        top = tl.where(label_wins, label, top)
        beaten, own_beaten = tl.where(places == top, 0.0, 1.0), tl.where(label_wins, 0.0, own)
        others = _dot(masses + beaten, decays) + own_beaten
        log_mass = log_one_plus(others)
        top_logprob = -log_mass
        if partials.moment is not None:
            moments = groups.moment + (peaks - peak) * (masses + 1)
            entropy = log_mass - (_dot(moments, decays) + own * (own_peak - peak)) / (1 + others)
        if partials.squares is not None:
            lesser = _dot((groups.squares + beaten) * decays, decays)
            squares = (1 + lesser + own_beaten * own_beaten) / ((1 + others) * (1 + others))
    if partials.total is not None:
        total = tl.sum(groups.total)

    tl.store(stats.logprob + row, tl.where(label >= 0, (logit - peak) - log_mass, 0.0))
    tl.store(stats.lse + row, tl.where(live, peak + log_mass, 0.0))
    tl.store(stats.entropy + row, tl.where(live, entropy, 0.0))
    tl.store(stats.top_logprob + row, tl.where(live, top_logprob, 0.0))
    tl.store(stats.total + row, tl.where(live, total, 0.0))
    tl.store(stats.squares + row, tl.where(live, squares, 0.0))
    tl.store(stats.argmax + row, tl.where(live, top, 0))


@triton.jit
def _label_product(
    x: Left, w: Right, row: tl.tensor, label: tl.tensor, like: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """One dot product costs less than picking the label out of each of the row's tiles."""
    terms = tl.zeros((BK,), like.dtype)
    for start in range(0, K, BK):
        ks = (start + tl.arange(0, BK)).to(tl.int64)
        inside = (ks < K) & (label >= 0)
        left = tl.load(x.data + row * x.strides[0] + ks * x.strides[1], inside, other=0.0)
        right = tl.load(w.data + label.to(tl.int64) * w.strides[2] + ks * w.strides[1], inside, other=0.0)
        terms += left.to(like.dtype) * right.to(like.dtype)
    total = tl.sum(terms)
    if w.bias is not None:
        total += tl.load(w.bias + label, label >= 0, other=0.0).to(x.data.dtype.element_ty).to(like.dtype)
    return total


@triton.jit
def finish_exps_kernel(
    x: Left,
    w: Right,
    partials: Partials,
    head: Settings,
    weighting: Weighting,
    exps: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,
    K: tl.constexpr,
    BK: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Turns a row of exponentials into the logits' gradient over one factor. Usually one element changes.

    Without a `token_weight` the gradient is that of the label's log-probability.
    """
    row = tl.program_id(0).to(tl.int64)
    live = row < counted_rows(head.live, tl.num_programs(0))
    label = load_labels(head.labels, row, live, L.N)
    peaks, masses = _of_splits(partials.peak, row, -1e30, L), _of_splits(partials.mass, row, 0.0, L)
    if partials.picked is None:
        uncapped = times(_label_product(x, w, row, label, peaks, K, BK), head.scale)
    else:
        uncapped = tl.sum(_of_splits(partials.picked, row, 0.0, L))
    logit = tl.where(label >= 0, capped(uncapped, head.cap), float("-inf"))
    if partials.best is not None:
        masses += 1

    # The label's exponential stays as far within range as those that are stored.
    shifts = stored_shift(peaks)
    shift = tl.maximum(tl.max(shifts), logit - 40)
    others, own = tl.sum(masses * tl.exp(peaks - shift)), tl.exp(logit - shift)
    mass = others + own
    surprise = tl.where(own > others, log_one_plus(others / own), tl.log(mass) - (logit - shift))
    surprise = tl.where(label >= 0, surprise, 0.0)

    if live & (tl.max(((shifts != shift) & (tl.arange(0, L.BLOCK) < L.SPLITS)).to(tl.int32)) > 0):
        for start in range(0, L.N, 4096):
            cols = start + tl.arange(0, 4096)
            tile_peaks = tl.load(partials.peak + row * L.SPLITS + cols // L.SPLIT_WIDTH, cols < L.N, other=-1e30)
            # In two halves, since the whole may underflow where its product with an exponential does not.
            decay = tl.exp((stored_shift(tile_peaks) - shift) * 0.5)
            pointers = exps + row * L.WIDTH + cols
            values = tl.load(pointers, cols < L.WIDTH, other=0.0).to(decay.dtype)
            tl.store(pointers, values * decay * decay, cols < L.WIDTH)
        tl.debug_barrier()

    if weighting.token_weight is None:
        weight = tl.where(label >= 0, -1.0, 0.0).to(mass.dtype)
    else:
        weight = tl.load(weighting.token_weight + row)
    loss, pull, patch = weight * surprise, weight, -others
    if weighting.z_loss is not None:
        lse = tl.where(label >= 0, tl.where(own > others, logit + surprise, shift + tl.log(mass)), 0.0)
        push = times(2 * lse, weighting.z_loss)
        loss += 0.5 * push * lse
        # The softmax's coefficient divides the label's term, so where the z-loss cancels it, a tiny one stands in.
        pull = tl.where(weight + push == 0, weight * 1e-12, weight + push)
        patch = tl.where(pull == 0, 0.0, own * (push / pull) - others * (weight / pull))
    tl.store(exps + row * L.WIDTH + label, through_cap(patch, uncapped, head.cap), label >= 0)
    tl.store(factors + row, tl.where(live, times(times(pull, head.scale), weighting.share) / mass, 0.0))
    if losses is not None:
        tl.store(losses + row, tl.where(live, times(loss, weighting.share), 0.0))


def empty_stats(run: Runner, x: Tensor) -> Stats:
    dtypes = (torch.int64 if name == "argmax" else sum_dtype(x.dtype) for name in Stats._fields)
    return Stats._make(run.empty((x.shape[0],), dtype) for dtype in dtypes)


def merge(run: Runner, head: Head, partials: Partials, layout: Layout) -> Stats:
    stats = empty_stats(run, head.x)
    arguments = dict(partials=partials, head=settings_of(run, head), stats=stats, L=layout)
    block = triton.next_power_of_2(layout.GROUPS)
    run.launch(
        merge_stats_kernel, arguments, [Config(head.x.shape[0], dict(BLOCK=block), warps=block_for(block // 32, 4))]
    )
    return stats


def _fields(wants: Wants) -> set[str]:
    wanted = dict(picked=True, total=wants.total, best=wants.entropy, moment=wants.entropy, squares=wants.squares)
    return {name for name, want in wanted.items() if want}


def token_stats(run: Runner, head: Head, class_weight: Tensor | None, wants: Wants) -> tuple[Tensor, ...]:
    if run.is_empty(head.x):
        return tuple(empty_stats(run, head.x))
    return tuple(merge(run, head, *partial_results(run, head, _fields(wants), class_weight=class_weight)))


def _finish(run: Runner, head: Head, partials: Partials, layout: Layout, **given: object) -> Tensor:
    (tokens, K), operands = head.x.shape, product_of(run, head).arguments()
    factors = run.empty((tokens,), sum_dtype(head.x.dtype))
    arguments = dict(
        given, x=operands["x"], w=operands["w"], partials=partials, head=settings_of(run, head), factors=factors
    )
    constants = dict(K=K, BK=block_for(K, 2048, 32), L=layout)
    run.launch(finish_exps_kernel, arguments, [Config(tokens, constants)], updates=("exps",))
    return factors


def loss_exps(run: Runner, head: Head, weighting: Weighting, width: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens = head.x.shape[0]
    exps, losses = run.empty((tokens, width), head.x.dtype), run.empty((tokens,), sum_dtype(head.x.dtype))
    partials, layout = partial_results(run, head, set(), exps=exps)
    weighting = weighting._replace(token_weight=run.contiguous(weighting.token_weight))
    return losses, exps, _finish(run, head, partials, layout, weighting=weighting, exps=exps, losses=losses)


def stats_and_exps(run: Runner, head: Head, wants: Wants, width: int) -> tuple[Tensor, ...]:
    exps = run.empty((head.x.shape[0], width), head.x.dtype)
    partials, layout = partial_results(run, head, _fields(wants), exps=exps)
    stats, unweighted = merge(run, head, partials, layout), Weighting._make([None] * len(Weighting._fields))
    return *stats, exps, _finish(run, head, partials, layout, weighting=unweighted, exps=exps, losses=None)


def counted_direction(run: Runner, head: Head, wants: Wants, width: int) -> tuple[Tensor, ...]:
    assert head.count is not None
    *stats, exps, factors = stats_and_exps(run, head, wants, width)
    unscaled = run.empty(head.x.shape, factors.dtype)
    add_counted_product(run, unscaled, exps, head.w, head.count, first=True)
    return *stats, scale_rows(run, unscaled, factors, head.x.dtype)
