"""The expert layer with its experts spread over ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._formats.encoded import QuantizedWeight
from .._functions.layer import stand_ins
from .._ops.common.adapters import adapters_of
from .._ops.common.arguments import clamp_of
from .._ops.common.library import ops
from .._ops.layer.routed import run_layer
from .._ops.layer.steps import Options, Parameters
from .._ops.parallel.dispatch import OP
from .._values.operands import LoRA
from ._all_to_all import AllToAll
from ._exchange import Batch, Exchange
from ._groups import Group, peers_of
from ._symmetric import Symmetric


def exchange_of(op: str, exchange: str | Exchange, rows_per_pair: int | None) -> Exchange:
    if isinstance(exchange, str) and exchange == "all_to_all":
        return AllToAll(rows_per_pair=rows_per_pair)
    if not (isinstance(exchange, Exchange) or (isinstance(exchange, str) and exchange == "symmetric")):
        raise ValueError(
            f"moe_ops.{op}: exchange must be 'all_to_all', 'symmetric' or a moe_ops.parallel.Exchange, got {exchange!r}"
        )
    if rows_per_pair is not None:
        raise ValueError(f"moe_ops.{op}: rows_per_pair needs exchange='all_to_all', got {exchange!r}")
    return exchange if isinstance(exchange, Exchange) else Symmetric()


def across_ranks(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    parameters: Parameters,
    options: Options,
    num_experts: int,
    group: Group,
    exchange: Exchange,
    *,
    w_gate: Any = None,
    capacity: int | None = None,
    dropped: Tensor | None = None,
) -> Tensor:
    """`run_layer` between the two ways of an exchange. All is checked before the first collective."""
    peers, name = peers_of(OP, group), None if callable(options.activation) else options.activation
    like = stand_ins(OP, x, w_gate, parameters.w_up, parameters.w_down, name)
    settings = options.fp8, name, options.alpha, options.limit, capacity, num_experts, peers.size, dropped
    x, expert_ids, probs = ops._to_dispatch(x, expert_ids, probs, *like, *parameters[2:], *settings)
    if options.adapters is not None:
        ops._check_adapters(*like, *options.adapters, OP)
    if x.dtype == torch.float16:
        options = options._replace(narrow=x.dtype)

    # Every chunk is sent before the first is multiplied, and none is awaited back before the last has been.
    batch, returning = Batch(x, expert_ids, probs, num_experts, peers, options.fp8, dropped), []
    for arrive in exchange.dispatch(batch):
        arrival = arrive()
        layer = arrival.tokens, arrival.maps, arrival.probs, parameters, options._replace(x_rows=arrival.x_rows), w_gate
        made: Any = run_layer(OP, *layer)
        results, rows = made if isinstance(made, tuple) else (made, None)
        returning.append(exchange.combine(batch, arrival, results, rows))
    return returning[0]() if len(returning) == 1 else torch.cat([wait() for wait in returning])


def experts(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor | QuantizedWeight,
    w_down: Tensor | QuantizedWeight,
    *,
    num_experts: int,
    group: Group = None,
    exchange: str | Exchange = "all_to_all",
    rows_per_pair: int | None = None,
    dropped: Tensor | None = None,
    w_gate: Tensor | QuantizedWeight | None = None,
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

    `exchange` is an `AllToAll` or a `Symmetric`, or its name. `rows_per_pair` is that of `AllToAll`, and the slots of
    this rank that it drops are added to `dropped`, an int64 tensor of one element.
    """
    alpha, limit, clamp = clamp_of(OP, x, activation, alpha, limit)
    options = Options(activation, alpha, limit, fp8, adapters=adapters_of(OP, up_lora, down_lora), clamp=clamp)
    return across_ranks(
        x, expert_ids, probs, Parameters(w_up, w_down, up_bias, down_bias), options, num_experts, group,
        exchange_of(OP, exchange, rows_per_pair), w_gate=w_gate, capacity=capacity, dropped=dropped,
    )  # fmt: skip
