"""How ops are declared.

A *public* op is a composite: it checks its arguments, reads autocast and grad mode, and calls inner ops.
An *inner* op, named with a leading underscore, has a fake, an implementation in PyTorch, and usually a program in
`_kernels`, which eager code runs and Inductor lowers.

Every function that serves an inner op names just the arguments that it needs, as the schema spells them.
"""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._runtime import devices
from .._runtime.compat import are_unobserved, is_traced, register_autograd
from .._runtime.compiler import install_lowerings, keys_float_guards

_Function = TypeVar("_Function", bound=Callable[..., Any])
Bundles = Mapping[str, Callable[..., Any]]

ops = torch.ops.moe
_library = torch.library.Library("moe", "DEF")


class Parameter(NamedTuple):
    kind: str
    name: str


def parameters_of(schema: str) -> list[Parameter]:
    inside = schema[schema.index("(") + 1 : schema.rindex(") ->")]
    return [Parameter(*each.partition("=")[0].split()) for each in inside.split(",")]


def _define(schema: str) -> tuple[str, list[Parameter]]:
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    return schema[: schema.index("(")], parameters_of(schema)


def _fixed(argument: Any) -> Any:
    return float(argument) if isinstance(argument, torch.SymFloat) else argument


def composite(schema: str) -> Callable[[_Function], _Function]:
    """Define an op as the decorated function. The dispatcher omits trailing defaults, so the function repeats them."""

    def register(function: _Function) -> _Function:
        name, parameters = _define(schema)
        tensors = [(place, each.name) for place, each in enumerate(parameters) if each.kind in ("Tensor", "Tensor(a!)")]
        takes_variables = any(each.kind in ("Scalar", "Scalar?") for each in parameters)

        def run(*arguments: Any, **keywords: Any) -> Any:
            # The dispatcher refuses every other wrong type, but lets None pass for a tensor.
            for place, argument in tensors:
                if arguments[place] is None:
                    raise TypeError(f"moe_ops.{name}: {argument} must be a tensor, got None")
            if takes_variables and any(isinstance(each, torch.SymFloat) for each in arguments):
                arguments = arguments if keys_float_guards() else tuple(map(_fixed, arguments))
            return function(*arguments, **keywords)

        _library.impl(name, run, "CompositeImplicitAutograd")
        return function

    return register


def composite_pair(schema: str, *, varying: str) -> Callable[[_Function], _Function]:
    """`composite`, and the same op under the name `varying` with a `Scalar` for each `float`.

    Tracing fixes the value of a `float` argument, and leaves a `Scalar` symbolic.
    """
    twin = varying + re.sub(r"\bfloat\b", "Scalar", schema[schema.index("(") :])
    return lambda function: composite(schema)(composite(twin)(function))


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class InnerOp:
    """An inner op's parameters and implementations."""

    # What the dispatcher calls on real tensors.
    run: Callable[..., Any]
    # The same as a node of autograd's graph, if the op has a gradient.
    record: Callable[..., Any]

    def __init__(
        self,
        schema: str,
        in_pytorch: Callable[..., Any],
        program: Callable[[], Callable[..., Any]] | None,
        bundles: Bundles,
    ) -> None:
        self.name, self.parameters = _define(schema)
        self.names = [each.name for each in self.parameters]
        self._find_program, self._bundles = program, bundles
        self.in_pytorch = self.by_name(in_pytorch)

    def by_name(self, function: Callable[..., Any], leading: int = 0) -> Callable[..., Any]:
        """`function` as one of its first `leading` parameters and then the sequence of the op's arguments."""
        parameters = list(inspect.signature(function).parameters.values())[leading:]
        places = [(each.name, self.names.index(each.name)) for each in parameters if each.name in self.names]
        others = [each for each in parameters if each.name not in self.names]
        bundles = [(each.name, self.by_name(self._bundles[each.name])) for each in others if each.name in self._bundles]
        unknown = [each.name for each in others if each.name not in self._bundles and each.default is each.empty]
        assert not unknown, f"{function} asks for {unknown}, which {self.name} does not have"

        def call(*given: Any) -> Any:
            arguments = given[leading]
            named = {name: arguments[place] for name, place in places}
            return function(*given[:leading], **named, **{name: make(arguments) for name, make in bundles})

        return call

    @property
    def has_program(self) -> bool:
        return self._find_program is not None

    @functools.cached_property
    def program(self) -> Callable[..., Any]:
        """A function of a runner and the op's arguments. Finding it imports Triton."""
        assert self._find_program is not None
        return self.by_name(self._find_program(), leading=1)


INNER_OPS: dict[str, InnerOp] = {}


def are_unwatched(*tensors: Tensor) -> bool:
    """Whether the dispatcher has nothing to add to a call on these tensors, but autograd."""
    return not torch.compiler.is_compiling() and are_unobserved(tensors)


def detached(name: str, *arguments: Any, **keywords: Any) -> Any:
    """Calls an inner op where no gradient is recorded. If nothing watches, that needs no dispatcher."""
    op = INNER_OPS[name]
    if keywords:
        arguments += tuple([keywords[each] for each in op.names[len(arguments) :]])
    if not torch.compiler.is_compiling() and are_unobserved([each for each in arguments if isinstance(each, Tensor)]):
        return op.run(*arguments)
    return getattr(ops, name).default(*arguments)


