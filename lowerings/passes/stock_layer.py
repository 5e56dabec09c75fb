"""Fuses a whole expert layer in stock PyTorch: sort, gather, two grouped products around an activation, and the sum.

The order of the rows within an expert does not affect the sum, so the fused op may sort for itself.
"""

from typing import Any

import torch
from torch.fx import Node

from .effects import is_pure, written_by
from .frame import VARYING, Frame
from .in_place import Conversions
from .layer import OTHER_PRECISION, Layer, Product
from .nodes import (
    ZEROS,
    bind,
    cast_source,
    either_order,
    has_shape,
    name_of,
    peel,
    reshape_source,
    same_shape,
    symbols_of,
    value_of,
)
from .rewrite import DISTURBED, Declined, Rewrite
from .sorting import Sort, gather_of, sorted_by
from .stock_product import PRODUCTS, read_product

_aten, _moe = torch.ops.aten, torch.ops.moe


def _row_reshape_source(node: Any) -> Node | None:
    source = reshape_source(node)
    return source if source and same_shape(value_of(source).shape[-1:], value_of(node).shape[-1:]) else None


def _leading(rewrite: Rewrite, node: Node, length: Any, size: Node | int) -> Node:
    """The rows of `node` that an index below `length` can pick."""
    is_whole = same_shape(value_of(node).shape[:1], [length])
    return node if is_whole else rewrite.call(_aten.slice.Tensor, node, 0, 0, size)


