"""The divergence between two heads, from fp32 logits whose products also gave each row's normaliser.

`p` is the teacher's probability, `q` the student's, and `ratio` is `log(q / p)`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.head import Head
from .logits import partial_results
from .operands import capped, counted_rows, floored, power, through_cap
from .rows import merge


class Scores(NamedTuple):
    """One side's logits before the cap, and each row's top class with its log-probability."""

    raw: Any
    cap: Any
    top: Any
    top_logprob: Any


class Sweep(NamedTuple):
    KIND: str  # "forward", "reverse" or "mixed"
    N: int
    STRIDE: int  # of the logits
    BLOCK: int


@triton.jit
def _anchor(scores: Scores, row: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The row's top class, its logit and its log-probability."""
    top = tl.load(scores.top + row)
    peak = capped(tl.load(scores.raw + row * S.STRIDE + top), scores.cap)
    return top.to(tl.int32), peak, tl.load(scores.top_logprob + row)


@triton.jit
def _log_probs(scores: Scores, anchor: tl.tuple, row: tl.tensor, cols: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Also the logits before the cap."""
    top, peak, top_logprob = anchor
    uncapped = tl.load(scores.raw + row * S.STRIDE + cols, cols < S.STRIDE, other=0.0)
    gaps = capped(uncapped, scores.cap) - peak
    if scores.cap is not None:
        gaps = tl.where(cols == top, 0.0, gaps)
    return tl.where(cols < S.N, floored(gaps + top_logprob), -1e30), uncapped


@triton.jit
def _is_small(value: tl.tensor) -> tl.tensor:
    """Whether the series below are more precise than the subtractions that they replace."""
    if value.dtype == tl.float64:
        return tl.abs(value) < 2e-3
    else:
        return tl.abs(value) < 0.1


@triton.jit
def _curvature(value: tl.tensor) -> tl.tensor:
    """`exp(value) - 1 - value`, for a small one."""
    return value * value * (1 / 2 + value * (1 / 6 + value * (1 / 24 + value * (1 / 120))))


@triton.jit
def _kl_terms(p: tl.tensor, q: tl.tensor, ratio: tl.tensor) -> tl.tensor:
    """They add up to KL(p || q), and all are positive."""
    return tl.where(_is_small(ratio), p * _curvature(ratio), q - p - p * ratio)


@triton.jit
def _mixture_logs(ratio: tl.tensor, beta: tl.tensor, rest: tl.tensor) -> tl.tuple:
    """`log(m / p)` and `log(m / q)`, both from the mixture over the likelier side."""
    major, minor = tl.where(ratio > 0, rest, beta), tl.where(ratio > 0, beta, rest)
    fall = -tl.abs(ratio)
    fading = power(fall)
    drop = minor * tl.where(_is_small(fall), fall + _curvature(fall), fading - 1)
    tail = 1 / 4 - drop * (1 / 5 - drop * (1 / 6))
    series = drop * (1 - drop * (1 / 2 - drop * (1 / 3 - drop * tail)))
    over_likelier = tl.where(_is_small(drop), series, tl.log(major + minor * fading))
    return over_likelier + tl.maximum(ratio, 0.0), over_likelier - tl.minimum(ratio, 0.0)


@triton.jit
def _steering(ratio: tl.tensor, mix: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The gradient is `q` times this, less its mean under `q`."""
    if S.KIND == "reverse":
        return ratio
    else:
        _, over_q = _mixture_logs(ratio, tl.load(mix), tl.load(mix + 1))
        return -tl.load(mix + 1) * over_q


@triton.jit
def divergence_kernel(
    student: Scores,
    teacher: Scores,
    mix: tl.tensor,
    count: tl.tensor,
    losses: tl.tensor,
    entropy: tl.tensor,
    grad: tl.tensor,
    S: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    live = row < counted_rows(count, tl.num_programs(0))
    end = tl.where(live, S.STRIDE, 0)
    ours, theirs = _anchor(student, row, S), _anchor(teacher, row, S)
    if S.KIND != "forward":
        # Measuring from the student's top class keeps a confident row's gradient from cancelling.
        top, _, top_log_q = ours
        top_log_p, _ = _log_probs(teacher, theirs, row, top, S)
        origin = _steering(top_log_q - top_log_p, mix, S)

    terms = tl.zeros((S.BLOCK,), losses.dtype.element_ty)
    surprise = tl.zeros_like(terms)
    drift = tl.zeros_like(terms)
    for start in range(0, end, S.BLOCK):
        cols = start + tl.arange(0, S.BLOCK)
        log_q, uncapped = _log_probs(student, ours, row, cols, S)
        log_p, _uncapped = _log_probs(teacher, theirs, row, cols, S)
        p, q, ratio = power(log_p), power(log_q), log_q - log_p
        surprise -= q * log_q
        if S.KIND == "forward":
            terms += _kl_terms(p, q, ratio)
            if grad is not None:
                pull = tl.where(_is_small(ratio), p * (ratio + _curvature(ratio)), q - p)
                tl.store(grad + row * S.STRIDE + cols, through_cap(pull, uncapped, student.cap), cols < S.STRIDE)
        else:
            drift += tl.where(cols == top, 0.0, q * (_steering(ratio, mix, S) - origin))
            if S.KIND == "reverse":
                terms += _kl_terms(q, p, -ratio)
            else:
                beta, rest = tl.load(mix), tl.load(mix + 1)
                over_p, over_q = _mixture_logs(ratio, beta, rest)
                m = beta * p + rest * q
                terms += beta * _kl_terms(p, m, over_p) + rest * _kl_terms(q, m, over_q)
    tl.store(losses + row, tl.sum(terms))
    tl.store(entropy + row, tl.sum(surprise))

    if S.KIND != "forward":
        if grad is not None:
            mean = tl.sum(drift)
            for again in range(0, end, S.BLOCK):
                places = again + tl.arange(0, S.BLOCK)
                own, before_cap = _log_probs(student, ours, row, places, S)
                other, _before_cap = _log_probs(teacher, theirs, row, places, S)
                centred = tl.where(places == top, 0.0, _steering(own - other, mix, S) - origin) - mean
                result = through_cap(power(own) * centred, before_cap, student.cap)
                tl.store(grad + row * S.STRIDE + places, result, places < S.STRIDE)


def _scores(run: Runner, head: Head, stride: int) -> Scores:
    raw = run.empty((head.x.shape[0], stride), sum_dtype(head.x.dtype))
    stats = merge(run, head, *partial_results(run, head, {"best"}, raw=raw))
    return Scores(raw=raw, cap=head.cap, top=stats.argmax, top_logprob=stats.top_logprob)


def divergence_rows(
    run: Runner, head: Head, teacher: Head, mix: Tensor | None, kind: str, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, vocabulary = head.x.shape[0], head.w.shape[0]
    stride = width or cdiv(vocabulary, 64) * 64
    sides = dict(student=_scores(run, head, stride), teacher=_scores(run, teacher, stride))
    losses, entropy = (run.empty((tokens,), sum_dtype(head.x.dtype)) for _ in range(2))
    grad = run.empty((tokens, width), head.x.dtype)
    arguments = dict(sides, mix=mix, count=head.count, losses=losses, entropy=entropy, grad=grad if width else None)
    sweep = Sweep(KIND=kind, N=vocabulary, STRIDE=stride, BLOCK=block_for(stride, 2048))
    run.launch(divergence_kernel, arguments, [Config(tokens, dict(S=sweep), warps=8)])
    return losses, entropy, grad
