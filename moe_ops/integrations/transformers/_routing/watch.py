"""Hands each call of a model's decoder its routing, and collects its choices.

The first block on a model sets this up, and it stays until `unoptimize`, as backward may repeat a layer at any time.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache

from ...._runtime.compat import next_node, running_node, version_of
from ..._patching import is_patched, patch_forward, runs_alone, unpatch_forwards
from .._compat import CACHE_NAMES, CHECKPOINT
from .._patches import graphs
from .._taps import FREE, TAP, WATCH, KeepingTurns, Repeats, Routing, Span, Tap, Transient, Turn, with_turns
from .calls import Call
from .record import Recorder
from .replay import Layout, Replayer
from .routers import find_routers, layout_of, patched_copies
from .steps import Steps

_Block = TypeVar("_Block")
_KIND = "routing"
_LOCK = threading.RLock()
# For the ops, which can only be given a number.
_WATCHES: "weakref.WeakValueDictionary[int, Watch]" = weakref.WeakValueDictionary()


class Blocks:
    """A thread's open blocks on a model. Compiled code reads the two flags, and not the lists."""

    def __init__(self) -> None:
        self.recorders: list[Recorder] = []
        self.replayers: list[Replayer] = []
        self.is_open = self.replays = False
        self.receipt: Tensor | None = None
        self.steps: Steps | None = None

    def update(self) -> None:
        self.is_open, self.replays = bool(self.recorders or self.replayers), bool(self.replayers)
        self.steps = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.blocks = Blocks()


class Watch(Transient):
    layout: Layout

    def __init__(self, decoder: Any, names: list[str]) -> None:
        self.decoder, self.names, self.key, self.local = decoder, names, id(self), _PerThread()
        self.repeats = Repeats()
        self.taps = [Tap(name, layer, self.repeats) for layer, name in enumerate(names)]
        self.parameters = tuple(inspect.signature(type(decoder).forward).parameters)[1:]
        self.checkpointed: list[tuple[Any, list[Tap]]] = []
        self.unwatched_calls = 0
        _WATCHES[self.key] = self

    def attach(self, who: str, make: Callable[[Layout], _Block]) -> _Block:
        """For each block, as wrappers and patches may have come or gone since the last. It may refuse to be made."""
        found = []
        outer: dict[Any, list[Tap]] = {}
        for tap in self.taps:
            module = self.decoder
            for part in tap.name.split("."):
                while part not in module._modules:  # a wrapper has taken its place
                    module = next(iter(module._modules.values()))
                module = module._modules[part]
                if hasattr(type(module), "gradient_checkpointing"):
                    outer.setdefault(module, []).append(tap)
            found.append(patched_copies(who, tap.name, module))
        block = make(layout := layout_of(who, self.decoder, self.names, [copies[0] for copies in found]))
        self.layout, self.checkpointed = layout, list(outer.items())
        for tap, copies in zip(self.taps, found, strict=True):
            for router in copies:
                vars(router)[TAP] = tap
        vars(self.decoder)[WATCH] = self
        # The decoder's other patches may rearrange its tokens, so they come after this one.
        if not runs_alone(self.decoder, _KIND):
            patch_forward(self.decoder, _KIND, _routed, outermost=True)
        self.follow_checkpoints()
        return block

    def follow_checkpoints(self) -> None:
        for module, taps in self.checkpointed:
            if (function := vars(module).get(CHECKPOINT)) is not None and not isinstance(function, KeepingTurns):
                vars(module)[CHECKPOINT] = KeepingTurns.around(function, taps)


def watch_of(who: str, model: Any, make: Callable[[Layout], _Block]) -> tuple[Watch, _Block]:
    with _LOCK:
        watch = vars(model).get(WATCH)
        if watch is None or vars(watch.decoder).get(WATCH) is not watch:
            decoder, names = find_routers(who, model)
            watch = vars(decoder).get(WATCH) or Watch(decoder, names)
        block = watch.attach(who, make)
        vars(model)[WATCH] = watch
        return watch, block


def unwatch(model: nn.Module) -> None:
    unpatch_forwards(model, _KIND)
    for attributes in map(vars, model.modules()):
        attributes.pop(WATCH, None)
        attributes.pop(TAP, None)
        if isinstance(function := attributes.get(CHECKPOINT), KeepingTurns):
            attributes[CHECKPOINT] = function.stock


def _cache_in(values: Any) -> Any:
    for name in CACHE_NAMES:
        if isinstance(values.get(name), Cache):
            return values[name]
    return None


