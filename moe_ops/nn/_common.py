"""What the modules share: making parameters, checking inputs, and printing options."""

import math
from typing import Any

import torch
from torch import Tensor

from .._ops.common.checks import Checks
from .._ops.common.dtensor import refuse_dtensor

Device = torch.device | str | int | None


def checked_sizes(module: str, **sizes: int) -> Checks:
    check = Checks(f"nn.{module}")
    for name, size in sizes.items():
        if not isinstance(size, int):
            raise TypeError(f"moe_ops.{check.op}: {name} must be an int, got {size!r}")
        check.at_least(name, size, 1)
    return check


def parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def reset_linear(weight: Tensor, bias: Tensor | None) -> None:
    """Fill each matrix as `torch.nn.Linear` does. PyTorch's initialisers misjudge the fan-in of a stack of them."""
    bound = 1 / math.sqrt(weight.shape[-1])
    for tensor in (weight, bias):
        if tensor is not None:
            torch.nn.init.uniform_(tensor, -bound, bound)


def as_tokens(module: str, x: Tensor, hidden_size: int) -> Tensor:
    """`[..., H]` as `[T, H]`."""
    refuse_dtensor(f"nn.{module}", "x", x)
    if not x.is_floating_point():
        raise TypeError(f"moe_ops.nn.{module}: x must have a floating-point dtype, got {x.dtype}")
    if x.ndim == 0 or x.shape[-1] != hidden_size:
        raise ValueError(f"moe_ops.nn.{module}: x must have shape [..., H] = [..., {hidden_size}], got {list(x.shape)}")
    return x if x.ndim == 2 else x.reshape(-1, hidden_size)


def described(module: torch.nn.Module, *always: str, **defaults: Any) -> str:
    """The attributes named in `always`, and the others where they differ from their defaults."""
    names = [*always, *(name for name, default in defaults.items() if getattr(module, name) != default)]
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names)
