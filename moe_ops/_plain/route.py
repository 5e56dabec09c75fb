"""Routing by a stable sort."""

import torch
from torch import Tensor


def route(expert_ids: Tensor, num_experts: int, num_rows: int, align: int, capacity: int) -> tuple[Tensor, ...]:
    ids = expert_ids.flatten().long()
    # Dropped slots form one more group, which keeps no rows.
    ids = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    groups, slots = ids.sort(stable=True)
    demand = torch.bincount(ids, minlength=num_experts + 1)

    wanted = demand.clamp(max=capacity)
    wanted[num_experts] = 0
    budget = num_rows - num_experts * (align - 1)
    kept = torch.minimum(wanted, (budget - (wanted.cumsum(0) - wanted)).clamp(min=0))
    padded = (kept + align - 1) // align * align
    ends = padded.cumsum(0)

    ranks = torch.arange(len(ids), device=ids.device) - (demand.cumsum(0) - demand)[groups]
    placed = ranks < kept[groups]
    slots, rows = slots[placed], ((ends - padded)[groups] + ranks)[placed]
    row_of_slot, slot_of_row = (ids.new_full((size,), -1, dtype=torch.int32) for size in (len(ids), num_rows))
    row_of_slot[slots], slot_of_row[rows] = rows.int(), slots.int()
    return row_of_slot.view(expert_ids.shape), slot_of_row, ends[:-1].int(), demand[:-1].int()


def route_mask(mask: Tensor, num_rows: int, align: int) -> tuple[Tensor, ...]:
    tokens, experts = mask.shape
    return route(
        torch.where(mask.bool(), torch.arange(experts, device=mask.device), -1), experts, num_rows, align, tokens
    )
