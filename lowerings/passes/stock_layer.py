"""Fuses a whole expert layer in stock PyTorch: sort, gather, two grouped products around an activation, and the sum.

The order of the rows within an expert does not affect the sum, so the fused op may sort for itself.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import report
from .activation import Activation, match_activation
from .effects import is_pure, written_by
from .frame import VARYING, Frame
from .in_place import ZEROS, Conversions
from .layer import Operands, keeps_precision
from .nodes import (
    bind,
    cast_source,
    factors_of,
    is_tensor,
    name_of,
    peel,
    reshape_source,
    same_shape,
    symbols_of,
    value_of,
)
from .rewrite import DISTURBED, Rewrite
from .sorting import Sort, gather_of, sorted_by
from .stock_product import PRODUCTS, Product, read_product

_aten, _moe = torch.ops.aten, torch.ops.moe
_WHAT = "stock expert layer"


class _Miss(Exception):
    """The code is not proved to be the layer, for the reason given."""


class _Projection(NamedTuple):
    product: Product
    bias: Node | None


def _row_reshape_source(node: Any) -> Node | None:
    source = reshape_source(node)
    return source if source and same_shape(value_of(source).shape[-1:], value_of(node).shape[-1:]) else None


class _Layer:
    """Reads the graph from the sum over each token's rows back to the tokens."""

    def __init__(self, sort: Sort) -> None:
        self.sort = sort
        self.private: list[Node] = []
        # Tensors that hold one probability for each slot, and multiply the down projection's output.
        self.late: list[Node] = []
        self._masks: list[Node] = []

    def row_probs(self, node: Any) -> Node | None:
        """The slots' probabilities, if `node` is a column that holds each row's."""
        if not is_tensor(node) or not same_shape(value_of(node).shape, [self.sort.slots, 1]):
            return None
        steps: list[Node] = []
        picked = peel(node, steps, cast_source, reshape_source)
        gather = gather_of(picked)
        if gather is None or not value_of(picked).is_floating_point() or not self.sort.is_order(gather[1]):
            return None
        self.sort.nodes += [*steps, picked]
        return gather[0]

    def _unweighted(self, node: Any, *, by_row: bool) -> Node | None:
        """The other factor, if `node` is a product with the probabilities."""
        factors = factors_of(node)
        for weights, rows in (factors, factors[::-1]) if factors and all(map(is_tensor, factors)) else ():
            shape = value_of(node).shape
            if not same_shape(value_of(rows).shape, shape) or not same_shape(value_of(weights).shape, [*shape[:-1], 1]):
                continue
            if value_of(weights).is_floating_point() and (probs := self.row_probs(weights) if by_row else weights):
                self.late.append(probs)
                return rows
        return None

    def _unmasked(self, node: Any) -> Node | None:
        call = bind(node, lambda input, mask, value: None) if name_of(node) == "masked_fill" else None
        if call is None or call["value"] != 0:
            return None
        self._masks.append(call["mask"])
        return call["input"]

    def read_sum(self, last: Node) -> bool:
        """Whether `last` adds up each token's rows. If so, sets `rows`, `tokens` and `top_k`."""
        if name_of(last) == "index_add" and (call := bind(last, lambda input, dim, index, source: None)):
            self.rows, self.tokens, self.top_k = call["source"], value_of(last).shape[0], self.sort.top_k(call["index"])
            self.sort.nodes.append(call["input"])
            is_sum = call["dim"] == 0 and name_of(call["input"]) in ZEROS and value_of(last).ndim == 2
            return is_sum and self.top_k is not None
        call = bind(last, lambda input, dim, keepdim=False: None) if name_of(last) == "sum" else None
        if call is None or call["dim"] not in (1, -2) or call["keepdim"] or value_of(call["input"]).ndim != 3:
            return False
        self.tokens, self.top_k, _ = value_of(call["input"]).shape
        steps = cast_source, _row_reshape_source, lambda node: self._unweighted(node, by_row=False)
        by_slot = peel(call["input"], self.private, *steps)
        self.private.append(by_slot)
        self.rows = self.sort.unsorted_rows(by_slot)
        return self.rows is not None and value_of(by_slot).ndim == value_of(self.rows).ndim == 2

    def _projection(self, node: Any, *, zeroes_tail: bool) -> _Projection:
        """A grouped product, and its bias if `node` adds one by the rows' ids."""
        picked = None
        is_sum = name_of(node) == "add" and len(node.args) == 2 and not node.kwargs
        for left, right in itertools.permutations(node.args, 2) if is_sum else []:
            if (
                name_of(left) in PRODUCTS
                and gather_of(right)
                and same_shape(value_of(right).shape, value_of(left).shape)
            ):
                self.private += [node, right]
                node, picked = left, gather_of(right)
                break
        product = read_product(node)
        if isinstance(product, str) or value_of(node).dtype != value_of(product.x).dtype:
            raise _Miss("its rows do not come straight from two grouped products")
        if symbols_of(value_of(product.w).shape):
            raise _Miss(VARYING)
        self.private.append(node)
        if picked is None:
            return _Projection(product, None)
        bias, ids = picked
        experts, _, width = value_of(product.w).shape
        is_by_id = self.sort.is_sorted_ids(ids) or (zeroes_tail and self.sort.is_clamped_ids(ids, experts))
        if not is_by_id or not same_shape(value_of(bias).shape, [experts, width]):
            raise _Miss("a bias is not that of each row's expert")
        return _Projection(product, bias)

    def read_steps(self) -> None:
        """Sets `x`, `up`, `activation`, `early` and `down`."""
        steps = cast_source, self._unmasked, lambda node: self._unweighted(node, by_row=True)
        projected = peel(self.rows, self.private, *steps)
        self.down = self._projection(projected, zeroes_tail=bool(self._masks))
        activation = match_activation(self.down.product.x, lambda node: self.row_probs(node) is not None)
        if activation is None:
            raise _Miss("what precedes the down projection is not a named activation of one product")
        self.activation: Activation = activation
        self.early = [self.row_probs(node) for node in activation.extras]
        self.private += activation.nodes
        # The down projection skips the tail, whatever stands there.
        self.up = self._projection(peel(activation.hidden, self.private, self._unmasked), zeroes_tail=True)
        rows = peel(self.up.product.x, self.private, cast_source, self._unmasked)
        gather = gather_of(rows)
        divisor = self.sort.top_k(gather[1]) if gather and value_of(gather[0]).ndim == 2 else None
        if gather is None or divisor is None or not same_shape([value_of(divisor)], [value_of(self.top_k)]):
            raise _Miss("its rows are not the tokens of the sorted slots")
        if not same_shape([self.tokens * value_of(self.top_k)], [self.sort.slots]):
            raise _Miss("its sum is not known to have one row for each token")
        self.x, self.top_k = gather[0], divisor
        self.private.append(rows)

    def read_offsets(self) -> bool:
        """Whether negative ids go to the first expert."""
        offsets, experts = self.up.product.offsets, value_of(self.up.product.w).shape[0]
        is_searched = self.sort.is_searched(offsets, experts)
        if offsets is not self.down.product.offsets or not (is_searched or self.sort.is_counted(offsets, experts)):
            raise _Miss("its offsets are not proved to end each expert's rows; make them by searchsorted or histc")
        if not all(self.sort.is_tail(mask, experts) for mask in self._masks):
            raise _Miss("it masks other rows than those that have no expert")
        clamps = is_searched and not self.sort.has_no_negative_id()
        if clamps and (self.up.bias or self.down.bias):
            raise _Miss("a negative id would take the weights of one expert and the bias of another")
        return clamps


