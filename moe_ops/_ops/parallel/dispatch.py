"""What a rank sends to the others: the checks, and the two layouts of the all-to-all. No collectives."""

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..common.checks import Checks
from ..common.dtypes import operand_dtype
from ..common.library import composite, inner
from ..layer.arguments import WEIGHTS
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


@composite(
    f"_to_dispatch(Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, str? fp8, str? activation, float alpha,"
    " float limit, SymInt? capacity, int num_experts, int ranks, Tensor? dropped=None) -> (Tensor, Tensor, Tensor)",
    bundles=dict(parameters=Parameters),
)
def _to_dispatch(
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
    dropped: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens in the products' dtype, the ids that `capacity` leaves, and the probabilities in fp32 or wider.

    Dynamo can trace neither the checks nor the dtype rule outside an op.
    """
    check = Checks(OP)
    check_division(check, num_experts, ranks)
    check_choices(check, x, expert_ids, probs)
    check_mlps(check, x, parameters, fp8=fp8, activation=activation)
    check_gate(check, activation, alpha, limit)
    check.tensor("dropped", dropped, (torch.int64,))
    check.that(dropped is None or dropped.numel() == 1, lambda: "dropped must have one element")
    share, held = num_experts // ranks, parameters.w_down.shape[0]
    check.that(
        held == share,
        lambda: f"w_up and w_down must hold this rank's {share} of the {num_experts} experts, got {held}",
    )
    if capacity is not None:
        kept = checked_route(check, expert_ids, num_experts, 1, capacity)[0] >= 0
        expert_ids = torch.where(kept, expert_ids.int(), -1)
    return x.to(operand_dtype(x)), expert_ids, probs.to(sum_dtype(probs.dtype))


def _once_per_rank(check: Checks, owners: Tensor, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Packed rows, one for each token and rank, and how many rows and slots each rank gets, `[W, 2]`."""
    choice = torch.arange(owners.shape[1], device=owners.device)
    repeated = ((owners.unsqueeze(2) == owners.unsqueeze(1)) & (choice < choice.unsqueeze(1))).any(2)
    row_of_slot, slot_of_row, _, rows = checked_route(check, torch.where(repeated, -1, owners), ranks, 1, None)
    _, _, _, slots = checked_route(check, owners, ranks, 1, None)
    return row_of_slot, slot_of_row, torch.stack([rows, slots], 1)


def _fixed_rows(check: Checks, owners: Tensor, ranks: int, rows_per_pair: int) -> tuple[Tensor, Tensor, Tensor]:
    """One row for each slot, exactly `rows_per_pair` rows for each rank, and how many slots found none.

    Filler slots queue behind the real ones, so that every rank's group reaches its capacity.
    """
    slots = owners.numel()
    filler = torch.arange(ranks, device=owners.device, dtype=owners.dtype).repeat(rows_per_pair)
    queue = torch.cat([owners.flatten(), filler]).unsqueeze(1)
    row_of_slot, slot_of_row, _, counts = checked_route(check, queue, ranks, 1, rows_per_pair)
    slot_of_row, dropped = slot_of_row[: ranks * rows_per_pair], (counts - 2 * rows_per_pair).clamp(min=0).sum()
    return row_of_slot[:slots].view(owners.shape), torch.where(slot_of_row < slots, slot_of_row, -1), dropped


@composite(
    "_plan_rows(Tensor expert_ids, Tensor probs, int num_experts, int ranks, SymInt? rows_per_pair)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def _plan_rows(
    expert_ids: Tensor, probs: Tensor, num_experts: int, ranks: int, rows_per_pair: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The choices `[T, k, 2]`, the two maps between slots and rows to send, and the sizes or else the drops.

    A choice is an expert's id plus one, so that the zeros of a padding row name no expert, and its probability.
    """
    check, ids = Checks(OP), expert_ids.long()
    kept = (ids >= 0) & (ids < num_experts)
    ids = torch.where(kept, ids, -1).int()
    owners = torch.where(kept, ids // (num_experts // ranks), -1)
    choices = torch.stack([(ids + 1).to(probs.dtype), probs], 2)
    if rows_per_pair is None:
        return choices, *_once_per_rank(check, owners, ranks)
    check.at_least("rows_per_pair", rows_per_pair, 1)
    return choices, *_fixed_rows(check, owners, ranks, rows_per_pair)


def _add_in_forward(total: Tensor, count: Tensor) -> None:
    if torch._C._current_graph_task_id() == -1:
        total.add_(count)


@inner("_count_(Tensor(a!) total, Tensor count) -> ()", everywhere=_add_in_forward)
def _count(total: Tensor) -> None:
    """Adds to `total`, but not when checkpointing repeats the call in backward."""
