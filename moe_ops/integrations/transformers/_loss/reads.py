"""Finds what a model's own Python reads besides its attributes and its config.

Only those are watched between calls. A logit scale from anywhere else could change unseen, in compiled code too.
"""

import builtins
import dis
import functools
import inspect
import logging
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..._declining import Declined

# Their functions keep no logit scale of their own.
_LIBRARIES = {"builtins", "collections", "dataclasses", "functools", "math", "typing", "warnings"}
_LIBRARIES |= {"accelerate", "huggingface_hub", "moe_ops", "peft", "torch", "transformers"}
_CONSTANTS = (bool, int, float, str, type(None))


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _outside_values(function: FunctionType) -> list[tuple[str, Any]]:
    """Its globals and closure variables by name, followed through the attributes of modules and classes."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found: list[tuple[str, Any]] = []
    following = False
    for each in _instructions(function.__code__):
        name = each.argval
        if each.opname == "LOAD_GLOBAL":
            found.append((name, function.__globals__.get(name, vars(builtins).get(name))))
        elif each.opname == "LOAD_DEREF" and name in cells:
            found.append((name, cells[name].cell_contents))
        elif following and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path, owner = found.pop()
            found.append((f"{path}.{name}", getattr(owner, name, None)))
        else:
            following = False
            continue
        owner = found[-1][1]
        home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", None)
        following = isinstance(owner, ModuleType | type) and not _is_library(home)
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return found + [("a default argument", each) for each in defaults if not isinstance(each, _CONSTANTS)]


class Reads:
    """Checks functions, and all that they call by name."""

    def __init__(self) -> None:
        self._seen: set[FunctionType] = set()
        # Whether any of them is from outside the libraries.
        self.is_custom = False

    def check(self, name: str, value: Any) -> None:
        """Raises `Declined` unless `value` is code whose behaviour is fixed."""
        if isinstance(value, FunctionType):
            self._check_function(value)
        elif isinstance(value, MethodType):
            self.check(name, value.__func__)
            self.check(name, value.__self__)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                if not isinstance(part, _CONSTANTS):
                    self.check(name, part)
        elif not (isinstance(value, ModuleType | type | logging.Logger) or inspect.isbuiltin(value)):
            raise Declined(
                f"its forward reads `{name}`, whose changes cannot be followed; keep such a value as a number in the "
                "model or its config"
            )

    def _check_function(self, function: FunctionType) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        if not _is_library(function.__globals__.get("__name__")):
            self.is_custom = True
            for name, value in _outside_values(function):
                self.check(name, value)
        elif isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
            self._check_function(inner)

    def check_method(self, kind: type, name: str) -> None:
        """`super()` may reach any class's version."""
        for each in kind.__mro__:
            if name in vars(each):
                self.check(name, getattr(each, name))
