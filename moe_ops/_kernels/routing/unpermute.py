"""Summing each token's rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import slots_of, store_tile, sum_type


class SlotSums(NamedTuple):
    """A second job for the same launch: each slot gets the sum of its row of `terms`, if that row is in a group."""

    terms: Any  # [R, n]
    offsets: Any
    sums: Any  # [T, k]


class Combining(NamedTuple):
    H: int
    TOP_K: int
    SUM: Any
    OUT: Any
    BM: int
    BN: int
    # For `SlotSums`: the groups, the terms in a row, and the slots and terms that a CTA takes at a time.
    E: int
    TERMS: int
    BS: int
    BT: int


@triton.jit
def _sum_slots(
    job: SlotSums, row_of_slot: tl.tensor, first: tl.tensor, end: tl.tensor, num_rows: tl.tensor, C: tl.constexpr
) -> None:
    grouped = tl.minimum(tl.load(job.offsets + C.E - 1), num_rows)
    for start in range(first, end, C.BS):
        slots = start + tl.arange(0, C.BS)
        rows, routed = slots_of(row_of_slot, slots, slots < end, grouped)
        total = tl.zeros((C.BS, C.BT), C.SUM)
        for base in range(0, C.TERMS, C.BT):
            terms = (base + tl.arange(0, C.BT))[None, :]
            pointers = job.terms + rows.to(tl.int64)[:, None] * C.TERMS + terms
            total += tl.load(pointers, routed[:, None] & (terms < C.TERMS), other=0.0)
        tl.store(job.sums + slots, tl.sum(total, 1), slots < end)


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def unpermute_kernel(
    source: tl.tensor,
    row_of_slot: tl.tensor,
    probs: tl.tensor,
    out: tl.tensor,
    job: SlotSums,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    strides: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Each token gathers its rows, in the order of its choices: no atomics, and the same sum on every run."""
    COL_TILES: tl.constexpr = (C.H + C.BN - 1) // C.BN
    UNROLL: tl.constexpr = C.TOP_K if C.TOP_K < 8 else 8
    first = tl.program_id(0) // COL_TILES * C.BM
    if source is not None:
        tokens = (first.to(tl.int64) + tl.arange(0, C.BM))[:, None]
        cols = (tl.program_id(0) % COL_TILES * C.BN + tl.arange(0, C.BN))[None, :]
        total = tl.zeros((C.BM, C.BN), C.SUM)
        for base in range(0, C.TOP_K, UNROLL):
            for choice in tl.static_range(UNROLL):
                slots = tokens * C.TOP_K + base + choice
                rows, routed = slots_of(row_of_slot, slots, (tokens < num_tokens) & (base + choice < C.TOP_K), num_rows)
                pointers = source + rows.to(tl.int64) * strides[0] + cols.to(tl.int64) * strides[1]
                values = tl.load(pointers, routed & (cols < C.H), other=0.0).to(C.SUM)
                if probs is not None:
                    total = tl.fma(values, tl.load(probs + slots, routed, other=0.0).to(C.SUM), total)
                else:
                    total += values
        # Rounded here, so that what Inductor adds to the kernel reads what it would from memory.
        total = total.to(C.OUT)
        store_tile(out, tokens, cols, total, (tokens < num_tokens) & (cols < C.H), C.H)
    if job is not None:
        if tl.program_id(0) % COL_TILES == 0:
            end = tl.minimum(first + C.BM, num_tokens).to(tl.int32)
            _sum_slots(job, row_of_slot, first * C.TOP_K, end * C.TOP_K, num_rows, C)


def combine(
    run: Runner,
    rows: Tensor | None,
    row_of_slot: Tensor,
    dtype: torch.dtype,
    probs: Tensor | None = None,
    job: SlotSums | None = None,
) -> Tensor | None:
    """Each token's sum of `rows`, and `job`. One of the two may be `None`, and nothing may be empty."""
    tokens, top_k = row_of_slot.shape
    by_rows = job.terms if rows is None and job else rows
    assert by_rows is not None
    width, terms = 1 if rows is None else rows.shape[1], job.terms.shape[1] if job else 0
    out = None if rows is None else run.empty((tokens, width), dtype)
    arguments = dict(
        source=rows,
        row_of_slot=run.contiguous(row_of_slot),
        probs=run.dense(probs),
        out=out,
        job=job,
        num_tokens=tokens,
        num_rows=by_rows.shape[0],
        strides=by_rows.stride(),
    )
    cols = block_for(width, 512 if width % 1024 else 1024)
    height = min(1024 // cols, 32 if rows is None else 256)
    constants = Combining(
        H=width,
        TOP_K=top_k,
        SUM=sum_type(by_rows.dtype),
        OUT=getattr(tl, str(dtype).removeprefix("torch.")),
        BM=height,
        BN=cols,
        E=job.offsets.shape[0] if job else 0,
        TERMS=terms,
        BS=block_for(height * top_k, 256),
        BT=block_for(terms, 16),
    )
    config = Config(cdiv(tokens, height) * cdiv(width, cols), dict(C=constants))
    run.launch(unpermute_kernel, arguments, [config], result=None if out is None else "out")
    return out


def unpermute(
    run: Runner, rows: Tensor, row_of_slot: Tensor, probs: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor | None:
    if run.is_empty(rows, row_of_slot):
        return run.zeros((row_of_slot.shape[0], rows.shape[1]), dtype or rows.dtype)
    return combine(run, rows, row_of_slot, dtype or rows.dtype, probs)
