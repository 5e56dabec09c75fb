"""Groups, and functional collectives with the gradients that this package needs."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._runtime.dtypes import sum_dtype

Group = dist.ProcessGroup | DeviceMesh | None
# The ops themselves return plain tensors, where their Python wrappers return a subclass in eager code.
_functional = torch.ops._c10d_functional


class Peers(NamedTuple):
    """A process group, as the functional collectives name it, and this rank's place in it."""

    name: str
    rank: int
    size: int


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
    return Peers(group.group_name, group.rank(), group.size())


def all_to_all(rows: Tensor, sent: list[int], received: list[int], peers: Peers) -> Tensor:
    """Send `sent[r]` rows to rank `r`, and get `received[r]` rows from it. The gradient goes the other way."""
    return _functional.wait_tensor(_functional.all_to_all_single(rows.contiguous(), received, sent, peers.name))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, name: str, rank: int, size: int) -> Tensor:
        ctx.rank = rank
        return _functional.wait_tensor(_functional.all_gather_into_tensor(part.unsqueeze(0), size, name))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[ctx.rank], None, None, None


def gather_for_all(part: Tensor, peers: Peers) -> Tensor:
    """Stack the ranks' parts. All ranks must go on to compute the same, so each knows its own part's gradient."""
    return _Gather.apply(part.contiguous(), *peers)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str) -> Tensor:
        ctx.name = name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = _functional.all_reduce(grad.to(sum_dtype(grad.dtype)).contiguous(), "sum", ctx.name)
        return _functional.wait_tensor(total).to(grad.dtype), None


def sum_gradient(tensor: Tensor, peers: Peers) -> Tensor:
    """`tensor`, which every rank has, with a gradient that is summed over the ranks in fp32."""
    return _SumGradient.apply(tensor, peers.name)
