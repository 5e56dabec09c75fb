"""Proves what the index tensors of stock code hold, from the sort of the expert ids that they all come from."""

from typing import Any

import torch
from torch.fx import Node

from moe_ops._ops.common.checks import INDICES

from .effects import may_be_written
from .nodes import (
    EMPTY,
    ZEROS,
    bind,
    has_shape,
    index_of,
    input_of,
    is_tensor,
    name_of,
    peel,
    reshape_source,
    result_of,
    same_shape,
    static_int,
    steps_to,
    takes_all,
    value_of,
)

# Each holds every id and every count of rows.
_WIDE = (*INDICES, torch.float32, torch.float64)
# `histc` finds a bin in fp32, which is exact up to here.
_MOST_BINS = 2048


def _same(left: Any, right: Any) -> bool:
    sizes = [value_of(left), value_of(right)]
    return all(type(size) in (int, torch.SymInt) for size in sizes) and same_shape(sizes[:1], sizes[1:])


def _cast_source(node: Any) -> Node | None:
    source = input_of(node, ("to", "type", "int", "long", "float", "double", "contiguous"))
    return source if source and value_of(node).dtype in _WIDE else None


def _uncast(node: Any) -> Node:
    return peel(node, _cast_source)


def _is_index(node: Any) -> bool:
    return is_tensor(node) and value_of(node).ndim == 1 and value_of(node).dtype in INDICES


def _is_arange(node: Any, length: Any) -> bool:
    call = bind(node := _uncast(node), "arange", lambda *bounds, dtype=None, device=None: None)
    if call is None or not _is_index(node):
        return False
    bounds = call["bounds"]
    return (len(bounds) == 1 or (len(bounds) == 2 and _same(bounds[0], 0))) and _same(bounds[-1], length)


def sorted_by(node: Any) -> Node | None:
    """The vector of integers that `node` sorts upwards."""
    call = bind(node, ("sort", "argsort"), lambda input, dim=-1, descending=False, *, stable=False: None)
    return call["input"] if call and not call["descending"] and _is_index(call["input"]) else None


def _sort_of(order: Any) -> Node | None:
    """The call that sorts, if `order` is its indices."""
    order = _uncast(order)
    return order if name_of(order) == "argsort" else result_of(order, "sort", 1)


def gather_of(node: Any) -> tuple[Node, Node] | None:
    """The source and the index of a call that picks along the first dimension by a vector of indices."""
    call = bind(node, ("index_select", "gather"), lambda input, dim, index: None)
    if name_of(node) == "getitem" and (index := index_of(node)) and takes_all(index[1:]):
        call = {"input": node.args[0], "dim": 0, "index": index[0]}
    is_gather = call and call["dim"] == 0 and is_tensor(call["input"]) and _is_index(call["index"])
    return (call["input"], call["index"]) if call and is_gather else None


def _placed(node: Any) -> dict[str, Any] | None:
    """The arguments of a call that copies `source[i]` to `input[index[i]]`, where `input` is a blank like `source`."""
    call = bind(node, "index_copy", lambda input, dim, index, source: None)
    if scatter := bind(node, "scatter", lambda input, dim, index, src: None):
        call = scatter | {"source": scatter["src"]} if value_of(node).ndim == 1 else None
    if put := bind(node, "index_put", lambda input, indices, values: None):
        indices = put["indices"]
        call = put | {"dim": 0, "index": indices[0], "source": put["values"]} if len(indices) == 1 else None
    if call is None or call["dim"] != 0 or name_of(call["input"]) not in EMPTY | ZEROS:
        return None
    return call if has_shape(call["source"], value_of(call["input"]).shape) else None


def _tallied(counts: Any, experts: Any) -> Node | None:
    """What `bincount` or a sum of `one_hot` counts. With an id out of range, the stock layer raises."""
    if call := bind(counts, "bincount", lambda input, weights=None, minlength=0: None):
        return call["input"] if call["weights"] is None and _same(call["minlength"], experts) else None
    total = bind(counts, "sum", lambda input, dim, *, dtype=None: None)
    call = bind(_uncast(total["input"]), "one_hot", lambda input, num_classes=-1: None) if total else None
    if total is None or call is None or not _same(call["num_classes"], experts) or value_of(counts).dtype not in _WIDE:
        return None
    rank, dims = value_of(total["input"]).ndim, total["dim"]
    dims = dims if isinstance(dims, (tuple, list)) else [dims]
    is_whole = all(type(dim) is int for dim in dims) and sorted(dim % rank for dim in dims) == [*range(rank - 1)]
    return call["input"] if is_whole else None


