"""Rewrites stock cross-entropy of a linear head into `linear_cross_entropy`."""

import math
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from moe_ops._ops.common.checks import FLOATS
from moe_ops._runtime.dtypes import sum_dtype

from .effects import aliases
from .frame import VARYING, Frame
from .nodes import (
    bind,
    cast_source,
    either_order,
    has_shape,
    holds,
    index_of,
    is_input,
    is_tensor,
    name_of,
    needs_grad,
    peel,
    reshape_source,
    same_shape,
    static_int,
    steps_to,
    symbols_of,
    takes_all,
    transpose_source,
    value_of,
)
from .rewrite import Declined, Rewrite

_aten, _moe = torch.ops.aten, torch.ops.moe
# Rows whose width is a multiple of this stay aligned for the kernels' widest loads.
_ALIGNMENT = 16


class _Head(NamedTuple):
    x: Node
    w: Node
    bias: Node | None
    # Whether `w` is `[H, V]`.
    transposed: bool
    product: Node
    # A second product that is added to it, as LoRA's is, and that one's scale.
    adapter: "_Head | None" = None
    scale: float = 1.0

    @property
    def operands(self) -> tuple[Node | None, ...]:
        return self.x, self.w, self.bias, *(self.adapter.operands if self.adapter else ())


def _linear_head(node: Any) -> _Head | None:
    if call := bind(node, "linear", lambda input, weight, bias=None: None):
        head = _Head(call["input"], call["weight"], call["bias"], False, node)
    elif call := bind(node, ("matmul", "mm"), lambda x, w, /: None):
        head = _Head(call["x"], call["w"], None, True, node)
    else:
        return None
    if not (is_tensor(head.x) and is_tensor(head.w) and is_tensor(node) and value_of(node).dtype in FLOATS):
        return None
    if value_of(head.x).ndim < 2 or value_of(head.w).ndim != 2 or 0 in map(static_int, value_of(head.w).shape):
        return None
    return head if head.bias is None or has_shape(head.bias, value_of(node).shape[-1:]) else None


def _biased_head(node: Node) -> _Head | None:
    """A head whose bias may be added after its product."""
    for product, bias in either_order(node, "add"):
        head = _linear_head(product)
        if head and not head.bias and has_shape(bias, value_of(product).shape[-1:]) and value_of(bias).dtype in FLOATS:
            return head._replace(bias=bias)
    return _linear_head(node)


def _adapted_head(node: Node) -> _Head | None:
    """A head, to which a narrower product without a bias may be added."""
    for first, second in either_order(node, "add"):
        product, scale = _scaling(second) or (second, 1.0)
        head, adapter = _biased_head(first) if is_tensor(first) else None, _linear_head(product)
        if head and adapter and not adapter.bias and has_shape(product, value_of(first).shape):
            rank, width = (static_int(value_of(each.x).shape[-1]) for each in (adapter, head))
            if rank and (width is None or rank <= width):
                return head._replace(adapter=adapter, scale=scale)
    return _biased_head(node)


def _joined(rewrite: Rewrite, head: _Head, adapter: _Head, dtype: torch.dtype) -> tuple[Node, Node]:
    """The operands of one product that makes both. Merging the weights would round a small update away."""
    columns = [rewrite.cast(head.x, dtype), rewrite.cast(rewrite.call(_aten.mul.Tensor, adapter.x, head.scale), dtype)]
    rows = [rewrite.call(_aten.t.default, each.w) if each.transposed else each.w for each in (head, adapter)]
    padding, joined = [0, -value_of(adapter.x).shape[-1] % _ALIGNMENT], []
    for wide, narrow in (columns, [rewrite.cast(each, dtype) for each in rows]):
        narrow = rewrite.call(_aten.constant_pad_nd.default, narrow, padding)
        joined.append(rewrite.call(_aten.cat.default, [wide, narrow], -1))
    return joined[0], joined[1]


