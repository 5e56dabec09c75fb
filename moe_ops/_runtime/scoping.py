"""Compiles the formats' device functions, whose own modules cannot import Triton."""

import functools
import types
from collections.abc import Callable
from typing import Any

import triton


@functools.cache
def device_function(function: Callable[..., Any] | None, scope: types.ModuleType) -> Any:
    """A format's method, compiled with the names of a module in scope."""
    if function is None:
        return None
    names = {**vars(scope), "__name__": function.__module__, "__scope__": scope.__name__}
    scoped = types.FunctionType(function.__code__, names)
    scoped.__qualname__, scoped.__annotations__ = function.__qualname__, function.__annotations__
    return triton.jit(scoped)


def scope_of(compiled: Any) -> str | None:
    """The name of the module that `device_function` was given, if that made it."""
    return compiled.fn.__globals__.get("__scope__")


def constants_key(constants: tuple[Any, ...]) -> str:
    """Triton's cache would know the device functions among them by their names alone."""
    return repr([getattr(part, "cache_key", part) for part in constants])
