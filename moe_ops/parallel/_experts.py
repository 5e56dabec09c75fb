"""The expert layer with its experts spread over ranks."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._formats.encoded import QuantizedWeight
from .._ops.common.adapters import adapters_of
from .._ops.common.arguments import clamp_of
from .._ops.common.library import ops
from .._ops.layer.routed import run_layer
from .._ops.layer.steps import Options, Parameters
from .._ops.parallel.collectives import Peers, all_to_all
from .._ops.parallel.dispatch import OP
from .._values.operands import LoRA, Maps
from ._groups import Group, peers_of


def _exchange_sizes(sizes: Tensor, peers: Peers) -> tuple[list[int], list[int], int]:
    """Rows sent to each rank, rows received from each, and slots received in all. This is the layer's one wait."""
    ones = [1] * peers.size
    # One copy to the host: compiled, `tolist` would otherwise wait for each element.
    known = torch.cat([sizes, all_to_all(sizes, ones, ones, peers)]).cpu()
    rows, slots = known[:, 0].tolist(), known[peers.size :, 1].tolist()
    for size in (*rows, *slots):
        torch._check(size >= 0)
    return rows[: peers.size], rows[peers.size :], sum(slots)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    num_experts: int,
    group: Group = None,
    rows_per_pair: int | None = None,
    activation: str | Callable[[Tensor], Tensor] = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    fp8: str | None = None,
    capacity: int | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    """`moe_ops.experts` for this rank's tokens, when each rank of `group` holds a contiguous share of the experts.

    `expert_ids` count over all `num_experts`; the weights, biases and adapters are this rank's share. Their gradients
    are summed over the tokens of all ranks. `capacity` limits the slots that an expert takes from each rank. Every rank
    must call this, and later backward, even if it has no tokens.

    A token goes once to each rank that has any of its experts, and the host waits once to learn the sizes. With
    `rows_per_pair` it never waits: each rank sends each rank that many rows, one for each slot, and later slots that
    do not fit are dropped.
    """
    if isinstance(w_up, QuantizedWeight) or isinstance(w_down, QuantizedWeight):
        raise TypeError(f"moe_ops.{OP}: the weights must be dense, got a QuantizedWeight; pass its dequantize(dtype)")
    peers = peers_of(OP, group)
    alpha, limit, clamp = clamp_of(OP, x, activation, alpha, limit)
    name = None if callable(activation) else activation
    choices, row_of_slot, slot_of_row, sizes = ops._plan_dispatch(
        x, expert_ids, probs, w_up, w_down, up_bias, down_bias, fp8, name, alpha, limit, capacity, num_experts,
        peers.size, rows_per_pair,
    )  # fmt: skip
    adapters = adapters_of(OP, up_lora, down_lora)
    if adapters is not None:
        ops._check_adapters(w_up, w_down, *adapters, OP)
    if rows_per_pair is None:
        sent, received, num_slots = _exchange_sizes(sizes, peers)
        slot_of_row = slot_of_row.narrow(0, 0, sum(sent))
        choices = ops.permute(choices.flatten(1), row_of_slot, slot_of_row)
    else:
        sent = received = [rows_per_pair] * peers.size
        num_slots = rows_per_pair * peers.size
        choices = ops.permute(choices.flatten(0, 1), row_of_slot.flatten().unsqueeze(1), slot_of_row)

    choices = all_to_all(choices, sent, received, peers)
    tokens = all_to_all(ops._tokens_to_send(x, row_of_slot, slot_of_row), sent, received, peers)

    # Ids of other ranks' experts fall outside the share, and drop. Sizing the rows by the slots that stay, rather than
    # by all that came, spares up to `W` times the memory.
    share = num_experts // peers.size
    ids, weights = choices[:, 0::2].int() - (1 + peers.rank * share), choices[:, 1::2]
    *maps, _ = ops._route(ids, share, num_slots, 1, num_slots)
    parameters = Parameters(w_up, w_down, up_bias, down_bias)
    options = Options(activation, alpha, limit, fp8, adapters=adapters, clamp=clamp)
    results = run_layer(OP, tokens, Maps(*maps), weights, parameters, options)
    return ops.unpermute(all_to_all(results, received, sent, peers), row_of_slot, slot_of_row)
