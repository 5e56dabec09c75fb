"""A linear head's logits, reduced in the epilogue of their GEMM to statistics or to exponentials."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats.operands import Head
from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import banded, halves, open_output, store_rows
from ..gemm.loading import Left, Operands, Right, open_rows, open_weights
from ..gemm.product import multiply
from .operands import dense_tile, load_labels, plan_head, through_softcap, to_logits

# The fields of a partial result: shift, sum of exponentials, label's logit, total, sum of e * (logit - shift), argmax.
_FIELDS = 6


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


@triton.jit(do_not_specialize=["x_rows"])
def logit_stats_kernel(
    x: Left,
    w: Right,
    labels: tl.tensor,
    class_weight: tl.tensor,
    partials: tl.tensor,
    exps: tl.tensor,
    x_rows: tl.tensor,
    WIDTH: tl.constexpr,
    FIELDS: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
    TOTAL: tl.constexpr,
    ENTROPY: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """A program folds `SPAN` neighbouring tiles into one of a row's `SPLITS` partial results, as an online softmax."""
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))
    if exps is not None:
        tl.static_assert(SPAN == 1)
        output = open_output(exps, WIDTH, WIDTH, P)
    end = tl.cast(x_rows, tl.int32)
    row_tiles = tl.cdiv(end, P.BM)
    spans = tl.cdiv(tl.maximum(row_tiles * SPLITS - tl.program_id(0), 0), tl.num_programs(0))

    peak = tl.zeros((P.BM,), P.SUM)
    mass = tl.zeros((P.BM,), P.SUM)
    picked = tl.zeros((P.BM,), P.SUM)
    summed = tl.zeros((P.BM,), P.SUM)
    moment = tl.zeros((P.BM,), P.SUM)
    best = tl.zeros((P.BM,), tl.int32)
    for step in tl.range(0, spans * SPAN, flatten=P.FLATTEN):
        row_tile, split = banded(tl.program_id(0) + step // SPAN * tl.num_programs(0), row_tiles, SPLITS, 16)
        col_tile = split * SPAN + step % SPAN
        tile = dense_tile(row_tile, col_tile, end, P)
        rows = tile.sources
        total = multiply(operands, tile, P)
        lanes = tl.arange(0, P.BN)[None, :]
        cols = col_tile * P.BN + lanes
        logits = to_logits(total, SOFTCAP, SCALE)
        fresh = True if SPAN == 1 else step % SPAN == 0

        place = load_labels(labels, rows, rows < end, P.N) - col_tile * P.BN
        # No branch may read the product first: Triton would wait for it only there, and ptxas would serialise the loop.
        picked = tl.where(fresh, 0.0, picked) + _pick(logits, place[:, None])
        if TOTAL:
            counted = logits if class_weight is None else logits * tl.load(class_weight + cols, cols < P.N, other=0.0)
            summed = tl.where(fresh, 0.0, summed) + tl.sum(tl.where(cols < P.N, counted, 0.0), 1)
        masked = (
            logits if SPLITS * SPAN * P.BN == P.N else tl.where(lanes < P.N - col_tile * P.BN, logits, float("-inf"))
        )

        # A finite floor keeps a tile of -inf logits from giving NaN.
        old_peak = tl.where(fresh, -1e30, peak)
        old_mass = tl.where(fresh, 0.0, mass)
        tile_peak = tl.max(masked, 1)
        peak = tl.maximum(old_peak, tile_peak)
        if exps is not None:
            # Exponentials of ordinary logits fit bf16 unshifted, so a row's tiles nearly always agree on a shift.
            peak = tl.where(tl.abs(peak) < 40, 0.0, peak)
        powers = tl.exp2((masked - peak[:, None]) * 1.4426950408889634)
        mass = tl.sum(powers, 1)
        if SPAN > 1:
            decay = tl.exp(old_peak - peak)
            mass += old_mass * decay
        if ENTROPY:
            carried = tl.exp(old_peak - peak) * (tl.where(fresh, 0.0, moment) + (old_peak - peak) * old_mass)
            moment = carried + tl.sum(tl.where(powers == 0, 0.0, powers * (masked - peak[:, None])), 1)
            lowest = col_tile * P.BN + tl.min(tl.where(masked == tile_peak[:, None], lanes, P.BN - 1), 1)
            best = tl.where(fresh | (tile_peak > old_peak), lowest, best)

        fields = partials + rows.to(tl.int64) * (FIELDS * SPLITS) + split
        done = (rows < end) & (step % SPAN == SPAN - 1)
        tl.store(fields, peak, done)
        tl.store(fields + SPLITS, mass, done)
        tl.store(fields + 2 * SPLITS, picked, done)
        if TOTAL:
            tl.store(fields + 3 * SPLITS, summed, done)
        if ENTROPY:
            tl.store(fields + 4 * SPLITS, moment, done)
            tl.store(fields + 5 * SPLITS, best - split * (SPAN * P.BN), done)
        if exps is not None:
            low, high = halves(through_softcap(powers, logits, SOFTCAP))
            store_rows(output, low, tile.first, end, col_tile * P.BN)
            store_rows(output, high, tile.first, end, col_tile * P.BN + P.BN // 2)


@triton.jit
def _merge(fields: tl.tensor, inside: tl.tensor, SPLITS: tl.constexpr) -> tl.tuple:
    """A row's partial shifts, the greatest of them, its sum of exponentials under that one, and its label's logit."""
    shifts = tl.load(fields, inside, other=-1e30)
    shift = tl.max(shifts)
    mass = tl.sum(tl.load(fields + SPLITS, inside, other=0.0) * tl.exp(shifts - shift))
    return shifts, shift, mass, tl.sum(tl.load(fields + 2 * SPLITS, inside, other=0.0))


@triton.jit
def merge_stats_kernel(
    partials: tl.tensor,
    lse: tl.tensor,
    picked: tl.tensor,
    total: tl.tensor,
    entropy: tl.tensor,
    argmax: tl.tensor,
    N: tl.constexpr,
    FIELDS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_WIDTH: tl.constexpr,
    TOTAL: tl.constexpr,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, BLOCK)
    inside = splits < SPLITS
    fields = partials + row * (FIELDS * SPLITS) + splits
    shifts, shift, mass, logit = _merge(fields, inside, SPLITS)
    tl.store(lse + row, shift + tl.log(mass))
    tl.store(picked + row, logit)
    tl.store(total + row, tl.sum(tl.load(fields + 3 * SPLITS, inside, other=0.0)) if TOTAL else 0.0)
    if ENTROPY:
        masses = tl.load(fields + SPLITS, inside, other=0.0)
        moments = tl.load(fields + 4 * SPLITS, inside, other=0.0) + (shifts - shift) * masses
        tl.store(entropy + row, tl.log(mass) - tl.sum(tl.exp(shifts - shift) * moments) / mass)
        places = splits * SPLIT_WIDTH + tl.load(fields + 5 * SPLITS, inside, other=0.0).to(tl.int32)
        tl.store(argmax + row, tl.min(tl.where(inside & (shifts == shift), tl.minimum(places, N - 1), N - 1)))
    else:
        tl.store(entropy + row, 0.0)
        tl.store(argmax + row, 0)


@triton.jit
def finish_exps_kernel(
    partials: tl.tensor,
    labels: tl.tensor,
    token_weight: tl.tensor,
    exps: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    FIELDS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_WIDTH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    Z_LOSS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turns a row of exponentials into the logits' gradient over one factor. Usually one element changes."""
    row = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, BLOCK)
    fields = partials + row * (FIELDS * SPLITS)
    shifts, shift, mass, logit = _merge(fields + splits, splits < SPLITS, SPLITS)
    label = load_labels(labels, row, row >= 0, N)
    weight = tl.load(token_weight + row)
    lse = tl.where(label >= 0, shift + tl.log(mass), 0.0)
    tl.store(losses + row, weight * (lse - logit) + Z_LOSS * lse * lse)

    if tl.max(((shifts != shift) & (splits < SPLITS)).to(tl.int32)) > 0:
        for start in range(0, N, 4096):
            cols = start + tl.arange(0, 4096)
            decay = tl.exp(tl.load(fields + cols // SPLIT_WIDTH, cols < N, other=0.0) - shift)
            pointers = exps + row * WIDTH + cols
            tl.store(pointers, tl.load(pointers, cols < WIDTH, other=0.0).to(decay.dtype) * decay, cols < WIDTH)
        tl.debug_barrier()

    # The softmax's coefficient divides the label's term, so where the z-loss cancels it, a negligible one stands in.
    pull = weight + (2 * Z_LOSS) * lse
    pull = tl.where(pull == 0, weight * 1e-12, pull)
    patch = tl.exp(logit - shift) - tl.where(weight == 0, 0.0, mass * (weight / pull))
    tl.store(exps + row * WIDTH + label, through_softcap(patch, logit, SOFTCAP), label >= 0)
    tl.store(factors + row, pull * SCALE / mass)


def _span(col_tiles: int, row_tiles: int, programs: int) -> int:
    """Up to 16 tiles per partial result: fewer if programs would go idle, and a count that wastes few tiles."""
    longest = block_for(col_tiles * row_tiles // (16 * programs), 16)
    return min(range(longest, longest // 2, -1), key=lambda span: cdiv(col_tiles, span) * span)


def _partials(
    run: Runner,
    head: Head,
    *,
    class_weight: Tensor | None = None,
    total: bool = False,
    entropy: bool = False,
    exps: Tensor | None = None,
) -> tuple[Tensor, dict[str, int]]:
    """Launch the GEMM. Returns its partial results, and the constants with which to read them."""
    tokens, vocabulary = head.x.shape[0], head.w.shape[0]
    product, choice, arguments = plan_head(run, "logit_stats", head, class_weight)
    tiles = choice.tiles
    col_tiles = cdiv(vocabulary if exps is None else exps.shape[1], tiles.cols)
    span = _span(col_tiles, cdiv(run.hint(tokens), tiles.rows), run.card.sms) if exps is None else 1
    layout = dict(FIELDS=_FIELDS if entropy else 4 if total else 3, SPLITS=cdiv(col_tiles, span))
    partials = run.empty((tokens, layout["FIELDS"], layout["SPLITS"]), sum_dtype(head.x.dtype))
    arguments.update(
        partials=partials,
        exps=exps,
        WIDTH=0 if exps is None else exps.shape[1],
        SPAN=span,
        TOTAL=total,
        ENTROPY=entropy,
        **layout,
    )
    run.launch(
        logit_stats_kernel, arguments, product.configs(choice, tma_store=exps is not None and run.tma_reads(exps))
    )
    block = triton.next_power_of_2(layout["SPLITS"])
    return partials, dict(N=vocabulary, SPLIT_WIDTH=span * tiles.cols, BLOCK=block, **layout)


def logit_stats(
    run: Runner, head: Head, class_weight: Tensor | None, want_total: bool, want_entropy: bool
) -> tuple[Tensor, ...]:
    x = head.x
    tokens = x.shape[0]
    stats = {name: run.empty((tokens,), sum_dtype(x.dtype)) for name in ("lse", "picked", "total", "entropy")}
    stats["argmax"] = run.empty((tokens,), torch.int64)
    if not run.is_empty(x):
        partials, constants = _partials(run, head, class_weight=class_weight, total=want_total, entropy=want_entropy)
        arguments = dict(partials=partials, TOTAL=want_total, ENTROPY=want_entropy, **stats)
        run.launch(merge_stats_kernel, arguments, [Config(tokens, constants, warps=1)])
    return tuple(stats.values())


def logit_exps(
    run: Runner, head: Head, token_weight: Tensor, z_loss: float, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    x = head.x
    tokens = x.shape[0]
    exps = run.empty((tokens, width), x.dtype)
    losses, factors = (run.empty((tokens,), sum_dtype(x.dtype)) for _ in range(2))
    partials, constants = _partials(run, head, exps=exps)
    arguments = dict(
        partials=partials,
        labels=run.contiguous(head.labels),
        token_weight=run.contiguous(token_weight),
        exps=exps,
        losses=losses,
        factors=factors,
        WIDTH=width,
        SOFTCAP=head.softcap,
        SCALE=head.scale,
        Z_LOSS=z_loss,
    )
    run.launch(finish_exps_kernel, arguments, [Config(tokens, constants)], updates=("exps",))
    return losses, exps, factors
