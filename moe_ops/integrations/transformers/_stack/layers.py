"""Each layer of a decoder as two CUDA graphs: forward, and forward again with backward.

A replay copies its inputs into buffers that all layers share, and its results out of them. Between the two passes a
layer keeps only its input, as under checkpointing. So calls may interleave in any way, and autograd sees an ordinary
node for each layer, with the layer's own parameters.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...._runtime import invariance
from ...._runtime.frames import with_room
from ..._declining import Declined
from ..._modules import shallow_copy, with_stand_ins
from .._attention import SEQUENCES, Sequences
from .._compat import checkpoints_plainly, collected_router_logits, collecting_router_logits, install_capturing_hooks
from .._experts import FP8_OF, NAME
from .._taps import Tap, choices_in, followed, given_to, report, routing_of
from . import capture
from .checks import asks_for_hidden_states, check_parts, option, parts_of, tokens_of, trained_in
from .packing import Layout, run_packed
from .randomness import generator_of, rewinding

# Beyond so many tokens the host keeps up with the device, so that longer rows and a second forward pass only cost.
_MOST_TOKENS, _MOST_WITHOUT_CHECKPOINTING = 16384, 4096
# The different settings of one layer that get graphs. One that changes in every step would only ever be captured.
_MOST_STATES = 16
_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device}
_OF_TORCH = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}
# The ends of a config's settings that no layer reads, and that trainers and saves change.
_UNREAD = ("dtype", "architectures", "use_cache", "_token_id", "_version")
_log = logging.getLogger("moe_ops")


def size_for(tokens: int) -> int:
    """Four sizes to each doubling, and at least 256 apart."""
    step = max(256, 1 << max((tokens - 1).bit_length() - 3, 0))
    return tokens + -tokens % step


def _frozen(value: Any) -> Any:
    """What a graph holds of a value. Tensors are read anew in each replay, from where they were."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride(), value.requires_grad
    if isinstance(value, dict):
        return (*value, *map(_frozen, value.values()))
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | set) else type(value)


def _state_of(layer: nn.Module) -> tuple[Any, ...]:
    """All that may change which kernels it launches on which memory."""
    state: list[Any] = [FP8_OF.get(NAME)]
    for part in parts_of(layer):
        values = [each for name, each in part.__dict__.items() if name not in _OF_TORCH]
        state += [each if type(each) in _PLAIN else _frozen(each) for each in values]
        state.append(type(part).forward)
    return tuple(state)


def _are_recorded(taps: list[Tap]) -> bool:
    return bool(taps) and routing_of(taps).is_recorded


def _checkpointed(run: Callable[[], list[Tensor]], hidden: Tensor) -> list[Tensor]:
    """Its results, whose backward repeats it on what the buffers hold by then, and only as far as it reads.

    So no node in a layer may keep a tensor other than by saving it.
    """
    # Hooks of the caller's must not move what is saved here. `hidden` tells the checkpoint whose autocast to restore.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        return checkpoint(lambda _: run(), hidden, use_reentrant=False, preserve_rng_state=False)


class _Context(NamedTuple):
    """What a layer gets, beside the hidden states."""

    cos: Tensor
    sin: Tensor
    bounds: Tensor
    masked: Tensor | None
    expert_ids: Tensor | None


class _Buffers:
    """The memory through which tensors enter and leave the graphs, which take turns at it."""

    def __init__(self, device: torch.device) -> None:
        self.recorder, self.lock = capture.Recorder(device), threading.RLock()
        self.storages: dict[Any, Tensor] = {}
        self.device, self.stream = torch.get_device_module(device), None

    def like(self, name: Any, tensor: Tensor) -> Tensor:
        """A buffer that a larger one has replaced stays with the graphs that hold it."""
        storage, size = self.storages.get((name, tensor.dtype)), tensor.numel()
        if storage is None or len(storage) < size:
            storage = tensor.new_empty(size if storage is None else max(size, 2 * len(storage)))
            self.storages[name, tensor.dtype] = storage
        return storage[:size].view(tensor.shape)

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self.lock:
            if (stream := self.device.current_stream(self.recorder.device)) != self.stream:
                if self.stream is not None:
                    stream.wait_stream(self.stream)
                self.stream = stream
            yield


