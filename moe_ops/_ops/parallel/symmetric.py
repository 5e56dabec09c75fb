"""The symmetric exchange's ops.

Each writes into the peers' inboxes, passes a barrier, reads its own, and passes another barrier. So every inbox is free
between ops, in whatever order layers, micro-batches and recomputation call them. The ranks must only call them in the
same order, which their lowering keeps whatever sizes a graph has.

Rows that no slot has cost a product nothing, not even zeros. The fused layer leaves its sums over a token's slots to
this exchange, whose kernel stores them straight into the peers' inboxes. Stand-ins without values carry the gradients
past those missing sums (`x_rows` in `layer/steps.py`).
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
Shape = tuple[str, int, int, int]
_BUNDLES = dict(shape=lambda group, ranks, share, max_tokens: (group, ranks, share, max_tokens))


def _executor(name: str, *varying: int) -> Executor:
    return Executor(
        lambda run, arguments: getattr(_kernels.parallel.symmetric, name)(run, *arguments[1:]),
        dict.fromkeys(varying, 0),
    )


# An executor's first argument must be a tensor, so each gets the flag there.
_send, _collect, _agree = _executor("send", 1, 2, 3), _executor("collect"), _executor("agree")
_send_back, _sum_up = _executor("send_back"), _executor("sum_up", 1)


def _opened(shape: Shape, rows: Tensor, ids: Tensor, probs: Tensor | None) -> tuple[Buffer, tuple[Tensor, ...]]:
    group, ranks, _, max_tokens = shape
    probs_dtype = torch.float32 if probs is None else probs.dtype
    layout = Layout(ranks, max_tokens, rows.shape[1], ids.shape[1], rows.dtype, probs_dtype)
    buffer = buffer_for(group, layout, rows.device, ids.shape[0])
    return buffer, buffer.inbox(layout)


def _spread(x: Tensor, ids: Tensor, probs: Tensor | None, shape: Shape) -> tuple[Buffer, Tensor, Tensor, Tensor]:
    """Stops short of the second barrier: the tokens and probabilities are copies, but the ids are still the inbox's."""
    buffer, inbox = _opened(shape, x, ids, probs)
    _send(x.device, (buffer.flag, x, ids, probs, shape[2], buffer.rank, *inbox))
    buffer.barrier()
    tokens, found = _collect(x.device, (buffer.flag, term_dtype(x.dtype), probs is not None, *inbox))
    return buffer, tokens, inbox[1], found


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


def _stand_in_for_rows(tokens: Tensor, num_rows: int) -> Tensor:
    return tokens.new_empty_strided((num_rows, tokens.shape[1]), (0, 0))


def _run_dispatch(x: Tensor, ids: Tensor, probs: Tensor, shape: Shape, max_slots: int) -> tuple[Tensor, ...]:
    (_, _, share, max_tokens), count = shape, x.shape[0]
    buffer, tokens, own_ids, found = _spread(x, ids, probs, shape)
    *maps, counts = call("_route", own_ids, share, max_slots, 1, max_slots)
    if count <= max_tokens and max_slots < own_ids.numel():
        buffer.flag.copy_(counts.sum() <= max_slots)
    else:
        buffer.flag.fill_(count <= max_tokens)
    buffer.barrier()
    _refuse_on_every_rank(buffer, count, max_tokens, max_slots)
    return tokens, found, _stand_in_for_rows(tokens, max_slots), *maps


@inner(
    f"_symmetric_dispatch(Tensor x, Tensor ids, Tensor probs, {_SHAPE}, int max_slots)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    everywhere=_run_dispatch,
    bundles=_BUNDLES,
)
def _symmetric_dispatch(
    x: Tensor, ids: Tensor, probs: Tensor, ranks: int, share: int, max_tokens: int, max_slots: int
) -> tuple[Tensor, ...]:
    """All ranks' tokens and probabilities, with `max_tokens` rows for each rank; the layer's `x_rows`; and its maps.

    Tokens come in `term_dtype`, and as zeros if they have no expert here. A gradient may reach them or `x_rows`.
    """
    pin(x.shape[1], ids.shape[1])
    slots = ranks * max_tokens, ids.shape[1]
    tokens = x.new_empty(slots[0], x.shape[1], dtype=term_dtype(x.dtype))
    maps = (ids.new_empty(each, dtype=torch.int32) for each in (slots, (max_slots,), (share,)))
    return tokens, probs.new_empty(slots), _stand_in_for_rows(tokens, max_slots), *maps