def _leading(rewrite: Rewrite, node: Node, length: Any, size: Node | int) -> Node:
    """The rows of `node` that an index below `length` can pick."""
    return (
        node if same_shape(value_of(node).shape[:1], [length]) else rewrite.call(_aten.slice.Tensor, node, 0, 0, size)
    )


def _emit(rewrite: Rewrite, layer: _Layer, *, clamps: bool, frame: Frame) -> Node:
    up, down, sort, activation = layer.up, layer.down, layer.sort, layer.activation
    operand = value_of(up.product.x)
    ids = rewrite.call(_aten.unflatten.int, sort.ids, 0, [-1, layer.top_k])
    ids = rewrite.call(_aten.clamp_min.default, ids, 0) if clamps else ids
    probs = next(iter(layer.early + layer.late), None)
    if probs is not None:
        probs = _leading(rewrite, rewrite.call(_aten.flatten.using_ints, probs), sort.slots, rewrite.size(sort.ids, 0))
        probs = rewrite.call(_aten.reshape_as.default, probs, ids)
    w_up, w_down = (rewrite.call(_aten.transpose.int, each.product.w, 1, 2) for each in (up, down))
    x = _leading(rewrite, layer.x, layer.tokens, rewrite.size(ids, 0))
    operands = Operands(x, probs, w_up, w_down, up.bias, down.bias)
    operands = operands.kept(rewrite, dtype=operand.dtype, activated=down.product.x)
    arguments: dict[str, Any] = operands._asdict() | {"x": rewrite.cast(operands.x, operand.dtype)}
    arguments |= {"activation": activation.name, "alpha": activation.alpha, "limit": activation.limit}
    value = rewrite.empty(value_of(rewrite.last).shape, operand.dtype)
    with rewrite.without_autocast(frame.may_autocast(operand)):
        # Probabilities commute with the down projection, but not with its bias.
        if probs is not None and not (layer.early and down.bias):
            return rewrite.call(_moe.experts.default, expert_ids=ids, **arguments, value=value)
        routing = rewrite.call(_moe.route.default, ids, rewrite.size(w_up, 0))
        maps = dict(zip(("row_of_slot", "slot_of_row", "offsets"), rewrite.unpack(routing), strict=False))
        return rewrite.call(_moe._routed_experts.default, **maps, **arguments, probs_first=True, fp8=None, value=value)


