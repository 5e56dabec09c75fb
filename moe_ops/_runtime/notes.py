"""Carries the choices of kernel that eager plans made to `explain`, while it listens."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

listeners: list[Callable[[str], None]] = []


def tell(choices: Iterable[str]) -> None:
    for choice in choices:
        for listener in listeners:
            listener(choice)


@contextlib.contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