def _run_spread(x: Tensor, ids: Tensor, shape: Shape) -> Tensor:
    buffer, tokens, _, _ = _spread(x, ids, None, shape)
    buffer.barrier()
    return tokens


@inner(f"_symmetric_spread(Tensor x, Tensor ids, {_SHAPE}) -> Tensor", everywhere=_run_spread, bundles=_BUNDLES)
def _symmetric_spread(x: Tensor, ranks: int, max_tokens: int) -> Tensor:
    """The tokens of `_symmetric_dispatch` alone, for backward."""
    return x.new_empty(ranks * max_tokens, x.shape[1], dtype=term_dtype(x.dtype))


def _run_combine(
    results: Tensor,
    rows: Tensor | None,
    row_of_slot: Tensor,
    weights: Tensor | None,
    terms: Tensor | None,
    ids: Tensor,
    shape: Shape,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    source, by_slot = (rows, True) if rows is not None and rows.ndim == 2 else (results, False)
    buffer, inbox = _opened(shape, source, ids, terms)
    _send_back(source.device, (buffer.flag, source, row_of_slot, by_slot, weights, terms, buffer.rank, *inbox))
    buffer.barrier()
    sums = _sum_up(source.device, (buffer.flag, ids, shape[2], dtype, terms is not None, *inbox))
    buffer.barrier()
    return sums


@inner(
    "_symmetric_combine(Tensor results, Tensor? rows, Tensor row_of_slot, Tensor? weights, Tensor? terms,"
    f" Tensor ids, {_SHAPE}, ScalarType dtype) -> (Tensor, Tensor)",
    everywhere=_run_combine,
    bundles=_BUNDLES,
)
def _symmetric_combine(results: Tensor, terms: Tensor | None, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For this rank's tokens: the sum of their results on all ranks, and each slot's entry of `terms`.

    `results` has a row for each token that arrived. If `rows` is a matrix, it only takes the gradient, and each of
    its rows is made on the way, as the sum of that token's `rows` by their `weights`.
    """
    found = results.new_empty(0, dtype=torch.float32) if terms is None else terms.new_empty(ids.shape)
    return results.new_empty(ids.shape[0], results.shape[1], dtype=dtype), found


def _save_dispatch(ctx: Any, output: Any, x: Tensor, ids: Tensor, shape: Shape) -> None:
    ctx.save_for_backward(output[3], ids)
    ctx.shape, ctx.dtype = shape, x.dtype


@backward_of("_symmetric_dispatch", setup=_save_dispatch)
def _dispatch_gradient(
    ctx: Any, wanted: set[str], d_tokens: Any, d_probs: Any, d_rows: Any, *of_maps: None
) -> dict[str, Tensor]:
    (row_of_slot, ids), results = ctx.saved_tensors, d_tokens if d_rows is None else d_rows
    dx, found = call("_symmetric_combine", results, d_rows, row_of_slot, None, d_probs, ids, *ctx.shape, ctx.dtype)
    return {"x": dx} if d_probs is None else {"x": dx, "probs": found}


def _save_combine(ctx: Any, output: Any, ids: Tensor, shape: Shape) -> None:
    ctx.save_for_backward(ids)
    ctx.mark_non_differentiable(output[1])
    ctx.shape = shape


@backward_of("_symmetric_combine", setup=_save_combine)
def _combine_gradient(ctx: Any, wanted: set[str], grad: Tensor, _: None) -> dict[str, Tensor]:
    return {"results": call("_symmetric_spread", grad, *ctx.saved_tensors, *ctx.shape)}


EXCHANGES = ops._symmetric_dispatch.default, ops._symmetric_spread.default, ops._symmetric_combine.default
# The other ranks wait for these even if this rank has no tokens, and so no use for the results.
for _op in EXCHANGES:
    torch.fx.node.has_side_effect(_op)
