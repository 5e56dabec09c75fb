"""How ops are declared.

A *public* op is a composite: it checks its arguments, reads autocast and grad mode, and calls inner ops.
An *inner* op, named with a leading underscore, has a fake, an implementation in PyTorch, and usually a program in
`_kernels`, which eager code runs and Inductor lowers.

Every function that serves an op names just the arguments that it needs, as the schema spells them.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._runtime import devices
from ..._runtime.compat import is_traced, watcher
from ..._runtime.compiler import install_lowerings, keys_float_guards
from ..._runtime.eager import Executor
from .fast_path import autograd_node, backward_by_name

_Function = TypeVar("_Function", bound=Callable[..., Any])
Bundles = Mapping[str, Callable[..., Any]]

ops = torch.ops.moe
_library = torch.library.Library("moe", "DEF")


class Schema:
    """Defines an op. `bundles` are further values that its functions may ask for, each made from some arguments."""

    def __init__(self, schema: str, bundles: Bundles | None) -> None:
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.name, self._bundles = schema[: schema.index("(")], bundles or {}
        self.parameters = getattr(ops, self.name).default._schema.arguments
        self.names = [each.name for each in self.parameters]
        self._defaults = tuple(each.default_value for each in self.parameters)

    def by_name(self, function: Callable[..., Any], leading: int = 0) -> Callable[..., Any]:
        """`function` as one of its first `leading` parameters and then the sequence of the op's arguments."""
        parameters = list(inspect.signature(function).parameters.values())[leading:]
        if [each.name for each in parameters] == ["arguments"]:  # it takes them as they come
            return function
        places = [(each.name, self.names.index(each.name)) for each in parameters if each.name in self.names]
        others = [each for each in parameters if each.name not in self.names]
        bundles = [(each.name, self.by_name(self._bundles[each.name])) for each in others if each.name in self._bundles]
        unknown = [each.name for each in others if each.name not in self._bundles and each.default is each.empty]
        assert not unknown, f"{function} asks for {unknown}, which {self.name} does not have"

        def bound(*given: Any) -> Any:
            arguments = given[leading]
            if len(arguments) < len(self.names):  # the dispatcher omits trailing defaults
                arguments = (*arguments, *self._defaults[len(arguments) :])
            named = {name: arguments[place] for name, place in places}
            return function(*given[:leading], **named, **{name: make(arguments) for name, make in bundles})

        return bound


def _fixed(argument: Any) -> Any:
    return float(argument) if isinstance(argument, torch.SymFloat) else argument


def composite(schema: str, *, bundles: Bundles | None = None, varying: str = "") -> Callable[[_Function], _Function]:
    """Define an op as the decorated function.

    Tracing fixes the value of a `float` argument, and leaves a `Scalar` symbolic. So `varying` may name a second op,
    which has a `Scalar` for each `float`.
    """

    def register(function: _Function) -> _Function:
        op = Schema(schema, bundles)
        bound, types = op.by_name(function), [each.real_type for each in op.parameters]
        tensors = [place for place, each in enumerate(types) if each.kind() == "TensorType"]
        takes_variables = any("number" in str(each) for each in types)

        def run(*arguments: Any) -> Any:
            # The dispatcher refuses every other wrong type, but lets None pass for a tensor.
            for place in tensors:
                if arguments[place] is None:
                    raise TypeError(f"moe_ops.{op.name}: {op.names[place]} must be a tensor, got None")
            if takes_variables and any(isinstance(each, torch.SymFloat) for each in arguments):
                arguments = arguments if keys_float_guards() else tuple(map(_fixed, arguments))
            return bound(arguments)

        _library.impl(op.name, run, "CompositeImplicitAutograd")
        if varying:
            composite(varying + re.sub(r"\bfloat\b", "Scalar", schema.removeprefix(op.name)), bundles=bundles)(function)
        return function

    return register


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class InnerOp(Schema):
    """An inner op's implementations."""

    # What the dispatcher calls on real tensors.
    run: Callable[..., Any]
    # The same as a node of autograd's graph, if the op has a gradient.
    record: Callable[..., Any] | None = None

    def __init__(
        self,
        schema: str,
        in_pytorch: Callable[..., Any],
        program: Callable[[], Callable[..., Any]] | None,
        bundles: Bundles | None,
    ) -> None:
        super().__init__(schema, bundles)
        self._find_program, self.in_pytorch = program, self.by_name(in_pytorch)

    def unwatched(self, trains: bool, *arguments: Any) -> Any:
        """For a caller that has asked `obstacle` already."""
        return (self.record if trains and self.record else self.run)(*arguments)

    @property
    def has_program(self) -> bool:
        return self._find_program is not None

    @functools.cached_property
    def program(self) -> Callable[..., Any]:
        """A function of a runner and the op's arguments. Finding it imports Triton."""
        assert self._find_program is not None
        return self.by_name(self._find_program(), leading=1)


