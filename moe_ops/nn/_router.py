"""`Router`."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.common.arguments import is_finite
from .._ops.common.dtensor import whole
from .._ops.routing.router import route_tokens
from .._ops.routing.top_k import check_rule
from .._values.routing import Rule
from ._common import Device, as_tokens, checked_sizes, described, parameter, reset_linear
from ._state import WideBuffer


class RouterOutput(NamedTuple):
    expert_ids: Tensor  # [..., k], int64, the best first
    probs: Tensor  # [..., k], fp32
    aux_loss: Tensor  # a scalar: the weighted load-balancing loss plus the weighted z-loss
    counts: Tensor  # [E], int32: the slots that chose each expert


class Router(WideBuffer):
    """Chooses `top_k` experts for each token, by scores that are computed in fp32.

    The options from `score` to `top_groups` are those of `moe_ops.top_k`, but that `selection_bias` says whether there
    is an fp32 buffer of that name. `balance_loss` and `z_loss` weight the two parts of the auxiliary loss.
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
        number = 1.0 if isinstance(scale, Tensor) else scale
        check_rule(check, Rule(top_k, score, renormalize, number, num_groups, top_groups), num_experts, "top_k")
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

    def forward(self, x: Tensor, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> RouterOutput:
        """Route tokens `[..., H]`. Where `mask` `[...]` is false, a token has ids of -1 and adds to no loss.

        `expert_ids` `[..., k]` takes the place of the choice, as in `moe_ops.top_k`.
        """
        tokens = as_tokens("Router", x, self.hidden_size)
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"moe_ops.nn.Router: mask must have the shape of x without its last dimension, "
                    f"{list(x.shape[:-1])}, got {list(mask.shape)}"
                )
            mask = mask.reshape(-1).bool()
        if expert_ids is not None:
            if not isinstance(expert_ids, Tensor):
                raise TypeError(f"moe_ops.nn.Router: expert_ids must be a tensor, got {type(expert_ids).__name__}")
            if expert_ids.shape != (*x.shape[:-1], self.top_k):
                raise ValueError(
                    f"moe_ops.nn.Router: expert_ids must have shape [..., k] = {[*x.shape[:-1], self.top_k]}, "
                    f"got {list(expert_ids.shape)}"
                )
            expert_ids = expert_ids.reshape(-1, self.top_k)
        rule = Rule(
            k=self.top_k, score=self.score, renormalize=self.renormalize, scale=self.scale, num_groups=self.num_groups,
            top_groups=self.top_groups, balance_loss=self.balance_loss, z_loss=self.z_loss,
        )  # fmt: skip
        weight, bias = whole(self.weight), whole(self._wide_buffer())
        expert_ids, probs, aux_loss, counts = route_tokens(tokens, weight, bias, mask, rule, expert_ids)
        if x.ndim != 2:
            expert_ids, probs = (each.view(*x.shape[:-1], self.top_k) for each in (expert_ids, probs))
        return RouterOutput(expert_ids, probs, aux_loss, counts)

    @torch.no_grad()
    def update_selection_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Move each expert's bias by `rate`: up if its count `[E]` is below the mean, and down if it is above."""
        bias = self._wide_buffer()
        if bias is None:
            raise ValueError("moe_ops.nn.Router: there is no selection bias to update; pass selection_bias=True")
        if not isinstance(counts, Tensor):
            raise TypeError(
                f"moe_ops.nn.Router: counts must be a tensor, got {type(counts).__name__}; a MoE has total_counts only "
                "with track_counts=True"
            )
        if not is_finite(rate):
            raise ValueError(f"moe_ops.nn.Router: rate must be finite, got {rate}")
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
