"""Moving tokens to their rows, and the gradient of the way back."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import slots_of, store_tile, sum_type


@triton.jit(do_not_specialize=["num_slots", "num_rows"])
def permute_kernel(
    x: tl.tensor,
    row_of_slot: tl.tensor,
    slot_of_row: tl.tensor,
    probs: tl.tensor,
    partner: tl.tensor,
    out: tl.tensor,
    dots: tl.tensor,
    num_slots: tl.tensor,
    num_rows: tl.tensor,
    x_strides: tl.tuple,
    partner_strides: tl.tuple,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    WRITES: tl.constexpr,
    SUM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Walks the slots, so that a token comes from memory once however many rows it goes to.

    `dots` receives each slot's token times its row of `partner`, which in backward is the probability's gradient.
    """
    index = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    targets, routed = slots_of(row_of_slot, index, index < num_slots, num_rows)
    rows = targets.to(tl.int64)[:, None]
    tokens = (index // TOP_K)[:, None]
    if probs is not None:
        weight = tl.load(probs + index, routed, other=0.0).to(SUM)[:, None]
    total = tl.zeros((BM, BN), SUM)
    for col in range(0, H, BN):
        cols = (col + tl.arange(0, BN))[None, :]
        mask = routed[:, None] & (cols < H)
        values = tl.load(x + tokens * x_strides[0] + cols.to(tl.int64) * x_strides[1], mask, other=0.0)
        if dots is not None:
            pointers = partner + rows * partner_strides[0] + cols.to(tl.int64) * partner_strides[1]
            total += values.to(SUM) * tl.load(pointers, mask, other=0.0).to(SUM)
        if WRITES:
            scaled = values if probs is None else values.to(SUM) * weight
            store_tile(out, rows, cols, scaled, mask, H)
    if dots is not None:
        tl.store(dots + index, tl.sum(total, 1), index < num_slots)

    if WRITES:
        padding = (index < num_rows) & ~slots_of(slot_of_row, index, index < num_rows, num_slots)[1]
        if tl.max(padding.to(tl.int32)) > 0:
            for col in range(0, H, BN):
                cols = (col + tl.arange(0, BN))[None, :]
                store_tile(out, index[:, None], cols, tl.zeros((BM, BN), SUM), padding[:, None] & (cols < H), H)


def _scatter(
    run: Runner,
    x: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    out: Tensor | None,
    *,
    probs: Tensor | None = None,
    partner: Tensor | None = None,
    dots: Tensor | None = None,
) -> None:
    tokens, top_k = row_of_slot.shape
    num_rows, width = slot_of_row.shape[0], x.shape[1]
    arguments = dict(
        x=x,
        row_of_slot=run.contiguous(row_of_slot),
        slot_of_row=run.contiguous(slot_of_row),
        probs=run.dense(probs),
        partner=partner,
        out=out,
        dots=dots,
        num_slots=tokens * top_k,
        num_rows=num_rows,
        x_strides=x.stride(),
        partner_strides=(0, 0) if partner is None else partner.stride(),
        H=width,
        TOP_K=top_k,
        WRITES=out is not None,
        SUM=sum_type(x.dtype),
    )
    cols = block_for(width, 512)
    rows = min(4096 // cols, 256)
    config = Config(cdiv(run.larger(tokens * top_k, num_rows), rows), dict(BM=rows, BN=cols))
    fusable = out is not None and x.dtype.is_floating_point and x.element_size() > 1
    run.launch(permute_kernel, arguments, [config], result="out" if fusable else None)


def permute(run: Runner, x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    shape = (slot_of_row.shape[0], x.shape[1])
    if run.is_empty(x, row_of_slot, slot_of_row):
        return run.zeros(shape, x.dtype)
    out = run.empty(shape, x.dtype)
    _scatter(run, x, row_of_slot, slot_of_row, out)
    return out


def unpermute_backward(
    run: Runner,
    grad: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    probs: Tensor,
    rows: Tensor | None,
    want_rows: bool,
) -> tuple[Tensor, Tensor]:
    """The gradients of the rows, if wanted, and of the probabilities, if `rows` is given."""
    make = run.zeros if run.is_empty(grad, row_of_slot, slot_of_row) else run.empty
    d_rows = make((slot_of_row.shape[0] if want_rows else 0, grad.shape[1]), grad.dtype)
    d_probs = make((0 if rows is None else probs.shape[0], probs.shape[1]), probs.dtype)
    if not run.is_empty(grad, row_of_slot, slot_of_row):
        dots = None if rows is None else d_probs
        _scatter(
            run, grad, row_of_slot, slot_of_row, d_rows if want_rows else None, probs=probs, partner=rows, dots=dots
        )
    return d_rows, d_probs