INNER_OPS: dict[str, InnerOp] = {}


def call(name: str, *arguments: Any) -> Any:
    """Calls an inner op, without the dispatcher if that has nothing to add."""
    if not torch.compiler.is_compiling():
        op, tensors = INNER_OPS[name], [each for each in arguments if isinstance(each, Tensor)]
        if not watcher(tensors):
            if not needs_grad(*tensors):
                return op.run(*arguments)
            if op.record is not None:
                return op.record(*arguments)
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
    check: Callable[..., None] | None = None,
    check_values: Callable[..., None] | None = None,
) -> Callable[[_Function], _Function]:
    """Define an op whose fake is the decorated function.

    It has either a `program`, returned by a function so that Triton loads late, and a `plain` version for devices
    without the kernels, or one implementation for `everywhere`. The first argument is a tensor, and decides the
    device; an op whose name ends in an underscore changes it.

    `varying` names the tensors whose first size, or the size at the given dimension, changes from call to call.
    `check` runs when a plan is made, for callers on the fast path, which skip the public op's checks.
    `check_values` runs on the CPU alone, where reading a tensor costs no wait.
    """
    implementation = everywhere or plain
    assert implementation is not None and (program is None) == (plain is None)

    def register(fake: _Function) -> _Function:
        op = InnerOp(schema, implementation, program, bundles)
        name, mutates = op.name, op.name.endswith("_")
        INNER_OPS[name] = op
        shapes = op.by_name(fake)
        check_call, check_data = (None if each is None else op.by_name(each) for each in (check, check_values))
        dims = dict(varying) if isinstance(varying, Mapping) else dict.fromkeys(varying, 0)
        dims.update({each.name: 0 for each in op.parameters if each.real_type.kind() == "SymIntType"})
        places = {op.names.index(argument): dim for argument, dim in dims.items()}
        executor = Executor(lambda runner, arguments: op.program(runner, arguments), places, check_call)

        def run(*arguments: Any) -> Any:
            device = arguments[0].device
            if check_data is not None and devices.checks_values(device):
                check_data(arguments)
            if mutates:  # autograd cannot see a kernel's writes
                torch.autograd.graph.increment_version(arguments[0])
            if program is not None and takes_kernels(name, device):
                return executor(device, arguments)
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


def backward_of(
    name: str, *, setup: Callable[..., None], differentiable: bool = False
) -> Callable[[_Function], _Function]:
    """Give an inner op its gradient.

    `setup(ctx, output, ...)` saves what is needed. The decorated function takes `ctx`, the names of the arguments
    that want a gradient, and the outputs' gradients. It returns gradients by name, and may include unwanted ones.
    It runs in grad mode, under `create_graph=True`, only if it is `differentiable`.
    """
    op, overload = INNER_OPS[name], getattr(ops, name).default
    save = op.by_name(setup, leading=2)

    def register(function: _Function) -> _Function:
        backward = backward_by_name(op.names, function, differentiable=differentiable)

        def node(run: Callable[..., Any]) -> Callable[..., Any]:
            def forward(ctx: Any, *arguments: Any) -> Any:
                output = run(*arguments)
                ctx.set_materialize_grads(False)
                save(ctx, output, arguments)
                return output

            return autograd_node(f"moe{name}", forward, backward)

        def dispatch(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return overload(*arguments)

        def track(*arguments: Any) -> Any:
            """PyTorch's `register_autograd` walks the schema at every call: a fifth of a small step's host time."""
            tracks = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
            return record_dispatch(*arguments) if tracks else dispatch(*arguments)

        op.record, record_dispatch = node(op.run), node(dispatch)
        _library.impl(name, track, "Autograd")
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
    return torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in tensors])
