"""An experts module whose packed parts are on the host.

They are plain attributes, so all that moves, replicates, shards or trains parameters passes them by. Hooks give them
their usual names in the state dict.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...._ops.layer.steps import Parameters
from .._packed import host_layer, packed_weight, part_names
from .._weights import parameters_of, projections_of
from .streaming import HostLayer, Streamer


def _add_parts(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if (layer := host_layer(module)) is not None:
        state.update({prefix + name: part.detach() for name, part in layer.parts.items()})


def _load_parts(module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    if (layer := host_layer(module)) is None:
        return
    *_, missing, _, errors = rest
    for name, part in layer.parts.items():
        given = state.pop(prefix + name, None)
        if given is None:
            missing.append(prefix + name)
        elif given.shape != part.shape:
            errors.append(f"size mismatch for {prefix + name}: it is {[*part.shape]}, got {[*given.shape]}")
        else:
            layer.streamer.release()
            part.copy_(given)


def stream(modules: Iterable[Any]) -> None:
    """For modules whose parts are attributes on the host already, in the order in which they run."""
    streamer = Streamer()
    for place, module in enumerate(modules):
        module.host_layer = HostLayer(streamer, place, {name: getattr(module, name) for name in part_names(module)})
        module.register_state_dict_post_hook(_add_parts)
        module.register_load_state_dict_pre_hook(_load_parts)


@torch.compiler.disable(reason="moe_ops: experts that offload= keeps in host memory are fetched outside of graphs")
def run_offloaded(module: Any, x: Tensor, expert_ids: Tensor, run: Callable[[Parameters], Tensor]) -> Tensor:
    """Calls `run` with the module's weights on the device of `x`."""
    if torch.compiler.is_exporting():
        raise NotImplementedError("moe_ops: a model that was loaded with offload= cannot be exported")
    if torch.is_grad_enabled():
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError("moe_ops: a CUDA graph can hold offloaded experts only without gradients")
        for name in module.packed_weights:
            if getattr(module, name).requires_grad:
                raise NotImplementedError(
                    f"moe_ops: offloaded experts are frozen, but their {name} requires a gradient; train an adapter"
                )
    parts = module.host_layer.fetch(x.device, expert_ids)
    fetched: dict[str, Any] = {
        field: packed_weight(module, name, lambda module, part: parts[part])
        for field, name in zip(Parameters._fields, projections_of(module), strict=False)
        if name in module.packed_weights
    }
    with module.host_layer.fetched_again(parts):
        return run(parameters_of(module)._replace(**fetched))