def directly(name: str, *arguments: Any, trains: bool) -> Any:
    """Calls an inner op on tensors that `are_unwatched`, without the dispatcher. `trains` records its gradient."""
    op = INNER_OPS[name]
    return op.record(*arguments) if trains else op.run(*arguments)


def attached(name: str, *arguments: Any) -> Any:
    """Calls an inner op that has a gradient. If nothing watches, that needs no dispatcher."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if are_unwatched(*tensors):
        return directly(name, *arguments, trains=needs_grad(*tensors))
    return getattr(ops, name).default(*arguments)


def takes_kernels(name: str, device: torch.device) -> bool:
    """Whether an op that has a program runs it."""
    return devices.path_for(device).triton


def inner(
    schema: str,
    *,
    plain: Callable[..., Any] | None = None,
    program: Callable[[], Callable[..., Any]] | None = None,
    everywhere: Callable[..., Any] | None = None,
    varying: Sequence[str] | Mapping[str, int] = (),
    bundles: Bundles | None = None,
    check_values: Callable[..., None] | None = None,
) -> Callable[[_Function], _Function]:
    """Define an op whose fake is the decorated function.

    It has either a `program`, returned by a function so that Triton loads late, and a `plain` version for devices
    without the kernels, or one implementation for `everywhere`. The first argument is a tensor, and decides the
    device; an op whose name ends in an underscore changes it.

    `varying` names the tensors whose first size, or the size at the given dimension, changes from call to call.
    `bundles` are further values that functions may ask for by name, each made from some of the arguments.
    `check_values` runs on the CPU alone, where reading a tensor costs no wait.
    """
    implementation = everywhere or plain
    assert implementation is not None and (program is None) == (plain is None)

    def register(fake: _Function) -> _Function:
        op = InnerOp(schema, implementation, program, bundles or {})
        name, mutates = op.name, op.name.endswith("_")
        INNER_OPS[name] = op
        shapes = op.by_name(fake)
        check = None if check_values is None else op.by_name(check_values)
        dims = dict(varying) if isinstance(varying, Mapping) else dict.fromkeys(varying, 0)
        dims.update({each.name: 0 for each in op.parameters if each.kind == "SymInt"})

        @functools.cache
        def executor() -> Callable[..., Any]:
            from .._runtime.eager import Executor

            return Executor(op.program, {op.names.index(argument): dim for argument, dim in dims.items()})

        def run(*arguments: Any) -> Any:
            device = arguments[0].device
            if check is not None and devices.checks_values(device):
                check(arguments)
            if mutates:  # autograd cannot see a kernel's writes
                torch.autograd.graph.increment_version(arguments[0])
            if program is not None and takes_kernels(name, device):
                return executor()(device, arguments)
            with _without_autocast(device):
                return op.in_pytorch(arguments)

        def trace(*arguments: Any) -> Any:
            if is_traced(arguments[0]):
                install_lowerings()
            return shapes(arguments)

        op.run = run
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moe::{name}", trace, lib=_library)
        return fake

    return register


def backward_by_name(
    names: Sequence[str], function: Callable[..., Mapping[str, Tensor]], *, differentiable: bool = False
) -> Callable[..., Any]:
    """Autograd's `backward` for arguments of these names, of which a call may leave out the last."""

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not differentiable:
            raise NotImplementedError("moe_ops has no second derivatives: call backward without create_graph=True")
        needs = ctx.needs_input_grad
        wanted = set(itertools.compress(names, needs))
        found = function(ctx, wanted, *grads) if any([grad is not None for grad in grads]) else {}
        return tuple([found.get(each) if each in wanted else None for each in names[: len(needs)]])

    return backward


def backward_of(
    name: str, *, setup: Callable[..., None], differentiable: bool = False
) -> Callable[[_Function], _Function]:
    """Give an inner op its gradient.

    `setup(ctx, output, ...)` saves what is needed. The decorated function takes `ctx`, the names of the arguments
    that want a gradient, and the outputs' gradients. It returns gradients by name, and may include unwanted ones.
    It runs in grad mode, under `create_graph=True`, only if it is `differentiable`.
    """
    op = INNER_OPS[name]
    save = op.by_name(setup, leading=2)

    def register(function: _Function) -> _Function:
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, output, inputs)

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = op.run(*arguments)
            setup_context(ctx, arguments, output)
            return output

        backward = backward_by_name(op.names, function, differentiable=differentiable)
        register_autograd(_library, name, backward, setup_context)
        methods = dict(forward=staticmethod(forward), backward=staticmethod(backward))
        node: Any = type(f"moe{name}", (torch.autograd.Function,), methods)
        op.record = node.apply
        return function

    return register


def pin(*sizes: int) -> None:
    """Make traced sizes static. Kernels are several times slower when their widths are symbolic."""
    for size in sizes:
        int(size)


def unshared(integers: Tensor) -> Tensor:
    """A copy for the caller, who may write to it, of a result that backward reads. Inductor would remove a `clone`."""
    return integers | 0


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
