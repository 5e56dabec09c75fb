"""Recognises the named activations, however they are spelled.

An expression is reduced to a product of terms over columns of one tensor, so neither the order of factors nor their
grouping matters, and `silu(gate)` equals `gate * sigmoid(gate)`.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from .nodes import bind, factors_of, is_tensor, is_whole_slice, name_of, peel, static_int, value_of, wide_cast_source

# A term is a number, the name of some columns, or a tuple of a function's name, a product and constants.
_Product = frozenset[tuple[Any, int]]
_ALPHA, _LIMIT = 1.702, 7.0
# No activation is deeper, and a long chain of products is not worth following.
_DEPTH = 8


def _product(*terms: Any) -> _Product:
    return frozenset(Counter(terms).items())


def _of(function: str, term: Any, *constants: Any) -> tuple[Any, ...]:
    return (function, _product(term), *constants)


_NAMES = {
    _product("first", _of("sigmoid", "first"), "second"): "swiglu",
    _product(_of("gelu", "first", "none"), "second"): "geglu",
    _product(_of("gelu", "first", "tanh"), "second"): "geglu_tanh",
    _product(_of("relu", "first"), "second"): "reglu",
    _product(_of("relu", "all"), _of("relu", "all")): "relu2",
    _product(_of("gelu", "all", "none")): "gelu",
    _product("all", _of("sigmoid", "all")): "silu",
    _product(_of("relu", "all")): "relu",
}


def _swiglu_oss(alpha: float, limit: float, gate_columns: str, up_columns: str) -> _Product:
    gate = _of("clamp", gate_columns, None, limit)
    return _product(gate, ("sigmoid", _product(gate, alpha)), _of("add", _of("clamp", up_columns, -limit, limit), 1))


def _clamped(alpha: float, limit: float) -> dict[_Product, str]:
    gate, up = _of("clamp", "first", None, limit), _of("clamp", "second", -limit, limit)
    silu = _product("first", _of("sigmoid", "first"))
    return {
        _product(gate, _of("sigmoid", gate), up): "swiglu_clamp_before",
        _product(("clamp", silu, None, limit), up): "swiglu_clamp_after",
        _swiglu_oss(alpha, limit, "even", "odd"): "swiglu_oss",
        _swiglu_oss(alpha, limit, "first", "second"): "swiglu_oss_halves",
    }


class Activation(NamedTuple):
    hidden: Node
    name: str
    alpha: float
    limit: float
    # The nodes between `hidden` and the result, the result included.
    nodes: list[Node]
    # Factors of the result that were set aside.
    extras: list[Node]


def _is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def _chunk_bounds(split: Node, width: int) -> list[tuple[int, int]] | None:
    """The columns in each result of a call that cuts a matrix in two."""
    call = bind(split, lambda input, *size, dim=0, **named_size: None)
    if call is None or (call["size"][1] if len(call["size"]) == 2 else call["dim"]) not in (1, -1):
        return None
    pieces = value_of(split)
    if not isinstance(pieces, (tuple, list)) or [static_int(piece.shape[1]) for piece in pieces] != [width // 2] * 2:
        return None
    return [(0, width // 2), (width // 2, width)]


def _columns(node: Node) -> tuple[Node, str, list[Node]] | None:
    """The matrix of which `node` takes half of the columns, which half, and the nodes that take it."""
    if name_of(node) not in ("getitem", "slice") or not node.args or not isinstance(node.args[0], Node):
        return None
    split = node.args[0] if name_of(node.args[0]) in ("chunk", "split", "tensor_split") else None
    source = split.args[0] if split and split.args else node.args[0]
    if not isinstance(source, Node) or not is_tensor(source) or value_of(source).ndim != 2:
        return None
    width = static_int(value_of(source).shape[1])
    if not width or width % 2:
        return None
    index: Any = node.args[-1]
    if split:
        bounds = _chunk_bounds(split, width)
        index = slice(*bounds[index]) if bounds and isinstance(index, int) else None
    elif name_of(node) == "slice":
        call = bind(node, lambda input, dim=0, start=None, end=None, step=1: None)
        index = slice(call["start"], call["end"], call["step"]) if call and call["dim"] in (1, -1) else None
    elif isinstance(index, tuple) and len(index) == 2 and (index[0] is ... or is_whole_slice(index[0])):
        index = index[1]
    else:
        return None
    if not isinstance(index, slice):
        return None
    parts = (index.start, index.stop, index.step)
    if any(part is not None and static_int(part) is None for part in parts):
        return None
    every = range(width)
    halves = {"first": every[: width // 2], "second": every[width // 2 :], "even": every[::2], "odd": every[1::2]}
    taken = every[slice(*map(static_int, parts))]
    half = next((name for name, columns in halves.items() if columns == taken), None)
    return (source, half, [node, split] if split else [node]) if half else None


class _Reader:
    def __init__(self, is_extra: Callable[[Node], bool]) -> None:
        self.is_extra = is_extra
        self.nodes: list[Node] = []
        self.sources: set[Node] = set()
        self.numbers: list[float] = []

    def terms(self, node: Any, depth: int = 0) -> list[Any]:
        if _is_number(node):
            self.numbers.append(node)
            return [node]
        if not isinstance(node, Node) or not is_tensor(node) or depth > _DEPTH:
            return [None]
        if self.is_extra(node):
            return [node]
        node = peel(node, self.nodes, wide_cast_source)
        if columns := _columns(node):
            self.sources.add(peel(columns[0], self.nodes, wide_cast_source))
            self.nodes += columns[2]
            return [columns[1]]
        terms = self._call(node, lambda argument: self.terms(argument, depth + 1))
        if terms is None:
            self.sources.add(node)
            return ["all"]
        self.nodes.append(node)
        return terms

    def _call(self, node: Node, read: Callable[[Any], list[Any]]) -> list[Any] | None:
        name = name_of(node)
        if factors := factors_of(node):
            return read(factors[0]) + read(factors[1])
        if name in ("square", "pow") and node.args[1:] == ((2,) if name == "pow" else ()) and node.args:
            return read(node.args[0]) * 2
        if name in ("silu", "relu", "sigmoid") and (call := bind(node, lambda input, inplace=False: None)):
            terms = [None] if call["inplace"] else read(call["input"])
            return [*terms, ("sigmoid", _product(*terms))] if name == "silu" else [(name, _product(*terms))]
        if name == "gelu" and (call := bind(node, lambda input, approximate="none": None)):
            return [(name, _product(*read(call["input"])), call["approximate"])]
        if name == "clamp" and (call := bind(node, lambda input, min=None, max=None: None)):
            self.numbers += filter(_is_number, [call["max"]])
            return [(name, _product(*read(call["input"])), call["min"], call["max"])]
        if name == "add" and len(node.args) == 2 and not node.kwargs and any(map(_is_number, node.args)):
            operand, number = sorted(node.args, key=_is_number)
            return [(name, _product(*read(operand)), number)]
        return None


def match_activation(result: Node, is_extra: Callable[[Node], bool] = lambda node: False) -> Activation | None:
    """Read `result` as a named activation of a matrix, times any factors that `is_extra` accepts."""
    reader = _Reader(is_extra)
    terms = reader.terms(result)
    extras = [term for term in terms if isinstance(term, Node)]
    product = _product(*(term for term in terms if not isinstance(term, Node)))
    if len(reader.sources) != 1 or value_of(hidden := reader.sources.pop()).ndim != 2:
        return None
    if product in _NAMES:
        return Activation(hidden, _NAMES[product], _ALPHA, _LIMIT, reader.nodes, extras)
    for alpha in reader.numbers:
        for limit in reader.numbers:
            if limit > 0 and (name := _clamped(alpha, limit).get(product)):
                used_alpha = float(alpha) if "oss" in name else _ALPHA
                return Activation(hidden, name, used_alpha, float(limit), reader.nodes, extras)
    return None
