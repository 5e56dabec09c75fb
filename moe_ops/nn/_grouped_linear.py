"""`GroupedLinear`."""

from typing import Any

import torch
from torch import Tensor

from .._formats import FP8_OPTIONS
from .._functions import LoRA, grouped_mm
from .._ops.common.adapters import with_factors
from .._ops.common.dtensor import is_dtensor, whole
from ._common import Device, checked_sizes, described, parameter, reset_linear
from ._state import LoadsWhole


def _for_groups(weight: Any, offsets: Tensor) -> Any:
    """A DTensor's local experts if `offsets` describes just those, and otherwise all of the weight."""
    if is_dtensor(weight) and offsets.numel() != weight.shape[0] and weight.to_local().shape[1:] == weight.shape[1:]:
        return weight.to_local()
    return whole(weight)


class GroupedLinear(LoadsWhole):
    """One linear layer for each expert, applied to rows that are grouped by expert.

    `weight` is `[E, out_features, in_features]` and `bias` is `[E, out_features]`.
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        fp8: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check = checked_sizes(
            "GroupedLinear", num_experts=num_experts, in_features=in_features, out_features=out_features
        )
        check.option("fp8", fp8, FP8_OPTIONS)
        self.num_experts, self.in_features, self.out_features, self.fp8 = num_experts, in_features, out_features, fp8
        self.weight = parameter(num_experts, out_features, in_features, device=device, dtype=dtype)
        self.bias = parameter(num_experts, out_features, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight, self.bias)

    def forward(self, rows: Tensor, offsets: Tensor, *, lora: LoRA | None = None) -> Tensor:
        """`[R, in_features]` to `[R, out_features]`. `offsets` `[E]` holds each group's end. `lora` adapts `weight`."""
        weight, bias = _for_groups(self.weight, offsets), _for_groups(self.bias, offsets)
        lora = with_factors(lora, lambda factor: _for_groups(factor, offsets))
        return grouped_mm(rows, weight.mT, offsets, bias, fp8=self.fp8, lora=lora)

    def extra_repr(self) -> str:
        return (
            f"{described(self, 'num_experts', 'in_features', 'out_features', fp8=None)}, bias={self.bias is not None}"
        )
