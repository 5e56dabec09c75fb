"""An override of torchtitan's routed experts: `--override moe_ops.integrations.torchtitan.routed_experts`."""

from dataclasses import dataclass
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

from .. import _functions as functions
from .. import parallel
from .._formats import FP8_OPTIONS
from .._ops.common.checks import Checks

_OP = "integrations.torchtitan.routed_experts"
_EXCHANGES = {"all_to_all": parallel.AllToAll, "symmetric": parallel.Symmetric}
# Exact types: a subclass may quantise, adapt or pad.
_STOCK = dict(
    w13=GroupedLinear.Config,
    w2=GroupedLinear.Config,
    activation_fn=SwiGLU.Config,
    token_dispatcher=AllToAllTokenDispatcher.Config,
    output_postprocess=type(None),
)


class FusedRoutedExperts(RoutedExperts):
    """It has the stock module's parameters, and so its sharding, initialisation and checkpoints."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        exchange: parallel.Exchange
        fp8: str | None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.exchange, self.fp8 = config.exchange, config.fp8

    def _layer(self, x: Tensor, ids: Tensor, probs: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        # torchtitan multiplies its experts in bf16, whatever the model's dtype.
        layer, mesh = (x.to(torch.bfloat16), ids, probs, w13.flatten(1, 2), w2), self.token_dispatcher.ep_mesh
        if mesh is None:
            return functions.experts(*layer, fp8=self.fp8).to(x.dtype)
        across = dict(num_experts=self.token_dispatcher.num_experts, group=mesh, exchange=self.exchange)
        return parallel.experts(*layer, fp8=self.fp8, **across).to(x.dtype)

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        ids = topk_expert_ids_TK
        if padding_mask_T is not None:
            ids = ids.masked_fill(padding_mask_T.unsqueeze(1), -1)
        region = remat.region(
            self._layer, self.remat_region_name("fused"), recompute=self.remat_should_recompute("fused")
        )
        y = region(x_TD, ids, topk_scores_TK, self.w13.weight, self.w2.weight)
        remat.recompute_needs_tensor(y)
        return y


@override(target=RoutedExperts.Config, description="moe_ops' fused expert layer and exchange")
def routed_experts(
    config: RoutedExperts.Config, *, exchange: str = "all_to_all", fp8: str | None = None, **options: Any
) -> FusedRoutedExperts.Config:
    """`options` are those of the exchange's class in `moe_ops.parallel`."""
    check = Checks(_OP)
    check.option("exchange", exchange, _EXCHANGES)
    check.option("fp8", fp8, FP8_OPTIONS)
    parts = [
        ("the module", config, RoutedExperts.Config),
        *((name, getattr(config, name), each) for name, each in _STOCK.items()),
    ]
    for name, part, stock in parts:
        if type(part) is not stock:
            raise ValueError(
                f"moe_ops.{_OP}: {name} must be {'None' if stock is type(None) else stock.__qualname__}, got "
                f"{type(part).__qualname__}; leave out this override, or whatever else has changed the experts"
            )
    check.that("rows_per_pair" not in options, lambda: "rows_per_pair would drop rows that nothing here counts")
    return derive(config, FusedRoutedExperts.Config, exchange=_EXCHANGES[exchange](**options), fp8=fp8)
