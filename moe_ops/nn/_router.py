"""`Router`."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._functions import route
from .._ops.dtensor import whole
from .._runtime.dtypes import sum_dtype
from . import _scores
from ._common import Device, as_tokens, checked_sizes, described, parameter, reset_linear
from ._state import WideBuffer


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


class Router(WideBuffer):
    """Chooses `top_k` experts for each token, by scores that are computed in fp32.

    `score` is `"softmax"` or `"sigmoid"`. The chosen scores are divided by their sum if `renormalize` is set, and then
    multiplied by `scale`. `selection_bias` adds an fp32 buffer of that name to the scores for the choice alone. With
    `num_groups`, a token chooses within the `top_groups` groups of experts whose two best scores have the largest sum.
    `balance_loss` and `z_loss` weight the two parts of the auxiliary loss.
    """

    selection_bias: Tensor | None
    _buffer_name = "selection_bias"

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
        bias = torch.zeros(num_experts, device="cpu", dtype=self.weight.dtype) if selection_bias else None
        self._register_wide_buffer(bias, self.weight.device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.weight, None)
        if (bias := self._wide_buffer()) is not None:
            bias.zero_()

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
        bias = whole(self._wide_buffer())
        expert_ids = _scores.choose(logits.detach(), self.top_k, self.score, bias, self.num_groups, self.top_groups)
        probs = self._probs(logits, expert_ids)
        if self.scale != 1:
            probs = probs * self.scale
        if mask is not None:
            expert_ids, probs = torch.where(mask, expert_ids, -1), torch.where(mask, probs, 0)
        counts = route(expert_ids, self.num_experts).counts
        shape = (*x.shape[:-1], self.top_k)
        aux_loss = self._aux_loss(logits, counts, mask)
        return RouterOutput(expert_ids.view(shape), probs.view(shape), aux_loss, counts)

    def _probs(self, logits: Tensor, expert_ids: Tensor) -> Tensor:
        if self.score == "softmax" and not self.renormalize:
            return _scores.softmax(logits).gather(1, expert_ids)
        chosen = _scores.log_scores(logits.gather(1, expert_ids), self.score)
        return _scores.softmax(chosen) if self.renormalize else chosen.exp()

    def _aux_loss(self, logits: Tensor, counts: Tensor, mask: Tensor | None) -> Tensor:
        if not self.balance_loss and not self.z_loss:
            return logits.new_zeros(())
        slots = counts.sum().clamp(min=self.top_k).to(logits.dtype)
        losses = logits.new_zeros(logits.shape[0])
        if self.balance_loss:
            load = _scores.expectation(_scores.log_scores(logits, self.score), counts.to(logits.dtype))
            losses = losses + self.balance_loss * self.num_experts * load / slots
        if self.z_loss:
            losses = losses + self.z_loss * _scores.logsumexp(logits).square()
        if mask is not None:
            losses = torch.where(mask.squeeze(1), losses, 0)
        return losses.sum() * self.top_k / slots

    @torch.no_grad()
    def update_selection_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Move each expert's bias by `rate`: up if its count `[E]` is below the mean, and down if it is above."""
        bias = self._wide_buffer()
        if bias is None:
            raise ValueError("moe_ops.nn.Router: there is no selection bias to update; pass selection_bias=True")
        if counts.shape != (self.num_experts,):
            raise ValueError(
                f"moe_ops.nn.Router: counts must have shape [E] = [{self.num_experts}], got {list(counts.shape)}"
            )
        counts = counts.double()
        bias.add_((counts.mean() - counts).sign().to(bias.device, bias.dtype), alpha=rate)

    def extra_repr(self) -> str:
        options = described(
            self, "hidden_size", "num_experts", "top_k", "score", renormalize=False, scale=1.0, num_groups=1,
            top_groups=1, balance_loss=0.0, z_loss=0.0,
        )  # fmt: skip
        return options if self.selection_bias is None else f"{options}, selection_bias=True"
