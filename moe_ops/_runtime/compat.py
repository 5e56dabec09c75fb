"""The guard around private interfaces of PyTorch and Triton. If one has moved, the user gets one warning."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.library import Library

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# What Python raises when a private name or signature is no longer what it was.
INTERFACE_ERRORS = (ImportError, AttributeError, TypeError)
_warned = False


def warn_of_fallback(error: Exception | str) -> None:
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
                if torch.compiler.is_dynamo_compiling():
                    from .tracing import warn_while_tracing

                    warn_while_tracing(function.__name__)
                else:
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


@guarded(lambda condition: None)
def assume(condition: Any) -> None:
    """Tells the compiler what holds of sizes that are read from a tensor."""
    torch._check(condition)


@guarded(lambda number: True)
def is_static(number: float) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


@guarded(lambda tensor, shape: tensor.view(shape).clone())
def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Not a view to autograd, and so only for a tensor that nothing else refers to."""
    return torch.ops.aten._unsafe_view(tensor, shape)


@guarded(lambda kind, **functions: None)
def register_container(kind: type, *, flatten: Any, unflatten: Any, parts: Any) -> None:
    """Lets an exported program take a `kind` as an input, and be saved. `parts` names the leaves."""
    from torch.utils._pytree import GetAttrKey, register_pytree_node

    name, keys = f"moe_ops.{kind.__name__}", [GetAttrKey(part) for part in parts]

    def with_keys(value: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(value)
        return list(zip(keys, leaves, strict=False)), context

    register_pytree_node(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)


@guarded(lambda *kinds: None)
def register_tuples(*kinds: type) -> None:
    """Lets an exported program that takes or returns these named tuples be saved."""
    from torch.utils._pytree import _register_namedtuple

    for kind in kinds:
        _register_namedtuple(kind, serialized_type_name=f"moe_ops.{kind.__name__}")


@guarded(lambda: None)
def expect_conversions() -> None:
    """Modules learn of casts and moves by overriding this method. Without it they repair their state at each call."""
    _ = torch.nn.Module._apply


@guarded(lambda tensor: type(tensor) is not Tensor)
def is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)


@guarded(lambda tensor: object())
def version_of(tensor: Tensor) -> object:
    """It stays equal only while nothing writes to the tensor."""
    return tensor._version


@guarded(lambda condition: False)
def is_provable(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


@functools.cache
def _extra_keys(device: torch.device) -> int:
    """The dispatch keys that an ordinary tensor on the device lacks, as bits."""
    with torch.inference_mode(False):
        return ~torch._C._dispatch_keys(torch.empty(0, device=device)).raw_repr()


@guarded(lambda tensors: False)
def are_unobserved(tensors: Sequence[Any]) -> bool:
    """Whether these are real, ordinary tensors on one device, and nothing traces or overrides a call on them."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch.overrides.has_torch_function(tensors)
    ):
        return False
    keys, device = 0, getattr(tensors[0], "device", None)
    for each in tensors:
        if not isinstance(each, Tensor) or each.device != device:
            return False
        keys |= torch._C._dispatch_keys(each).raw_repr()
    return not (keys & _extra_keys(device) or tensors[0].is_meta)


def _public_allocator(on_gpu: bool) -> tuple[Any, str]:
    def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda" if on_gpu else "cpu")

    return types.SimpleNamespace(empty=empty), "empty"


@guarded(_public_allocator)
def allocator(on_gpu: bool) -> tuple[Any, str]:
    """The owner and the name of a function of a shape, strides and a dtype, for the current GPU or the CPU.

    Inductor's allocator takes a quarter of the host time of `torch.empty`.
    """
    guards: Any = torch._C._dynamo.guards
    on_cpu, _ = guards._empty_strided_cpu, guards._empty_strided_cuda
    on_cpu((0,), (1,), torch.uint8)  # a changed signature fails now, under the guard
    return guards, "_empty_strided_cuda" if on_gpu else "_empty_strided_cpu"


def _register_publicly(library: Library, name: str, backward: Callable[..., Any], setup: Callable[..., None]) -> None:
    torch.library.register_autograd(f"{library.ns}::{name}", backward, setup_context=setup, lib=library)


@guarded(_register_publicly)
def register_autograd(library: Library, name: str, backward: Callable[..., Any], setup: Callable[..., None]) -> None:
    """As PyTorch's, less a walk through the schema at every call, which is a fifth of a small step's host time."""
    op = getattr(getattr(torch.ops, library.ns), name).default

    def run(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        setup(ctx, arguments, output)
        return output

    methods = dict(forward=staticmethod(forward), backward=staticmethod(backward))
    function: Any = type(f"{library.ns}{name}", (torch.autograd.Function,), methods)

    def differentiable(*arguments: Any) -> Any:
        tracks = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        return function.apply(*arguments) if tracks else run(*arguments)

    with torch._C._AutoDispatchBelowAutograd():  # a changed name or signature fails now, under the guard
        torch._C._any_requires_grad(None)
    library.impl(name, differentiable, "Autograd")
