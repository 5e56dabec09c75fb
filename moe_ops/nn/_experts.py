"""`Experts`, and the shared expert that every token goes through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._formats import FP8_OPTIONS
from .._functions import LoRA, experts
from .._ops.common.adapters import with_factors
from .._ops.common.dtensor import whole
from .._values.activations import ACTIVATIONS
from ._common import Device, as_tokens, checked_sizes, described, parameter, reset_linear
from ._prequantized import KINDS, Kind, with_copies
from ._state import LoadsWhole

Activation = str | Callable[[Tensor], Tensor]


class _MLPs(LoadsWhole):
    """The weights and options of MLPs. Unless they are stacked, there is one, and its weights are plain matrices."""

    _is_stacked: bool

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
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
        check = checked_sizes(
            "Experts", num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size
        )
        check.option("fp8", fp8, FP8_OPTIONS)
        if isinstance(activation, str) or not callable(activation):
            check.option("activation", activation, ACTIVATIONS)
            named = ACTIVATIONS[activation].inputs == 2
            check.that(gated in (None, named), lambda: f"gated must be {named} or None for {activation!r}, got {gated}")
            gated = named
        check.that(
            gated is not None,
            lambda: "gated must say whether a callable activation takes 2I columns (True) or I (False), got None",
        )
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.activation, self.fp8, self.alpha, self.limit = activation, fp8, alpha, limit
        stack = (num_experts,) if self._is_stacked else ()
        up_size = intermediate_size * (2 if gated else 1)
        self.w_up = parameter(*stack, up_size, hidden_size, device=device, dtype=dtype)
        self.w_down = parameter(*stack, hidden_size, intermediate_size, device=device, dtype=dtype)
        self.up_bias = parameter(*stack, up_size, device=device, dtype=dtype) if bias else None
        self.down_bias = parameter(*stack, hidden_size, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_linear(self.w_up, self.up_bias)
        reset_linear(self.w_down, self.down_bias)

    def _weights(self) -> dict[str, Any]:
        return {"w_up": self.w_up, "w_down": self.w_down, "up_bias": self.up_bias, "down_bias": self.down_bias}

    def _operands(self) -> dict[str, Any]:
        """The weights as `experts` takes them."""
        raise NotImplementedError

    def _with_copies(self, weights: dict[str, Any]) -> dict[str, Any]:
        return {name: with_copies(self, name, weight) for name, weight in weights.items()}

    def _options(self) -> dict[str, Any]:
        return {"activation": self.activation, "fp8": self.fp8, "alpha": self.alpha, "limit": self.limit}

    def extra_repr(self) -> str:
        options = described(self, "hidden_size", "intermediate_size", "activation", fp8=None, alpha=1.702, limit=7.0)
        return f"{options}, bias={self.up_bias is not None}"


class Experts(_MLPs):
    """`num_experts` MLPs, of which each token goes through those chosen for it.

    `w_up` is `[E, 2I, H]` with the gate half first, or `[E, I, H]` if ungated; `w_down` is `[E, H, I]`. `activation`,
    `fp8`, `alpha` and `limit` are those of `moe_ops.experts`. A callable activation also needs `gated`.
    """

    _is_stacked = True
    # What runs in place of `moe_ops.experts` once `moe_ops.parallel.ExpertParallel` has sharded the weights.
    _sharded: Callable[..., Tensor] | None = None

    def _operands(self) -> dict[str, Any]:
        """On one rank of expert parallelism, its own."""
        weights = {name: weight for name, weight in self._weights().items() if weight is not None}
        return {name: whole(each) if self._sharded is None else each.to_local() for name, each in weights.items()}

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        *,
        capacity: int | None = None,
        up_lora: LoRA | None = None,
        down_lora: LoRA | None = None,
    ) -> Tensor:
        """Tokens `[..., H]`, with their experts and probabilities `[..., k]`, to `[..., H]`.

        The adapters are those of all the experts. Their factors may be DTensors.
        """
        tokens = as_tokens("Experts", x, self.hidden_size)
        for name, choices in (("expert_ids", expert_ids), ("probs", probs)):
            if choices.ndim != x.ndim or choices.shape[:-1] != x.shape[:-1]:
                raise ValueError(
                    f"moe_ops.nn.Experts: {name} must have shape [..., k] with the leading sizes of x, "
                    f"{list(x.shape[:-1])}, got {list(choices.shape)}"
                )
        expert_ids, probs = (each.reshape(tokens.shape[0], each.shape[-1]) for each in (expert_ids, probs))
        options = {**self._options(), "capacity": capacity}
        if self._sharded is None:
            weights = self._with_copies(self._operands())
            options.update(up_lora=with_factors(up_lora, whole), down_lora=with_factors(down_lora, whole))
            y = experts(tokens, expert_ids, probs, **weights, **options)
        else:
            options.update(up_lora=up_lora, down_lora=down_lora)
            y = self._sharded(tokens, expert_ids, probs, self._weights(), options, self._with_copies)
        # Nothing else refers to `y`. Were the result a view, changing it in place would lose FSDP's hook on it.
        return torch.ops.aten._unsafe_view(y, x.shape)

    def extra_repr(self) -> str:
        sharding = "" if self._sharded is None else f", {self._sharded}"
        return f"num_experts={self.num_experts}, {super().extra_repr()}{sharding}"


class SharedExpert(_MLPs):
    """One MLP for all tokens. Its weights are plain matrices, which FSDP can shard by rows without padding."""

    _is_stacked = False

    def _operands(self) -> dict[str, Any]:
        return {name: whole(weight).unsqueeze(0) for name, weight in self._weights().items() if weight is not None}

    def forward(self, tokens: Tensor) -> Tensor:
        weights = self._with_copies(self._operands())
        expert_ids = tokens.new_zeros(tokens.shape[0], 1, dtype=torch.int32)
        return experts(tokens, expert_ids, tokens.new_ones(expert_ids.shape), **weights, **self._options())


KINDS.append(
    Kind(
        lambda module: module.fp8 if isinstance(module, _MLPs) else None,
        lambda module: {name: each for name, each in module._operands().items() if name.startswith("w_")},
    )
)
