"""The steady steps of `generate`. Decoding waits for the host, so they skip all that an earlier call has settled."""

from collections.abc import Callable
from typing import Any

from .._patches.graphs import STEPS_KEYWORD
from .._reel import Reel
from .._taps import Routing, Tap, Turn
from .calls import Call


class Steps(Routing):
    """It holds until the thread makes another kind of call, or a block or a `generate` begins or ends."""

    def __init__(
        self, call: Call, cache_name: str, taps: list[Tap], recorded: list[Any], replayed: Any, has_graphs: bool
    ) -> None:
        """`recorded` and `replayed` are the blocks' runs."""
        super().__init__(None, bool(recorded))
        self.is_replayed, self.has_graphs = replayed is not None, has_graphs
        self.cache: Any = call.cache
        self.cache_name, self.shape = cache_name, (call.batch, 1)
        self.recorded, self.replayed = recorded, replayed
        self.taps, self.places = taps, [tap.local.place for tap in taps]
        self.reel: Reel | None = None
        self.follows_step = call.size == 1
        self.turns = [Turn(None, None, True) for _ in taps]

    def serves(self, kwargs: dict[str, Any]) -> bool:
        tokens, is_own = kwargs.get("input_ids"), kwargs.get(self.cache_name) is self.cache
        if not is_own or tokens is None or tokens.shape != self.shape:
            return False
        if not self.follows_step and STEPS_KEYWORD in kwargs:
            # That keyword shows that no layer is compiled. Since a longer call, the cache may have been cropped.
            past, run = self.cache.get_seq_length(), self.replayed or self.recorded[0]
            self.follows_step = type(past) is int and past == run.length
        return self.follows_step

    def prepare(self) -> None:
        if self.reel is not None:
            self.reel.drain()
        if (replayed := self.replayed) is not None:
            for turn, given in zip(self.turns, replayed.step(replayed.length), strict=True):
                turn.given = given
        for place, turn in zip(self.places, self.turns, strict=True):
            place.turn, turn.eager_runs = turn, 0

    def wind(self, reel: Reel) -> None:
        if reel is not self.reel or not reel.left:
            self.reel = reel
            reel.rewind(None if self.replayed is None else self.replayed.ahead())
            for run in self.recorded:
                run.follow(reel)

    def collect(self, reel: Reel) -> None:
        self.servings += 1

    def take(self, stock: Callable[..., Any], decoder: Any, kwargs: dict[str, Any]) -> Any:
        first, self.servings = self.turns[0], 0
        self.places[0].turn, first.routing, first.eager_runs = first, self, 0
        try:
            if not self.has_graphs:
                self.prepare()
            output = stock(decoder, **kwargs)
        finally:
            first.routing = None  # a cycle would keep the cache alive
            for place in self.places:
                place.turn = None
        if self.servings + first.eager_runs > 1:
            self.taps[0].refuse()
        if not self.servings:
            pairs = zip(self.taps, self.turns, strict=True)
            chosen = [turn.chosen if turn.eager_runs == 1 else tap.refuse() for tap, turn in pairs]
            for run in self.recorded:
                run.add_step(chosen)
        for run in self.recorded:
            run.length += 1
        if self.replayed is not None:
            self.replayed.length += 1
        return output
