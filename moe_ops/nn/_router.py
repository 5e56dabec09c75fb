"""`Router`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._functions import route
from .._ops.dtensor import whole
from .._runtime.dtypes import sum_dtype
from ._common import Device, as_tokens, checked_sizes, described, parameter, reset_linear


class RouterOutput(NamedTuple):
    expert_ids: Tensor  # [..., k], int64, the best first
    probs: Tensor  # [..., k], fp32
    aux_loss: Tensor  # a scalar: the weighted load-balancing loss plus the weighted z-loss
    counts: Tensor  # [E], int32: the slots that chose each expert


def _wide_logits(tokens: Tensor, weight: Tensor) -> Tensor:
    dtype = sum_dtype(tokens.dtype)
    if tokens.is_meta:  # which autocast does not know
        return tokens.to(dtype) @ weight.to(dtype).T
    with torch.autocast(tokens.device.type, enabled=False):
        return tokens.to(dtype) @ weight.to(dtype).T


def _shares(scores: Tensor) -> Tensor:
    """Each row over its sum. Sigmoids can all underflow to 0."""
    return scores / (scores.sum(1, keepdim=True) + 1e-20)


class Router(torch.nn.Module):
    """Chooses `top_k` experts for each token, by scores that are computed in fp32.

    `score` is `"softmax"` or `"sigmoid"`. The chosen scores are divided by their sum if `renormalize` is set, and then
    multiplied by `scale`. `selection_bias` adds an fp32 buffer of that name to the scores for the choice alone. With
    `num_groups`, a token chooses within the `top_groups` groups of experts whose two best scores have the largest sum.
    `balance_loss` and `z_loss` weight the two parts of the auxiliary loss.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = False,
        scale: float = 1.0,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        balance_loss: float = 0.0,
        z_loss: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check = checked_sizes(
            "Router", hidden_size=hidden_size, num_experts=num_experts, top_k=top_k, num_groups=num_groups,
            top_groups=top_groups,
        )  # fmt: skip
        check.option("score", score, ("softmax", "sigmoid"))
        check.that(
            num_experts % num_groups == 0,
            lambda: f"num_groups must divide num_experts = {num_experts}, got {num_groups}",
        )
        check.that(
            top_groups <= num_groups, lambda: f"top_groups must be at most num_groups = {num_groups}, got {top_groups}"
        )
        eligible = num_experts // num_groups * top_groups
        check.that(top_k <= eligible, lambda: f"top_k must be at most the {eligible} eligible experts, got {top_k}")
        check.at_least("balance_loss", balance_loss, 0)
        check.at_least("z_loss", z_loss, 0)
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.num_groups, self.top_groups, self.balance_loss, self.z_loss = num_groups, top_groups, balance_loss, z_loss
        self.weight = parameter(num_experts, hidden_size, device=device, dtype=dtype)
        bias = torch.empty(num_experts, device=device, dtype=sum_dtype(self.weight.dtype)) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight, None)
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """Casting the module to 16 bits leaves the bias in fp32, as its updates are too small for them."""
        bias = self.selection_bias
        super()._apply(fn, recurse)
        if bias is not None and self.selection_bias is not None and self.selection_bias.element_size() < 4:
            self.selection_bias = bias.to(self.selection_bias.device, torch.float32)
        return self

    def forward(self, x: Tensor, mask: Tensor | None = None) -> RouterOutput:
        """Route tokens `[..., H]`. Where `mask` `[...]` is false, a token has ids of -1 and adds to no loss."""
        tokens = as_tokens("Router", x, self.hidden_size)
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"moe_ops.nn.Router: mask must have the shape of x without its last dimension, "
                    f"{list(x.shape[:-1])}, got {list(mask.shape)}"
                )
            mask = mask.reshape(-1, 1).bool()
            tokens = torch.where(mask, tokens, 0)
        logits = _wide_logits(tokens, whole(self.weight))
        scores = logits.softmax(1) if self.score == "softmax" else logits.sigmoid()
        expert_ids = self._choose(scores.detach())
        probs = scores.gather(1, expert_ids)
        if self.renormalize:
            probs = _shares(probs)
        if self.scale != 1:
            probs = probs * self.scale
        if mask is not None:
            expert_ids, probs = torch.where(mask, expert_ids, -1), torch.where(mask, probs, 0)
        counts = route(expert_ids, self.num_experts).counts
        shape = (*x.shape[:-1], self.top_k)
        aux_loss = self._aux_loss(logits, scores, counts, mask)
        return RouterOutput(expert_ids.view(shape), probs.view(shape), aux_loss, counts)

    def _choose(self, scores: Tensor) -> Tensor:
        if self.selection_bias is not None:
            scores = scores + whole(self.selection_bias)
        if self.top_groups < self.num_groups:
            groups = scores.unflatten(1, (self.num_groups, self.num_experts // self.num_groups))
            merit = groups.topk(min(2, groups.shape[2])).values.sum(2)
            barred = torch.ones_like(merit, dtype=torch.bool).scatter(1, merit.topk(self.top_groups).indices, False)
            scores = groups.masked_fill(barred.unsqueeze(2), -math.inf).flatten(1)
        return scores.topk(self.top_k).indices

    def _aux_loss(self, logits: Tensor, scores: Tensor, counts: Tensor, mask: Tensor | None) -> Tensor:
        if not self.balance_loss and not self.z_loss:
            return logits.new_zeros(())
        slots = counts.sum().clamp(min=self.top_k).to(logits.dtype)
        losses = logits.new_zeros(logits.shape[0])
        if self.balance_loss:
            shares = scores if self.score == "softmax" else _shares(scores)
            losses = losses + self.balance_loss * self.num_experts * (shares * (counts / slots)).sum(1)
        if self.z_loss:
            losses = losses + self.z_loss * logits.logsumexp(1).square()
        if mask is not None:
            losses = torch.where(mask.squeeze(1), losses, 0)
        return losses.sum() * self.top_k / slots

    @torch.no_grad()
    def update_selection_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Move each expert's bias by `rate`: up if its count `[E]` is below the mean, and down if it is above."""
        if self.selection_bias is None:
            raise ValueError("moe_ops.nn.Router: there is no selection bias to update; pass selection_bias=True")
        if counts.shape != (self.num_experts,):
            raise ValueError(
                f"moe_ops.nn.Router: counts must have shape [E] = [{self.num_experts}], got {list(counts.shape)}"
            )
        counts = counts.double()
        self.selection_bias.add_((counts.mean() - counts).sign().to(self.selection_bias.dtype), alpha=rate)

    def extra_repr(self) -> str:
        options = described(
            self, "hidden_size", "num_experts", "top_k", "score", renormalize=False, scale=1.0, num_groups=1,
            top_groups=1, balance_loss=0.0, z_loss=0.0,
        )  # fmt: skip
        return options if self.selection_bias is None else f"{options}, selection_bias=True"
