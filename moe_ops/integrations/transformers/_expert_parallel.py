"""An implementation of transformers' expert parallelism, for `DistributedConfig(ep_implementation=...)`."""

import importlib
import importlib.util
import inspect
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..._ops.layer.steps import Options
from ...parallel._exchange import Exchange
from ...parallel._experts import across_ranks
from ._compat import experts_implementation, is_dispatcher
from ._experts import FP8_OF, named_activation, prequantized, unfused_options
from ._weights import parameters_of, uses_interface

_HOME = "transformers.distributed.expert_parallel"


class _Implementation:
    """Runs the experts too, and not only the exchange, since only it knows how many of the arriving slots stay."""

    fp8: str | None
    exchange: Exchange

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        if not (uses_interface(experts) and is_dispatcher(type(experts).forward)):
            raise TypeError(
                f"moe_ops cannot run {type(experts).__name__} across ranks, because its forward is not that of "
                "transformers' experts interface; use ep_implementation='all_to_all'"
            )
        self.experts, self.ep_mesh, self.tp_mesh = experts, ep_mesh, tp_mesh

    def _own_part(self, shared: Tensor) -> Tensor:
        whole = DTensor.from_local(shared, self.tp_mesh, [Replicate()])
        return whole.redistribute(placements=[Shard(0)]).to_local()

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, (_, width) = self.experts, hidden_states.shape
        fp8, named = FP8_OF.get(experts_implementation(experts)) or self.fp8, named_activation(experts)
        if named is None:
            options = unfused_options(experts, fp8)
        else:
            options = Options(named["activation"], named.get("alpha", 1.702), named.get("limit", 7.0), fp8)
        # The ranks of a tensor-parallel group hold the same tokens, and each sends a part of them.
        batch, is_shared = (hidden_states, top_k_index, top_k_weights), self.tp_mesh.size() > 1
        x, ids, probs = map(self._own_part, batch) if is_shared else batch
        parameters = prequantized(experts, parameters_of(experts))
        num_experts = parameters.w_down.shape[0] * self.ep_mesh.size()
        y = across_ranks(x, ids, probs, parameters, options, num_experts, self.ep_mesh, self.exchange)
        if not is_shared:
            return y
        return DTensor.from_local(
            y, self.tp_mesh, [Shard(0)], shape=hidden_states.shape, stride=(width, 1)
        ).full_tensor()


def add_implementation(name: str, fp8: str | None, exchange: Exchange) -> bool:
    """Whether this release of transformers has a registry of such implementations that we understand."""
    if importlib.util.find_spec(_HOME) is None:
        return False
    home = importlib.import_module(_HOME)
    base = getattr(home, "EPImplementation", None)
    if base is None or list(inspect.signature(base).parameters) != ["experts", "ep_mesh", "tp_mesh"]:
        return False
    kind = type("MoeOpsEP", (_Implementation, base), dict(fp8=fp8, exchange=exchange))
    home.EPImplementationInterface.register(name, kind)
    return True
