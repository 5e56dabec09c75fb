"""Reads a state dict ahead of transformers' loader, so that the disk, the decoding and the copies to a GPU overlap.

The loader's own threads would start on every tensor at once, and could leave them all waiting in host memory.
"""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from .files import Stored


class _Window:
    """The tensors that are being read. Together they are no larger than the largest of all."""

    def __init__(self, pool: ThreadPoolExecutor, tensors: list[Stored]) -> None:
        self.pool, self.tensors, self.end = pool, tensors, 0
        self.sizes = [math.prod(each.shape) * each.dtype.itemsize for each in tensors]
        self.room = max(self.sizes, default=0)
        self.started: dict[int, Future[Tensor]] = {}

    def take(self, place: int) -> Tensor:
        """A conversion may ask out of order. What it skips stays here until its turn."""
        future = self.started.pop(place, None)
        self.room += 0 if future is None else self.sizes[place]
        self.end = max(self.end, place + 1)
        while self.end < len(self.sizes) and self.sizes[self.end] <= self.room:
            self.started[self.end] = self.pool.submit(self.tensors[self.end].read)
            self.room, self.end = self.room - self.sizes[self.end], self.end + 1
        return self.tensors[place].read() if future is None else future.result()


@dataclass
class _Awaited:
    window: _Window
    place: int

    def __getitem__(self, index: Any) -> Any:
        """The loader reads a tensor as `value[...]`."""
        return self.window.take(self.place)[index]


@contextlib.contextmanager
def read_ahead(state: dict[str, Stored], unwanted: set[str]) -> Iterator[dict[str, Any]]:
    names = sorted(state.keys() - unwanted, key=dot_natural_key)  # the loader's order
    pool = ThreadPoolExecutor(2)
    try:
        window = _Window(pool, [state[name] for name in names])
        yield state | {name: _Awaited(window, place) for place, name in enumerate(names)}
    finally:
        pool.shutdown(cancel_futures=True)
