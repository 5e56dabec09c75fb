"""Copies from the host to a card, on a stream of their own.

A copy's memory comes from that stream's part of PyTorch's allocator, which activations never split, and goes back when
its last tensor dies. So nothing that is in use is ever overwritten, provided that the stream waits for the work that
read the memory before.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import _kernels

# With so many slots for each expert, even routing leaves a seventh of the experts unread, and real routing more.
SLOTS_PER_EXPERT = 2


class Copy(NamedTuple):
    parts: list[Tensor]
    # The event of its arrival, if it is made on another stream than the current one.
    arrived: Any


def _bytes(stacks: Sequence[Tensor]) -> list[Tensor]:
    return [each.view(len(each), -1).view(torch.uint8) for each in stacks]


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor], ids: Tensor | None) -> None:
    if ids is not None:
        return _kernels.routing.fetch.fetch(_bytes(sources), _bytes(targets), ids, SLOTS_PER_EXPERT * len(sources[0]))
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)


class Link:
    """Copies in the order of the device's other work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def wait_for_readers(self) -> None:
        """Later copies start after all the work that has been launched on earlier ones."""

    def _event(self) -> Any:
        return None

    def copy(self, sources: Sequence[Tensor], ids: Tensor | None = None) -> Copy:
        """With `ids`, only the experts that they name are written. It does not wait for the device."""
        with self._on_stream():
            targets = [torch.empty_like(each, device=self.device) for each in sources]
            self.wait_for_readers()
            _fill(targets, sources, ids)
            return Copy(targets, self._event())

    def join(self) -> None:
        """The current stream is going to read copies."""

    def receive(self, copy: Copy) -> list[Tensor]:
        return copy.parts


class _StreamLink(Link):
    """Copies beside the card's other work."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.stream, self.readers = torch.cuda.Stream(device, priority=-1), set[torch.cuda.Stream]()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield

    def wait_for_readers(self) -> None:
        for reader in tuple(self.readers):
            self.stream.wait_stream(reader)

    def _event(self) -> Any:
        return self.stream.record_event()

    def join(self) -> None:
        self.readers.add(torch.cuda.current_stream(self.device))

    def receive(self, copy: Copy) -> list[Tensor]:
        torch.cuda.current_stream(self.device).wait_event(copy.arrived)
        return copy.parts


@functools.cache
def link_to(device: torch.device) -> Link:
    return _StreamLink(device) if device.type == "cuda" else Link(device)
