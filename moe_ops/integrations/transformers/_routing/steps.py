"""The steady steps of `generate`. Decoding waits for the host, so they skip all that the first of them has settled."""

from collections.abc import Callable
from typing import Any

from .._taps import Tap, Turn
from .calls import Call


class Steps:
    """It holds until the thread makes another kind of call, or a block or a `generate` begins or ends."""

    def __init__(self, call: Call, cache_name: str, taps: list[Tap], recorded: list[Any], replayed: Any) -> None:
        """`recorded` and `replayed` are the blocks' runs."""
        self.cache, self.cache_name, self.shape = call.cache, cache_name, (call.batch, 1)
        self.recorded, self.replayed = recorded, replayed
        self.routers = [(tap, tap.local.place, Turn(None, None, True)) for tap in taps]

    def serves(self, kwargs: dict[str, Any]) -> bool:
        tokens = kwargs.get("input_ids")
        return kwargs.get(self.cache_name) is self.cache and tokens is not None and tokens.shape == self.shape

    def take(self, stock: Callable[..., Any], decoder: Any, kwargs: dict[str, Any]) -> Any:
        if (replayed := self.replayed) is not None:
            for (_, _, turn), given in zip(self.routers, replayed.step(replayed.length), strict=True):
                turn.given = given
        for _, place, turn in self.routers:
            place.turn, turn.eager_runs = turn, 0
        try:
            output = stock(decoder, **kwargs)
        finally:
            for _, place, _ in self.routers:
                place.turn = None
        chosen = [turn.chosen if turn.eager_runs == 1 else tap.refuse() for tap, _, turn in self.routers]
        for run in self.recorded:
            run.add_step(chosen)
            run.length += 1
        if replayed is not None:
            replayed.length += 1
        return output
