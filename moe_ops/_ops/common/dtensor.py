"""Meeting DTensors. Nothing here imports `torch.distributed.tensor`, which is slow to load, until one is seen."""

from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: Any) -> bool:
    """Asks without importing `torch.distributed.tensor`, which is slow, and absent from some builds."""
    return hasattr(tensor, "device_mesh")


def refuse_dtensor(op: str, name: str, tensor: Any) -> None:
    if is_dtensor(tensor):
        raise TypeError(
            f"moe_ops.{op}: {name} must be an ordinary tensor, got a DTensor; pass {name}.full_tensor() for the whole "
            f"of it, or {name}.to_local() for this rank's shard. moe_ops.parallel computes on shards of experts or of "
            "a vocabulary, and the modules in moe_ops.nn accept DTensor weights"
        )


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.divisor, None


def divide_gradient(tensor: Tensor, divisor: int) -> Tensor:
    return tensor if divisor == 1 else _DivideGradient.apply(tensor, divisor)


def whole(weight: Any) -> Any:
    """All of a weight, gathered if it is a DTensor.

    Its gradient is the mean over the mesh, which is right both when the ranks have the same tokens and when each has
    its own part of a batch.
    """
    if not is_dtensor(weight):
        return weight
    from torch.distributed.tensor import Partial, Replicate

    mesh = weight.device_mesh
    # This is `full_tensor`, whose `grad_placements` Dynamo cannot trace.
    gathered = weight.redistribute(placements=[Replicate()] * mesh.ndim)
    return divide_gradient(gathered.to_local(grad_placements=[Partial()] * mesh.ndim), mesh.size())
