"""Functional collectives with the gradients that this package needs."""

import importlib
from collections.abc import Callable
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


class _Leave(torch.autograd.Function):
    """Stands where a transfer starts, which is where backward waits for the gradient's."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return rows.new_empty(()).expand(rows.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _functional.wait_tensor(grad)


class _Arrive(torch.autograd.Function):
    """Stands where a transfer ends, which is where backward starts the gradient's."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, pending: list[Tensor], way_back: tuple[Any, ...]) -> Tensor:
        ctx.way_back = way_back
        return _functional.wait_tensor(pending[0]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _functional.all_to_all_single(grad.contiguous(), *ctx.way_back), None, None


def start_all_to_all(rows: Tensor, sent: list[int], received: list[int], peers: Peers) -> Callable[[], Tensor]:
    """`all_to_all` in two halves. Work between them overlaps the transfer, and its backward the gradient's.

    PyTorch's own gradient waits at once. Traced code keeps it, since an export would lose ours, and a compiler moves
    the waits as it sees fit.
    """
    if torch.compiler.is_compiling() or not (rows.requires_grad and torch.is_grad_enabled()):
        pending = _functional.all_to_all_single(rows.contiguous(), received, sent, peers.name)
        return lambda: _functional.wait_tensor(pending)
    left = _Leave.apply(rows)
    pending = _functional.all_to_all_single(rows.detach().contiguous(), received, sent, peers.name)
    return lambda: _Arrive.apply(left, [pending], (sent, received, peers.name))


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
