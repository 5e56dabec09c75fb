"""What a patched router is given, and what it reports, once its model's routing has been recorded or replayed.

Dynamo traces all that a router does here but `Repeats.recall`, and the layers of a model share what it compiles.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._runtime import invariance
from ..._runtime.compat import running_node
from .._declining import Declined
from ._reel import Reel

TAP, WATCH = "_moe_ops_tap", "_moe_ops_watch"


class Transient:
    """An attribute that is `None` in a copy or a pickle of its module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Routing:
    """What the routers of one call have in common, so that code which serves them all need not visit each."""

    def __init__(self, given: Tensor | None, is_recorded: bool) -> None:
        """`given` is `[L, T, k]`."""
        self.given, self.is_replayed, self.is_recorded = given, given is not None, is_recorded
        # How often the routers have run without the call's own turns, and then their choices if those are recorded.
        self.servings = 0
        self.chosen: Tensor | None = None
        self.put_off: Callable[[], None] | None = None

    def prepare(self) -> None:
        """Does what has been put off because CUDA graphs would not need it."""
        if self.put_off is not None:
            self.put_off()
            self.put_off = None

    def wind(self, reel: Reel) -> None:
        """Before a graph runs the call as a step on this reel."""
        reel.rewind(None if self.given is None else self.given.unsqueeze(0))

    def collect(self, reel: Reel) -> None:
        """After that step."""
        self.servings += 1
        self.chosen = None if reel.chosen is None else reel.chosen[0]
        reel.drain()


