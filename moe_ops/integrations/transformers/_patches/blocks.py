"""The families that do not use transformers' experts interface: Llama 4 and JetMoE."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .... import _functions as functions
from ...._ops.common.dtensor import is_dtensor
from ...._values.routing import Rule
from ..._declining import Declined
from ..._modules import unwrapped
from ..._patching import Undo, foreign_forward, is_patched, replacement, runs_alone
from ..._probing import random_tensors, trial
from .._experts import curve_of
from . import experts_adapters
from .base import Part, Patch, check_stock, patch_parts
from .experts_adapters import JETMOE_LINEAR, LLAMA4_EXPERTS
from .routers import choose

BLOCK = "block"
_LLAMA4, _JETMOE = "Llama4TextMoe", ("JetMoeMoE", "JetMoeMoA")


def _gated(curve: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return up * curve(gate)


def _llama4_experts(stock: Callable[..., Any], experts: Any, args: tuple[Any, ...], loras: dict[str, Any]) -> Tensor:
    """Each row through its one expert. The block calls this module, so that its wrappers and hooks run."""
    if len(args) != 2 or not runs_alone(experts, LLAMA4_EXPERTS):
        return stock(experts, *args, **loras)
    hidden_states, expert_ids = args
    is_silu = curve_of(experts.act_fn) == "silu"
    activation: Any = "swiglu" if is_silu else functools.partial(_gated, experts.act_fn)
    ones, weights = hidden_states.new_ones(expert_ids.shape), (experts.gate_up_proj.mT, experts.down_proj.mT)
    return functions.experts(hidden_states, expert_ids, ones, *weights, activation=activation, **loras)


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 scales a token before its expert. Stock gives the token to every other expert too, scaled by 0."""
    if not runs_alone(unwrapped(block.experts), LLAMA4_EXPERTS):
        raise Declined("the forward of its experts has been replaced")
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    probs, ids = scores.topk(unwrapped(block.router).top_k)
    rows = block.experts((tokens.unsqueeze(1) * probs.unsqueeze(2)).flatten(0, 1), ids.reshape(-1, 1))
    routed = rows if ids.shape[1] == 1 else rows.unflatten(0, ids.shape).sum(1)
    shared = block.shared_expert(tokens)
    return (shared + routed).to(shared.dtype), logits


def _jetmoe_router(router: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """The groups' ends, on the device, take the place of the list of their sizes."""
    logits = router.layer(hidden_states).float()
    ids, probs = choose(router, logits, Rule(router.top_k, "softmax", True, 1.0), hidden_states.dtype)
    routing = functions.route(ids, router.num_experts)
    slots = routing.slot_of_row.long()
    return slots, slots // router.top_k, functions.permute_probs(probs, routing), routing.offsets, logits


def _jetmoe_linear(stock: Callable[..., Any], linear: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if len(args) < 2 or not isinstance(ends := args[1], Tensor):
        return stock(linear, *args, **kwargs)
    if runs_alone(linear, JETMOE_LINEAR) and len(args) == 2 and all([name == "lora" for name in kwargs]):
        return functions.grouped_mm(args[0], linear.weight.mT, ends, **kwargs)
    return stock(linear, args[0], ends.diff(prepend=ends.new_zeros(1)).tolist(), *args[2:], **kwargs)


def block_class(module: Any) -> Any:
    """The module's class if it is one of these blocks', apart from the subclass that `fully_shard` gives it."""
    kind = type(module)
    kind = kind.__bases__[-1] if kind.__name__.startswith("FSDP") else kind
    return kind if kind.__name__ in (_LLAMA4, *_JETMOE) else None


def _parts(block: Any) -> list[Part]:
    if block_class(block).__name__ == _LLAMA4:
        ours = replacement(_llama4_block, type(block).forward, "hidden_states")
        return [(block, BLOCK, ours), (unwrapped(block.experts), LLAMA4_EXPERTS, _llama4_experts)]
    router, *linears = map(unwrapped, (block.router, block.input_linear, block.output_linear))
    ours = replacement(_jetmoe_router, type(router).forward, "hidden_states")
    return [(router, BLOCK, ours), *((each, JETMOE_LINEAR, _jetmoe_linear) for each in linears)]


def _outputs(block: Any, tokens: Tensor) -> list[Tensor]:
    if not hasattr(block, "reduce"):
        output = block(tokens)
        return [output] if isinstance(output, Tensor) else list(output)
    queries, logits, routing = block.map(tokens)
    return [queries, logits, block.reduce(queries, routing)]


@trial
def _compare(kind: Callable[..., Any], *forwards: Callable[..., Any]) -> None:
    """A small block of this class, whose parts have these forwards, before and after it is patched."""
    config = SimpleNamespace(
        hidden_size=16, intermediate_size=16, num_local_experts=4, num_experts_per_tok=2, kv_channels=8,
        num_key_value_heads=2, hidden_act="silu", activation_function="silu",
    )  # fmt: skip
    with torch.random.fork_rng(devices=[]):
        block, random = kind(config).float().requires_grad_(False), random_tensors()
    for parameter in block.parameters():
        parameter.copy_(random(parameter.shape) * 0.3)
    expected = _outputs(block, tokens := random(2, 5, 16))
    patch_parts(block, _parts(block))
    torch.testing.assert_close(_outputs(block, tokens), expected, rtol=1e-4, atol=1e-4)


def _check(model: Any, block: Any) -> str:
    kind, parts = block_class(block), _parts(block)
    for part, patch, _ in parts:
        if part is not block:
            check_stock(part, patch)
        if foreign_forward(part) is not None or type(part).forward.__module__ != kind.forward.__module__:
            raise Declined(f"its {type(part).__name__} is not the stock one")
        if any(map(is_dtensor, part.parameters(recurse=False))) and not is_patched(part, patch):
            raise Declined("its weights are sharded already; call optimize before sharding the model")
    _compare(kind, kind.forward, *(type(part).forward for part, *_ in parts))
    return "moe_ops.experts" if kind.__name__ == _LLAMA4 else "moe_ops.top_k and grouped_mm"


def _apply(model: Any, blocks: list[Any]) -> Undo:
    if blocks:
        experts_adapters.PATCH.apply()
    return patch_parts(model, [part for block in blocks for part in _parts(block)])


def _find(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if block_class(module)}


PATCH = Patch("experts", _find, _check, _apply, check_all=lambda model: experts_adapters.warn_if_unknown())
