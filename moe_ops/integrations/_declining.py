"""How a module or a call is left to its library's own code, and how the user learns why."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

_EMPTY = inspect.Parameter.empty
_warned: set[tuple[str, str]] = set()


class Declined(Exception):
    """Why a module or a call stays with its library's own code."""


@torch.compiler.assume_constant_result
def warn_once(message: str, about: str = "") -> None:
    """Once for each message and subject. Compiled code warns while it is traced."""
    _warn_once(message, about)


@torch.compiler.disable
def _warn_once(message: str, about: str) -> None:
    if (message, about) not in _warned:
        warnings.warn(message, stacklevel=2)
        _warned.add((message, about))


@torch.compiler.assume_constant_result
def name_of(kind: type) -> str:
    """A class's full name, as a constant of traced code. Some releases of Dynamo cannot read it themselves."""
    return f"{kind.__module__}.{kind.__name__}"


def _is_default(value: Any, default: Any) -> bool:
    is_plain = type(value) is type(default) and isinstance(value, (bool, int, float, str, tuple))
    return value is default or (is_plain and value == default)


def set_among(names: Iterable[str], given: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """Those of the named arguments that a call gives, other than at a default."""
    return [name for name in names if name in given and not _is_default(given[name], defaults.get(name, _EMPTY))]


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not _EMPTY}


class Arguments:
    """Picks the arguments that we know out of the calls of a library's function.

    The library may add optional ones. A call that leaves those at their defaults is still ours.
    """

    def __init__(
        self, theirs: Callable[..., Any], known: Sequence[str], *, skip: int = 0, optional: Sequence[str] = ()
    ) -> None:
        """`skip` counts leading parameters such as `self`. One that is `optional` is `None` if `theirs` lacks it."""
        parameters = list(inspect.signature(theirs).parameters.values())[skip:]
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        self.known, self.defaults = tuple(known), dict.fromkeys(set(optional) - set(named)) | defaults_of(theirs)
        self.positional = tuple(name for name, each in named.items() if each.kind is not each.KEYWORD_ONLY)
        if odd := [
            name for name in (*named, *known) if (name in named) != (name in known) and name not in self.defaults
        ]:
            raise Declined(f"{theirs.__qualname__} takes other arguments than expected, such as `{odd[0]}`")
        # A call with this many arguments, all by position, needs no rearranging.
        self.usual = len(known) if self.positional[: len(known)] == self.known else -1

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The known arguments, in their order. Raises `Declined` if the call sets another, or lacks one."""
        given = {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        if unknown := set_among([name for name in given if name not in self.known], given, self.defaults):
            raise Declined("it sets `" + unknown[0] + "`, an argument that moe_ops does not know")
        if len(args) > len(self.positional) or not all([name in given for name in self.known]):
            raise Declined("it has other arguments than moe_ops knows")
        return [given[name] for name in self.known]
