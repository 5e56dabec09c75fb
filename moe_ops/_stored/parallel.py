"""Up to format version 2, one op both checked a call of `parallel.experts` and planned its exchange."""

from typing import Any

from torch import Tensor

from .._ops.common.dtypes import operand_dtype
from .._ops.common.library import composite, ops
from .._ops.layer.arguments import WEIGHTS


@composite(
    f"_plan_dispatch(Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, str? fp8, str? activation, float alpha,"
    " float limit, SymInt? capacity, int num_experts, int ranks, SymInt? rows_per_pair)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def _plan_dispatch(arguments: tuple[Any, ...]) -> tuple[Tensor, ...]:
    _, ids, probs = ops._to_dispatch(*arguments[:-1])
    *plan, sizes = ops._plan_rows(ids, probs, *arguments[-3:])
    return *plan, sizes if arguments[-1] is None else plan[1].new_empty(0, 2)


@composite("_tokens_to_send(Tensor x, Tensor row_of_slot, Tensor slot_of_row) -> Tensor")
def _tokens_to_send(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    return ops.permute(x.to(operand_dtype(x)), row_of_slot, slot_of_row)