def _call_of(watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Tensor]:
    """And the tokens or their embeddings."""
    named = {**dict(zip(watch.parameters, args, strict=False)), **kwargs}
    tokens = named.get("inputs_embeds") if named.get("input_ids") is None else named["input_ids"]
    if tokens is None or tokens.ndim < 2:
        raise ValueError("moe_ops needs input_ids or inputs_embeds [batch, positions, ...] to record or replay routing")
    cache, mask, keeps = _cache_in(named), named.get("attention_mask"), named.get("use_cache")
    past = 0 if cache is None else cache.get_seq_length()
    if isinstance(mask, dict):
        mask = mask.get("full_attention", next(iter(mask.values())))
    if keeps is None:
        keeps = bool(getattr(watch.decoder.config, "use_cache", False)) and not torch.is_grad_enabled()
    return Call(
        tokens.shape[0], tokens.shape[1], past.clone() if isinstance(past, Tensor) else past,
        mask if isinstance(mask, Tensor) else None, named.get("position_ids"), tokens.device,
        cache is not None or bool(keeps), cache,
    ), tokens  # fmt: skip


def _finish(blocks: Blocks, call: Call, chosen: Tensor | list[Tensor]) -> None:
    blocks.steps = None
    if blocks.replays:
        blocks.replayers[-1].commit(call)
    for recorder in blocks.recorders:
        recorder.add(call, chosen)


# Compiled calls keep their books in these two ops, at either end of the graph, where no guard sees what has been
# recorded. A CUDA graph must leave them out.
_CALL = "Tensor tokens, SymInt key, SymInt past, Tensor? counted, Tensor? mask, Tensor? position_ids, bool is_open"
_op = functools.partial(torch.library.custom_op, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])


def _described(tokens: Tensor, key: int, past: int, counted: Any, mask: Any, positions: Any, is_open: bool) -> Any:
    batch, size = tokens.shape[:2]
    call = Call(batch, size, past if counted is None else counted, mask, positions, tokens.device, is_open, None)
    return _WATCHES[key].local.blocks, call._replace(cache=is_open or None)


@_op("moe_routing::given", schema=f"(SymInt layers, SymInt k, {_CALL}) -> Tensor")
def _given_op(layers: int, k: int, *arguments: Any) -> Tensor:
    blocks, call = _described(*arguments)
    given = blocks.replayers[-1].given(call)
    return _given_shape(layers, k, *arguments).fill_(-1) if given is None else given.clone()


@_given_op.register_fake
def _given_shape(layers: int, k: int, tokens: Tensor, *others: Any) -> Tensor:
    return tokens.new_empty(layers, tokens.shape[0] * tokens.shape[1], k, dtype=torch.int64)


@_op("moe_routing::finish", schema=f"(Tensor chosen, {_CALL}) -> Tensor")
def _finish_op(chosen: Tensor, *arguments: Any) -> Tensor:
    blocks, call = _described(*arguments)
    _finish(blocks, call, chosen)
    return chosen.new_empty(0)


_finish_op.register_fake(lambda chosen, *arguments: chosen.new_empty(0))


def _turns(watch: Watch, call: Call, given: Tensor | None, is_traced: bool) -> list[Turn]:
    if given is not None and torch.is_grad_enabled():
        watch.repeats.has_given = True
        if not any([module.gradient_checkpointing and module.training for module, _ in watch.checkpointed]):
            watch.repeats.has_unbound = True
            if is_traced:
                watch.repeats.may_lack_span = True
    routing = Routing(given, is_traced or bool(watch.local.blocks.recorders))
    turns = [
        Turn(each, None, True, routing) for each in ([None] * len(watch.taps) if given is None else given.unbind())
    ]
    if torch.is_grad_enabled() or (is_traced and watch.decoder.training):
        shape = call.batch * call.size, watch.layout.k
        if not is_traced and is_patched(watch.decoder, graphs.KIND):
            routing.put_off = functools.partial(_add_buffers, turns, shape, call.device)
        else:
            _add_buffers(turns, shape, call.device)
    return turns


def _add_buffers(turns: list[Turn], shape: tuple[int, int], device: torch.device) -> None:
    for turn in turns:
        turn.buffer = torch.full(shape, -1, dtype=torch.int64, device=device)


def _chosen(watch: Watch, turns: list[Turn], device: torch.device, is_traced: bool) -> Any:
    """`[L, T, k]` or a list by layers. It may be `None` if nothing records."""
    if (routing := turns[0].routing).servings:
        if routing.servings + turns[0].eager_runs > 1:
            watch.taps[0].refuse()
        return routing.chosen
    chosen = []
    for tap, turn in zip(watch.taps, turns, strict=True):
        ids: Any = turn.buffer if turn.chosen is None else turn.chosen
        # The version spares a wait for the device, where the compiler's backend has moved it.
        may_be_unwritten = turn.chosen is None and ids is not None and not is_traced and not version_of(ids)
        if ids is None or turn.eager_runs > 1 or (may_be_unwritten and (ids < 0).any()):
            tap.refuse()
        chosen.append(ids if ids.device == device else ids.to(device))
    return chosen


