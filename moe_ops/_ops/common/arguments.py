"""Checks that no op can make, because its schema would convert or refuse the argument first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._values.activations import CLAMPED, are_caps

NUMBERS = (float, int)


def refuse_tensors(op: str, **numbers: float | None) -> None:
    """PyTorch would read a one-element tensor as a number, which waits for the GPU and drops its gradient."""
    for name, number in numbers.items():
        if isinstance(number, Tensor):
            cure = "multiply input and linear_bias by it instead" if name == "logit_scale" else f"pass float({name})"
            raise TypeError(f"moe_ops.{op}: {name} must be a Python number, got a tensor; {cure}")


def is_finite(number: float) -> bool:
    """Leaves a graph's variable free, which `math.isfinite` would fix.

    The compiler takes a variable for a real number, and so would put no guard on a comparison with infinity.
    """
    return bool(-1e308 < number < 1e308)


def any_symbolic(*options: float | None) -> bool:
    """Whether a graph holds a float option as a variable. A released schema's `float` would fix its value."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it loads sympy

    return any(isinstance(option, float) and not has_static_value(option) for option in options)


def clamp_of(op: str, x: Tensor, activation: Any, alpha: float, limit: float) -> tuple[float, float, Tensor | None]:
    """`alpha`, `limit` and `clamp` for the layer's ops. Numbers that a graph holds as variables go in the tensor."""
    refuse_tensors(op, alpha=alpha, limit=limit)
    if callable(activation) or activation not in CLAMPED:
        return alpha, limit, None
    # The op refuses what fails the comparisons.
    if not (any_symbolic(alpha, limit) and is_finite(alpha) and limit >= 0):
        return alpha, limit, None
    if activation == "swiglu_softcap" and not are_caps(alpha, limit):
        return alpha, limit, None
    one = x.new_ones(1, dtype=sum_dtype(x.dtype))
    return 0.0, 0.0, torch.cat([one * alpha, one * limit])


def activated(op: str, activation: Callable[[Tensor], Tensor], hidden: Tensor, width: int) -> Tensor:
    """The caller's activation, in the dtype of the products."""
    if isinstance(activation, type):
        name = activation.__name__
        raise TypeError(f"moe_ops.{op}: activation must be a name or a function, got the class {name}; pass {name}()")
    result = activation(hidden)
    if not isinstance(result, Tensor):
        raise TypeError(f"moe_ops.{op}: activation must return a tensor, got {type(result).__name__}")
    if result.shape != (hidden.shape[0], width):
        raise ValueError(
            f"moe_ops.{op}: activation must return [R, I] = [{hidden.shape[0]}, {width}] to suit w_down, got "
            f"{list(result.shape)}; a gated one splits its input in two"
        )
    return result if result.dtype == hidden.dtype else result.to(hidden.dtype)
