"""Checks that no op can make, because its schema would convert or refuse the argument first."""

from collections.abc import Callable

from torch import Tensor


def refuse_tensors(op: str, **numbers: float | None) -> None:
    """PyTorch would read a one-element tensor as a number, which waits for the GPU and drops its gradient."""
    for name, number in numbers.items():
        if isinstance(number, Tensor):
            cure = "multiply input and linear_bias by it instead" if name == "logit_scale" else f"pass float({name})"
            raise TypeError(f"moe_ops.{op}: {name} must be a Python number, got a tensor; {cure}")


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