def _traced(watch: Watch, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    blocks, decoder = watch.local.blocks, watch.decoder
    if not blocks.is_open:
        return with_turns(watch.taps, [FREE] * len(watch.taps), stock, decoder, *args, **kwargs)
    call, tokens = _call_of(watch, args, kwargs)
    past = (0, call.past) if isinstance(call.past, Tensor) else (call.past, None)
    mask = None if call.mask is None else call.mask.detach()
    arguments = (tokens.detach(), watch.key, *past, mask, call.position_ids, call.is_open)
    given = _given_op(watch.layout.layers, watch.layout.k, *arguments) if blocks.replays else None
    turns = _turns(watch, call, given, True)
    output = with_turns(watch.taps, turns, stock, decoder, *args, **kwargs)
    chosen = _chosen(watch, turns, call.device, True)
    # Keeping its result keeps the op in the graph.
    blocks.receipt = _finish_op(chosen if isinstance(chosen, Tensor) else torch.stack(chosen), *arguments)
    return output


def _steps_after(watch: Watch, call: Call, kwargs: dict[str, Any]) -> Steps | None:
    blocks, runs = watch.local.blocks, []
    for block in (*blocks.recorders, *blocks.replayers[-1:]):
        if block.generation is None or block.is_aside(call):
            return None
        runs.append(block.generation.run)
    if not (has_graphs := is_patched(watch.decoder, graphs.KIND)) and call.size != 1:
        return None
    name, replayed = CACHE_NAMES[CACHE_NAMES[1] in kwargs], runs.pop() if blocks.replays else None
    return Steps(call, name, watch.taps, runs, replayed, has_graphs)


@torch.compiler.disable
def _before(watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    blocks, is_repeat = watch.local.blocks, running_node() is not None
    if is_repeat and watch.repeats.has_given:
        raise RuntimeError("moe_ops cannot replay routing in a checkpoint of the whole model; checkpoint its layers")
    if torch.is_grad_enabled():
        watch.follow_checkpoints()
    if is_repeat or not blocks.is_open:
        watch.unwatched_calls += not is_repeat
        return None, [FREE] * len(watch.taps), next_node()
    call, _ = _call_of(watch, args, kwargs)
    if all(block.is_aside(call) for block in (*blocks.recorders, *blocks.replayers[-1:])):
        return None, [FREE] * len(watch.taps), next_node()
    given = blocks.replayers[-1].given(call) if blocks.replays else None
    return call, _turns(watch, call, given, False), next_node()


@torch.compiler.disable
def _after(
    watch: Watch,
    output: Any,
    kwargs: dict[str, Any],
    call: Call | None,
    turns: list[Turn],
    first: int,
) -> None:
    results = output.values() if isinstance(output, dict) else output
    if torch.is_grad_enabled():
        span = Span(turns, range(first, next_node()))
        watch.repeats.spans.add(weakref.ref(span, watch.repeats.spans.discard))
        for result in results:
            for each in result if isinstance(result, tuple) else (result,):
                if (node := getattr(each, "grad_fn", None)) is not None:
                    node.metadata[WATCH] = span
    if call is not None:
        blocks, routing = watch.local.blocks, turns[0].routing
        chosen, routing.put_off = _chosen(watch, turns, call.device, False), None
        if call.cache is None:
            call = call._replace(cache=next((each for each in results if isinstance(each, Cache)), None))
        # A CUDA graph writes over its results in its next run.
        is_eager = routing.servings or all([turn.eager_runs for turn in turns])
        _finish(blocks, call, chosen if is_eager or not blocks.recorders else torch.stack(chosen))
        if is_eager and call.cache is not None and not torch.is_grad_enabled():
            blocks.steps = _steps_after(watch, call, kwargs)


def _routed(stock: Callable[..., Any], decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watch = decoder.__dict__.get(WATCH)
    if watch is None or watch.decoder is not decoder:  # a copy, or a replica
        return stock(decoder, *args, **kwargs)
    if watch.taps[0].local.place.turn is not None:  # this patch lies around the others, and within them too
        return stock(decoder, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return _traced(watch, stock, args, kwargs)
    if (steps := watch.local.blocks.steps) is not None and not args and steps.serves(kwargs):
        return steps.take(stock, decoder, kwargs)
    state = _before(watch, args, kwargs)
    output = with_turns(watch.taps, state[1], stock, decoder, *args, **kwargs)
    _after(watch, output, kwargs, *state)
    return output
