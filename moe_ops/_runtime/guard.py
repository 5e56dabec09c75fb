"""The guard at the door to the compilers' private interfaces: Inductor's, and Triton's launcher.

If a part of one has moved in a later release, the user gets a warning and moe_ops goes without it. Any other error,
such as one of our own, passes through.
"""

import functools
import re
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_PRIVATE = re.compile(r"torch\.(\w+\.)*(_|experimental)|triton\b")
# How Python, a function written in C, or `inspect` says that arguments do not fit a signature.
_MISMATCH = re.compile(r"(?:(\w*)[\w.<>]*\(\) |function )?(?:takes|missing|got|too many) .*argument")
_warned: set[str] = set()


def _is_ours(name: str | None) -> bool:
    """Whether a function or a class of this package has that name."""
    ours = ("moe_ops", "lowerings")
    found = (vars(module).get(name or "") for key, module in list(sys.modules.items()) if key.startswith(ours))
    return any((getattr(each, "__module__", None) or "").startswith(ours) for each in found)


def has_moved(error: Exception) -> bool:
    """Whether an error says that a private name of PyTorch or Triton is gone, or takes other arguments."""
    if isinstance(error, ImportError):
        return (error.name or "").startswith(("torch.", "triton"))
    if isinstance(error, AttributeError):
        owner = error.obj if isinstance(error.obj, type) else type(error.obj)
        module = error.obj.__name__ if isinstance(error.obj, types.ModuleType) else owner.__module__
        return bool(_PRIVATE.match(f"{module}.{error.name}"))
    mismatch = _MISMATCH.match(str(error)) if isinstance(error, TypeError) else None
    return mismatch is not None and not _is_ours(mismatch[1])


def guarded(
    part: str, fallback: Callable[..., Any]
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Marks the function through which `part` reaches a private interface. If that has moved, `fallback` answers."""

    def guard(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            try:
                return function(*arguments, **keywords)
            except Exception as error:
                if not has_moved(error):
                    raise
                if part not in _warned:
                    _warned.add(part)
                    warnings.warn(
                        f"moe_ops cannot attach {part} to this release of PyTorch or Triton ({error!r}). "
                        "It goes without: the results are the same, but may come more slowly.",
                        stacklevel=2,
                    )
            return fallback(*arguments, **keywords)

        return call

    return guard
