"""`MoE`, the whole layer."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._functions import route
from .._ops.common.checks import Checks
from .._runtime.compat import register_tuples
from ._common import Device, as_tokens, checked_sizes, described
from ._experts import Activation, Experts, SharedExpert
from ._router import Router, RouterOutput
from ._state import LoadsWhole, add_once, outside_inference_mode


class MoEOutput(NamedTuple):
    output: Tensor  # shaped like the input
    aux_loss: Tensor  # a scalar, already weighted
    counts: Tensor  # [E], int32: the slots that chose each expert, before any drop


register_tuples(MoEOutput, RouterOutput)


def _drop_least_likely(expert_ids: Tensor, probs: Tensor, num_experts: int, capacity: int) -> Tensor:
    """Routing drops later slots first, so route the slots in order of falling probability."""
    order = probs.detach().flatten().argsort(descending=True, stable=True)
    ranked = expert_ids.flatten()[order]
    kept = route(ranked.unsqueeze(1), num_experts, capacity=capacity).row_of_slot.squeeze(1) >= 0
    return torch.empty_like(ranked).scatter(0, order, torch.where(kept, ranked, -1)).view(expert_ids.shape)


class MoE(LoadsWhole):
    """A `router`, its `experts`, and optionally `shared` experts that every token goes through.

    With a `capacity_factor`, an expert takes at most `max(ceil(T * k / E * capacity_factor), min_capacity)` slots, and
    `drop_policy` says which lose: the last (`"position"`) or the least likely (`"probability"`). With `track_counts`,
    the tensor `total_counts` sums the counts of every call in training mode. The options from `score` to `z_loss` are
    those of `Router`, and the ones from `activation` to `limit` those of `Experts`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        num_shared_experts: int = 0,
        shared_intermediate_size: int | None = None,
        capacity_factor: float | None = None,
        min_capacity: int = 0,
        drop_policy: str = "position",
        track_counts: bool = False,
        score: str = "softmax",
        renormalize: bool = False,
        scale: float = 1.0,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int = 1,
        balance_loss: float = 0.0,
        z_loss: float = 0.0,
        activation: Activation = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        fp8: str | None = None,
        alpha: float = 1.702,
        limit: float = 7.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check = checked_sizes("MoE", hidden_size=hidden_size, intermediate_size=intermediate_size)
        check.at_least("num_shared_experts", num_shared_experts, 0)
        check.at_least("min_capacity", min_capacity, 0)
        check.option("drop_policy", drop_policy, ("position", "probability"))
        if shared_intermediate_size is not None:
            checked_sizes("MoE", shared_intermediate_size=shared_intermediate_size)
            check.at_least("num_shared_experts, given a shared_intermediate_size,", num_shared_experts, 1)
        self.capacity_factor, self.min_capacity, self.drop_policy = capacity_factor, min_capacity, drop_policy

        self.router = Router(
            hidden_size, num_experts, top_k, score=score, renormalize=renormalize, scale=scale,
            selection_bias=selection_bias, num_groups=num_groups, top_groups=top_groups, balance_loss=balance_loss,
            z_loss=z_loss, device=device, dtype=dtype,
        )  # fmt: skip
        mlp: dict[str, Any] = dict(
            activation=activation, gated=gated, bias=bias, fp8=fp8, alpha=alpha, limit=limit, device=device, dtype=dtype
        )
        self.experts = Experts(num_experts, hidden_size, intermediate_size, **mlp)
        # A sum of MLPs is one wider MLP.
        shared_size = num_shared_experts * (shared_intermediate_size or intermediate_size)
        self.shared = SharedExpert(1, hidden_size, shared_size, **mlp) if shared_size else None
        # Each rank has its own total. As a buffer, DDP would overwrite it with rank 0's before every step.
        self._total_counts = torch.zeros(num_experts, device=device, dtype=torch.int64) if track_counts else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_total_counts" not in state:  # older pickles hold a buffer
            state["_total_counts"] = state["_buffers"].pop("total_counts")
        super().__setstate__(state)

    def reset_parameters(self) -> None:
        for part in (self.router, self.experts, self.shared):
            if part is not None:
                part.reset_parameters()
        if self.total_counts is not None:
            self.total_counts.zero_()

    @property
    def total_counts(self) -> Tensor | None:
        # Loading by assignment replaces the weights of a module on the meta device, and nothing else.
        if self._total_counts is not None and self._total_counts.is_meta:
            return self._total_on(next(self.parameters(), self._total_counts).device)
        return self._total_counts

    @total_counts.setter
    def total_counts(self, total: Tensor | None) -> None:
        self._total_counts = total

    def _total_on(self, device: torch.device) -> Tensor:
        total = self._total_counts
        assert total is not None
        if total.device != device:
            with outside_inference_mode():
                total = torch.zeros_like(total, device=device) if total.is_meta else total.to(device)
            self._total_counts = total
        return total

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # Reading it moves it off the meta device if a loader has filled the weights.
        if (total := self.total_counts) is not None:
            self._total_on(fn(total).device)
        return super()._apply(fn, *args, **kwargs)

    @property
    def capacity_factor(self) -> float | None:
        return None if self._factor is None else self._factor[0] / self._factor[1]

    @capacity_factor.setter
    def capacity_factor(self, factor: float | None) -> None:
        Checks("nn.MoE").that(
            factor is None or 0 < factor < math.inf, lambda: f"capacity_factor must be positive or None, got {factor}"
        )
        # As a ratio, it keeps the capacity an integer expression of a symbolic token count.
        self._factor = None if factor is None else Fraction(factor).limit_denominator(10_000).as_integer_ratio()

    def _capacity(self, num_tokens: int) -> int | None:
        if self._factor is None:
            return None
        slots, experts = num_tokens * self.router.top_k * self._factor[0], self.router.num_experts * self._factor[1]
        return max((slots + experts - 1) // experts, self.min_capacity)

    def forward(self, x: Tensor, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> MoEOutput:
        """Tokens `[..., H]` to `[..., H]`. Where `mask` `[...]` is false, a token is routed to no expert.

        `expert_ids` `[..., k]` takes the place of the router's choice, as in `moe_ops.top_k`.
        """
        tokens = as_tokens("MoE", x, self.router.hidden_size)
        # A router of the user's own need not take the argument.
        given = {} if expert_ids is None else {"expert_ids": expert_ids}
        expert_ids, probs, aux_loss, counts = self.router(x, mask, **given)
        capacity = self._capacity(tokens.shape[0])
        if capacity is not None and self.drop_policy == "probability":
            expert_ids = _drop_least_likely(expert_ids, probs, self.router.num_experts, capacity)
        output = self.experts(x, expert_ids, probs, capacity=capacity)
        if self.shared is not None:
            output = output + self.shared(tokens).view(x.shape)
        if self._total_counts is not None and self.training:
            add_once(self._total_on(counts.device), counts)
        return MoEOutput(output, aux_loss, counts)

    def extra_repr(self) -> str:
        return described(self, capacity_factor=None, min_capacity=0, drop_policy="position")
