"""Rewrites of stock PyTorch into our ops. Only `backend="moe"` applies them."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from moe_ops._ops.checks import FLOATS
from moe_ops._runtime.dtypes import sum_dtype

from .. import report
from .nodes import (
    bind,
    cast_source,
    holds,
    is_tensor,
    is_whole_slice,
    name_of,
    peel,
    reshape_source,
    same_shape,
    static_int,
    transpose_source,
    value_of,
)
from .rewrite import Rewrite, attempt

_aten, _moe = torch.ops.aten, torch.ops.moe


def _replace_grouped_mm(last: Node, may_autocast: bool) -> None:
    what = "F.grouped_mm"
    call = bind(last, lambda input, mat2, offs=None, bias=None, out_dtype=None: None)
    if call is None or not all(map(is_tensor, (call["input"], call["mat2"], last))):
        return
    x, w, dtype = value_of(call["input"]), value_of(call["mat2"]), value_of(last).dtype
    if (x.ndim, w.ndim) != (2, 3) or not is_tensor(call["offs"]) or call["bias"] is not None:
        return report.declined(what, "it is not a product of [R, K] by [E, K, N] without a bias")
    if x.dtype != w.dtype or x.dtype not in FLOATS or static_int(w.shape[0]) == 0:
        return report.declined(what, "its operands differ in dtype or have no group")
    rewrite = Rewrite(last, [])
    arguments = call["input"], call["mat2"], call["offs"], None
    value = rewrite.empty(value_of(last).shape, dtype)
    if may_autocast:
        # The public op follows autocast, and the stock one does not.
        product = rewrite.call(_moe._grouped_mm.default, *arguments, dtype, None, value=value)
    else:
        product = rewrite.call(_moe.grouped_mm.default, *arguments, None if dtype == x.dtype else dtype, value=value)
    rewrite.finish(product, f"{what} -> moe_ops.grouped_mm")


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


def _replace_cross_entropy(last: Node) -> None:
    what = "F.cross_entropy of a linear head"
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
        return report.declined(what, "its target is not class indices, or its options are not constants")
    if not all(holds(value_of(node).dtype, dtype) for node in private):
        return report.declined(what, "it casts the logits to a lower precision")
    rewrite = Rewrite(last, private)
    if not rewrite.is_allowed(what):
        return

    x, target = head.x, call["target"]
    call["ignore_index"] = static_int(call["ignore_index"])
    for node in reversed(slicing):
        if not cast_source(node):
            x = rewrite.call(node.target, x, node.args[1])
    if value_of(x).ndim > 2:
        x = rewrite.call(_aten.flatten.using_ints, x, 0, -2)
    if classes_last:
        target = rewrite.call(_aten.flatten.using_ints, target)
    w = rewrite.call(_aten.t.default, head.w) if head.transposed else head.w
    shape = value_of(target).shape if call["reduction"] == "none" else ()
    loss = rewrite.call(
        _moe.linear_cross_entropy.default,
        *(x, w, target, head.bias, call["weight"], call["reduction"], call["ignore_index"]),
        float(call["label_smoothing"]),
        value=rewrite.empty(shape, sum_dtype(dtype)),
    )
    if call["reduction"] == "mean":
        loss = _nan_if_nothing_counts(rewrite, loss, target, call)
    elif call["reduction"] == "none" and classes_last:
        loss = rewrite.call(_aten.view_as.default, loss, call["target"])
    rewrite.finish(rewrite.cast(loss, value_of(last).dtype), f"{what} -> moe_ops.linear_cross_entropy")


def rewrite_stock_code(root: GraphModule) -> None:
    """Rewrite `root` and the graphs nested in it, such as checkpointed regions."""
    modules = [module for module in root.modules() if isinstance(module, GraphModule)]
    may_autocast = torch._C._is_any_autocast_enabled() or any(
        "autocast" in getattr(node.target, "__name__", "") for module in modules for node in module.graph.nodes
    )
    for module in modules:
        for node in list(module.graph.nodes):
            if name_of(node) == "_grouped_mm":
                attempt(functools.partial(_replace_grouped_mm, may_autocast=may_autocast), node)
            elif node.target is F.cross_entropy:
                attempt(_replace_cross_entropy, node)
        module.recompile()
