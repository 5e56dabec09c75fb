"""`LinearCrossEntropyLoss`."""

import torch
from torch import Tensor

from .._functions import linear_cross_entropy
from .._ops.common.dtensor import whole
from .._ops.head.loss import check_loss_options
from ._common import Device, checked_sizes, described, reset_linear
from ._state import WideBuffer


class LinearCrossEntropyLoss(WideBuffer):
    """A linear head and its cross-entropy, without holding all of the logits.

    The head is the `torch.nn.Linear` named `linear`, whose weight can be tied to an embedding. `weight` `[V]` weights
    the classes. The other options are those of `moe_ops.linear_cross_entropy`.
    """

    weight: Tensor | None
    _buffer_name = "weight"
    # For a module that was pickled without it.
    skip_ignored = False

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        weight: Tensor | None = None,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        z_loss: float = 0.0,
        low_memory: bool = False,
        skip_ignored: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check = checked_sizes("LinearCrossEntropyLoss", in_features=in_features, num_classes=num_classes)
        check_loss_options(check, num_classes, weight, reduction, label_smoothing, z_loss)
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device=device, dtype=dtype)
        self._given_weight = weight
        self._register_wide_buffer(weight, self.linear.weight.device)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.softcap, self.logit_scale, self.z_loss, self.low_memory = softcap, logit_scale, z_loss, low_memory
        self.skip_ignored = skip_ignored

    def reset_parameters(self) -> None:
        reset_linear(self.linear.weight, self.linear.bias)
        weight = self._wide_buffer()
        if weight is not None and self._given_weight is not None and not self._given_weight.is_meta:
            weight.copy_(self._given_weight)

    def _head(self) -> tuple[Tensor, Tensor | None]:
        if type(self.linear).forward is not torch.nn.Linear.forward:
            raise TypeError(
                f"moe_ops.nn.LinearCrossEntropyLoss: linear must be a torch.nn.Linear, since only its weight and bias "
                f"are used, got {type(self.linear)}; merge its adapter first, or leave it out of the adapted modules"
            )
        return whole(self.linear.weight), whole(self.linear.bias)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of `input` `[..., H]` against the labels `target` `[...]`."""
        weight, bias = self._head()
        return linear_cross_entropy(
            input,
            weight,
            target,
            linear_bias=bias,
            weight=whole(self._wide_buffer()),
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            z_loss=self.z_loss,
            low_memory=self.low_memory,
            skip_ignored=self.skip_ignored,
        )

    def logits(self, input: Tensor) -> Tensor:
        """The logits `[..., V]` that the loss is taken over, scaled and capped, for sampling."""
        (weight, bias), scale = self._head(), self.logit_scale
        if input.dtype == torch.float16 and 0 < abs(scale) < 1:  # the unscaled logits may not fit
            input, bias, scale = input * scale, None if bias is None else bias * scale, 1.0
        bias = None if bias is None else bias.to(input.dtype)
        logits = torch.nn.functional.linear(input, weight.to(input.dtype), bias) * scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def extra_repr(self) -> str:
        return described(
            self, "reduction", ignore_index=-100, label_smoothing=0.0, softcap=None, logit_scale=1.0, z_loss=0.0,
            low_memory=False, skip_ignored=False,
        )  # fmt: skip
