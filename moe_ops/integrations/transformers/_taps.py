"""What a patched router is given, and what it reports, once its model's routing has been recorded or replayed.

Dynamo traces all that a router does here but `Repeats.recall`, and the layers of a model share what it compiles.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._runtime.compat import running_node
from .._declining import Declined

TAP, WATCH = "_moe_ops_tap", "_moe_ops_watch"


class Transient:
    """An attribute that is `None` in a copy or a pickle of its module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Turn:
    """One router's part in one call of its model."""

    def __init__(self, given: Tensor | None, buffer: Tensor | None, reports: bool) -> None:
        """Compiled code reports in the `buffer`, if there is one: under checkpointing it may not set an attribute."""
        self.given, self.buffer, self.reports = given, buffer, reports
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


def followed(decoder: Any) -> list[Tap]:
    """Its routers, if the call that is under way is recorded or replayed."""
    watch = vars(decoder).get(WATCH)
    if watch is None or not watch.local.blocks.is_open:
        return []
    if (turn := watch.taps[0].local.place.turn) is None:
        raise Declined("optimize has been called within a block that records or replays routing")
    return watch.taps if turn.reports else []


def given_to(taps: list[Tap], out: Tensor | None = None) -> Tensor | None:
    """`[L, T, k]`, if the call is replayed."""
    given: list[Any] = [tap.turn().given for tap in taps]
    return torch.stack(given, out=out) if given and given[0] is not None else None


def choices_in(function: Callable[[], Any], taps: list[Tap], given: Tensor | None) -> tuple[Any, list[Any]]:
    """Runs routers on other rows or other memory than the call's. The result, and what each has chosen."""
    turns = [Turn(None if given is None else given[layer], None, True) for layer in range(len(taps))]
    result = with_turns(taps, turns, function)
    return result, [
        turn.chosen if turn.eager_runs == 1 else tap.refuse() for tap, turn in zip(taps, turns, strict=True)
    ]


def report(taps: list[Tap], chosen: Iterable[Tensor]) -> None:
    """For routers that have run in `choices_in`, or in a CUDA graph of it."""
    for tap, ids in zip(taps, chosen, strict=True):
        tap.turn().report(ids)


def on_places(function: Callable[[], Any], taps: list[Tap], places: Tensor, count: int, total: int) -> Any:
    """Runs routers on these `places` among the call's `total` positions. Those after the first `count` are filler."""
    if not taps:
        return function()
    if (given := given_to(taps)) is not None:
        given = given.index_select(1, places)
        for tap, ids in zip(taps, given.unbind(), strict=True):
            tap.turn().given = ids  # for `Repeats`
    result, chosen = choices_in(function, taps, given)
    spread = places.new_full((len(taps), total, chosen[0].shape[1]), -1)
    report(taps, spread.index_copy_(1, places[:count], torch.stack(chosen)[:, :count]).unbind())
    return result
