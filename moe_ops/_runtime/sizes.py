"""Sizes that vary between the calls of one plan, such as a token count.

A program computes on them as on integers. Each remembers its formula, and every test of one is noted as a condition
under which the plan holds. PyTorch's `SymInt` does the same, but needs sympy and takes milliseconds for each plan.
"""

import operator
from collections.abc import Callable
from typing import Any

_Operation = Callable[[Any, Any], Any]


def _arithmetic(symbol: str, operation: _Operation, *, reflected: bool = False) -> _Operation:
    def apply(self: "Size", other: Any) -> "Size":
        if type(other) is int and other == {"+": 0, "*": 1}.get(symbol):
            return self
        left, right = (other, self) if reflected else (self, other)
        return Size(operation(value_of(left), value_of(right)), f"({left!r} {symbol} {right!r})", self.conditions)

    return apply


def _comparison(symbol: str, operation: _Operation) -> _Operation:
    def apply(self: "Size", other: Any) -> bool:
        holds = operation(self.value, value_of(other))
        self.conditions[f"{'' if holds else 'not '}{self!r} {symbol} {other!r}"] = None
        return holds

    return apply


class Size:
    """`value` is the size in the call that is being planned. `conditions` is an ordered set of Python expressions."""

    def __init__(self, value: int, formula: str, conditions: dict[str, None]) -> None:
        self.value, self.formula, self.conditions = value, formula, conditions

    def __repr__(self) -> str:
        return self.formula

    def __index__(self) -> int:
        """Using the value as it is ties the plan to it."""
        self.conditions[f"{self!r} == {self.value}"] = None
        return self.value

    def __bool__(self) -> bool:
        return self != 0

    def size_class(self) -> int:
        """The next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. The plan holds for all sizes that share it."""
        step = 1 << max((self.value - 1).bit_length() - 2, 0)
        top = -(-self.value // step) * step
        self.conditions[f"{top - step} < {self!r} <= {top}"] = None
        return top

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, reflected=True)
    __floordiv__, __mod__ = _arithmetic("//", operator.floordiv), _arithmetic("%", operator.mod)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


def value_of(size: Any) -> Any:
    """The value in the call that is being planned. It notes no condition."""
    return size.value if isinstance(size, Size) else size
