"""A checkpointed layer as one node of autograd's graph, which spares the host.

PyTorch's checkpoint builds the layer's graph twice, and passes each saved tensor through Python three times. Here the
first pass builds no graph, and backward differentiates the repeat. Unlike a reentrant checkpoint, the node has the
layer's parameters as inputs, so `autograd.grad`, DDP and hooks find them where they expect to.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...._ops.common.fast_path import are_unwatched
from ...._runtime import passes
from ...._runtime.compat import has_gradient_hooks, keeps_graph, saved_tensors_hooks
from ...._runtime.derivatives import refuse_second_derivatives
from ..._declining import Declined
from ..._modules import shallow_copy, with_stand_ins
from .._attention import check_function
from .._compat import (
    CHECKPOINT,
    cache_keyword,
    collected_router_logits,
    collecting_router_logits,
    install_capturing_hooks,
)
from .._taps import KeepingTurns, followed
from .checks import asks_for_hidden_states, check_parts, option, tokens_of, trained_in
from .randomness import generator_of, rewinding


class _Call(NamedTuple):
    """One call of a layer, but for its hidden states. `function` runs a twin, which has these `children`."""

    function: Callable[[Tensor], Tensor]
    layer: Any
    children: dict[str, Any]
    has_logits: bool
    # Autocast's dtype, and whether it is on.
    casting: tuple[torch.dtype, bool]

    def run(self, hidden: Tensor, which: str) -> list[Tensor]:
        """Its output and its routers' logits. Autocast's cache would hand the repeat casts that have no gradient."""
        casting = torch.autocast(hidden.device.type, *self.casting, cache_enabled=False)
        with casting, passes.running(which), collecting_router_logits() as logits:
            return [self.function(hidden), *(logits if self.has_logits else ())]

    def leaves_for(self, trained: Sequence[Tensor]) -> Sequence[Tensor]:
        """A parameter's hooks run once its gradient has left the node, so the repeat then gets stand-ins."""
        is_hooked = any(map(has_gradient_hooks, trained))
        source, leaves = with_stand_ins(self.layer, trained) if is_hooked else (self.layer, trained)
        self.children.update(source._modules)
        return leaves


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, hidden: Tensor, *trained: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.trained, ctx.state = call, trained, generator_of(hidden.device).get_state()
        ctx.save_for_backward(hidden)
        ctx.set_materialize_grads(False)
        return tuple(call.run(hidden, passes.FIRST))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        hidden = ctx.saved_tensors[0].detach().requires_grad_(wants_input := ctx.needs_input_grad[1])
        leaves = [hidden] * wants_input + [*(call := ctx.call).leaves_for(ctx.trained)]
        # In the known families, only sums and constant factors follow the experts, and backward reads none of those.
        with rewinding(hidden.device, ctx.state), torch.enable_grad():
            pairs = zip(call.run(hidden, passes.REPEAT), grads, strict=True)
        if not keeps_graph():
            del ctx.call  # with its mask and its rotary tables
        seeds = {output: grad for output, grad in pairs if grad is not None and output.requires_grad}
        found = torch.autograd.grad([*seeds], leaves, [*seeds.values()], allow_unused=True)
        if any([each is None for each in found]) and {*ctx.trained} - {*trained_in(call.layer)}:
            raise RuntimeError("moe_ops: checkpointing cannot repeat a layer whose parameters have been replaced since")
        return None, *[None] * (not wants_input), *found


def _checkpointed(layer: Any, children: Any, trained: Any, function: Any, hidden: Tensor, *others: Any) -> Tensor:
    collected, kind = collected_router_logits(), hidden.device.type
    casting = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    call = _Call(lambda hidden: function(hidden, *others), layer, children, collected is not None, casting)
    hidden, *logits = _Checkpoint.apply(call, hidden, *trained)
    if collected is not None:
        collected.extend(logits)
    return hidden


def _twin(layer: Any) -> Any:
    if not (layer.gradient_checkpointing and layer.training):
        return layer
    outer: Any = vars(layer).get(CHECKPOINT)
    function: Any = outer.stock if (is_watched := type(outer) is KeepingTurns) else outer
    is_torchs = type(function) is functools.partial and function.func is checkpoint and not function.args
    if not (is_torchs and function.keywords == {"use_reentrant": False}) or layer._parameters:
        raise Declined("a layer has another checkpointing function than transformers' default, or a weight of its own")
    twin = layer._replicate_for_data_parallel()  # which binds a patched `forward` to the twin
    ours = functools.partial(_checkpointed, layer, twin._modules, trained_in(layer))
    vars(twin)[CHECKPOINT] = KeepingTurns.around(ours, outer.taps) if is_watched else ours
    return twin


def with_checkpoints(decoder: Any, given: dict[str, Any]) -> Any:
    """A twin of the decoder that has these checkpoints, for one call. Raises `Declined` if anyone could tell."""
    check_function(decoder)
    tokens, mask = tokens_of(given), given.get("attention_mask")
    if not are_unwatched(tokens) or saved_tensors_hooks() is not None or tokens.device.type not in ("cpu", "cuda"):
        raise Declined("a mode or hooks for saved tensors watch the call, or it is not on a CPU or a CUDA device")
    if given.get(cache_keyword(decoder)) is not None or (mask is not None and mask.requires_grad):
        raise Declined("the call has a cache, or a mask that requires a gradient")
    if asks_for_hidden_states(decoder, given):
        raise Declined("the call asks for hidden states")
    followed(decoder)
    check_parts(decoder, decoder.layers, decoder.rotary_emb, only_kernels=True)
    if trained_in(decoder.rotary_emb):
        raise Declined("its rotary embedding is trained")
    if option(decoder, given, "output_router_logits"):
        install_capturing_hooks(decoder)
    return shallow_copy(decoder, layers=[*map(_twin, decoder.layers)])
