"""A head's labels: marking them, weighting them, and putting the counted tokens first."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import loss as plain
from ..._runtime import devices
from ..._values.head import IGNORED, STRAY, Marks
from ..common.library import backward_of, call, inner


def refuse_strays(classes: Tensor, vocabulary: int, ignored: int, demand: str) -> Tensor:
    """The classes, marked. `demand` says what they must be."""
    marked = plain.marked_labels(classes, vocabulary, ignored)
    stray = classes.flatten().long()[marked == STRAY]
    if len(stray):
        raise ValueError(f"moe_ops.{demand}, got {int(stray[0])}")
    return marked


def _refuse_stray_labels(target: Tensor, vocabulary: int, ignore_index: int, op: str) -> Tensor:
    demand = f"{op}: target must hold labels in [0, {vocabulary}) or ignore_index = {ignore_index}"
    return refuse_strays(target, vocabulary, ignore_index, demand)


@inner(
    "_checked_labels(Tensor target, int vocabulary, int ignore_index, str op) -> Tensor",
    everywhere=_refuse_stray_labels,
)
def _checked_labels(target: Tensor) -> Tensor:
    return target.new_empty(target.numel(), dtype=torch.int64)


@inner(
    "_mark_tokens(Tensor target, Tensor? class_weight, int vocabulary, int ignore_index, bool mean, bool compact,"
    " ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    plain=plain.mark_tokens,
    program=lambda: _kernels.head.marks.mark_tokens,
    varying=("target",),
)
def _mark_tokens(target: Tensor, compact: bool, dtype: torch.dtype) -> tuple[Tensor, ...]:
    tokens = target.shape[0]
    marks = Marks(
        labels=target.new_empty(tokens),
        weights=target.new_empty(tokens, dtype=dtype),
        share=target.new_empty(1, dtype=dtype),
        token_of_row=target.new_empty(tokens if compact else 0),
        row_of_token=target.new_empty(tokens if compact else 0),
        count=target.new_empty(1, dtype=torch.int32),
    )
    return tuple(marks)


def mark(
    op: str,
    target: Tensor,
    vocabulary: int,
    ignore_index: int,
    dtype: torch.dtype,
    *,
    class_weight: Tensor | None = None,
    mean: bool = False,
    compact: bool = False,
) -> Marks:
    """Only the CPU can raise for a stray label without a wait."""
    if devices.checks_values(target.device):
        target, ignore_index = call("_checked_labels", target, vocabulary, ignore_index, op), IGNORED
    class_weight = None if class_weight is None else class_weight.detach()
    flat = target.flatten().long()
    return Marks(*call("_mark_tokens", flat, class_weight, vocabulary, ignore_index, mean, compact, dtype))


@inner(
    "_reorder(Tensor x, Tensor order, Tensor inverse) -> Tensor", everywhere=lambda x, order: x.index_select(0, order)
)
def _reorder(x: Tensor) -> Tensor:
    """`x[order]` for a permutation, whose gradient needs no sum."""
    return x.new_empty(x.shape)


def _save(ctx: Any, output: Tensor, order: Tensor, inverse: Tensor) -> None:
    ctx.save_for_backward(order, inverse)


@backward_of("_reorder", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    order, inverse = ctx.saved_tensors
    return {"x": call("_reorder", grad, inverse, order)}


def as_rows(x: Tensor, marks: Marks) -> Tensor:
    return call("_reorder", x, marks.token_of_row, marks.row_of_token)


def as_tokens(values: Tensor, marks: Marks, compact: bool, shape: torch.Size) -> Tensor:
    """One value for each row, in the target's order and shape."""
    values = call("_reorder", values, marks.row_of_token, marks.token_of_row) if compact else values
    return values.view(shape)