def _fuse(layer: _Layer, last: Node, frame: Frame, conversions: Conversions) -> None:
    layer.read_steps()
    clamps = layer.read_offsets()
    if len(layer.early + layer.late) > 1:
        raise _Miss("probabilities are applied more than once")
    up, down = layer.up.product, layer.down.product
    dtype = value_of(up.x).dtype
    if len(last.users) == 1 and cast_source(cast := next(iter(last.users))) and value_of(cast).dtype == dtype:
        layer.private.append(last)
        last = cast
    if value_of(down.x).dtype != dtype or not keeps_precision(layer.private + layer.sort.nodes, [last], dtype):
        raise _Miss("it casts to a precision that the fused op does not compute in")
    if not frame.may_pin(last, [value_of(layer.top_k)]):
        raise _Miss(VARYING)
    rewrite = Rewrite(last, layer.private, layer.sort.nodes)
    if rewrite.is_allowed(_WHAT):
        fused = rewrite.cast(_emit(rewrite, layer, clamps=clamps, frame=frame), value_of(last).dtype)
        rewrite.finish(fused, f"{_WHAT} ({layer.activation.name}) -> one fused op")
        conversions.keep()


def fuse_stock_layer(sort: Node, frame: Frame) -> None:
    """Looks for the layer that starts at `sort`. Its in-place steps are converted on trial."""
    ids = sorted_by(sort)
    if ids is None:
        return
    conversions, follows, node = Conversions(sort), {sort}, sort
    try:
        while (node := node.next).op != "output":
            if not is_pure(node) and not conversions.convert(node) and written_by(node) is None:
                raise _Miss(DISTURBED)
            if follows.isdisjoint(node.all_input_nodes):
                continue
            follows.add(node)
            if (layer := _Layer(Sort(sort, ids))).read_sum(node):
                return _fuse(layer, node, frame, conversions)
        raise _Miss("its rows are not proved to be summed back into their tokens")
    except _Miss as miss:
        conversions.undo()
        if _orders_a_product(sort):
            report.declined(_WHAT, str(miss))
    finally:
        conversions.undo()


def _orders_a_product(sort: Node, depth: int = 6) -> bool:
    """Whether a grouped product follows closely, so that the sort is worth a report."""
    near = {sort}
    for _ in range(depth):
        near = {user for node in near for user in node.users}
        if any(name_of(node) in PRODUCTS for node in near):
            return True
    return False
