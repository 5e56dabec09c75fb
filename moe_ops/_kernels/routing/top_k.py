"""Choosing experts: one kernel each way, and a small one that adds up a router's counts and losses."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.routing import Rule
from ..common.tiles import read_number, sum_type
from .scores import (
    Scoring,
    Softmax,
    columns_of,
    load_logits,
    logs_and_slopes,
    rank_experts,
    softmax_among,
    softmax_of_slots,
    through_softmax,
)

# The elements of a tile. Merits are fp64, and their tiles half as large.
_TILE = 1024
# Enough CTAs to hide the latency of the choice's rounds, and few enough for one CTA to add up their sums.
_CTAS_PER_SM = 4


class Tallies(NamedTuple):
    """Each CTA's sums over its tokens."""

    counts: Any  # [CTAs, E]
    shares: Any  # [CTAs, E]: the normalised scores
    squares: Any  # [CTAs]: the squared log-sum-exps


class Factors(NamedTuple):
    """For `read_number`."""

    scale: Any
    balance: Any  # the balance loss's weight, times E / k
    z: Any


@triton.jit(do_not_specialize=["num_tokens"])
def top_k_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    token_mask: tl.tensor,
    given: tl.tensor,
    ids: tl.tensor,
    probs: tl.tensor,
    tallies: Tallies,
    factors: Factors,
    num_tokens: tl.tensor,
    S: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    experts, exists = columns_of(S)
    real = exists[None, :]
    counts = tl.zeros((S.BT, S.BG * S.BS), tl.int32)
    shares = tl.zeros((S.BT, S.BG * S.BS), SUM)
    squares = tl.zeros((S.BT, 1), SUM)
    for first in range(tl.program_id(0) * S.BT, num_tokens, tl.num_programs(0) * S.BT):
        tokens = (first + tl.arange(0, S.BT)).to(tl.int64)[:, None]
        inside = tokens < num_tokens
        routed = inside
        if token_mask is not None:
            routed = tl.load(token_mask + tokens, inside, other=0) != 0
        values = load_logits(logits + tokens * S.E + experts[None, :], inside & real, S, SUM)
        ranks = rank_experts(values, bias, S)
        chosen = ranks < S.K
        taken = chosen.to(tl.int32)
        if given is not None:
            named = tl.zeros(values.shape, tl.int32)
            for rank in range(S.K):
                expert = tl.load(given + tokens * S.K + rank, inside, other=0).to(tl.int64)
                named += (real & (experts[None, :] == expert)).to(tl.int32)
            follows = tl.sum(named, 1, keep_dims=True) == S.K
            taken, chosen = tl.where(follows, named, taken), chosen & ~follows
        logs = logs_and_slopes(values, S)[0]
        if S.RENORMALIZE and given is not None:
            scores = softmax_of_slots(logs, taken).shares
        elif S.RENORMALIZE:
            scores = softmax_among(logs, chosen).shares
        elif S.SCORE == "softmax":
            scores = softmax_among(logs, real).shares
        else:
            scores = tl.exp(logs)
        scores = tl.where(routed, scores * read_number(factors.scale, 0, SUM), 0.0)
        slots = tokens * S.K + ranks
        tl.store(ids + slots, tl.where(routed, experts[None, :], -1).to(tl.int64), inside & chosen)
        tl.store(probs + slots, scores.to(probs.dtype.element_ty), inside & chosen)
        if given is not None:
            for rank in range(S.K):
                slot = tokens * S.K + rank
                expert = tl.load(given + slot, inside, other=0).to(tl.int64)
                score = tl.sum(tl.where(real & (experts[None, :] == expert), scores, 0.0), 1, keep_dims=True)
                tl.store(ids + slot, tl.where(routed, expert, -1), inside & follows)
                tl.store(probs + slot, score.to(probs.dtype.element_ty), inside & follows)
        if tallies is not None:
            counts += tl.where(routed, taken, 0)
            if S.BALANCE:
                shares += tl.where(routed, softmax_among(logs, real).shares, 0.0)
            if S.Z:
                log_total = softmax_among(values, real).log_total
                squares += tl.where(routed, log_total * log_total, 0.0)
    if tallies is not None:
        tl.store(tallies.counts + tl.program_id(0) * S.E + experts, tl.sum(counts, 0), exists)
        tl.store(tallies.shares + tl.program_id(0) * S.E + experts, tl.sum(shares, 0), exists)
        tl.store(tallies.squares + tl.program_id(0), tl.sum(squares))


