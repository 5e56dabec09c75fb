"""A step of `generate` as one CUDA graph of the decoder, on transformers' static cache.

The graph lasts for one call of `generate`, in which the model stays as it is. So nothing can go stale between training
steps, and no cache stays behind. Capturing costs about two eager steps.

A dynamic cache stays what it is for its owner: its layers become views of a static one, which grows as they do.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer

from ...._ops.common.fast_path import are_unwatched
from ..._declining import Declined
from .._attention import check_function
from .._compat import cache_keyword
from .._reel import Reel
from .._taps import Tap, choices_in, followed, routing_of
from . import capture
from .checks import arguments_of, asks_for_hidden_states, check_parts, option, tokens_of

# A static cache is a multiple of this long, and has at least so much room when it is made.
_ROOM = 256


def check_decoder(decoder: Any) -> None:
    arguments_of(decoder, (), {"input_ids": torch.zeros(1, 1, device="cpu")})
    check_function(decoder)
    capture.check_device(decoder.device)
    capture.check_weights(decoder, decoder.device)
    check_parts(decoder, decoder.layers, decoder.norm, decoder.rotary_emb, only_kernels=True)


def check_cache(cache: Any) -> None:
    kind = {DynamicCache: DynamicLayer, StaticCache: StaticLayer}.get(type(cache))
    if kind is None or cache.offloading or not all([type(layer) is kind for layer in cache.layers]):
        raise Declined("its cache is not a plain dynamic or static one, without a sliding window")


def _static_twin(cache: Any, config: Any) -> Any:
    """Each layer moves by itself, so that the cache is never held twice."""
    length = cache.get_seq_length()
    capacity = length + max(_ROOM, length // 4)
    static = StaticCache(config=config, max_cache_len=capacity + -capacity % _ROOM)
    for layer, twin in zip(cache.layers, static.layers, strict=True):
        keys, values = twin.update(layer.keys, layer.values)
        layer.keys, layer.values = keys[:, :, :length], values[:, :, :length]
    return static


class Steps:
    """The decoder's steps in one call of `generate`."""

    def __init__(self, device: torch.device, spare: list[capture.Recorder]) -> None:
        """It borrows a recorder, since PyTorch keeps the memory of a dropped one until the device runs out."""
        try:
            self.recorder = spare.pop()
        except IndexError:
            self.recorder = capture.Recorder(device)
        weakref.finalize(self, spare.append, self.recorder)
        self.cache: Any = None
        self.static: Any = None
        self.replay: Callable[[], None] | None = None
        # The keys and values that the cache had after the last step.
        self.held: list[Tensor] = []
        self.inputs: dict[str, Tensor] = {}
        self.output: Any = None
        self.results: list[Tensor] = []
        # A config that was trained with the auxiliary loss asks for the routers' logits in every call.
        self.has_logits = False
        # The routers, if their choices are recorded or replayed, which of the two they are, and their ids.
        self.taps: list[Tap] = []
        self.is_recorded = self.is_replayed = False
        self.reel: Reel | None = None

    def _is_current(self, cache: Any, embeddings: Tensor) -> bool:
        if cache is not self.cache or embeddings.shape != self.inputs["inputs_embeds"].shape:
            return False
        tensors = [each for layer in cache.layers for each in (layer.keys, layer.values)]
        has_room = cache is self.static or cache.get_seq_length() < self.static.layers[0].max_cache_len
        return has_room and all([one is other for one, other in zip(tensors, self.held, strict=True)])

    def _start(self, decoder: Any, cache: Any, embeddings: Tensor, positions: Tensor) -> None:
        check_cache(cache)
        if type(cache) is DynamicCache:  # one that is made without the config knows of no window
            check_cache(StaticCache(config=decoder.config, max_cache_len=_ROOM))
        layers, kind = cache.layers, embeddings.device.type
        if len(layers) != len(decoder.layers) or not all([layer.is_initialized for layer in layers]):
            raise Declined("its cache is empty")
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else embeddings.dtype
        if not all([layer.keys.dtype is layer.values.dtype is dtype for layer in layers]):
            raise Declined("its cache does not have the dtype in which it multiplies")
        self.cache, self.static, self.replay, self.output, self.held = None, None, None, None, []
        self.recorder.forget()
        self.static = cache if type(cache) is StaticCache else _static_twin(cache, decoder.config)
        shape = len(embeddings), 1, 1, self.static.layers[0].max_cache_len
        mask = embeddings.new_full(shape, -torch.inf, dtype=dtype)
        self.inputs = dict(inputs_embeds=embeddings.clone(), position_ids=positions.clone(), attention_mask=mask)
        self.cache = cache

    def _run(self, decoder: Any) -> None:
        keywords = {cache_keyword(decoder): self.static, "output_router_logits": self.has_logits}
        step = functools.partial(
            type(decoder).forward, decoder, **self.inputs, **keywords, use_cache=True, return_dict=True
        )
        if self.reel is None:
            output = step()
        else:
            output, chosen = choices_in(step, self.taps, self.reel.read(), self.is_recorded)
            self.reel.write(chosen)
        logits = output.get("router_logits")
        results = [output.last_hidden_state, *([torch.stack(logits)] if logits else [])]
        if self.output is None:
            self.output, self.results = output, results
        else:
            for kept, each in zip(self.results, results, strict=True):
                kept.copy_(each)

    def step(self, decoder: Any, given: dict[str, Any]) -> Any:
        """The decoder's output. Raises `Declined`, having changed nothing, for a call that is no plain step."""
        tokens = tokens_of(given)
        cache: Any = given.get(cache_keyword(decoder))
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if tokens.shape[1] != 1 or positions is None or torch.is_grad_enabled() or not are_unwatched(tokens):
            raise Declined("a step is not one of a single token with its position")
        if asks_for_hidden_states(decoder, given):
            raise Declined("the call asks for hidden states")
        if type(cache) is StaticCache:
            if (
                mask is None
                or mask.shape != (len(tokens), 1, 1, cache.layers[0].max_cache_len)
                or mask.dtype != torch.bool
            ):
                raise Declined("its static cache does not come with a mask for one token")
        elif (
            type(cache) is DynamicCache and mask is not None and mask.shape != (len(tokens), cache.get_seq_length() + 1)
        ):
            raise Declined("its attention mask does not have one value for each token")
        embeddings = tokens if given.get("input_ids") is None else decoder.embed_tokens(tokens)
        has_logits = bool(option(decoder, given, "output_router_logits"))
        taps = followed(decoder)
        routing = routing_of(taps) if taps else None
        modes = (False, False) if routing is None else (routing.is_recorded, routing.is_replayed)
        is_same = (has_logits, taps, modes) == (self.has_logits, self.taps, (self.is_recorded, self.is_replayed))
        if is_first := not (is_same and self._is_current(cache, embeddings)):
            self._start(decoder, cache, embeddings, positions)
            self.has_logits, self.taps, (self.is_recorded, self.is_replayed) = has_logits, taps, modes
            self.reel = Reel(embeddings.device) if taps else None
        if routing is not None and self.reel is not None:
            routing.wind(self.reel)
        bias = self.inputs["attention_mask"]
        if cache is not self.static:
            bias = bias[..., : (length := cache.get_seq_length() + 1)]
        bias.zero_()
        if mask is not None:
            bias.masked_fill_(mask.view(bias.shape) == 0, -torch.inf)
        self.inputs["inputs_embeds"].copy_(embeddings)
        self.inputs["position_ids"].copy_(positions)

        run = functools.partial(self._run, decoder)
        if is_first:
            self.recorder.warm_up(run)
        else:
            self.replay = self.replay or self.recorder.capture(run)
            self.replay()
        if cache is not self.static:
            for layer, twin in zip(cache.layers, self.static.layers, strict=True):
                layer.keys, layer.values = twin.keys.narrow(2, 0, length), twin.values.narrow(2, 0, length)
        self.held = [each for layer in cache.layers for each in (layer.keys, layer.values)]
        hidden, *logits = [each.clone() for each in self.results]
        if routing is not None and self.reel is not None:
            self.reel.count()
            routing.collect(self.reel)
        others = {cache_keyword(decoder): cache} | ({"router_logits": logits[0].unbind()} if logits else {})
        return type(self.output)(last_hidden_state=hidden, **others)
