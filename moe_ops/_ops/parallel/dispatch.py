"""What a rank sends to the others: the checks and the two layouts of the expert-parallel exchange. No collectives."""

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..common.checks import Checks
from ..common.dtypes import operand_dtype
from ..common.library import composite, ops
from ..layer.checks import check_choices, check_gate, check_mlps
from ..layer.steps import Parameters
from ..routing.route import checked_route

OP = "parallel.experts"
# Expert ids travel beside the probabilities, as floats, which hold whole numbers exactly up to here.
_MAX_EXPERTS = 2**24


def check_division(check: Checks, num_experts: int, ranks: int) -> None:
    check.that(0 < num_experts <= _MAX_EXPERTS, lambda: f"num_experts must be between 1 and 2**24, got {num_experts}")
    check.that(
        num_experts % ranks == 0,
        lambda: f"num_experts must be a multiple of the {ranks} ranks that share the experts, got {num_experts}",
    )


def _once_per_rank(check: Checks, owners: Tensor, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Packed rows, one for each token and rank, and how many rows and slots each rank gets, `[W, 2]`."""
    choice = torch.arange(owners.shape[1], device=owners.device)
    repeated = ((owners.unsqueeze(2) == owners.unsqueeze(1)) & (choice < choice.unsqueeze(1))).any(2)
    row_of_slot, slot_of_row, _, rows = checked_route(check, torch.where(repeated, -1, owners), ranks, 1, None)
    _, _, _, slots = checked_route(check, owners, ranks, 1, None)
    return row_of_slot, slot_of_row, torch.stack([rows, slots], 1)


def _fixed_rows(check: Checks, owners: Tensor, ranks: int, rows_per_pair: int) -> tuple[Tensor, Tensor]:
    """One row for each slot, and exactly `rows_per_pair` rows for each rank.

    Filler slots queue behind the real ones, so that every rank's group reaches its capacity.
    """
    slots = owners.numel()
    filler = torch.arange(ranks, device=owners.device, dtype=owners.dtype).repeat(rows_per_pair)
    queue = torch.cat([owners.flatten(), filler]).unsqueeze(1)
    row_of_slot, slot_of_row, _, _ = checked_route(check, queue, ranks, 1, rows_per_pair)
    slot_of_row = slot_of_row[: ranks * rows_per_pair]
    return row_of_slot[:slots].view(owners.shape), torch.where(slot_of_row < slots, slot_of_row, -1)


@composite(
    "_plan_dispatch(Tensor x, Tensor expert_ids, Tensor probs, Tensor w_up, Tensor w_down, Tensor? up_bias,"
    " Tensor? down_bias, str? fp8, str? activation, float alpha, float limit, SymInt? capacity, int num_experts,"
    " int ranks, SymInt? rows_per_pair) -> (Tensor, Tensor, Tensor, Tensor)",
    bundles=dict(parameters=Parameters),
)
def _plan_dispatch(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    parameters: Parameters,
    fp8: str | None,
    activation: str | None,
    alpha: float,
    limit: float,
    capacity: int | None,
    num_experts: int,
    ranks: int,
    rows_per_pair: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The choices `[T, k, 2]`, the two maps between slots and rows to send, and the sizes if they are not fixed.

    A choice is an expert's id plus one, so that the zeros of a padding row name no expert, and its probability.
    """
    check = Checks(OP)
    check_division(check, num_experts, ranks)
    check_choices(check, x, expert_ids, probs)
    check_mlps(check, x, parameters, fp8=fp8, activation=activation)
    check_gate(check, activation, alpha, limit)
    share, held = num_experts // ranks, parameters.w_down.shape[0]
    check.that(
        held == share,
        lambda: f"w_up and w_down must hold this rank's {share} of the {num_experts} experts, got {held}",
    )
    ids = expert_ids.long()
    if capacity is None:
        kept = (ids >= 0) & (ids < num_experts)
    else:
        kept = checked_route(check, expert_ids, num_experts, 1, capacity)[0] >= 0
    ids = torch.where(kept, ids, -1).int()
    owners = torch.where(kept, ids // share, -1)
    dtype = sum_dtype(probs.dtype)
    choices = torch.stack([(ids + 1).to(dtype), probs.to(dtype)], 2)
    if rows_per_pair is None:
        return choices, *_once_per_rank(check, owners, ranks)
    check.at_least("rows_per_pair", rows_per_pair, 1)
    return choices, *_fixed_rows(check, owners, ranks, rows_per_pair), owners.new_empty(0, 2)


@composite("_tokens_to_send(Tensor x, Tensor row_of_slot, Tensor slot_of_row) -> Tensor")
def _tokens_to_send(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    """Tokens travel in the dtype in which they are multiplied. Dynamo cannot trace the dtype rule outside an op."""
    return ops.permute(x.to(operand_dtype(x)), row_of_slot, slot_of_row)
