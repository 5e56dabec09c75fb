"""Routing by a stable sort."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sorted_slots(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots' experts in order, those slots, and where each expert's end. Dropped slots form one more group."""
    groups, slots = (
        expert_ids.flatten().long().clamp(-1, num_experts).remainder_(num_experts + 1).int().sort(stable=True)
    )
    experts = torch.arange(num_experts, dtype=torch.int32, device=groups.device)
    return groups, slots, torch.searchsorted(groups, experts, right=True, out_int32=True)


def route(expert_ids: Tensor, num_experts: int, num_rows: int, align: int, capacity: int) -> tuple[Tensor, ...]:
    groups, slots, ends = sorted_slots(expert_ids, num_experts)
    rows, starts = torch.arange(len(slots), dtype=torch.int32, device=slots.device), F.pad(ends, (1, -1))
    counts, dropped = ends - starts, groups == num_experts
    if align == 1 and num_rows == len(slots) <= capacity:  # each slot's row is its place in the order
        rows, slot_of_row = rows.masked_fill_(dropped, -1), slots.int().masked_fill_(dropped, -1)
    else:
        wanted, budget = counts.long().clamp(max=capacity), num_rows - num_experts * (align - 1)
        kept = torch.minimum(wanted, (budget - (wanted.cumsum(0) - wanted)).clamp(min=0))
        padded = (kept + align - 1) // align * align
        ends, owners = padded.cumsum(0), groups.clamp(max=num_experts - 1)
        ranks = rows - starts[owners]
        rows = ((ends - padded)[owners] + ranks).masked_fill_(dropped | (ranks >= kept[owners]), -1)
        # The slots without a row go to a spare one.
        slot_of_row = groups.new_full((num_rows + 1,), -1).scatter_(0, rows % (num_rows + 1), slots.int())[:-1]
    row_of_slot = torch.empty_like(groups).scatter_(0, slots, rows.int())
    return row_of_slot.view(expert_ids.shape), slot_of_row, ends.int(), counts


def route_mask(mask: Tensor, num_rows: int, align: int) -> tuple[Tensor, ...]:
    tokens, experts = mask.shape
    return route(
        torch.where(mask.bool(), torch.arange(experts, device=mask.device), -1), experts, num_rows, align, tokens
    )
