"""Choosing experts for tokens and rows for slots, and moving rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.common.arguments import any_symbolic, is_finite, refuse_tensors
from .._ops.routing.top_k import top_k_at_once
from .._values.routing import Rule

__all__ = ["Routing", "permute", "permute_probs", "route", "route_mask", "sort_chunks", "top_k", "unpermute"]


class Routing(NamedTuple):
    """Where each slot's row lies. All four are int32, and -1 means none."""

    row_of_slot: Tensor  # [T, k]
    slot_of_row: Tensor  # [R]
    offsets: Tensor  # [E]: each group's end, padding included
    counts: Tensor  # [E]: the slots that asked for each expert, before any drop


def _maps(op: str, routing: Routing) -> tuple[Tensor, Tensor]:
    if not isinstance(routing, (tuple, list)) or len(routing) < 2:
        got = "a tensor" if isinstance(routing, Tensor) else type(routing).__name__
        raise TypeError(f"moe_ops.{op}: routing must be the Routing that route() returns, got {got}")
    return routing[0], routing[1]


def top_k(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's `k` best experts by `logits` `[..., E]`: int64 ids, the best first, and fp32 probabilities.

    `score` is `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`. The chosen scores are divided by their sum if `renormalize`
    is set, and then multiplied by `scale`. `selection_bias` `[E]` is added to the scores for the choice alone. With
    `num_groups`, a token chooses within the `top_groups` groups of experts whose two best scores have the largest sum.
    Ties go to the lowest id.

    `expert_ids` `[..., k]` takes the place of the choice, and the probabilities are those of these experts. A token
    that is given any id outside `[0, E)`, such as a row of -1, chooses for itself.
    """
    rule = Rule(k, score, renormalize, scale, num_groups, top_groups)
    if (found := top_k_at_once(logits, rule, None, selection_bias, expert_ids)) is not None:
        return found
    refuse_tensors("top_k", k=k, scale=scale)
    # The op's `float` would fix a number that a graph holds as a variable. It refuses what fails the comparisons.
    varies = any_symbolic(scale) and is_finite(scale)
    choice = k, score, renormalize, 1.0 if varies else scale, selection_bias, num_groups, top_groups
    ids, probs = torch.ops.moe.top_k.default(logits, *choice, expert_ids)
    return ids, probs * scale if varies else probs


def route(expert_ids: Tensor, num_experts: int, *, align: int = 1, capacity: int | None = None) -> Routing:
    """Order the slots of `expert_ids` `[T, k]` by expert, then by slot.

    An id outside `[0, num_experts)` drops its slot, and so does an expert that already has `capacity` slots.
    Each group is padded to a multiple of `align` rows.
    """
    return Routing(*torch.ops.moe.route(expert_ids, num_experts, align, capacity))


def route_mask(mask: Tensor, num_rows: int, *, align: int = 1) -> Routing:
    """Route by a mask `[T, E]` that has at most `num_rows` set entries; the last in sorted order lose if it has more.

    Slots and probabilities are then `[T, E]`.
    """
    return Routing(*torch.ops.moe.route_mask(mask, num_rows, align))


def permute(x: Tensor, routing: Routing) -> Tensor:
    """Copy tokens `[T, H]` to their rows `[R, H]`. Rows without a slot are zeros."""
    return torch.ops.moe.permute(x, *_maps("permute", routing))


def permute_probs(probs: Tensor, routing: Routing) -> Tensor:
    """Move probabilities `[T, k]` to their rows `[R]`. Rows without a slot get 0."""
    return torch.ops.moe.permute_probs(probs, *_maps("permute_probs", routing))


def unpermute(rows: Tensor, routing: Routing, probs: Tensor | None = None) -> Tensor:
    """Sum each token's rows, `[R, H]` to `[T, H]`, weighted by `probs` `[T, k]` if given."""
    return torch.ops.moe.unpermute(rows, *_maps("unpermute", routing), probs)


def sort_chunks(rows: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    """Cut the first dimension into chunks of `sizes` and put chunk `order[i]` i-th. Rows past the last are zeros."""
    return torch.ops.moe.sort_chunks(rows, sizes, order)
