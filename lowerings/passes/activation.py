"""Recognises the named activations, however they are spelled.

An expression is reduced to a product of terms over columns of one tensor, so neither the order of factors nor their
grouping matters, and `silu(gate)` equals `gate * sigmoid(gate)`.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from .nodes import (
    bind,
    either_order,
    has_shape,
    is_tensor,
    name_of,
    peel,
    static_int,
    takes_all,
    value_of,
    wide_cast_source,
)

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
    # What the factors of the result that were set aside stand for.
    extras: list[Node]
    # The gate, if it is a matrix of its own. `hidden` is then the other half.
    gate: Node | None = None

    def arguments(self) -> dict[str, Any]:
        """Under the names that our ops give them."""
        return dict(activation=self.name, alpha=self.alpha, limit=self.limit)


def _is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def _columns(node: Node) -> tuple[Node, str] | None:
    """The matrix of which `node` takes half of the columns, and which half."""
    if name_of(node) not in ("getitem", "slice") or not node.args:
        return None
    split: Any = node.args[0] if name_of(node.args[0]) in ("chunk", "split", "tensor_split") else None
    source: Any = split.args[0] if split and split.args else node.args[0]
    width = static_int(value_of(source).shape[1]) if is_tensor(source) and value_of(source).ndim == 2 else None
    if not width or width % 2:
        return None
    index: Any = node.args[-1]
    if split:
        in_halves = [static_int(piece.shape[1]) for piece in value_of(split)] == [width // 2] * 2
        return (source, ("first", "second")[index]) if in_halves and isinstance(index, int) else None
    if call := bind(node, "slice", lambda input, dim=0, start=None, end=None, step=1: None):
        index = slice(call["start"], call["end"], call["step"]) if call["dim"] in (1, -1) else None
    else:
        is_pair = isinstance(index, tuple) and len(index) == 2 and index[0] is not None
        index = index[1] if is_pair and takes_all(index[:1]) else None
    if not isinstance(index, slice):
        return None
    parts = (index.start, index.stop, index.step)
    if any(part is not None and static_int(part) is None for part in parts):
        return None
    every = range(width)
    halves = {"first": every[: width // 2], "second": every[width // 2 :], "even": every[::2], "odd": every[1::2]}
    taken = every[slice(*map(static_int, parts))]
    return next(((source, name) for name, columns in halves.items() if columns == taken), None)


class _Reader:
    def __init__(self, extra: Callable[[Node], Node | None], halves: Sequence[Node] = ()) -> None:
        """`halves` are two matrices that count as the first and the second half of one."""
        self.extra, self.halves = extra, dict(zip(halves, ("first", "second"), strict=False))
        self.sources: set[Node] = set()
        self.numbers: list[float] = []

    def terms(self, node: Any, depth: int = 0) -> list[Any]:
        if _is_number(node):
            self.numbers.append(node)
            return [node]
        if not is_tensor(node) or depth > _DEPTH:
            return [None]
        if extra := self.extra(node):
            return [extra]
        node = peel(node, wide_cast_source)
        if terms := self._call(node, lambda argument: self.terms(argument, depth + 1)):
            return terms
        if self.halves:
            return [self.halves.get(node)]
        source, columns = _columns(node) or (node, "all")
        self.sources.add(peel(source, wide_cast_source))
        return [columns]

    def _call(self, node: Node, read: Callable[[Any], list[Any]]) -> list[Any] | None:
        name = name_of(node)
        if orders := either_order(node, "mul"):
            return [term for factor in orders[0] for term in read(factor)]
        if name in ("square", "pow") and node.args[1:] == ((2,) if name == "pow" else ()) and node.args:
            return read(node.args[0]) * 2
        if call := bind(node, ("silu", "relu", "sigmoid"), lambda input, inplace=False: None):
            terms = [None] if call["inplace"] else read(call["input"])
            return [*terms, ("sigmoid", _product(*terms))] if name == "silu" else [(name, _product(*terms))]
        if call := bind(node, "gelu", lambda input, approximate="none": None):
            return [(name, _product(*read(call["input"])), call["approximate"])]
        if call := bind(node, "clamp", lambda input, min=None, max=None: None):
            self.numbers += filter(_is_number, [call["max"]])
            return [(name, _product(*read(call["input"])), call["min"], call["max"])]
        for operand, number in either_order(node, "add"):
            if _is_number(number):
                return [(name, _product(*read(operand)), number)]
        return None


def _named(reader: _Reader, terms: list[Any], hidden: Node, gate: Node | None = None) -> Activation | None:
    extras = [term for term in terms if isinstance(term, Node)]
    product = _product(*(term for term in terms if not isinstance(term, Node)))
    if product in _NAMES:
        return Activation(hidden, _NAMES[product], _ALPHA, _LIMIT, extras, gate)
    for alpha, limit in itertools.product(reader.numbers, repeat=2):
        if limit > 0 and (name := _clamped(alpha, limit).get(product)):
            return Activation(hidden, name, float(alpha) if "oss" in name else _ALPHA, float(limit), extras, gate)
    return None


def match_activation(
    result: Node, extra: Callable[[Node], Node | None] = lambda node: None, *, takes_two: bool = False
) -> Activation | None:
    """Read `result` as a named activation of a matrix, times any factors for which `extra` gives a node.

    With `takes_two`, gate and up may be two matrices.
    """
    terms = (reader := _Reader(extra)).terms(result)
    sources = sorted(reader.sources)
    if not all(value_of(each).ndim == 2 and has_shape(each, value_of(sources[0]).shape) for each in sources):
        return None
    if len(sources) == 1:
        return _named(reader, terms, sources[0])
    for gate, up in itertools.permutations(sources) if takes_two and len(sources) == 2 else ():
        if found := _named(reader := _Reader(extra, (gate, up)), reader.terms(result), up, gate):
            return found
    return None
