"""Keeps a stretch of calls clear of a cost in CPython's stack of frames.

From 3.11 on, that stack grows in chunks of 16 KiB. A call that starts a new chunk maps it, and its return unmaps it.
Below a trainer and a model's wrappers, the first chunk ends among a layer's most frequent calls, and hundreds of them
would each pay for two system calls and a page fault.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def with_room(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Calls the function. This frame claims a little over 32 KiB, so its chunk has nearly as much again to spare."""
    return function(*args, **kwargs)


with_room.__code__ = with_room.__code__.replace(co_stacksize=4096)
