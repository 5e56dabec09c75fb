"""`ExpertParallel`, for `parallelize_module`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from .._ops.common.adapters import with_factors
from .._ops.common.checks import Checks
from .._ops.common.dtensor import divide_gradient, is_dtensor
from .._ops.parallel.dispatch import check_division
from ..nn import Experts, MoE
from ._exchange import Exchange
from ._experts import exchange_of, experts

_OP = "parallel.ExpertParallel"


@dataclass(frozen=True)
class _ShardedLayer:
    """`moe_ops.experts` for weights that are DTensors sharded by expert. It holds no group, so it can be copied."""

    rows_per_pair: int | None
    average_gradients: bool
    exchange: str | Exchange = "all_to_all"
    dropped: Tensor | None = None

    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        probs: Tensor,
        weights: dict[str, Any],
        options: dict[str, Any],
        with_copies: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> Tensor:
        w_up = weights["w_up"]
        if not is_dtensor(w_up) or w_up.device_mesh.ndim != 1:
            raise ValueError(
                f"moe_ops.{_OP}: w_up must be a DTensor on the experts' one-dimensional mesh while the layer runs; "
                "load weights in place, and under fully_shard call the module rather than its forward"
            )
        mesh = w_up.device_mesh
        divisor = mesh.size() if self.average_gradients else 1
        local: dict[str, Any] = {
            name: divide_gradient(weight.to_local(), divisor) for name, weight in weights.items() if weight is not None
        }

        def own_share(factor: Any) -> Tensor:
            if is_dtensor(factor):
                if factor.device_mesh != mesh or tuple(factor.placements) != (Shard(0),):
                    raise ValueError(
                        f"moe_ops.{_OP}: an adapter's factor must be a plain tensor, or a DTensor with the placement "
                        f"Shard(0) on the experts' mesh, got {factor.placements} on {factor.device_mesh}"
                    )
                return divide_gradient(factor.to_local(), divisor)
            if not isinstance(factor, Tensor) or factor.ndim != 3 or factor.shape[0] != w_up.shape[0]:
                got = list(factor.shape) if isinstance(factor, Tensor) else type(factor).__name__
                raise ValueError(
                    f"moe_ops.{_OP}: an adapter's factors must have the shapes [E, r, in] and [E, out, r], for all "
                    f"E = {w_up.shape[0]} experts, got {got}"
                )
            # Its gradient is zero on the other ranks, so data parallelism's mean over the ranks does the dividing.
            share = local["w_up"].shape[0]
            return factor.narrow(0, mesh.get_local_rank() * share, share)

        options = options | {name: with_factors(options[name], own_share) for name in ("up_lora", "down_lora")}
        return experts(
            x, expert_ids, probs, **with_copies(local), num_experts=w_up.shape[0], group=mesh, exchange=self.exchange,
            rows_per_pair=self.rows_per_pair, dropped=self.dropped, **options,
        )  # fmt: skip

    def __repr__(self) -> str:
        exchange = exchange_of(_OP, self.exchange, self.rows_per_pair)
        return f"ExpertParallel(exchange={exchange}, average_gradients={self.average_gradients})"


class ExpertParallel(ParallelStyle):
    """Shards the experts of a `moe_ops.nn.Experts` or `moe_ops.nn.MoE` over a one-dimensional mesh.

    The experts' parameters become DTensors with the placement `Shard(0)`. Inputs and outputs stay ordinary tensors,
    each rank's own tokens. A router and shared experts are left to data parallelism, like the rest of the model.

    With `average_gradients`, the experts' gradients are those of the mean of the ranks' losses, as FSDP and DDP make
    the other parameters'; without it, of their sum. `exchange` and `rows_per_pair` are those of
    `moe_ops.parallel.experts`. The experts' new attribute `dropped` counts the slots that `rows_per_pair` has dropped.
    """

    def __init__(
        self,
        *,
        exchange: str | Exchange = "all_to_all",
        rows_per_pair: int | None = None,
        average_gradients: bool = True,
    ) -> None:
        super().__init__()
        if rows_per_pair is not None:
            Checks(_OP).at_least("rows_per_pair", rows_per_pair, 1)
        exchange_of(_OP, exchange, rows_per_pair)
        self._layer = _ShardedLayer(rows_per_pair, average_gradients, exchange)

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        target = module.experts if isinstance(module, MoE) else module
        if not isinstance(target, Experts):
            raise TypeError(
                f"moe_ops.{_OP}: module must be a moe_ops.nn.Experts or moe_ops.nn.MoE, got {type(module).__name__}; "
                "other modules can call moe_ops.parallel.experts"
            )
        check = Checks(_OP)
        check.that(device_mesh.ndim == 1, lambda: f"the mesh must have one dimension, got {device_mesh.ndim}")
        check_division(check, target.num_experts, device_mesh.size())
        check.that(
            not is_dtensor(target.w_up), lambda: "the experts are sharded already; apply this once, before fully_shard"
        )
        # Any other parameters, such as a callable activation's, belong to no one expert.
        weights = {name: weight for name, weight in target._weights().items() if weight is not None}
        derived = [name for name, weight in weights.items() if not isinstance(weight, torch.nn.Parameter)]
        check.that(not derived, lambda: f"{derived[0]} must be a parameter; remove its parametrisation or pruning")
        # The module changes only once every collective has succeeded.
        shards = {
            name: distribute_tensor(weight.detach(), device_mesh, [Shard(0)], src_data_rank=self.src_data_rank)
            for name, weight in weights.items()
        }
        for name, shard in shards.items():
            target.register_parameter(name, torch.nn.Parameter(shard, weights[name].requires_grad))
        # It is no buffer, which `to_empty` would fill with noise and DDP overwrite with another rank's.
        target.dropped = torch.zeros((), dtype=torch.int64, device=device_mesh.device_type)
        torch._dynamo.mark_static_address(target.dropped)  # a compiled CUDA graph may write only to such an input
        drops = getattr(exchange_of(_OP, self._layer.exchange, self._layer.rows_per_pair), "rows_per_pair", None)
        target._sharded = replace(self._layer, dropped=target.dropped if drops else None)
        return module

    def __repr__(self) -> str:
        return repr(self._layer)