class _Graphs:
    """Those of one layer, in one state, at one size."""

    def __init__(
        self,
        buffers: _Buffers,
        layer: Any,
        trained: list[Tensor],
        inputs: Sequence[Any],
        longest: int,
        has_logits: bool,
        taps: list[Tap],
    ) -> None:
        """`inputs` are the hidden states and a `_Context`. Without gradients, `trained` is empty."""
        self.buffers = buffers
        self.place, wants_input = inputs[0].device, torch.is_grad_enabled() and inputs[0].requires_grad
        # The routers' choices are the last of the outputs, if they are recorded.
        self.choices = len(taps) if (is_recorded := _are_recorded(taps)) else 0
        self.outputs: list[Tensor] = []
        self.grads: dict[int, Tensor] = {}
        with torch.inference_mode(False), torch.no_grad():
            self.inputs: list[Any] = [
                each if each is None else buffers.like(("input", n), each) for n, each in enumerate(inputs)
            ]
            self._load(inputs)
            hidden, cos, sin, bounds, masked, expert_ids = self.inputs
            vars(cos).update(vars(inputs[1]))  # the mark of the rotary embedding
            # Autograd would otherwise visit the parameters' hooks and their streams.
            twin, stand_ins = with_stand_ins(layer, trained)
            leaves = [hidden.detach().requires_grad_(wants_input), *stand_ins]
            twin.gradient_checkpointing = False  # the graph of backward is the repeat
            keywords = {"position_embeddings": (cos, sin), "attention_mask": hidden.new_empty(1, 1, 0, 0)}
            keywords[SEQUENCES] = Sequences(bounds, longest, masked)

            def run() -> list[Tensor]:
                with collecting_router_logits() as logits:
                    call = functools.partial(twin, leaves[0], **keywords)
                    output, chosen = choices_in(call, taps, expert_ids, is_recorded)
                    return [output, *(logits if has_logits else ()), *chosen]

            passes = [functools.partial(self._forward, run)]
            if wants_input or trained:
                traced = functools.cache(functools.partial(_checkpointed, run, leaves[0]))
                passes.append(functools.partial(self._backward, traced, leaves))
            with rewinding(self.place):
                before = generator_of(self.place).get_state()
                for each in passes:
                    buffers.recorder.warm_up(each)
                self.is_random = not torch.equal(before, generator_of(self.place).get_state())
                self.replays = [buffers.recorder.capture(each) for each in passes]

    def _load(self, inputs: Sequence[Any]) -> None:
        for buffer, each in zip(self.inputs, inputs, strict=True):
            if each is not None:
                buffer.copy_(each)

    def _forward(self, run: Callable[[], list[Tensor]]) -> None:
        with torch.no_grad():
            results = run()
            self.outputs = self.outputs or [self.buffers.like(("output", n), each) for n, each in enumerate(results)]
            for buffer, each in zip(self.outputs, results, strict=True):
                buffer.copy_(each)

    def _backward(self, traced: Callable[[], list[Tensor]], leaves: list[Tensor]) -> None:
        """Only the warm-up runs the checkpoint's first forward, so the graph holds its repeat and its backward."""
        # The outputs' buffers take the outputs' gradients.
        pairs = [pair for pair in zip(traced(), self.outputs, strict=True) if pair[0].requires_grad]
        wanted = {place: leaf for place, leaf in enumerate(leaves) if leaf.requires_grad}
        if pairs:
            results, seeds = zip(*pairs, strict=True)
            with torch.autocast(self.place.type, enabled=False):
                grads = torch.autograd.grad(results, list(wanted.values()), seeds, retain_graph=True, allow_unused=True)
            found = {place: grad for place, grad in zip(wanted, grads, strict=True) if grad is not None}
            self.grads = self.grads or {
                place: self.buffers.like(("grad", place), each) for place, each in found.items()
            }
            for place, grad in found.items():
                self.grads[place].copy_(grad)

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Tensor], Tensor | None]:
        """The layer's output, its routers' logits and choices, and the state from which its dropout has drawn."""
        with self.buffers.taken():
            state = generator_of(self.place).get_state() if self.is_random else None
            self._load(inputs)
            self.replays[0]()
            return [each.clone() for each in self.outputs], state

    def backward(self, inputs: Sequence[Any], grads: Sequence[Any], state: Tensor | None) -> dict[int, Tensor]:
        with self.buffers.taken(), contextlib.nullcontext() if state is None else rewinding(self.place, state):
            self._load(inputs)
            for buffer, each in zip(self.outputs[: len(self.outputs) - self.choices], grads, strict=False):
                buffer.zero_() if each is None else buffer.copy_(each)
            self.replays[1]()
            return {place: each.clone() for place, each in self.grads.items()}


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, context: _Context, hidden: Tensor, *trained: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.state = graphs.forward((hidden, *context))
        ctx.graphs, ctx.context, ctx.trained = graphs, context, [(each, each._version) for each in trained]
        ctx.save_for_backward(hidden)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if any([each._version != version for each, version in ctx.trained]):
            raise RuntimeError("moe_ops: a parameter has been changed in place between forward and backward")
        found = ctx.graphs.backward((*ctx.saved_tensors, *ctx.context), grads, ctx.state)
        return None, None, *[found.get(place) for place in range(1 + len(ctx.trained))]


