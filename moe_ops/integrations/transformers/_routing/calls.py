"""Which rows and positions a call of a model stands for. Recording and replaying follow the same rules."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    batch: int
    size: int  # the new positions
    past: int | Tensor  # the cached ones, which a static cache counts on the device
    mask: Tensor | None
    position_ids: Tensor | None
    device: torch.device
    # Whether a later call may go on from this one's cache.
    is_open: bool
    # The cache or `None`. Compiled code cannot name it, and has `True` for any.
    cache: Any

    def real(self, past: int) -> Tensor:
        """`[batch, past + size]`: false at padding."""
        mask, end = self.mask, past + self.size
        if mask is not None and mask.ndim == 2 and mask.shape[1] >= end:
            return (mask[:, :end] != 0).to(self.device).expand(self.batch, end)
        real = torch.ones(self.batch, end, dtype=torch.bool, device=self.device)
        if mask is not None and mask.ndim == 4 and mask.shape[2] == self.size <= mask.shape[3]:
            # Only padding does not attend to itself. A sliding window drops the first keys.
            own = mask[:, 0].diagonal(min(past, mask.shape[3] - self.size), 1, 2)
            real[:, past:] = own > torch.finfo(own.dtype).min / 2 if own.is_floating_point() else own != 0
        return real

    def padding(self, past: int) -> Tensor:
        """`[batch or 1, size]`: true at those of the new positions that are padding."""
        mask, end = self.mask, past + self.size
        if mask is not None and mask.ndim == 2 and mask.shape[1] >= end:
            return (mask if mask.shape[1] == self.size else mask[:, past:end]).logical_not()
        return ~self.real(past)[:, past:]


class Run:
    """A batch of sequences: a call that starts without a cache, and those that go on from it."""

    def __init__(self, batch: int) -> None:
        self.batch, self.length, self.last_size = batch, 0, 0
        self.cache: Callable[[], Any] = lambda: None

    def may_own(self, call: Call) -> bool:
        cache = self.cache()
        return self.batch == call.batch and (cache is call.cache or cache is True or call.cache is True)

    def advance(self, call: Call, past: int) -> None:
        self.length, self.last_size = past + call.size, call.size
        if call.cache is not None and call.cache is not True:
            self.cache = weakref.ref(call.cache)
        elif call.cache is True and self.cache() is None:
            self.cache = lambda: True


class Generation:
    """A call of `generate` that is under way."""

    def __init__(self, depth: int) -> None:
        self.run: Any = None
        self.depth = depth  # 1, or more within a `generate` that this one calls, as for a draft


class Place(NamedTuple):
    run: Any  # `None` if the call starts one
    past: int


class Block:
    """What a `with` block knows of its thread's calls."""

    def __init__(self) -> None:
        self.runs: list[Any] = []
        self.generation: Generation | None = None

    def is_aside(self, call: Call) -> bool:
        """Whether `generate` makes the call for other sequences than it returns, as guidance does."""
        generation = self.generation
        return generation is not None and (
            generation.depth > 1 or not (generation.run is None or generation.run.may_own(call))
        )

    def locate(self, call: Call) -> Place | None:
        if self.is_aside(call):
            return None
        if self.generation is not None and (run := self.generation.run) is not None:
            # Only several positions at once can be drafts that are taken back, so no other step reads the device.
            is_next = isinstance(call.past, Tensor) and call.size == run.last_size == 1
            return Place(run, run.length if is_next else int(call.past))
        past = int(call.past)
        runs = [run for run in reversed(self.runs if past else ()) if run.may_own(call)]
        return Place(next((run for run in runs if run.length == past), runs[0] if runs else None), past)

    def enter(self, run: Run, call: Call, place: Place) -> None:
        """After a call has succeeded."""
        if place.run is None:
            self.runs.append(run)
        if self.generation is not None:
            self.generation.run = run
        run.advance(call, place.past)
