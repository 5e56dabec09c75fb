"""`route` and `route_mask`."""

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import route as plain
from ..common.checks import INTEGERS, Checks
from ..common.library import call, composite, inner, pin

Routed = tuple[Tensor, Tensor, Tensor, Tensor]
_RETURNS = "(Tensor, Tensor, Tensor, Tensor)"


def _fake_routing(choices: Tensor, num_experts: int, num_rows: int) -> Routed:
    pin(choices.shape[1])
    row_of_slot, slot_of_row, offsets, counts = (
        choices.new_empty(shape, dtype=torch.int32)
        for shape in (choices.shape, (num_rows,), (num_experts,), (num_experts,))
    )
    return row_of_slot, slot_of_row, offsets, counts


@inner(
    f"_route(Tensor expert_ids, int num_experts, SymInt num_rows, int align, SymInt capacity) -> {_RETURNS}",
    plain=plain.route,
    program=lambda: _kernels.routing.route.route,
    varying=("expert_ids",),
)
def _route(expert_ids: Tensor, num_experts: int, num_rows: int) -> Routed:
    return _fake_routing(expert_ids, num_experts, num_rows)


@inner(
    f"_route_mask(Tensor mask, SymInt num_rows, int align) -> {_RETURNS}",
    plain=plain.route_mask,
    program=lambda: _kernels.routing.route.route_mask,
    varying=("mask",),
)
def _route_mask(mask: Tensor, num_rows: int) -> Routed:
    return _fake_routing(mask, mask.shape[1], num_rows)


def checked_route(check: Checks, expert_ids: Tensor, num_experts: int, align: int, capacity: int | None) -> Routed:
    slots = expert_ids.shape[0] * expert_ids.shape[1]
    check.row_limit("T * k", slots)
    if capacity is None:
        capacity = kept = slots
    else:
        check.at_least("capacity", capacity, 0)
        capacity, kept = torch.sym_min(slots, capacity), torch.sym_min(slots, num_experts * capacity)
    num_rows = kept + num_experts * (align - 1)
    check.row_limit("R", num_rows)
    return call("_route", expert_ids, num_experts, num_rows, align, capacity)


@composite(f"route(Tensor expert_ids, int num_experts, int align=1, SymInt? capacity=None) -> {_RETURNS}")
def route(expert_ids: Tensor, num_experts: int, align: int = 1, capacity: int | None = None) -> Routed:
    check = Checks("route")
    check.tensor("expert_ids", expert_ids, INTEGERS, "T, k")
    check.at_least("num_experts", num_experts, 1)
    check.at_least("align", align, 1)
    return checked_route(check, expert_ids, num_experts, align, capacity)


@composite(f"route_mask(Tensor mask, SymInt num_rows, int align=1) -> {_RETURNS}")
def route_mask(mask: Tensor, num_rows: int, align: int = 1) -> Routed:
    check = Checks("route_mask")
    check.tensor("mask", mask, (torch.bool, *INTEGERS), "T, E")
    check.at_least("E, the width of mask,", mask.shape[1], 1)
    check.at_least("num_rows", num_rows, 0)
    check.at_least("align", align, 1)
    padded_rows = num_rows + mask.shape[1] * (align - 1)
    check.row_limit("T * E", mask.shape[0] * mask.shape[1])
    check.row_limit("R", padded_rows)
    return call("_route_mask", mask, padded_rows, align)
