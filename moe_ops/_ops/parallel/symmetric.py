"""The symmetric exchange's two ops, each of which is the other's gradient.

Both write into the peers' inboxes, pass a barrier, read their own, and pass another barrier. So every inbox is free
between ops, in whatever order layers, micro-batches and recomputation call them.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._runtime.dtypes import term_dtype
from ..._runtime.eager import Executor
from ..common.library import backward_of, call, inner, ops, pin
from .buffers import Buffer, Layout, buffer_for, too_many_tokens
from .dispatch import OP

_SHAPE = "str group, int ranks, int share, int max_tokens"


def _executor(name: str, *varying: int) -> Executor:
    return Executor(
        lambda run, arguments: getattr(_kernels.parallel.symmetric, name)(run, *arguments[1:]),
        dict.fromkeys(varying, 0),
    )


# An executor's first argument must be a tensor, so each gets the flag there.
_send, _collect, _agree = _executor("send", 1, 2, 3), _executor("collect"), _executor("agree")
_send_back, _sum_up = _executor("send_back"), _executor("sum_up", 1)


def _refuse_on_every_rank(buffer: Buffer, tokens: int, max_tokens: int, max_slots: int) -> None:
    """Only the card knows of the other ranks' batches, so the error is an assertion there."""
    flag = buffer.flag
    fits = _agree(flag.device, (flag, flag, buffer.shifts))
    if tokens > max_tokens and not (flag.is_cuda and torch.cuda.is_current_stream_capturing()):
        fits.item()  # this process must last until the others have seen its flag
        raise too_many_tokens(tokens, max_tokens)
    torch._assert_async(
        fits,
        f"moe_ops.{OP}: a batch exceeds the symmetric buffers: a rank has more than max_tokens={max_tokens} tokens, "
        f"or receives more than max_slots={max_slots} slots; pass larger ones to moe_ops.parallel.Symmetric",
    )


def _run_dispatch(
    x: Tensor, ids: Tensor, probs: Tensor, group: str, ranks: int, share: int, max_tokens: int, max_slots: int | None
) -> tuple[Tensor, ...]:
    (tokens, width), device, is_forward = x.shape, x.device, max_slots is not None
    layout = Layout(ranks, max_tokens, width, ids.shape[1], x.dtype, probs.dtype)
    buffer = buffer_for(group, layout, device, tokens)
    flag, inbox = buffer.flag, buffer.inbox(layout)
    _send(device, (flag, x, ids, probs if is_forward else None, share, buffer.rank, *inbox))
    buffer.barrier()
    received = _collect(device, (flag, term_dtype(x.dtype), is_forward, *inbox))
    if max_slots is not None and tokens <= max_tokens and max_slots < received[1].numel():
        flag.copy_((received[1] >= 0).sum() <= max_slots)
    elif is_forward:
        flag.fill_(tokens <= max_tokens)
    buffer.barrier()
    if max_slots is not None:
        _refuse_on_every_rank(buffer, tokens, max_tokens, max_slots)
    return received


@inner(
    f"_symmetric_dispatch(Tensor x, Tensor ids, Tensor probs, {_SHAPE}, int? max_slots) -> (Tensor, Tensor, Tensor)",
    everywhere=_run_dispatch,
)
def _symmetric_dispatch(
    x: Tensor, ids: Tensor, probs: Tensor, ranks: int, max_tokens: int, max_slots: int | None
) -> tuple[Tensor, ...]:
    """All ranks' tokens, ids and probabilities, with `max_tokens` rows for each rank. Tokens come in `term_dtype`.

    Ids count within this rank's share, and are -1 elsewhere. A token that has none of these is zeros. Backward
    passes no `max_slots`: nothing is checked then, and of `probs` only the dtype matters.
    """
    pin(x.shape[1], ids.shape[1])
    slots = ranks * max_tokens, ids.shape[1]
    return (
        x.new_empty(slots[0], x.shape[1], dtype=term_dtype(x.dtype)),
        ids.new_empty(slots, dtype=torch.int32),
        probs.new_empty(0 if max_slots is None else slots),
    )


def _run_combine(
    rows: Tensor,
    terms: Tensor,
    received_ids: Tensor,
    ids: Tensor,
    group: str,
    ranks: int,
    share: int,
    max_tokens: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    device, with_terms = rows.device, terms.ndim == 2
    layout = Layout(ranks, max_tokens, rows.shape[1], ids.shape[1], rows.dtype, terms.dtype)
    buffer = buffer_for(group, layout, device, ids.shape[0])
    flag, inbox = buffer.flag, buffer.inbox(layout)
    _send_back(device, (flag, rows, received_ids, terms if with_terms else None, buffer.rank, *inbox))
    buffer.barrier()
    sums = _sum_up(device, (flag, ids, share, dtype, with_terms, *inbox))
    buffer.barrier()
    return sums


@inner(
    f"_symmetric_combine(Tensor rows, Tensor terms, Tensor received_ids, Tensor ids, {_SHAPE}, ScalarType dtype)"
    " -> (Tensor, Tensor)",
    everywhere=_run_combine,
)
def _symmetric_combine(rows: Tensor, terms: Tensor, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's sum of its `rows` on all ranks, and each slot's entry of `terms`, unless that is `[0]`."""
    return rows.new_empty(ids.shape[0], rows.shape[1], dtype=dtype), terms.new_empty(
        ids.shape if terms.ndim == 2 else 0
    )


def _save_dispatch(
    ctx: Any, output: Any, x: Tensor, ids: Tensor, group: str, ranks: int, share: int, max_tokens: int
) -> None:
    ctx.save_for_backward(output[1], ids)
    ctx.shape, ctx.dtypes, ctx.width = (group, ranks, share, max_tokens), (x.dtype, output[2].dtype), x.shape[1]


@backward_of("_symmetric_dispatch", setup=_save_dispatch)
def _dispatch_gradient(ctx: Any, wanted: set[str], d_rows: Any, _: None, d_probs: Any) -> dict[str, Tensor]:
    (received_ids, ids), (dtype, probs_dtype) = ctx.saved_tensors, ctx.dtypes
    if d_rows is None:
        d_rows = d_probs.new_zeros(received_ids.shape[0], ctx.width, dtype=term_dtype(dtype))
    terms = d_rows.new_empty(0, dtype=probs_dtype) if d_probs is None else d_probs
    dx, found = call("_symmetric_combine", d_rows, terms, received_ids, ids, *ctx.shape, dtype)
    return {"x": dx} if d_probs is None else {"x": dx, "probs": found}


def _save_combine(
    ctx: Any, output: Any, terms: Tensor, ids: Tensor, group: str, ranks: int, share: int, max_tokens: int
) -> None:
    ctx.save_for_backward(ids)
    ctx.mark_non_differentiable(output[1])
    ctx.shape, ctx.probs_dtype = (group, ranks, share, max_tokens), terms.dtype


@backward_of("_symmetric_combine", setup=_save_combine)
def _combine_gradient(ctx: Any, wanted: set[str], grad: Tensor, _: None) -> dict[str, Tensor]:
    (ids,) = ctx.saved_tensors
    no_probs = grad.new_empty(ids.shape, dtype=ctx.probs_dtype)
    return {"rows": call("_symmetric_dispatch", grad, ids, no_probs, *ctx.shape, None)[0]}


EXCHANGES = ops._symmetric_dispatch.default, ops._symmetric_combine.default
# The other ranks wait for these even if this rank has no tokens, and so no use for the results.
for _op in EXCHANGES:
    torch.fx.node.has_side_effect(_op)
