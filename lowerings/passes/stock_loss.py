"""Rewrites stock cross-entropy of a linear head into `linear_cross_entropy`."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from moe_ops._ops.checks import FLOATS
from moe_ops._runtime.dtypes import sum_dtype

from .. import report
from .effects import aliases, is_input
from .frame import VARYING, Frame
from .nodes import (
    bind,
    cast_source,
    holds,
    is_tensor,
    is_whole_slice,
    name_of,
    needs_grad,
    peel,
    reshape_source,
    same_shape,
    static_int,
    symbols_of,
    transpose_source,
    value_of,
)
from .rewrite import Rewrite

_aten, _moe = torch.ops.aten, torch.ops.moe
_WHAT = "F.cross_entropy of a linear head"


class _Head(NamedTuple):
    x: Node
    w: Node
    bias: Node | None
    # Whether `w` is `[H, V]`.
    transposed: bool


def _linear_head(node: Node) -> _Head | None:
    name = name_of(node)
    if name == "linear" and (call := bind(node, lambda input, weight, bias=None: None)):
        head = _Head(call["input"], call["weight"], call["bias"], False)
    elif name in ("matmul", "mm") and len(node.args) == 2 and not node.kwargs:
        head = _Head(node.args[0], node.args[1], None, True)  # type: ignore[arg-type]
    else:
        return None
    if not (is_tensor(head.x) and is_tensor(head.w) and is_tensor(node) and value_of(node).dtype in FLOATS):
        return None
    if value_of(head.x).ndim < 2 or value_of(head.w).ndim != 2 or 0 in map(static_int, value_of(head.w).shape):
        return None
    if head.bias is None or (is_tensor(head.bias) and same_shape(value_of(head.bias).shape, value_of(node).shape[-1:])):
        return head
    return None


def _token_slice_source(node: Any) -> Node | None:
    """The input of a slice that keeps whole rows, as `logits[..., :-1, :]` does."""
    if name_of(node) != "getitem" or not is_tensor(node.args[0]):
        return None
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not index or not all(item is ... or isinstance(item, slice) for item in index):
        return None
    reaches_last = ... in index or len(index) == value_of(node.args[0]).ndim
    return node.args[0] if not reaches_last or index[-1] is ... or is_whole_slice(index[-1]) else None


def _nan_if_nothing_counts(rewrite: Rewrite, loss: Node, target: Node, call: dict[str, Any]) -> Node:
    """PyTorch's mean is 0 / 0 where ours is 0."""
    weights = rewrite.call(_aten.ne.Scalar, target, call["ignore_index"])
    if call["weight"] is not None:
        labels = rewrite.call(_aten.mul.Tensor, target, weights)
        picked = rewrite.call(_aten.index_select.default, call["weight"], 0, labels)
        weights = rewrite.call(_aten.mul.Tensor, picked, weights)
    nothing = rewrite.call(_aten.eq.Scalar, rewrite.call(_aten.sum.default, weights), 0)
    return rewrite.call(_aten.masked_fill.Scalar, loss, nothing, math.nan)


def _has_plain_options(call: dict[str, Any]) -> bool:
    weight, smoothing = call["weight"], call["label_smoothing"]
    return (
        value_of(call["target"]).dtype == torch.int64
        and (weight is None or (is_tensor(weight) and not value_of(weight).requires_grad))
        and call["size_average"] is None
        and call["reduce"] is None
        and call["reduction"] in ("mean", "sum", "none")
        and static_int(call["ignore_index"]) is not None
        and isinstance(smoothing, (int, float))
        and 0 <= smoothing <= 1
    )


def _has_fixed_widths(last: Node, head: _Head, product: Node, frame: Frame) -> bool:
    """The second operand of `q @ k.T` is no weight if its length follows the batch, or that of a computed tensor."""
    *tokens, vocabulary = value_of(product).shape
    if classes := symbols_of([vocabulary]):
        is_weight = any(is_input(node) and is_tensor(node) and value_of(node).is_leaf for node in aliases(head.w))
        if not is_weight or classes & symbols_of(tokens):
            return False
    return frame.may_pin(last, value_of(head.w).shape)


def fuse_loss(last: Node, frame: Frame) -> None:
    call = bind(last, F.cross_entropy)
    if call is None or not all(map(is_tensor, (call["input"], call["target"], last))):
        return
    private: list[Node] = []
    logits = peel(call["input"], private, cast_source)
    if classes_last := transpose_source(logits):
        private.append(logits)
        logits = classes_last
    elif value_of(logits).ndim != 2:
        return
    cut = peel(logits, private, cast_source, reshape_source)
    slicing: list[Node] = []
    product = peel(cut, slicing, cast_source, _token_slice_source)
    head = _linear_head(product)
    if head is None or not same_shape(value_of(product).shape[-1:], value_of(logits).shape[-1:]):
        return
    private += [*slicing, product]
    dtype = value_of(product).dtype
    if not _has_plain_options(call):
        return report.declined(_WHAT, "its target is not class indices, or its options are not constants")
    if not all(holds(value_of(node).dtype, dtype) for node in private):
        return report.declined(_WHAT, "it casts the logits to a lower precision")
    if not _has_fixed_widths(last, head, product, frame):
        return report.declined(_WHAT, VARYING)
    rewrite = Rewrite(last, private)
    if not rewrite.is_allowed(_WHAT, across_autocast=True):
        return

    # A product saves each operand only for the other's gradient, and under autocast it saves a cast.
    x = rewrite.kept(head.x, was_saved=needs_grad(head.w) or value_of(head.x).dtype != dtype)
    w = rewrite.kept(head.w, was_saved=needs_grad(head.x) or value_of(head.w).dtype != dtype)
    for node in reversed(slicing):
        if _token_slice_source(node):
            x = rewrite.call(node.target, x, node.args[1])
    if value_of(x).ndim > 2:
        x = rewrite.call(_aten.flatten.using_ints, x, 0, -2)
    target = rewrite.call(_aten.flatten.using_ints, call["target"]) if classes_last else call["target"]
    call["ignore_index"] = static_int(call["ignore_index"])
    with rewrite.without_autocast(frame.may_autocast(value_of(product))):
        loss = rewrite.call(
            _moe.linear_cross_entropy.default,
            input=rewrite.cast(x, dtype),
            linear_weight=rewrite.call(_aten.t.default, w) if head.transposed else w,
            target=target,
            linear_bias=rewrite.kept(head.bias),
            weight=call["weight"],
            reduction=call["reduction"],
            ignore_index=call["ignore_index"],
            label_smoothing=float(call["label_smoothing"]),
            value=rewrite.empty(value_of(target).shape if call["reduction"] == "none" else (), sum_dtype(dtype)),
        )
    if call["reduction"] == "mean":
        loss = _nan_if_nothing_counts(rewrite, loss, target, call)
    elif call["reduction"] == "none" and classes_last:
        loss = rewrite.call(_aten.view_as.default, loss, call["target"])
    rewrite.finish(rewrite.cast(loss, value_of(last).dtype), f"{_WHAT} -> moe_ops.linear_cross_entropy")
