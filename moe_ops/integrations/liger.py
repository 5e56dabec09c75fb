"""Liger's fused linear cross-entropy, under its name and signature. Liger need not be installed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._functions import linear_cross_entropy, token_logprobs
from .._ops.common.checks import FLOATS, Checks
from .._runtime.dtypes import sum_dtype

__all__ = ["CrossEntropyOutput", "LigerFusedLinearCrossEntropyLoss"]

_NAME = "integrations.liger.LigerFusedLinearCrossEntropyLoss"


@dataclass
class CrossEntropyOutput:
    """The result when a `return_*` option is set. Only `loss` has a gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    count = weights.sum()
    return values.sum() / torch.where(count == 0, 1, count)


class LigerFusedLinearCrossEntropyLoss(nn.Module):
    """The cross-entropy of a linear head, called as `(weight, input, target, bias)`.

    `lse_square_scale` weights the z-loss. `use_token_scaling` multiplies each token's loss by its target's detached
    probability. Sums are always fp32, so `accum_dtype` has no effect.
    """

    ce_weight: Tensor | None

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__()
        check = Checks(_NAME)
        check.tensor("ce_weight", ce_weight, FLOATS, "V")
        check.at_least("lse_square_scale", lse_square_scale, 0)
        check.that(0 <= label_smoothing <= 1, lambda: f"label_smoothing must be in [0, 1], got {label_smoothing}")
        check.option("reduction", reduction, ("mean", "sum", "none"))
        check.that(softcap is None or softcap > 0, lambda: f"softcap must be positive or None, got {softcap}")
        # Like Liger's it is not in the state dict, so nothing could restore a buffer that a loader wipes or rounds.
        self.ce_weight = None if ce_weight is None else ce_weight.detach()
        self.ignore_index = ignore_index
        self.lse_square_scale = lse_square_scale
        self.label_smoothing = label_smoothing
        self.reduction = reduction
        self.softcap = softcap
        self.return_z_loss = return_z_loss
        self.accum_dtype = accum_dtype
        self.use_token_scaling = use_token_scaling
        self.return_token_accuracy = return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "ce_weight" not in state:  # older pickles hold a buffer
            state["ce_weight"] = state["_buffers"].pop("ce_weight")
        super().__setstate__(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        if self.ce_weight is not None and not self.ce_weight.is_meta:
            moved = fn(self.ce_weight)
            if not moved.is_meta:
                self.ce_weight = self.ce_weight.to(moved.device, sum_dtype(moved.dtype))
        return super()._apply(fn, *args, **kwargs)

    def _class_weights(self, check: Checks, device: torch.device) -> Tensor | None:
        """FSDP and loaders move only parameters and buffers, so the first call may find these elsewhere."""
        weights = self.ce_weight
        if weights is None or weights.device == device:
            return weights
        check.that(not weights.is_meta, lambda: "ce_weight has no values; make it outside the meta device")
        weights = weights.to(device)
        if not weights.is_meta:
            self.ce_weight = weights
        return weights

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        check = Checks(_NAME)
        check.same_shape("target", target, "_input (the second argument) without its last dimension", _input.shape[:-1])
        check.tensor("lin_weight", lin_weight, FLOATS, "V, H")
        ce_weight = self._class_weights(check, _input.device)
        check.tensor("ce_weight", ce_weight, FLOATS, "V", lin_weight.shape[0])
        head: dict[str, Any] = {"linear_bias": bias, "ignore_index": self.ignore_index, "softcap": self.softcap}
        classes: dict[str, Any] = {"weight": ce_weight, "label_smoothing": self.label_smoothing, "skip_ignored": True}
        reports = self.return_z_loss or self.return_token_accuracy or self.return_predicted_tokens
        # Liger's mean divides the z-loss by the number of tokens, but the rest by the sum of their class weights.
        two_means = self.reduction == "mean" and ce_weight is not None and self.lse_square_scale != 0
        if not (reports or two_means or self.use_token_scaling):
            return linear_cross_entropy(
                _input, lin_weight, target, reduction=self.reduction, z_loss=self.lse_square_scale, **head, **classes
            )

        stats = token_logprobs(_input, lin_weight, target, **head)
        counted = target != self.ignore_index
        weights = counted.to(stats.lse.dtype)
        if ce_weight is not None:
            weights = weights * ce_weight[target.long().clamp(0, lin_weight.shape[0] - 1)]
        if self.label_smoothing:
            losses = linear_cross_entropy(_input, lin_weight, target, reduction="none", **head, **classes)
        else:
            losses = -stats.logprob * weights
        z_losses = self.lse_square_scale * torch.where(counted, stats.lse, 0).square()
        if self.use_token_scaling:
            confidence = stats.logprob.detach().exp()
            losses, z_losses = losses * confidence, z_losses * confidence
        z_loss = self._reduce(z_losses, counted)
        loss = self._reduce(losses, weights) + z_loss
        if not reports:
            return loss

        output = CrossEntropyOutput(loss, z_loss.detach() if self.return_z_loss else None)
        if self.return_token_accuracy:
            correct = (counted & (stats.argmax == target)).float()
            output.token_accuracy = correct if self.reduction == "none" else _mean(correct, counted)
        if self.return_predicted_tokens:
            output.predicted_tokens = torch.where(counted, stats.argmax, -1).long()
        return output

    def _reduce(self, values: Tensor, weights: Tensor) -> Tensor:
        if self.reduction == "none":
            return values
        return values.sum() if self.reduction == "sum" else _mean(values, weights)
