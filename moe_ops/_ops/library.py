"""How ops are declared.

A *public* op is a composite: it checks its arguments, reads autocast and grad mode, and calls inner ops.
An *inner* op, named with a leading underscore, has a fake, a plain PyTorch implementation, and usually a program in
`_kernels`, which eager code runs and Inductor lowers.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._runtime import devices
from .._runtime.compat import is_traced
from .._runtime.compiler import install_lowerings

_Function = TypeVar("_Function", bound=Callable[..., Any])

ops = torch.ops.moe
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

_library = torch.library.Library("moe", "DEF")
# Inner op name -> "module.function" in `_kernels`. Names keep Triton from being imported until it is needed.
PROGRAMS: dict[str, str] = {}


def _define(schema: str) -> str:
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    return schema[: schema.index("(")]


def composite(schema: str) -> Callable[[_Function], _Function]:
    """Define an op as the decorated function. The dispatcher omits trailing defaults, so the function repeats them."""

    def register(function: _Function) -> _Function:
        name = _define(schema)
        declared = getattr(ops, name).default._schema.arguments
        tensors = [(place, each.name) for place, each in enumerate(declared) if isinstance(each.type, torch.TensorType)]

        def run(*arguments: Any, **keywords: Any) -> Any:
            # The dispatcher refuses every other wrong type, but lets None pass for a tensor.
            for place, argument in tensors:
                if arguments[place] is None:
                    raise TypeError(f"moe_ops.{name}: {argument} must be a tensor, got None")
            return function(*arguments, **keywords)

        _library.impl(name, run, "CompositeImplicitAutograd")
        return function

    return register


@functools.cache
def load_program(name: str) -> Callable[..., Any]:
    module, function = PROGRAMS[name].rsplit(".", 1)
    return getattr(importlib.import_module(f"moe_ops._kernels.{module}"), function)


@functools.cache
def _executor() -> Callable[..., Any]:
    from .._runtime.plan import execute

    return execute


def takes_kernels(device: torch.device, arguments: Iterable[Any]) -> bool:
    """Whether an op with these arguments runs its program."""
    path = devices.path_for(device)
    if path.fp8 or not path.triton:
        return path.triton
    return not any(getattr(argument, "dtype", argument) in FP8_DTYPES for argument in arguments)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def inner(
    schema: str,
    *,
    plain: Callable[..., Any],
    program: str | None = None,
    check_values: Callable[..., None] | None = None,
) -> Callable[[_Function], _Function]:
    """Define an op whose fake is the decorated function.

    The first argument is a tensor, and decides the device; an op whose name ends in an underscore changes it.
    `check_values` runs on the CPU alone, where reading a tensor costs no wait.
    """

    def register(fake: _Function) -> _Function:
        name = _define(schema)
        if program is not None:
            PROGRAMS[name] = program
        mutates = name.endswith("_")

        def run(*arguments: Any) -> Any:
            device = arguments[0].device
            if check_values is not None and devices.checks_values(device):
                check_values(*arguments)
            if mutates:  # autograd cannot see a kernel's writes
                torch.autograd.graph.increment_version(arguments[0])
            if program is not None and takes_kernels(device, arguments):
                return _executor()(load_program(name), device, arguments)
            with _without_autocast(device):
                return plain(*arguments)

        def trace(*arguments: Any) -> Any:
            if is_traced(arguments[0]):
                install_lowerings()
            return fake(*arguments)

        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moe::{name}", trace, lib=_library)
        return fake

    return register


def backward_of(name: str, *, setup: Callable[..., None]) -> Callable[[_Function], _Function]:
    """Give an inner op its gradient. The function returns `{argument position: gradient}`."""

    def register(function: _Function) -> _Function:
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                raise NotImplementedError("moe_ops has no second derivatives: call backward without create_graph=True")
            found = function(ctx, *grads) if any(grad is not None for grad in grads) else {}
            return tuple(found.get(position) for position in range(len(ctx.needs_input_grad)))

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            setup(ctx, inputs, output)

        torch.library.register_autograd(f"moe::{name}", backward, setup_context=setup_context, lib=_library)
        return function

    return register


def pin(*sizes: int) -> None:
    """Make traced sizes static. Kernels are several times slower when their widths are symbolic."""
    for size in sizes:
        int(size)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
