"""The families that do not use transformers' experts interface: Llama 4 and JetMoE."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from ... import _functions as functions
from ..._formats.operands import LoRA
from ..._ops.dtensor import is_dtensor
from ..._ops.top_k import top_k_as
from ..._plain.top_k import Rule
from ._calls import NotUnderstood
from ._peft import fuse_adapters
from ._swap import check_forward, check_stock, swap, unwrapped


def _gated(curve: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return up * curve(gate)


def _llama4_experts(experts: Any, hidden_states: Tensor, expert_ids: Tensor | None = None, **loras: Any) -> Tensor:
    """Each row through its one expert. The block calls this module, so that its wrappers and hooks run."""
    if expert_ids is None:
        return type(experts).forward(experts, hidden_states)
    is_silu = type(experts.act_fn) in (nn.SiLU, SiLUActivation)
    activation: Any = "swiglu" if is_silu else functools.partial(_gated, experts.act_fn)
    ones, weights = hidden_states.new_ones(expert_ids.shape), (experts.gate_up_proj.mT, experts.down_proj.mT)
    return functions.experts(hidden_states, expert_ids, ones, *weights, activation=activation, **loras)


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 scales a token before its expert. Stock gives the token to every other expert too, scaled by 0."""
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
    ids, probs = top_k_as(logits, Rule(router.top_k, "softmax", True, 1.0), hidden_states.dtype)
    routing = functions.route(ids, router.num_experts)
    slots = routing.slot_of_row.long()
    return slots, slots // router.top_k, functions.permute_probs(probs, routing), routing.offsets, logits


def _jetmoe_linear(linear: Any, inputs: Tensor, expert_size: Tensor | list[int], lora: LoRA | None = None) -> Tensor:
    if not isinstance(expert_size, Tensor):
        return type(linear).forward(linear, inputs, expert_size)
    return functions.grouped_mm(inputs, linear.weight.mT, expert_size, lora=lora)


_JETMOE: dict[str, Callable[..., Any]] = {
    "router": _jetmoe_router,
    "input_linear": _jetmoe_linear,
    "output_linear": _jetmoe_linear,
}
# For each block's class: what it runs on, and the new forwards of its parts. The empty name is the block itself.
BLOCKS: dict[str, tuple[str, dict[str, Callable[..., Any]]]] = {
    "Llama4TextMoe": ("moe_ops.experts", {"": _llama4_block, "experts": _llama4_experts}),
    "JetMoeMoE": ("moe_ops.top_k and grouped_mm", _JETMOE),
    "JetMoeMoA": ("moe_ops.top_k and grouped_mm", _JETMOE),
}


def _parts(block: Any) -> list[tuple[Any, Callable[..., Any]]]:
    _, forwards = BLOCKS[type(block).__name__]
    return [(unwrapped(block.get_submodule(name)), forward) for name, forward in forwards.items()]


def _outputs(block: Any, tokens: Tensor) -> list[Tensor]:
    if not hasattr(block, "reduce"):
        output = block(tokens)
        return [output] if isinstance(output, Tensor) else list(output)
    queries, logits, routing = block.map(tokens)
    return [queries, logits, block.reduce(queries, routing)]


@functools.cache
def _disagreement(kind: Callable[..., Any]) -> str | None:
    """How a small block of this class differs with our forwards from what it gives with its own, if it does."""
    config = SimpleNamespace(
        hidden_size=16, intermediate_size=16, num_local_experts=4, num_experts_per_tok=2, kv_channels=8,
        num_key_value_heads=2, hidden_act="silu", activation_function="silu",
    )  # fmt: skip
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randn(2, 5, 16, generator=generator, dtype=torch.float32)
        try:
            block = kind(config).float()
            for parameter in block.parameters():
                parameter.normal_(std=0.3, generator=generator)
            expected = _outputs(block, tokens)
            for part, forward in _parts(block):
                swap(part, forward)
            torch.testing.assert_close(_outputs(block, tokens), expected, rtol=1e-4, atol=1e-4)
        except Exception as error:
            return repr(error)
    return None


def swap_block(block: Any) -> None:
    """Raises `NotUnderstood`, having changed nothing, unless our forwards reproduce the block's."""
    kind: Any = type(block)
    if (error := _disagreement(kind)) is not None:
        raise NotUnderstood(f"this version of {type(block).__name__} could not be reproduced ({error})")
    parts = _parts(block)
    for part, _ in parts:
        if part is not block:
            check_stock(part)
        if type(part).forward.__module__ != type(block).forward.__module__:
            raise NotUnderstood(f"its {type(part).__name__} is not the stock one")
        if any(map(is_dtensor, part.parameters(recurse=False))):
            raise NotUnderstood("its weights are sharded already; call optimize before sharding the model")
    check_forward(block)
    fuse_adapters()
    for part, forward in parts:
        swap(part, forward)