class LayerGraphs:
    """The graphs of one decoder's layers on one device."""

    def __init__(self, device: torch.device, decline: Callable[[str], None]) -> None:
        self.buffers, self.decline = _Buffers(device), decline
        # By the layer's place, its state, and the call's shapes and modes.
        self.graphs: dict[int, dict[Any, dict[Any, _Graphs]]] = {}
        self.sizes: set[int] = set()

    def _graphs_for(
        self, place: int, layer: Any, config: Any, hidden: Tensor, context: _Context, longest: int, taps: list[Tap]
    ) -> Any:
        state, trained, kind = _state_of(layer), trained_in(layer), hidden.device.type
        states, trains = self.graphs.setdefault(place, {}), torch.is_grad_enabled()
        if (sizes := states.get((state, config))) is None:
            capture.check_weights(layer, hidden.device)
            if len(states) == _MOST_STATES:
                raise Declined(f"a layer's settings or the places of its weights have changed {_MOST_STATES} times")
            sizes = states[state, config] = {}
        has_logits, inputs = collected_router_logits() is not None, (hidden, *context)
        key = (
            *[each if each is None else (each.shape, each.dtype) for each in inputs], longest, has_logits, trains,
            len(taps), _are_recorded(taps), hidden.requires_grad,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.fp32_precision, invariance.is_on(),
        )  # fmt: skip
        if key not in sizes:
            if (size := hidden.shape[1]) not in self.sizes:
                self.sizes.add(size)
                _log.warning(
                    "moe_ops captures CUDA graphs for batches of up to %d tokens, so this step is slower.", size
                )
            sizes[key] = _Graphs(self.buffers, layer, trained if trains else [], inputs, longest, has_logits, taps)
        return sizes[key], trained if trains else []

    def _layer(self, place: int, layer: Any, config: Any, routers: list[Tap], hidden: Tensor, **kwargs: Any) -> Tensor:
        bounds, longest, masked = kwargs[SEQUENCES]
        name = f"layers.{place}."
        taps = [tap for tap in routers if tap.name.startswith(name)]
        context = _Context(*kwargs["position_embeddings"], bounds, masked, given_to(taps))  # type: ignore[call-arg]
        try:
            with self.buffers.taken():
                graphs, trained = self._graphs_for(place, layer, config, hidden, context, longest, taps)
        except Declined as reason:
            self.decline(str(reason))
            return layer(hidden, **kwargs)
        hidden, *logits = _Replay.apply(graphs, context, hidden, *trained)
        if taps:
            report(taps, [logits.pop() for _ in range(graphs.choices)][::-1])
        if logits:
            collected_router_logits().extend(logits)  # type: ignore[union-attr]
        return hidden

    def run(self, decoder: Any, given: dict[str, Any], layout: Layout) -> Any:
        """The decoder's own forward runs, on a twin that has replays for layers."""
        if option(decoder, given, "output_router_logits"):
            install_capturing_hooks(decoder)
        config = _frozen({name: each for name, each in vars(decoder.config).items() if not name.endswith(_UNREAD)})
        routers = followed(decoder)
        layers = [functools.partial(self._layer, *each, config, routers) for each in enumerate(decoder.layers)]
        forward = functools.partial(type(decoder).forward, shallow_copy(decoder, layers=layers))
        return with_room(run_packed, forward, decoder, given, layout, size_for(len(layout.places)))


def check_call(decoder: Any, given: dict[str, Any], layout: Layout) -> None:
    """Raises `Declined` unless graphs can serve the call, and would be faster."""
    tokens, device = len(layout.places), tokens_of(given).device
    if asks_for_hidden_states(decoder, given):
        raise Declined("the call asks for hidden states")
    if tokens > _MOST_TOKENS:
        raise Declined(f"the batch has over {_MOST_TOKENS} tokens, for which the host is fast enough")
    is_checkpointed = decoder.gradient_checkpointing and decoder.training
    if is_checkpointed and not checkpoints_plainly(decoder):
        raise Declined("it has a checkpointing function of its own")
    if tokens > _MOST_WITHOUT_CHECKPOINTING and torch.is_grad_enabled() and not is_checkpointed:
        raise Declined(f"the batch has over {_MOST_WITHOUT_CHECKPOINTING} tokens, and checkpointing is off")
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else decoder.dtype
    if device.type == "cuda" and dtype.itemsize != 2:
        raise Declined("its attention does not run in 16 bits")
    check_parts(decoder, decoder.layers, decoder.norm, decoder.rotary_emb, only_kernels=True)
