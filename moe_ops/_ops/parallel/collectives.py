"""Functional collectives with the gradients that this package needs."""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype

if torch.distributed.is_available():
    # PyTorch gives the ops their gradients in this module, and an exported program may hold them.
    importlib.import_module("torch.distributed._functional_collectives")
# The ops themselves return plain tensors, where their Python wrappers return a subclass in eager code.
_functional = torch.ops._c10d_functional


class Peers(NamedTuple):
    """A process group, as the functional collectives name it, and this rank's place in it."""

    name: str
    rank: int
    size: int


def peers_in(group: Any) -> Peers:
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