def _slices(node: Any) -> tuple[tuple[Any, ...], slice] | None:
    """The index of the tokens and the slice of the classes, in a step such as `logits[..., :-1, :50257]`."""
    if name_of(node) != "getitem" or not is_tensor(node.args[0]):
        return None
    index = index_of(node)
    if not index or not all(item is ... or isinstance(item, slice) for item in index):
        return None
    if index[-1] is ... or not (... in index or len(index) == value_of(node.args[0]).ndim):
        return index, slice(None)
    *tokens, classes = index
    is_constant = not any(isinstance(each, Node) for each in (classes.start, classes.stop, classes.step))
    return ((*tokens, slice(None)), classes) if is_constant and static_int(value_of(node).shape[-1]) != 0 else None


def _slice_source(node: Any) -> Node | None:
    return node.args[0] if _slices(node) else None


def _scaling(node: Any) -> tuple[Node, float] | None:
    """The input of a product with a constant, and that constant."""
    orders = either_order(node, "mul")
    if call := bind(node, ("truediv", "div"), lambda x, by, /: None):
        orders = [(call["x"], 1 / call["by"])] if type(call["by"]) in (int, float) and call["by"] else []
    return next(((x, number) for x, number in orders if is_tensor(x) and type(number) in (int, float)), None)


def _elementwise_source(node: Any) -> Node | None:
    """The input of a cast, or of a step of a scale or a soft cap."""
    if call := bind(node, "tanh", lambda x, /: None):
        return call["x"]
    return scaling[0] if (scaling := _scaling(node)) else cast_source(node)


def _scale_and_cap(steps: list[Node]) -> dict[str, float]:
    """The op's options for the steps between the head and the loss."""
    # The product of the constants after each `tanh`, and then of those before the first.
    factors = [1.0]
    for node in reversed(steps):
        if name_of(node) == "tanh":
            factors.append(1.0)
        elif scaling := _scaling(node):
            factors[-1] *= scaling[1]
    scale = math.prod(factors)
    if not math.isfinite(scale) or len(factors) > 2 or (len(factors) == 2 and factors[0] <= 0):
        raise Declined("what it does to the logits is not a scale and a soft cap")
    return ({} if scale == 1 else {"logit_scale": scale}) | ({"softcap": factors[0]} if len(factors) == 2 else {})


def _read_call(last: Node) -> dict[str, Any] | None:
    """The arguments of `F.cross_entropy`, however it is spelled."""
    call = bind(last, "nll_loss", F.nll_loss) if last.target is F.nll_loss else None
    if call is None:
        return bind(last, "cross_entropy", F.cross_entropy)
    node = peel(call["input"], cast_source)
    softmax = bind(node, "log_softmax", lambda input, dim=None, *, _stacklevel=None, dtype=None: None)
    if softmax is None or not is_tensor(node) or softmax["dim"] not in (1, 1 - value_of(node).ndim):
        return None
    return call | {"input": softmax["input"], "label_smoothing": 0.0}


def _advice(user: Node) -> str:
    """What to change so that `user` no longer needs the logits."""
    while len(user.users) == 1 and (cast_source(user) or reshape_source(user)):
        user = next(iter(user.users))
    if user.op == "output":
        return (
            "; the logits leave the graph, so compile a function that returns only the loss and has no graph break, "
            "such as `lambda **batch: model(**batch).loss`"
        )
    return (
        f"; `{name_of(user) or user.name}` also uses the logits, so move it out of the step, or take what it "
        "computes from `moe_ops.token_logprobs`"
    )


def _decline_step(node: Node) -> None:
    """Names the step that hides a linear head, if one lies just behind it."""
    source, is_symbolic = node, any(isinstance(value_of(each), torch.SymFloat) for each in node.all_input_nodes)
    cure = "; its float is symbolic, so pass it to `moe_ops.linear_cross_entropy`" if is_symbolic else ""
    for _ in range(3):
        if not source.args or not isinstance(source := source.args[0], Node):  # type: ignore[assignment]
            return
        if _linear_head(source):
            raise Declined(f"`{name_of(node) or node.name}` lies between the head and the loss{cure}")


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


