"""Proves what the index tensors of stock code hold, from the sort of the expert ids that they all come from."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .effects import may_be_written
from .in_place import EMPTY, ZEROS
from .nodes import bind, is_tensor, is_whole_slice, name_of, peel, reshape_source, same_shape, static_int, value_of

_CASTS = ("to", "type", "int", "long", "float", "double", "contiguous")
# Each holds every id and every count of rows.
_WIDE = (torch.int32, torch.int64, torch.float32, torch.float64)
# `histc` finds a bin in fp32, which is exact up to here.
_MOST_BINS = 2048


def _same(left: Any, right: Any) -> bool:
    sizes = [value_of(left), value_of(right)]
    return all(type(size) in (int, torch.SymInt) for size in sizes) and same_shape(sizes[:1], sizes[1:])


def _cast_source(node: Any) -> Node | None:
    source = node.args[0] if name_of(node) in _CASTS and node.args else None
    if not isinstance(source, Node) or not is_tensor(source) or not is_tensor(node):
        return None
    return source if value_of(node).dtype in _WIDE and value_of(node).device == value_of(source).device else None


def _call(node: Any, names: set[str], signature: Callable[..., Any]) -> dict[str, Any] | None:
    return bind(node, signature) if name_of(node) in names else None


def sorted_by(node: Any) -> Node | None:
    """The vector of integers that `node` sorts upwards."""
    call = _call(node, {"sort", "argsort"}, lambda input, dim=-1, descending=False, *, stable=False: None)
    if call is None or call["descending"] or not is_tensor(call["input"]):
        return None
    keys = value_of(call["input"])
    return call["input"] if keys.ndim == 1 and keys.dtype in (torch.int32, torch.int64) else None


def _sort_of(order: Any) -> Node | None:
    """The call that sorts, if `order` is its indices."""
    if name_of(order) == "getitem" and name_of(order.args[0]) == "sort" and order.args[1] == 1:
        return order.args[0]
    return order if name_of(order) == "argsort" else None


def gather_of(node: Any) -> tuple[Node, Node] | None:
    """The source and the index of a call that picks along the first dimension by a vector of indices."""
    if name_of(node) == "getitem":
        index, *others = node.args[1] if isinstance(node.args[1], tuple) and node.args[1] else (node.args[1],)
        whole = all(item is None or item is ... or is_whole_slice(item) for item in others)
        call = {"input": node.args[0], "dim": 0, "index": index} if whole else None
    else:
        call = _call(node, {"index_select", "gather"}, lambda input, dim, index: None)
    if call is None or call["dim"] != 0 or not is_tensor(call["input"]) or not is_tensor(call["index"]):
        return None
    index = value_of(call["index"])
    return (call["input"], call["index"]) if index.ndim == 1 and index.dtype in (torch.int32, torch.int64) else None


def _placed(node: Any) -> dict[str, Any] | None:
    """The arguments of a call that copies `source[i]` to `input[index[i]]`, where `input` is a blank like `source`."""
    call = _call(node, {"index_copy"}, lambda input, dim, index, source: None)
    if scatter := _call(node, {"scatter"}, lambda input, dim, index, src: None):
        call = scatter | {"source": scatter["src"]} if value_of(node).ndim == 1 else None
    if put := _call(node, {"index_put"}, lambda input, indices, values: None):
        indices = put["indices"]
        call = put | {"dim": 0, "index": indices[0], "source": put["values"]} if len(indices) == 1 else None
    if call is None or call["dim"] != 0 or name_of(call["input"]) not in EMPTY | ZEROS or not is_tensor(call["source"]):
        return None
    return call if same_shape(value_of(call["input"]).shape, value_of(call["source"]).shape) else None


class Sort:
    """A sort of the slots by their expert. Each test adds the nodes that it has read to `nodes`."""

    def __init__(self, sort: Node, ids: Node) -> None:
        self.sort, self.ids = sort, ids
        self.slots = value_of(ids).shape[0]
        self.nodes = [sort]

    def _plain(self, node: Any) -> Any:
        return peel(node, self.nodes, _cast_source)

    def _accept(self, is_proved: Any, *nodes: Node) -> bool:
        self.nodes += nodes if is_proved else ()
        return bool(is_proved)

    def is_order(self, node: Any) -> bool:
        """The slot of each row."""
        node = self._plain(node)
        return self._accept(_sort_of(node) is self.sort, node)

    def is_sorted_ids(self, node: Any) -> bool:
        node = self._plain(node)
        if gather := gather_of(node):
            return self._accept(gather[0] is self.ids and value_of(node).ndim == 1 and self.is_order(gather[1]), node)
        return (
            self._accept(name_of(node) == "getitem" and node.args == (self.sort, 0), node)
            and name_of(self.sort) == "sort"
        )

    def _is_arange(self, node: Any, length: Any) -> bool:
        node = self._plain(node)
        call = _call(node, {"arange"}, lambda *bounds, dtype=None, device=None: None)
        if call is None or value_of(node).dtype not in (torch.int32, torch.int64):
            return False
        bounds = call["bounds"]
        from_zero = len(bounds) == 1 or (len(bounds) == 2 and _same(bounds[0], 0))
        return self._accept(from_zero and _same(bounds[-1], length), node)

    def is_inverse(self, node: Any) -> bool:
        """The row of each slot."""
        node = self._plain(node)
        if call := _placed(node):
            is_proved = self.is_order(call["index"]) and self._is_arange(call["source"], self.slots)
            return self._accept(is_proved, node, call["input"])
        sort = _sort_of(node)
        return sort is not None and self._accept(self.is_order(sorted_by(sort)), node, sort)

    def unsorted_rows(self, node: Any) -> Node | None:
        """The rows that `node` puts back in the order of the slots."""
        if (gather := gather_of(node)) and self.is_inverse(gather[1]):
            return gather[0]
        call = _placed(node)
        return call["source"] if call and self._accept(self.is_order(call["index"]), call["input"]) else None

    def top_k(self, node: Any) -> Any:
        """`k`, if `node` is the token of each row."""
        node = self._plain(node)
        call = _call(node, {"floordiv", "floor_divide", "div"}, lambda input, other, rounding_mode=None: None)
        if call is None or (name_of(node) == "div" and call["rounding_mode"] is None):
            return None
        is_proved = type(value_of(call["other"])) in (int, torch.SymInt) and self.is_order(call["input"])
        return call["other"] if self._accept(is_proved, node) else None

    def is_searched(self, offsets: Any, experts: Any) -> bool:
        """Whether `offsets[e]` counts the ids up to `e`. Negative ones then go to the first expert."""
        node = self._plain(offsets)
        call = _call(node, {"searchsorted"}, lambda keys, input, *, out_int32=False, right=False, side=None: None)
        if call is None or not (call["right"] is True or call["side"] == "right"):
            return False
        return self._accept(self.is_sorted_ids(call["keys"]) and self._is_arange(call["input"], experts), node)

    def is_counted(self, offsets: Any, experts: Any) -> bool:
        """Whether `offsets[e]` counts the ids from 0 to `e`.

        A negative id then moves a row of another expert past the last offset, where a product is undefined.
        """
        node = self._plain(offsets)
        total = _call(node, {"cumsum"}, lambda input, dim, dtype=None: None)
        counts = self._plain(total["input"]) if total and value_of(node).dtype in _WIDE else None
        call = _call(counts, {"histc"}, lambda input, bins=100, min=0, max=0: None)
        if call is None or counts is None or not _same(call["bins"], experts):
            return False
        is_exact = (
            1 < (static_int(experts) or 0) <= _MOST_BINS and _same(call["min"], 0) and _same(call["max"], experts - 1)
        )
        of_ids = self._plain(call["input"]) is self.ids or self.is_sorted_ids(call["input"])
        return self._accept(is_exact and of_ids, node, counts)

    def is_tail(self, mask: Any, experts: Any) -> bool:
        """Whether `mask` is a column that marks the rows whose id is too large."""
        if not is_tensor(mask) or not same_shape(value_of(mask).shape, [self.slots, 1]):
            return False
        node = peel(mask, self.nodes, reshape_source)
        call = _call(node, {"ge"}, lambda input, other: None)
        return self._accept(call and _same(call["other"], experts) and self.is_sorted_ids(call["input"]), node)

    def is_clamped_ids(self, node: Any, experts: Any) -> bool:
        call = _call(node, {"clamp"}, lambda input, min=None, max=None: None)
        is_last = call and call["min"] is None and _same(call["max"], experts - 1)
        return self._accept(call and is_last and self.is_sorted_ids(call["input"]), node)

    def has_no_negative_id(self) -> bool:
        steps: list[Node] = []
        source = peel(self.ids, steps, reshape_source, _cast_source)
        is_chosen = name_of(source) == "getitem" and name_of(source.args[0]) == "topk" and source.args[1] == 1
        return bool(is_chosen) and not any(may_be_written(node, after=source) for node in (*steps, source))
