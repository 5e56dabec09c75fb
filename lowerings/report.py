"""Says what the passes and the lowerings do: to the `moe_ops` logger, and to `explain` while it listens."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

_log = logging.getLogger("moe_ops")


class Events(NamedTuple):
    rewrites: list[str]
    declined: list[str]
    choices: list[str]


_listeners: list[Events] = []


def rewrote(what: str) -> None:
    _log.info("rewrote %s", what)
    for events in _listeners:
        events.rewrites.append(what)


def declined(what: str, reason: str) -> None:
    _log.info("left alone %s: %s", what, reason)
    for events in _listeners:
        events.declined.append(f"{what}: {reason}")


def chose(text: str) -> None:
    """`text` names a kernel, its tiles and the reason for them. Every layer repeats it, so `explain` lists it once."""
    _log.debug("chose %s", text)
    for events in _listeners:
        if text not in events.choices:
            events.choices.append(text)


@contextlib.contextmanager
def listening() -> Iterator[Events]:
    _listeners.append(Events(rewrites=[], declined=[], choices=[]))
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()