def _has_fixed_widths(last: Node, head: _Head, frame: Frame) -> bool:
    """The second operand of `q @ k.T` is no weight if its length follows the batch, or that of a computed tensor."""
    *tokens, vocabulary = value_of(head.product).shape
    if classes := symbols_of([vocabulary]):
        is_weight = any(is_input(node) and is_tensor(node) and value_of(node).is_leaf for node in aliases(head.w))
        if not is_weight or classes & symbols_of(tokens):
            return False
    return frame.may_pin(last, value_of(head.w).shape)


def fuse_loss(last: Node, frame: Frame) -> str | None:
    call = _read_call(last)
    if call is None or not all(map(is_tensor, (call["input"], call["target"], last))):
        return None
    logits = peel(call["input"], _elementwise_source)
    classes_last = transpose_source(logits)
    if not classes_last and value_of(logits).ndim != 2:
        return None
    logits = classes_last or logits
    cut = peel(logits, _elementwise_source, reshape_source)
    head = _adapted_head(first := peel(cut, _elementwise_source, _slice_source))
    if head is None:
        _decline_step(first)
        return None
    if not same_shape(value_of(cut).shape[-1:], value_of(logits).shape[-1:]):
        raise Declined("its classes are not the head's outputs")
    if not _has_plain_options(call):
        raise Declined("its target is not class indices, or its options are not constants")
    steps = steps_to(last, *head.operands, call["target"], call["weight"])
    dtype = value_of(head.product).dtype
    if not all(holds(value_of(node).dtype, dtype) for node in steps):
        raise Declined("it casts the logits to a lower precision")
    if head.adapter and value_of(head.adapter.product).dtype != dtype:
        raise Declined("its adapter multiplies in another dtype than its head")
    shaping = _scale_and_cap([node for node in steps if node > first])
    if not _has_fixed_widths(last, head, frame):
        raise Declined(VARYING)
    rewrite = Rewrite(last, steps, head.x, advice=_advice, across_autocast=True)

    if head.adapter:
        x, w = _joined(rewrite, head, head.adapter, dtype)
    else:
        # A product saves each operand only for the other's gradient, and under autocast it saves a cast.
        x = rewrite.kept(head.x, was_saved=needs_grad(head.w) or value_of(head.x).dtype != dtype)
        w = rewrite.kept(head.w, was_saved=needs_grad(head.x) or value_of(head.w).dtype != dtype)
        w = rewrite.call(_aten.t.default, w) if head.transposed else w
    bias = rewrite.kept(head.bias)
    for tokens, classes in filter(None, (_slices(node) for node in steps if node <= cut)):
        x = rewrite.call(operator.getitem, x, tokens)
        if not takes_all([classes]):
            w, bias = (each and rewrite.call(operator.getitem, each, classes) for each in (w, bias))
    if value_of(x).ndim > 2:
        x = rewrite.call(_aten.flatten.using_ints, x, 0, -2)
    target = rewrite.call(_aten.flatten.using_ints, call["target"]) if classes_last else call["target"]
    call["ignore_index"] = static_int(call["ignore_index"])
    with rewrite.without_autocast(frame.may_autocast(value_of(head.product))):
        loss = rewrite.call(
            _moe.linear_cross_entropy.default,
            input=rewrite.cast(x, dtype),
            linear_weight=w,
            target=target,
            linear_bias=bias,
            weight=call["weight"],
            reduction=call["reduction"],
            ignore_index=call["ignore_index"],
            label_smoothing=float(call["label_smoothing"]),
            **shaping,
            value=rewrite.empty(value_of(target).shape if call["reduction"] == "none" else (), sum_dtype(dtype)),
        )
    if call["reduction"] == "mean":
        loss = _nan_if_nothing_counts(rewrite, loss, target, call)
    elif call["reduction"] == "none" and classes_last:
        loss = rewrite.call(_aten.view_as.default, loss, call["target"])
    rewrite.finish(rewrite.cast(loss, value_of(last).dtype))
    return "-> moe_ops.linear_cross_entropy"
