"""Derives a `TritonTemplate` from a `@triton.jit` kernel, so that eager and compiled code share one source."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import triton.language as tl
from torch._inductor.codegen.triton import texpr
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate, TritonTemplateKernel
from torch._inductor.virtualized import V
from triton.runtime.jit import KernelInterface

from moe_ops._runtime.launch import signature_of

# Each choice's `call_sizes` is its number of CTAs, then the symbolic integers that its kernel takes.
_CALL_SIZES = "call sizes"
# Descriptors that are made on the device need scratch memory. Triton's allocator belongs to the thread, and from torch
# 2.16 on Inductor sets it only at a kernel's first run.
_SET_ALLOCATOR = "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))"


class _Kernel(TritonTemplateKernel):
    def size(self, name: str | None, index: int) -> str:
        if name == _CALL_SIZES:
            return texpr(self.rename_indexing(self.call_sizes[index]))
        return super().size(name, index)

    def call_kernel(self, *arguments: Any, **keywords: Any) -> None:
        if self.output_node.get_device().type == "cuda" and not V.graph.cpp_wrapper and not V.graph.fx_wrapper:
            V.graph.wrapper_code.add_import_once("import triton")
            V.graph.wrapper_code.writeline(_SET_ALLOCATOR)
        super().call_kernel(*arguments, **keywords)


class _Template(TritonTemplate):
    kernel_type = _Kernel


@SymbolicGridFn
def _grid(ctas: Any, *rest: Any, cdiv: Any) -> tuple[Any, int, int]:
    return ctas, 1, 1


class Source(str):
    """Text that goes into a template as it is."""


def call_size(index: int) -> Source:
    return Source(f"{{{{size({_CALL_SIZES!r}, {index})}}}}")


def _name_of(function: Any) -> str:
    """A format's device functions are methods, whose class tells them apart."""
    return function.fn.__qualname__.replace(".", "_")


def source_of(value: Any, used: dict[str, Any]) -> str:
    """Triton source for an argument. `used` receives the types and device functions that it names."""
    if isinstance(value, Source):
        return value
    if isinstance(value, tl.dtype):
        return f"tl.{value.codegen_name()}"
    if isinstance(value, KernelInterface):
        return _use(_name_of(value), value, used)
    if hasattr(value, "_fields"):
        named = ", ".join(f"{field}={source_of(part, used)}" for field, part in value._asdict().items())
        return f"{_use(type(value).__name__, type(value), used)}({named})"
    if isinstance(value, tuple):
        return f"({''.join(f'{source_of(part, used)}, ' for part in value)})"
    return f"float('{value}')" if isinstance(value, float) and "n" in repr(value) else repr(value)


@functools.cache
def _parse(kernel: Any) -> ast.FunctionDef:
    function = ast.parse(textwrap.dedent(inspect.getsource(kernel.fn))).body[0]
    assert isinstance(function, ast.FunctionDef)
    # Inductor pastes kernels into a triple-quoted string.
    if ast.get_docstring(function) is not None:
        function.body = function.body[1:]
    function.name, function.returns = _name_of(kernel), None
    function.decorator_list = [ast.parse("triton.jit", mode="eval").body]
    for parameter in function.args.args:
        if parameter.arg not in signature_of(kernel).constants:
            parameter.annotation = None
    return function


def _use(name: str, value: Any, used: dict[str, Any]) -> str:
    if name not in used:
        used[name] = value
        if isinstance(value, KernelInterface):
            _use_globals_of(value, used)
    assert used[name] is value, f"two device functions or types are named {name}"
    return name


@functools.cache
def _globals_of(kernel: Any) -> dict[str, Any]:
    """The device functions, constants and named tuples that a kernel names."""
    names = (node.id for node in ast.walk(_parse(kernel)) if isinstance(node, ast.Name))
    found = {name: kernel.fn.__globals__.get(name) for name in names}
    kinds = KernelInterface, tl.constexpr
    return {name: each for name, each in found.items() if isinstance(each, kinds) or hasattr(each, "_fields")}


def _use_globals_of(kernel: Any, used: dict[str, Any]) -> None:
    for name, value in _globals_of(kernel).items():
        _use(name, value, used)


@functools.cache
def _definition(name: str, value: Any) -> str:
    if isinstance(value, KernelInterface):
        return ast.unparse(_parse(value))
    if isinstance(value, tl.constexpr):
        return f"{name} = tl.constexpr({value.value!r})"
    return f"{name} = namedtuple({name!r}, {value._fields!r})"


def _store_output(indent: int, indices: tuple[str, ...], shape: tuple[str, ...]) -> str:
    return f"{{{{store_output({indices!r}, 'moe_value', 'moe_mask', val_shape={shape!r}, indent_width={indent})}}}}"


@functools.cache
def _body(kernel: Any, result: str | None) -> str:
    """The kernel's statements, with each `store_tile` into `result` handed to Inductor."""
    lines = []
    for line in textwrap.indent("\n".join(map(ast.unparse, _parse(kernel).body)), "    ").splitlines():
        if not line.lstrip().startswith(f"store_tile({result}, "):
            lines.append(line)
            continue
        call = ast.parse(line.strip(), mode="eval").body
        assert isinstance(call, ast.Call)
        rows, cols, value, mask = map(ast.unparse, call.args[1:5])
        indent = len(line) - len(line.lstrip())
        lines += [
            " " * indent + statement
            for statement in (
                f"moe_row, moe_col, moe_mask = {rows}, {cols}, {mask}",
                f"moe_value = ({value}).to(ACC_TYPE)",
                _store_output(indent, ("moe_row", "moe_col"), ("moe_value.shape[0]", "moe_value.shape[1]")),
            )
        ]
    if result is None:
        # A template must have an output. This one element stands in when the real ones are mutated inputs.
        lines += [
            "    moe_row = tl.arange(0, 1)",
            "    moe_value, moe_mask = tl.zeros((1,), ACC_TYPE), moe_row == tl.program_id(0)",
            "    " + _store_output(4, ("moe_row",), ("1",)),
        ]
    return "\n".join(lines)


@functools.cache
def _template(name: str, source: str) -> TritonTemplate:
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]
    return _Template(name=f"moe_{name}_{digest}", grid=_grid, source=source)


def derive(
    kernel: Any, tensors: Sequence[str], bindings: Mapping[str, str], result: str | None, used: dict[str, Any]
) -> TritonTemplate:
    """The template for a launch.

    `bindings` gives source text for parameters that are not `tensors`, and `used` holds all that such text names.
    """
    name = kernel.fn.__name__.removesuffix("_kernel")
    head = [f"{{{{def_kernel({', '.join(map(repr, tensors))})}}}}", f"    # moe_ops kernel: {name}"]
    for parameter, text in bindings.items():
        is_constant = parameter in signature_of(kernel).constants or text == "None"
        head.append(f"    {parameter}{': tl.constexpr' if is_constant else ''} = {text}")
    _use_globals_of(kernel, used)
    definitions = ["from collections import namedtuple", *(_definition(*each) for each in used.items())]
    return _template(name, "\n\n".join(["\n".join([*head, _body(kernel, result)]), *definitions]) + "\n")