class _StockLayer(Layer):
    def __init__(self, sort: Sort) -> None:
        super().__init__(sort.row_probs)
        self.sort = sort
        self._masks: list[Node] = []

    def _unmasked(self, node: Any) -> Node | None:
        call = bind(node, "masked_fill", lambda input, mask, value: None)
        if call is None or call["value"] != 0:
            return None
        self._masks.append(call["mask"])
        return call["input"]

    def read_sum(self, last: Node) -> Node | None:
        """The rows, if `last` adds up each token's. Sets `tokens` and `top_k`."""
        if call := bind(last, "index_add", lambda input, dim, index, source: None):
            self.tokens, self.top_k = value_of(last).shape[0], self.sort.top_k(call["index"])
            is_sum = call["dim"] == 0 and name_of(call["input"]) in ZEROS and value_of(last).ndim == 2
            return call["source"] if is_sum and self.top_k is not None else None
        call = bind(last, "sum", lambda input, dim, keepdim=False: None)
        if call is None or call["dim"] not in (1, -2) or call["keepdim"] or value_of(call["input"]).ndim != 3:
            return None
        self.tokens, self.top_k, _ = value_of(call["input"]).shape
        by_slot = peel(call["input"], cast_source, _row_reshape_source, lambda n: self.unweighted(n, by_row=False))
        rows = self.sort.unsorted_rows(by_slot)
        return rows if rows and value_of(by_slot).ndim == value_of(rows).ndim == 2 else None

    def _projection(self, node: Any, *, zeroes_tail: bool) -> Product:
        """A grouped product, and its bias if `node` adds one by the rows' ids."""
        picked = None
        for left, right in either_order(node, "add"):
            if name_of(left) in PRODUCTS and gather_of(right) and has_shape(right, value_of(left).shape):
                node, picked = left, gather_of(right)
        product = read_product(node)
        if isinstance(product, str) or value_of(node).dtype != value_of(product.x).dtype:
            raise Declined("its rows do not come straight from two grouped products")
        if symbols_of(value_of(product.w).shape):
            raise Declined(VARYING)
        if picked is None:
            return product
        bias, ids = picked
        experts, _, width = value_of(product.w).shape
        is_by_id = self.sort.is_sorted_ids(ids) or (zeroes_tail and self.sort.is_clamped_ids(ids, experts))
        if not is_by_id or not has_shape(bias, [experts, width]):
            raise Declined("a bias is not that of each row's expert")
        return product._replace(bias=bias)

    def _read_steps(self, rows: Node) -> None:
        projected = peel(rows, cast_source, self._unmasked, self.unweighted)
        self.down = self._projection(projected, zeroes_tail=bool(self._masks))
        # The down projection skips the tail, whatever stands there.
        self.up = self._projection(peel(self.read_activation(), self._unmasked), zeroes_tail=True)
        if self.activation.gate:
            self.add_gate(self._projection(peel(self.activation.gate, self._unmasked), zeroes_tail=True))
        gather = gather_of(peel(self.up.x, cast_source, self._unmasked))
        divisor = self.sort.top_k(gather[1]) if gather and value_of(gather[0]).ndim == 2 else None
        if gather is None or divisor is None or not same_shape([value_of(divisor)], [value_of(self.top_k)]):
            raise Declined("its rows are not the tokens of the sorted slots")
        if not same_shape([self.tokens * value_of(self.top_k)], [self.sort.slots]):
            raise Declined("its sum is not known to have one row for each token")
        self.x, self.top_k = gather[0], divisor

    def _read_offsets(self) -> bool:
        """Whether negative ids go to the first expert."""
        offsets, experts = self.up.offsets, value_of(self.up.w).shape[0]
        is_searched = self.sort.is_searched(offsets, experts)
        if offsets is not self.down.offsets or not (is_searched or self.sort.is_counted(offsets, experts)):
            raise Declined("its offsets are not proved to end each expert's rows; see the manual for the spellings")
        if not all(self.sort.is_tail(mask, experts) for mask in self._masks):
            raise Declined("it masks other rows than those that have no expert")
        clamps = is_searched and not self.sort.has_no_negative_id()
        if clamps and (self.up.bias or self.down.bias):
            raise Declined("a negative id would take the weights of one expert and the bias of another")
        return clamps

    def fuse(self, rows: Node, last: Node, frame: Frame) -> str:
        self._read_steps(rows)
        clamps, dtype = self._read_offsets(), value_of(self.up.x).dtype
        if len(last.users) == 1 and cast_source(cast := next(iter(last.users))) and value_of(cast).dtype == dtype:
            last = cast
        if value_of(self.down.x).dtype != dtype:
            raise Declined(OTHER_PRECISION)
        if not frame.may_pin(last, [value_of(self.top_k)]):
            raise Declined(VARYING)

        rewrite = self.rewrite([last], dtype, self.sort.ids)
        ids = rewrite.call(_aten.unflatten.int, self.sort.ids, 0, [-1, self.top_k])
        ids = rewrite.call(_aten.clamp_min.default, ids, 0) if clamps else ids
        if probs := self.probs:
            probs = rewrite.call(_aten.flatten.using_ints, probs)
            probs = _leading(rewrite, probs, self.sort.slots, rewrite.size(self.sort.ids, 0))
            probs = rewrite.call(_aten.reshape_as.default, probs, ids)
        arguments = self.arguments(rewrite, _leading(rewrite, self.x, self.tokens, rewrite.size(ids, 0)), probs, dtype)
        arguments["x"] = rewrite.cast(arguments["x"], dtype)
        with rewrite.without_autocast(frame.may_autocast(value_of(self.up.x))):
            # Probabilities commute with the down projection, but not with its bias.
            if probs and not (self.activation.extras and self.down.bias):
                fused = rewrite.call(_moe.experts.default, expert_ids=ids, **arguments)
            else:
                routing = rewrite.unpack(rewrite.call(_moe.route.default, ids, rewrite.size(self.up.w, 0)))
                arguments.update(zip(("row_of_slot", "slot_of_row", "offsets"), routing, strict=False))
                fused = rewrite.call(_moe._routed_experts.default, **arguments, probs_first=True, fp8=None)
        return self.finish(rewrite, fused)


def fuse_stock_layer(sort: Node, frame: Frame) -> str | None:
    """Looks for the layer that starts at `sort`. Its in-place steps are converted on trial."""
    ids = sorted_by(sort)
    if ids is None:
        return None
    is_worth_a_report = _orders_a_product(sort)
    conversions, follows, node = Conversions(sort), {sort}, sort
    try:
        while (node := node.next).op != "output":
            if not is_pure(node) and not conversions.convert(node) and written_by(node) is None:
                raise Declined(DISTURBED)
            if follows.isdisjoint(node.all_input_nodes):
                continue
            follows.add(node)
            if rows := (layer := _StockLayer(Sort(sort, ids))).read_sum(node):
                outcome = layer.fuse(rows, node, frame)
                conversions.keep()
                return outcome
        raise Declined("its rows are not proved to be summed back into their tokens")
    except Declined:
        if is_worth_a_report:
            raise
        return None
    finally:
        conversions.undo()


def _orders_a_product(sort: Node, depth: int = 6) -> bool:
    """Whether a grouped product follows closely."""
    near = {sort}
    for _ in range(depth):
        near = {user for node in near for user in node.users}
        if any(name_of(node) in PRODUCTS for node in near):
            return True
    return False
