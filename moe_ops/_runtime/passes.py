"""Tells the ops which pass of a checkpoint they are in, where that is one that builds no graph in its first."""

import contextlib
import contextvars
from collections.abc import Iterator

# It has no gradients, but takes the kernels that a call with gradients would, so that checkpointing changes no bit.
FIRST = "first"
# No gradient depends on the values that its experts return, so they need not be written.
REPEAT = "repeat"
_current = contextvars.ContextVar("moe_ops_pass", default="")
current = _current.get


@contextlib.contextmanager
def running(name: str) -> Iterator[None]:
    token = _current.set(name)
    try:
        yield
    finally:
        _current.reset(token)
