"""`permute`, `permute_probs`, `unpermute` and `sort_chunks`."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import permute as plain
from ..._runtime.dtypes import FP8_DTYPES
from ..common.checks import FLOATS, INDICES, INTEGERS, Checks, check_maps
from ..common.library import backward_of, call, composite, inner, pin

_MAPS = "Tensor row_of_slot, Tensor slot_of_row"
_MOVABLE = (*FLOATS, *FP8_DTYPES, torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


@inner(
    f"_permute(Tensor x, {_MAPS}) -> Tensor",
    plain=plain.permute,
    program=lambda: _kernels.routing.permute.permute,
    varying=("x", "row_of_slot", "slot_of_row"),
    check_values=lambda row_of_slot, slot_of_row: check_maps("permute", row_of_slot, slot_of_row),
)
def _permute(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    pin(x.shape[1], row_of_slot.shape[1])
    return x.new_empty(slot_of_row.shape[0], x.shape[1])


@backward_of(
    "_permute", setup=lambda ctx, output, row_of_slot, slot_of_row: ctx.save_for_backward(row_of_slot, slot_of_row)
)
def _permute_gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    return {"x": call("_unpermute", grad, *ctx.saved_tensors, None)}


@inner(
    f"_unpermute(Tensor rows, {_MAPS}, Tensor? probs) -> Tensor",
    plain=plain.unpermute,
    program=lambda: _kernels.routing.unpermute.unpermute,
    varying=("rows", "row_of_slot", "slot_of_row", "probs"),
    check_values=lambda row_of_slot, slot_of_row: check_maps("unpermute", row_of_slot, slot_of_row),
)
def _unpermute(rows: Tensor, row_of_slot: Tensor) -> Tensor:
    pin(rows.shape[1], row_of_slot.shape[1])
    return rows.new_empty(row_of_slot.shape[0], rows.shape[1])


@inner(
    f"_unpermute_backward(Tensor grad, {_MAPS}, Tensor probs, Tensor? rows, bool want_rows) -> (Tensor, Tensor)",
    plain=plain.unpermute_backward,
    program=lambda: _kernels.routing.permute.unpermute_backward,
    varying=("grad", "row_of_slot", "slot_of_row", "probs", "rows"),
)
def _unpermute_backward(
    grad: Tensor, slot_of_row: Tensor, probs: Tensor, rows: Tensor | None, want_rows: bool
) -> tuple[Tensor, Tensor]:
    return (
        grad.new_empty(slot_of_row.shape[0] if want_rows else 0, grad.shape[1]),
        probs.new_empty(0 if rows is None else probs.shape[0], probs.shape[1]),
    )


def _save_unpermute(
    ctx: Any, output: Tensor, rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, probs: Tensor | None
) -> None:
    # Only the probabilities' gradient needs the rows.
    ctx.save_for_backward(row_of_slot, slot_of_row, probs, rows if probs is not None and probs.requires_grad else None)


@backward_of("_unpermute", setup=_save_unpermute)
def _unpermute_gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor | None]:
    row_of_slot, slot_of_row, probs, rows = ctx.saved_tensors
    if probs is None:
        return {"rows": call("_permute", grad, row_of_slot, slot_of_row)}
    d_rows, d_probs = call("_unpermute_backward", grad, row_of_slot, slot_of_row, probs, rows, "rows" in wanted)
    return {"rows": d_rows, "probs": None if rows is None else d_probs}


def _check_chunks(sizes: Tensor, order: Tensor, num_rows: int) -> None:
    lengths, places = sizes.tolist(), order.tolist()
    if min(lengths, default=0) < 0 or sum(lengths) > num_rows:
        raise ValueError(
            f"moe_ops.sort_chunks: sizes must be non-negative and sum to at most the {num_rows} rows, "
            f"got a least size of {min(lengths)} and a sum of {sum(lengths)}"
        )
    if missing := set(range(len(places))).difference(places):
        raise ValueError(f"moe_ops.sort_chunks: order must name every chunk once, got one without {min(missing)}")


@inner(
    "_chunk_maps(Tensor sizes, Tensor order, SymInt num_rows) -> (Tensor, Tensor)",
    plain=plain.chunk_maps,
    program=lambda: _kernels.routing.chunks.chunk_maps,
    check_values=_check_chunks,
)
def _chunk_maps(sizes: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    return sizes.new_empty(num_rows, 1, dtype=torch.int32), sizes.new_empty(num_rows, dtype=torch.int32)


def check_routing(check: Checks, row_of_slot: Tensor, slot_of_row: Tensor) -> None:
    check.tensor("row_of_slot", row_of_slot, INDICES, "T, k")
    check.tensor("slot_of_row", slot_of_row, INDICES, "R")
    check.row_limit("T * k", row_of_slot.shape[0] * row_of_slot.shape[1])
    check.row_limit("R", slot_of_row.shape[0])


def as_single_choice(row_of_slot: Tensor) -> Tensor:
    """The map under which each slot is a token of its own."""
    return row_of_slot.flatten().unsqueeze(1)


@composite(f"permute(Tensor x, {_MAPS}) -> Tensor")
def permute(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    check = Checks("permute")
    check_routing(check, row_of_slot, slot_of_row)
    check.tensor("x", x, _MOVABLE, "T, H", row_of_slot.shape[0])
    return call("_permute", x, row_of_slot, slot_of_row)


@composite(f"permute_probs(Tensor probs, {_MAPS}) -> Tensor")
def permute_probs(probs: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    check = Checks("permute_probs")
    check_routing(check, row_of_slot, slot_of_row)
    check.tensor("probs", probs, FLOATS, "T, k", *row_of_slot.shape)
    return call("_permute", probs.flatten().unsqueeze(1), as_single_choice(row_of_slot), slot_of_row).squeeze(1)


@composite(f"unpermute(Tensor rows, {_MAPS}, Tensor? probs=None) -> Tensor")
def unpermute(rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, probs: Tensor | None = None) -> Tensor:
    check = Checks("unpermute")
    check_routing(check, row_of_slot, slot_of_row)
    check.tensor("rows", rows, FLOATS, "R, H", slot_of_row.shape[0])
    check.tensor("probs", probs, FLOATS, "T, k", *row_of_slot.shape)
    return call("_unpermute", rows, row_of_slot, slot_of_row, probs)


@composite("sort_chunks(Tensor rows, Tensor sizes, Tensor order) -> Tensor")
def sort_chunks(rows: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    check = Checks("sort_chunks")
    check.tensor("rows", rows, _MOVABLE)
    check.at_least("the rank of rows", rows.ndim, 1)
    check.tensor("sizes", sizes, INTEGERS, "chunks")
    check.tensor("order", order, INTEGERS, "chunks", sizes.shape[0])
    check.row_limit("the number of rows", rows.shape[0])
    matrix = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))
    return call("_permute", matrix, *call("_chunk_maps", sizes, order, rows.shape[0])).view(rows.shape)