class Sort:
    """A sort of the slots by their expert."""

    def __init__(self, sort: Node, ids: Node) -> None:
        self.sort, self.ids, self.slots = sort, ids, value_of(ids).shape[0]

    def is_order(self, node: Any) -> bool:
        """The slot of each row."""
        return _sort_of(node) is self.sort

    def unpermuted(self, node: Any) -> Node | None:
        """The tensor of which `node` holds the entries in the order of the rows."""
        gather = gather_of(node)
        return gather[0] if gather and self.is_order(gather[1]) else None

    def row_probs(self, node: Any) -> Node | None:
        """As `unpermuted`, if that is one float for each row."""
        value = value_of(node)
        return self.unpermuted(node) if value.is_floating_point() and _same(value.numel(), self.slots) else None

    def is_sorted_ids(self, node: Any) -> bool:
        node = _uncast(node)
        return result_of(node, "sort", 0) is self.sort or (self.unpermuted(node) is self.ids and _is_index(node))

    def is_inverse(self, node: Any) -> bool:
        """The row of each slot."""
        if call := _placed(_uncast(node)):
            return self.is_order(call["index"]) and _is_arange(call["source"], self.slots)
        return self.is_order(sorted_by(_sort_of(node)))

    def unsorted_rows(self, node: Any) -> Node | None:
        """The rows that `node` puts back in the order of the slots."""
        if (gather := gather_of(node)) and self.is_inverse(gather[1]):
            return gather[0]
        call = _placed(node)
        return call["source"] if call and self.is_order(call["index"]) else None

    def top_k(self, node: Any) -> Any:
        """`k`, if `node` is the token of each row."""
        node = _uncast(node)
        call = bind(node, ("floordiv", "floor_divide", "div"), lambda input, other, rounding_mode=None: None)
        if call is None or (name_of(node) == "div" and call["rounding_mode"] is None):
            return None
        is_proved = type(value_of(call["other"])) in (int, torch.SymInt) and self.is_order(call["input"])
        return call["other"] if is_proved else None

    def is_searched(self, offsets: Any, experts: Any) -> bool:
        """Whether `offsets[e]` counts the ids up to `e`. Negative ones then go to the first expert."""
        node = _uncast(offsets)
        call = bind(node, "searchsorted", lambda keys, input, *, out_int32=False, right=False, side=None: None)
        if call is None or not (call["right"] is True or call["side"] == "right"):
            return False
        return self.is_sorted_ids(call["keys"]) and _is_arange(call["input"], experts)

    def is_counted(self, offsets: Any, experts: Any) -> bool:
        """Whether `offsets[e]` counts the ids from 0 to `e`.

        A negative id then moves a row of another expert past the last offset, where a product is undefined.
        """
        total = bind(node := _uncast(offsets), "cumsum", lambda input, dim, dtype=None: None)
        counts = _uncast(total["input"]) if total and value_of(node).dtype in _WIDE else None
        ids = self._binned(counts, experts) or _tallied(counts, experts)
        return ids is not None and (self.is_sorted_ids(ids) or self._holds_the_ids(ids))

    def _holds_the_ids(self, node: Node) -> bool:
        """In any shape, so another view may be counted than the one that is sorted."""
        if _uncast(node) is self.ids:
            return True
        source = peel(self.ids, reshape_source, _cast_source)
        views = source, *steps_to(node, source), node, *steps_to(self.ids, source), self.ids
        return peel(node, reshape_source, _cast_source) is source and not any(
            may_be_written(each, after=source) for each in views
        )

    def _binned(self, counts: Any, experts: Any) -> Node | None:
        """What `histc` counts. If its bins reach up to `E`, the last would also take that id, so there must be none."""
        call = bind(counts, "histc", lambda input, bins=100, min=0, max=0: None)
        if call is None or not 1 < (static_int(experts) or 0) <= _MOST_BINS:
            return None
        is_exact = _same(call["max"], experts - 1) or (_same(call["max"], experts) and self._come_from_top_k(experts))
        return call["input"] if is_exact and _same(call["bins"], experts) and _same(call["min"], 0) else None

    def is_tail(self, mask: Any, experts: Any) -> bool:
        """Whether `mask` is a column that marks the rows whose id is too large."""
        call = bind(peel(mask, reshape_source), "ge", lambda input, other: None)
        is_column = has_shape(mask, [self.slots, 1])
        return call is not None and is_column and _same(call["other"], experts) and self.is_sorted_ids(call["input"])

    def is_clamped_ids(self, node: Any, experts: Any) -> bool:
        call = bind(node, "clamp", lambda input, min=None, max=None: None)
        if call is None or call["min"] is not None:
            return False
        return _same(call["max"], experts - 1) and self.is_sorted_ids(call["input"])

    def _come_from_top_k(self, experts: Any = None) -> bool:
        """Among so many scores, if that is given."""
        source = peel(self.ids, reshape_source, _cast_source)
        call = bind(result_of(source, "topk", 1), "topk", lambda input, k, dim=-1, *others, **options: None)
        if call is None or not (experts is None or _same(value_of(call["input"]).shape[call["dim"]], experts)):
            return False
        return not any(may_be_written(node, after=source) for node in (source, *steps_to(self.ids, source), self.ids))

    def has_no_negative_id(self) -> bool:
        return self._come_from_top_k()
