"""Says what the passes do: to the `moe_ops` logger, and to `explain` while it listens."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

_log = logging.getLogger("moe_ops")


class Events(NamedTuple):
    rewrites: list[str]
    declined: list[str]


_listeners: list[Events] = []


def rewrote(what: str) -> None:
    _log.info("rewrote %s", what)
    for events in _listeners:
        events.rewrites.append(what)


def declined(what: str, reason: str) -> None:
    _log.info("left alone %s: %s", what, reason)
    for events in _listeners:
        events.declined.append(f"{what}: {reason}")


@contextlib.contextmanager
def listening() -> Iterator[Events]:
    _listeners.append(Events([], []))
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()
