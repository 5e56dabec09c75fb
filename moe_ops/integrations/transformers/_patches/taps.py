"""What a patched router is given, and what it reports, once its model's routing has been recorded or replayed.

Dynamo traces all that a router does here but `Repeats.recall`, and the layers of a model share what it compiles.
"""

import threading
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...._runtime.compat import running_node
from ..._declining import Declined

TAP, WATCH = "_moe_ops_tap", "_moe_ops_watch"


def check_unfollowed(decoder: Any) -> None:
    """Recording and replaying take a router's rows for the batch's positions, and need its code to run in each call."""
    if (watch := vars(decoder).get(WATCH)) is not None and watch.local.blocks.is_open:
        raise Declined("its routing is being recorded or replayed")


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

    def __init__(self, given: Tensor | None, nodes: range) -> None:
        self.given, self.nodes, self.thread = given, nodes, threading.current_thread()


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
