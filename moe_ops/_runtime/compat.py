"""The guard around private interfaces of PyTorch and Triton. If one has moved, the user gets one warning."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# What Python raises when a private name or signature is no longer what it was.
INTERFACE_ERRORS = (ImportError, AttributeError, TypeError)
_warned = False


def warn_of_fallback(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"moe_ops cannot attach to a part of this release of PyTorch or Triton ({error!r}). "
            "It goes without that part: the results are the same, but less is fused.",
            stacklevel=2,
        )


def guarded(
    fallback: Callable[..., Any],
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Marks a function that uses a private interface. If that has moved, `fallback` answers in its place."""

    def guard(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            try:
                return function(*arguments, **keywords)
            except INTERFACE_ERRORS as error:
                result = fallback(*arguments, **keywords)
                warn_of_fallback(error)
                return result

        return call

    return guard


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


@guarded(_has_tangent)
def has_unsupported_derivative(tensor: Tensor) -> bool:
    """PyTorch would drop a tangent without a word, and so report a derivative of zero."""
    if torch._C._are_functorch_transforms_active():
        functorch = torch._C._functorch
        differentiating = (functorch.TransformType.Grad, functorch.TransformType.Jvp)
        if any(level.key() in differentiating for level in functorch.get_interpreter_stack()):
            return tensor.is_floating_point()
    return forward_ad._current_level >= 0 and _has_tangent(tensor)


@guarded(lambda size: size)
def concrete(size: Any) -> Any:
    """The value that a symbolic size has in the call being traced, if it has one. Reading it adds no guard."""
    hint = getattr(size.node, "hint", None) if isinstance(size, torch.SymInt) else None
    return size if hint is None else hint


def _require_now(condition: Any, message: Callable[[], str]) -> None:
    if not condition:
        raise ValueError(message())


@guarded(_require_now)
def require(condition: Any, message: Callable[[], str]) -> None:
    """Raises `ValueError`. A condition on sizes that are unknown until run time becomes an assertion in the graph."""
    torch._check_value(condition, message)


@guarded(lambda tensor: type(tensor) is not Tensor)
def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)
