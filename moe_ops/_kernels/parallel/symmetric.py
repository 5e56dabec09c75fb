"""Rows that go straight into other ranks' inboxes.

An inbox has a row for each rank and each of `M` tokens, so a row's place needs no count and no sort. On the way out,
token `t` of rank `r` lands in row `(r, t)` of each rank that has one of its experts. On the way back, rank `r`'s
result for it lands in row `(r, t)` of the token's own rank. No kernel waits: the caller orders them with barriers.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import sum_type


class Inbox(NamedTuple):
    rows: Any  # [W * M, H]
    ids: Any  # [W * M, k]: experts among the receiver's share, and -1 for the others
    probs: Any  # [W * M, k]
    # [W]: the distance from this rank's buffer to each rank's, in units of 16 bytes.
    shifts: Any


class Moving(NamedTuple):
    W: int
    M: int
    H: int
    TOP_K: int
    SHARE: int
    BM: int
    BN: int
    BK: int


@triton.jit
def _at_rank(pointer: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """The same place in another rank's buffer. The constant factor lets Triton keep 16-byte accesses."""
    return pointer + shift * (128 // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _owners(ids: tl.tensor, tokens: tl.tensor, num_tokens: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For each choice of these tokens: the rank that has its expert, or -1, and that expert among the rank's share."""
    choices = tl.arange(0, C.BK)[None, :]
    inside = (tokens < num_tokens)[:, None] & (choices < C.TOP_K)
    wide = tl.load(ids + tokens[:, None] * C.TOP_K + choices, inside, other=0).to(tl.int64)
    experts = wide.to(tl.int32)
    return tl.where(inside & (wide >= 0) & (wide < C.W * C.SHARE), experts // C.SHARE, -1), experts % C.SHARE


@triton.jit
def _new_owner(owners: tl.tensor, choice: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The owner of each token's `choice`, or -1 if an earlier choice has the same."""
    choices = tl.arange(0, C.BK)[None, :]
    owner = tl.max(tl.where(choices == choice, owners, -1), 1)
    repeats = tl.max(((owners == owner[:, None]) & (choices < choice)).to(tl.int32), 1)
    return tl.where(repeats > 0, -1, owner)


@triton.jit
def _own_tile(C: tl.constexpr) -> tl.tuple:
    """This CTA's rows and columns, and whether it is the first of those that share the rows."""
    COL_TILES: tl.constexpr = (C.H + C.BN - 1) // C.BN
    col = tl.program_id(0) % COL_TILES
    rows = (tl.program_id(0) // COL_TILES).to(tl.int64) * C.BM + tl.arange(0, C.BM)
    return rows, (col * C.BN + tl.arange(0, C.BN))[None, :], col == 0


@triton.jit(do_not_specialize=["num_tokens", "rank"])
def send_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    probs: tl.tensor,
    inbox: Inbox,
    num_tokens: tl.tensor,
    rank: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Writes all `M` rows of ids in every inbox, so that nothing of an earlier call stays valid."""
    tokens, cols, is_first = _own_tile(C)
    owners, experts = _owners(ids, tokens, tl.minimum(num_tokens, C.M), C)
    places = (rank.to(tl.int64) * C.M + tokens)[:, None]
    if is_first:
        choices = tl.arange(0, C.BK)[None, :]
        inside, slots = (tokens < C.M)[:, None] & (choices < C.TOP_K), places * C.TOP_K + choices
        if probs is not None:
            weights = tl.load(probs + tokens[:, None] * C.TOP_K + choices, owners >= 0, other=0.0)
        for step in range(C.W):
            peer = (rank + step) % C.W
            distance = tl.load(inbox.shifts + peer)
            tl.store(_at_rank(inbox.ids, distance) + slots, tl.where(owners == peer, experts, -1), inside)
            if probs is not None:
                tl.store(_at_rank(inbox.probs, distance) + slots, weights, owners == peer)
    values = tl.load(x + tokens[:, None] * C.H + cols, (tl.max(owners, 1) >= 0)[:, None] & (cols < C.H))
    for choice in range(C.TOP_K):
        owner = _new_owner(owners, choice, C)[:, None]
        shift = tl.load(inbox.shifts + owner, owner >= 0, other=0)
        tl.store(_at_rank(inbox.rows, shift) + places * C.H + cols, values, (owner >= 0) & (cols < C.H))


@triton.jit
def _received(places: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The slots of these rows, their entries of `places`, which are -1 for other ranks', and which rows have any."""
    choices = tl.arange(0, C.BK)[None, :]
    slots, inside = rows[:, None] * C.TOP_K + choices, (rows < C.W * C.M)[:, None] & (choices < C.TOP_K)
    found = tl.load(places + slots, inside, other=-1)
    return slots, found, (tl.max(found, 1) >= 0)[:, None]


@triton.jit
def collect_kernel(inbox: Inbox, out: tl.tensor, probs: tl.tensor, C: tl.constexpr) -> None:
    """Empties the inbox, which the next exchange overwrites. A row in which no token came is zeros."""
    rows, cols, is_first = _own_tile(C)
    slots, experts, live = _received(inbox.ids, rows, C)
    exists = (rows < C.W * C.M)[:, None]
    if probs is not None:
        if is_first:
            inside = exists & (tl.arange(0, C.BK)[None, :] < C.TOP_K)
            tl.store(probs + slots, tl.load(inbox.probs + slots, experts >= 0, other=0.0), inside)
    places = rows[:, None] * C.H + cols
    tl.store(out + places, tl.load(inbox.rows + places, live & (cols < C.H), other=0.0), exists & (cols < C.H))


@triton.jit(do_not_specialize=["rank"])
def return_kernel(
    source: tl.tensor,
    row_of_slot: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    inbox: Inbox,
    rank: tl.tensor,
    SUM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """With a type to `SUM` in, `source` is in expert order, and each token's sum goes straight to its own rank.

    Neighbouring CTAs write to different ranks, so that all links are busy at once and no rank is everyone's target.
    """
    index, cols, is_first = _own_tile(C)
    peers, tokens = (index + rank) % C.W, index // C.W
    rows = tl.where(tokens < C.M, peers * C.M + tokens, C.W * C.M)
    slots, found, live = _received(row_of_slot, rows, C)
    own = found >= 0
    shift, places = tl.load(inbox.shifts + peers)[:, None], (rank.to(tl.int64) * C.M + tokens)[:, None]
    if terms is not None:
        if is_first:
            targets = _at_rank(inbox.probs, shift) + places * C.TOP_K + tl.arange(0, C.BK)[None, :]
            tl.store(targets, tl.load(terms + slots, own), own)
    mask = live & (cols < C.H)
    if SUM is None:
        total = tl.load(source + rows[:, None] * C.H + cols, mask)
    else:
        UNROLL: tl.constexpr = C.BK if C.BK < 8 else 8
        total = tl.zeros((C.BM, C.BN), SUM)
        if weights is not None:
            factors = tl.load(weights + slots, own, other=0.0).to(SUM)
        for base in range(0, C.TOP_K, UNROLL):
            for choice in tl.static_range(UNROLL):
                chosen = tl.arange(0, C.BK)[None, :] == base + choice
                row = tl.max(tl.where(chosen, found, -1), 1)[:, None]
                values = tl.load(source + row.to(tl.int64) * C.H + cols, (row >= 0) & (cols < C.H), other=0.0).to(SUM)
                if weights is not None:
                    values *= tl.sum(tl.where(chosen, factors, 0.0), 1)[:, None]
                total += values
    tl.store(_at_rank(inbox.rows, shift) + places * C.H + cols, total, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def sum_kernel(
    inbox: Inbox,
    ids: tl.tensor,
    out: tl.tensor,
    terms: tl.tensor,
    num_tokens: tl.tensor,
    SUM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Each token sums what came back, in the order of its choices. A slot's term comes from its one owner."""
    tokens, cols, is_first = _own_tile(C)
    owners, _ = _owners(ids, tokens, tl.minimum(num_tokens, C.M), C)
    UNROLL: tl.constexpr = C.BK if C.BK < 8 else 8
    total = tl.zeros((C.BM, C.BN), SUM)
    for base in range(0, C.TOP_K, UNROLL):
        for choice in tl.static_range(UNROLL):
            owner = _new_owner(owners, base + choice, C)
            places = (owner.to(tl.int64) * C.M + tokens)[:, None] * C.H + cols
            total += tl.load(inbox.rows + places, (owner >= 0)[:, None] & (cols < C.H), other=0.0).to(SUM)
    exists = (tokens < num_tokens)[:, None]
    tl.store(out + tokens[:, None] * C.H + cols, total, exists & (cols < C.H))
    if terms is not None:
        if is_first:
            choices = tl.arange(0, C.BK)[None, :]
            slots = (owners.to(tl.int64) * C.M + tokens[:, None]) * C.TOP_K + choices
            found = tl.load(inbox.probs + slots, owners >= 0, other=0.0)
            tl.store(terms + tokens[:, None] * C.TOP_K + choices, found, exists & (choices < C.TOP_K))


@triton.jit
def agree_kernel(flag: tl.tensor, shifts: tl.tensor, out: tl.tensor, W: tl.constexpr, BW: tl.constexpr) -> None:
    peers = tl.arange(0, BW)
    flags = tl.load(_at_rank(flag, tl.load(shifts + peers, peers < W, other=0)), peers < W, other=1)
    tl.store(out, tl.min(flags))


def _launch(run: Runner, kernel: Any, inbox: Inbox, share: int, count: int, tile: int, **arguments: Any) -> None:
    """For `count` rows, in tiles of `tile` elements."""
    ranks, (rows, width), top_k = inbox.shifts.shape[0], inbox.rows.shape, inbox.ids.shape[1]
    cols, choices = block_for(width, 512 if width % 1024 else 1024), block_for(top_k, 2**20)
    moving = Moving(ranks, rows // ranks, width, top_k, share, max(tile // max(cols, choices), 1), cols, choices)
    config = Config(cdiv(count, moving.BM) * cdiv(width, cols), dict(C=moving))
    run.launch(kernel, dict(arguments, inbox=inbox), [config])


def send(run: Runner, x: Tensor, ids: Tensor, probs: Tensor | None, share: int, rank: int, *buffer: Tensor) -> None:
    inbox, given = Inbox(*buffer), dict(x=run.contiguous(x), ids=run.contiguous(ids), probs=run.dense(probs))
    most = inbox.rows.shape[0] // inbox.shifts.shape[0]
    _launch(run, send_kernel, inbox, share, most, 2048, **given, num_tokens=x.shape[0], rank=rank)


def collect(run: Runner, dtype: torch.dtype, with_probs: bool, *buffer: Tensor) -> tuple[Tensor, Tensor]:
    inbox = Inbox(*buffer)
    out, probs = (
        run.empty(inbox.rows.shape, dtype),
        run.empty(inbox.probs.shape if with_probs else (0,), inbox.probs.dtype),
    )
    _launch(run, collect_kernel, inbox, 1, out.shape[0], 8192, out=out, probs=probs if with_probs else None)
    return out, probs


def send_back(
    run: Runner,
    source: Tensor,
    row_of_slot: Tensor,
    by_slot: bool,
    weights: Tensor | None,
    terms: Tensor | None,
    rank: int,
    *buffer: Tensor,
) -> None:
    given = dict(source=source, row_of_slot=row_of_slot, weights=weights, terms=terms)
    arguments = {name: run.dense(each) for name, each in given.items()}
    tile, summing = (1024, sum_type(source.dtype)) if by_slot else (8192, None)
    _launch(run, return_kernel, Inbox(*buffer), 1, row_of_slot.shape[0], tile, **arguments, rank=rank, SUM=summing)


def sum_up(
    run: Runner, ids: Tensor, share: int, dtype: torch.dtype, with_terms: bool, *buffer: Tensor
) -> tuple[Tensor, Tensor]:
    inbox, tokens = Inbox(*buffer), ids.shape[0]
    out = run.empty((tokens, inbox.rows.shape[1]), dtype)
    terms = run.empty(ids.shape if with_terms else (0,), inbox.probs.dtype)
    if not run.is_empty(out):
        given = dict(ids=run.contiguous(ids), out=out, terms=terms if with_terms else None, num_tokens=tokens)
        _launch(run, sum_kernel, inbox, share, tokens, 1024, **given, SUM=sum_type(dtype))
    return out, terms


def agree(run: Runner, flag: Tensor, shifts: Tensor) -> Tensor:
    """The least of all ranks' flags."""
    out, ranks = run.empty((1,), flag.dtype), shifts.shape[0]
    config = Config(1, dict(W=ranks, BW=block_for(ranks, 2**20)), warps=1)
    run.launch(agree_kernel, dict(flag=flag, shifts=shifts, out=out), [config])
    return out
