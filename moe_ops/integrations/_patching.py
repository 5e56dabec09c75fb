"""How this package changes other libraries' code, and what it does when their interfaces grow."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

_EMPTY = inspect.Parameter.empty


class Declined(Exception):
    """Why a module or a call stays with its library's own code."""


def _is_default(value: Any, default: Any) -> bool:
    is_plain = type(value) is type(default) and isinstance(value, bool | int | float | str | tuple)
    return value is default or (is_plain and value == default)


class Arguments:
    """Translates calls of a library's function into calls of ours, by the names of their arguments.

    The library may have optional arguments that ours lacks. A call that leaves them at their defaults is ours.
    """

    def __init__(self, theirs: Callable[..., Any], ours: Callable[..., Any], *, skip: int = 0) -> None:
        """`skip` counts leading arguments of `theirs` that callers do not pass, such as `self` or `ctx`."""
        parameters = list(inspect.signature(theirs).parameters.values())[skip:]
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        known = inspect.signature(ours).parameters
        for one, other in ((named, known), (known, named)):
            if needed := [name for name, each in one.items() if each.default is _EMPTY and name not in other]:
                raise Declined(f"{theirs.__qualname__} takes other arguments than it used to, such as `{needed[0]}`")
        self.known = tuple(known)
        self.positional = tuple(name for name, each in named.items() if each.kind is not each.KEYWORD_ONLY)
        self.defaults = {name: each.default for name, each in named.items() if each.default is not _EMPTY}

    def keywords(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Raises `Declined` if the call sets an argument that ours lacks."""
        if len(args) > len(self.positional):
            raise Declined("it passes further arguments by position")
        given = {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        for name, value in given.items():
            if name not in self.known and not _is_default(value, self.defaults.get(name, _EMPTY)):
                raise Declined("it sets `" + name + "`, an argument that moe_ops does not know")
        return {name: value for name, value in given.items() if name in self.known}