@triton.jit(do_not_specialize=["num_rows"])
def router_totals_kernel(
    tallies: Tallies,
    counts: tl.tensor,
    loss: tl.tensor,
    factors: Factors,
    num_rows: tl.tensor,
    S: tl.constexpr,
    SUM: tl.constexpr,
    BR: tl.constexpr,
    BE: tl.constexpr,
) -> None:
    slots = tl.zeros((), tl.int32)
    load = tl.zeros((), SUM)
    squares = tl.zeros((BR,), SUM)
    for base in range(0, S.E, BE):
        experts = base + tl.arange(0, BE)
        tally = tl.zeros((BR, BE), tl.int32)
        shares = tl.zeros((BR, BE), SUM)
        for first in range(0, num_rows, BR):
            rows = first + tl.arange(0, BR)
            places = rows[:, None] * S.E + experts[None, :]
            inside = (rows < num_rows)[:, None] & (experts < S.E)[None, :]
            tally += tl.load(tallies.counts + places, inside, other=0)
            if S.BALANCE:
                shares += tl.load(tallies.shares + places, inside, other=0.0)
            if S.Z:
                squares += tl.load(tallies.squares + rows, (rows < num_rows) & (base == 0), other=0.0)
        total = tl.sum(tally, 0)
        tl.store(counts + experts, total, experts < S.E)
        slots += tl.sum(total)
        load += tl.sum(total.to(SUM) * tl.sum(shares, 0))
    tokens = tl.maximum(slots // S.K, 1).to(SUM)
    balance = read_number(factors.balance, 0, SUM) * load / tokens
    tl.store(loss, (balance + read_number(factors.z, 0, SUM) * tl.sum(squares)) / tokens)


@triton.jit(do_not_specialize=["num_tokens"])
def top_k_backward_kernel(
    logits: tl.tensor,
    ids: tl.tensor,
    d_probs: tl.tensor,
    d_loss: tl.tensor,
    counts: tl.tensor,
    d_logits: tl.tensor,
    factors: Factors,
    num_tokens: tl.tensor,
    S: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    experts, exists = columns_of(S)
    real = exists[None, :]
    tokens = (tl.program_id(0).to(tl.int64) * S.BT + tl.arange(0, S.BT))[:, None]
    inside = tokens < num_tokens
    places = tokens * S.E + experts[None, :]
    values = load_logits(logits + places, inside & real, S, SUM)
    logs, slopes = logs_and_slopes(values, S)
    grad = tl.zeros(values.shape, SUM)
    if d_probs is not None:
        upstream = tl.zeros(values.shape, SUM)
        hits = tl.zeros(values.shape, tl.int32)
        for rank in range(S.K):
            hit = experts[None, :] == tl.load(ids + tokens * S.K + rank, inside, other=0).to(tl.int32)
            hit = hit & real
            upstream += tl.where(hit, tl.load(d_probs + tokens * S.K + rank, inside, other=0.0).to(SUM), 0.0)
            hits += hit.to(tl.int32)
        if S.RENORMALIZE:
            # Given ids may repeat an expert, whose slots act as one with their total share and their mean gradient.
            one, repeats = softmax_of_slots(logs, hits), tl.maximum(hits, 1).to(SUM)
            grad = through_softmax(Softmax(one.shares * repeats, one.is_top, one.log_total), upstream / repeats)
        elif S.SCORE == "softmax":
            grad = through_softmax(softmax_among(logs, real), upstream)
        else:
            grad = upstream * tl.exp(logs)
        grad = grad * slopes * read_number(factors.scale, 0, SUM)
    if d_loss is not None:
        loads = tl.load(counts + experts, exists, other=0)
        routed_tokens = tl.maximum(tl.sum(loads) // S.K, 1).to(SUM)
        factor = tl.load(d_loss).to(SUM) / routed_tokens
        if S.BALANCE:
            balance = through_softmax(softmax_among(logs, real), loads.to(SUM)[None, :])
            grad += factor * read_number(factors.balance, 0, SUM) / routed_tokens * slopes * balance
        if S.Z:
            softmax = softmax_among(values, real)
            grad += factor * 2 * read_number(factors.z, 0, SUM) * softmax.log_total * softmax.shares
    routed = tl.load(ids + tokens * S.K, inside, other=-1) >= 0
    tl.store(d_logits + places, tl.where(routed, grad, 0.0).to(d_logits.dtype.element_ty), inside & real)


def _constants(logits: Tensor, rule: Rule, biased: bool = False) -> tuple[dict[str, Any], int]:
    """The kernels' constants, and their warps."""
    experts = logits.shape[1]
    groups = rule.num_groups if rule.top_groups < rule.num_groups else 1
    tile = _TILE // 2 if biased or groups > 1 or logits.dtype == torch.float64 else _TILE
    blocks, size = block_for(groups, 2 * experts), block_for(experts // groups, 2 * experts, 2)
    scoring = Scoring(
        E=experts, K=rule.k, SCORE=rule.score, RENORMALIZE=rule.renormalize, GROUPS=groups,
        TOP_GROUPS=rule.top_groups, BALANCE=bool(rule.balance_loss), Z=bool(rule.z_loss),
        LARGEST=torch.finfo(sum_dtype(logits.dtype)).max, BT=max(tile // (blocks * size), 1), BG=blocks, BS=size,
    )  # fmt: skip
    return dict(S=scoring, SUM=sum_type(logits.dtype)), block_for(4 * blocks * size // tile, 16, 4)


def _factors(run: Runner, logits: Tensor, rule: Rule) -> Factors:
    numbers = float(rule.scale), rule.balance_loss * logits.shape[1] / rule.k, float(rule.z_loss)
    wide = logits.dtype == torch.float64
    return Factors._make(run.full((2,), each, torch.float64) if wide else each for each in numbers)


def _choose(
    run: Runner, logits: Tensor, bias: Tensor | None, rule: Rule, dtype: torch.dtype, config: Config, **others: Any
) -> tuple[Tensor, Tensor]:
    tokens = logits.shape[0]
    ids, probs = run.empty((tokens, rule.k), torch.int64), run.empty((tokens, rule.k), dtype)
    if not run.is_empty(logits):
        arguments = dict(logits=run.contiguous(logits), bias=run.dense(bias), ids=ids, probs=probs, num_tokens=tokens)
        run.launch(top_k_kernel, dict(arguments, factors=_factors(run, logits, rule), **others), [config])
    return ids, probs


def top_k(
    run: Runner,
    logits: Tensor,
    selection_bias: Tensor | None,
    rule: Rule,
    dtype: torch.dtype,
    expert_ids: Tensor | None,
) -> tuple[Tensor, Tensor]:
    constants, warps = _constants(logits, rule, selection_bias is not None)
    config = Config(cdiv(logits.shape[0], constants["S"].BT), constants, warps)
    return _choose(
        run, logits, selection_bias, rule, dtype, config, token_mask=None, given=run.dense(expert_ids), tallies=None
    )


def tallied_top_k(
    run: Runner,
    logits: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    rule: Rule,
    expert_ids: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (tokens, experts), wide = logits.shape, sum_dtype(logits.dtype)
    constants, warps = _constants(logits, rule, selection_bias is not None)
    # One CTA more than the tokens fill, so that there are sums even when there are no tokens.
    ctas = run.smaller(tokens // constants["S"].BT + 1, _CTAS_PER_SM * run.card.sms)
    shape = (ctas, experts)
    tallies = Tallies(run.empty(shape, torch.int32), run.empty(shape, wide), run.empty((ctas,), wide))
    config = Config(ctas, constants, warps)
    others = dict(token_mask=run.dense(mask), given=run.dense(expert_ids), tallies=tallies)
    ids, probs = _choose(run, logits, selection_bias, rule, wide, config, **others)
    if run.is_empty(logits):
        return ids, probs, run.zeros((), wide), run.zeros((experts,), torch.int32)
    loss, counts, width = run.empty((), wide), run.empty((experts,), torch.int32), block_for(experts, 128, 16)
    totals = Config(1, dict(constants, BR=8192 // width, BE=width), warps=16)
    arguments = dict(tallies=tallies, counts=counts, loss=loss, factors=_factors(run, logits, rule), num_rows=ctas)
    run.launch(router_totals_kernel, arguments, [totals])
    return ids, probs, loss, counts


def top_k_backward(
    run: Runner,
    logits: Tensor,
    ids: Tensor,
    d_probs: Tensor | None,
    d_loss: Tensor | None,
    counts: Tensor | None,
    rule: Rule,
) -> Tensor:
    d_logits, tokens = run.empty(logits.shape, logits.dtype), logits.shape[0]
    if not run.is_empty(logits):
        constants, warps = _constants(logits, rule)
        given = dict(logits=logits, ids=ids, d_probs=d_probs, d_loss=d_loss, counts=counts)
        arguments = {name: run.dense(tensor) for name, tensor in given.items()}
        config = Config(cdiv(tokens, constants["S"].BT), constants, warps)
        others = dict(d_logits=d_logits, factors=_factors(run, logits, rule), num_tokens=tokens)
        run.launch(top_k_backward_kernel, arguments | others, [config])
    return d_logits