class Turn:
    """One router's part in one call of its model."""

    def __init__(self, given: Tensor | None, buffer: Tensor | None, reports: bool, routing: Any = None) -> None:
        """Compiled code reports in the `buffer`, if there is one: under checkpointing it may not set an attribute."""
        self.given, self.buffer, self.reports, self.routing = given, buffer, reports, routing
        self.chosen: Tensor | None = None
        self.eager_runs = 0

    def report(self, ids: Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.chosen, self.eager_runs = ids, self.eager_runs + 1
        elif self.buffer is None:
            self.chosen = ids
        else:
            self.buffer.data.copy_(ids)  # a checkpoint in the graph may check that its inputs are unchanged


FREE = Turn(None, None, False)


class Span:
    """A call's given ids, and the numbers of its autograd nodes. Those nodes keep it alive."""

    def __init__(self, turns: list[Turn], nodes: range) -> None:
        self.given = None if turns[0].given is None else [turn.given for turn in turns]
        self.nodes, self.thread = nodes, threading.current_thread()


class Repeats:
    """Finds a layer's call for checkpointing other than transformers' own, by the node that backward is running."""

    def __init__(self) -> None:
        self.spans: set[weakref.ref[Span]] = set()
        # Whether a call with gradients has been given ids; one without transformers' checkpointing; and a compiled one
        # of those, which leaves no span.
        self.has_given = self.has_unbound = self.may_lack_span = False

    @torch.compiler.disable
    def recall(self, name: str, layer: int) -> Turn:
        if (node := running_node()) is None:
            return FREE
        spans = [span for each in list(self.spans) if (span := each()) and node in span.nodes]
        # Each thread numbers its nodes by itself, so calls of several threads may fit.
        spans = [span for span in spans if span.thread is threading.current_thread()] or spans
        if all(span.given is None for span in spans) and (spans or not self.may_lack_span):
            return FREE
        if len(spans) != 1 or spans[0].given is None:
            raise RuntimeError(
                f"moe_ops cannot tell which call {name} is repeating; to replay routing across graph breaks or in "
                "several threads, checkpoint with the model's gradient_checkpointing_enable()"
            )
        return Turn(spans[0].given[layer], None, False)


class _Place:
    def __init__(self) -> None:
        self.turn: Turn | None = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.place = _Place()  # Dynamo can read a thread's attributes, but not set them


class Tap(Transient):
    """Shared by a router and PEFT's copies of it."""

    def __init__(self, name: str, layer: int, repeats: Repeats) -> None:
        self.name, self.layer, self.repeats, self.local = name, layer, repeats, _PerThread()

    def refuse(self) -> NoReturn:
        raise RuntimeError(
            "moe_ops cannot record or replay this call: " + self.name + " did not run once on moe_ops.top_k"
        )

    def turn(self) -> Turn:
        turn = self.local.place.turn
        if turn is None:
            # Asking breaks a graph, so compiled code asks only if it must.
            asks = self.repeats.has_unbound if torch.compiler.is_dynamo_compiling() else self.repeats.has_given
            return self.repeats.recall(self.name, self.layer) if asks else FREE
        return turn


def with_turns(taps: list[Tap], turns: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    places = [tap.local.place for tap in taps]
    before = [place.turn for place in places]
    try:
        for place, turn in zip(places, turns, strict=True):
            place.turn = turn
        return function(*args, **kwargs)
    finally:
        for place, turn in zip(places, before, strict=True):
            place.turn = turn


class KeepingTurns(functools.partial):  # type: ignore[type-arg]
    """A layer's checkpointing function, whose repeat has the turns of its own call. Dynamo sees a plain `partial`."""

    stock: Callable[..., Any]
    taps: list[Tap]

    @classmethod
    def around(cls, stock: Callable[..., Any], taps: list[Tap]) -> "KeepingTurns":
        ours = cls(stock)
        ours.stock, ours.taps = stock, taps
        return ours

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.stock,)

    @torch.compiler.disable
    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        turns = [tap.local.place.turn for tap in self.taps]
        if turns[0] is not None and turns[0].reports:
            function = invariance.held()(function)
        return self.stock(functools.partial(with_turns, self.taps, turns, function), *args, **kwargs)


def followed(decoder: Any) -> list[Tap]:
    """Its routers, if the call that is under way is recorded or replayed."""
    watch = decoder.__dict__.get(WATCH)
    if watch is None or not watch.local.blocks.is_open:
        return []
    if (turn := watch.taps[0].local.place.turn) is None:
        raise Declined("optimize has been called within a block that records or replays routing")
    return watch.taps if turn.reports else []


def routing_of(taps: list[Tap]) -> Routing:
    """For routers that are followed."""
    return taps[0].local.place.turn.routing  # type: ignore[union-attr]


def prepare_routers(decoder: Any) -> None:
    """For a call that the decoder's CUDA graphs do not serve after all."""
    watch = decoder.__dict__.get(WATCH)
    if watch is not None and (turn := watch.taps[0].local.place.turn) is not None and turn.routing is not None:
        turn.routing.prepare()


def given_to(taps: list[Tap]) -> Tensor | None:
    """`[len(taps), T, k]`, if the call is replayed."""
    given: list[Any] = [tap.turn().given for tap in taps]
    if not given or given[0] is None:
        return None
    return given[0].unsqueeze(0) if len(given) == 1 else torch.stack(given)


def choices_in(function: Callable[[], Any], taps: list[Tap], given: Any, is_recorded: bool) -> tuple[Any, list[Any]]:
    """Runs routers on other rows or other memory than the call's. The result, and their choices if those are recorded.

    `given` is `None`, or has each router's ids.
    """
    routing = Routing(None, is_recorded)
    turns = [Turn(None if given is None else given[layer], None, True, routing) for layer in range(len(taps))]
    result = with_turns(taps, turns, function)
    chosen = [turn.chosen if turn.eager_runs == 1 else tap.refuse() for tap, turn in zip(taps, turns, strict=True)]
    return result, chosen if is_recorded else []


def report(taps: list[Tap], chosen: list[Tensor]) -> None:
    """For routers that have run in a CUDA graph of `choices_in`."""
    for tap, ids in itertools.zip_longest(taps, chosen):
        tap.turn().report(ids)


def on_places(function: Callable[[], Any], taps: list[Tap], places: Tensor, count: int, total: int) -> Any:
    """Runs routers on these `places` among the call's `total` positions. Those after the first `count` are filler."""
    if not taps:
        return function()
    routing, given = routing_of(taps), None
    if routing.given is not None:
        given = routing.given.index_select(1, places).unbind()
        for tap, ids in zip(taps, given, strict=True):
            tap.turn().given = ids  # for `Repeats`
    result, chosen = choices_in(function, taps, given, routing.is_recorded)
    if chosen:
        spread = places.new_full((len(taps), total, chosen[0].shape[1]), -1)
        routing.chosen = spread.index_copy_(1, places[:count], torch.stack(chosen)[:, :count])
    routing.servings += 1
    return result
