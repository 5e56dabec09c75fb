"""The ways to name a group of ranks."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._ops.parallel.collectives import Peers, peers_in

Group = dist.ProcessGroup | DeviceMesh | None


def peers_of(op: str, group: Group) -> Peers:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"moe_ops.{op}: group must be a one-dimensional mesh, got {group.ndim} dimensions; "
                'pick one, as in mesh["ep"]'
            )
        group = group.get_group()
    elif group is None:
        if not dist.is_initialized():
            raise RuntimeError(f"moe_ops.{op}: there is no process group; call torch.distributed.init_process_group")
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"moe_ops.{op}: group must be a ProcessGroup that this rank is in, a DeviceMesh or None, got {group!r}"
        )
    return peers_in(group)
