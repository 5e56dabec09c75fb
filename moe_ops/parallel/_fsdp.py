"""FSDP2 for a block whose experts are spread over ranks."""

import dataclasses
import functools
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from ..nn import Experts


@functools.cache
def _copy_of(group: dist.ProcessGroup) -> Any:
    """FSDP tells a unit's meshes apart by their groups, and two meshes of all ranks both take the default one."""
    return dist.new_group(
        dist.get_process_group_ranks(group), backend=dist.get_backend(group), use_local_synchronization=True
    )


def fully_shard(module: torch.nn.Module, *, mesh: DeviceMesh, expert_mesh: DeviceMesh, **options: Any) -> Any:
    """FSDP2's `fully_shard`, with experts under `ExpertParallel` sharded over `expert_mesh`, the rest over `mesh`.

    `expert_mesh` holds the ranks that have the same experts. The module becomes one unit, so no hook of FSDP's runs
    inside it, and it can be checkpointed and compiled. torch 2.11 allows a unit only one mesh: there the experts are
    a unit of their own. `options` are FSDP's.
    """
    spread = [each for each in module.modules() if isinstance(each, Experts) and each._sharded is not None]
    if torch.__version__ < "2.12.0a0":
        for each in spread:
            # Casting the inputs would round the fp32 probabilities.
            policy = dataclasses.replace(
                options.get("mp_policy", fsdp.MixedPrecisionPolicy()), cast_forward_inputs=False
            )
            fsdp.fully_shard(each, mesh=expert_mesh, **options | dict(mp_policy=policy))
        return fsdp.fully_shard(module, mesh=mesh, **options)

    from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init

    of_experts = {weight for each in spread for weight in each._weights().values() if weight is not None}
    given, private = options.pop("shard_placement_fn", None), cast(Any, (_fsdp_common, _fsdp_init))
    result, info = private[0].ShardPlacementResult, private[1]._get_mesh_info(expert_mesh)
    if info.shard_process_group is mesh.get_group(mesh.ndim - 1):
        info.shard_process_group = _copy_of(info.shard_process_group)

    def place(parameter: torch.nn.Parameter) -> Any:
        placement = given and given(parameter)
        return result(placement or Shard(0), info) if parameter in of_experts else placement

    return fsdp.fully_shard(module, mesh=mesh, shard_placement_fn=place, **options)
