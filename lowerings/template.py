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
from triton.runtime.jit import KernelInterface

# Each choice's `call_sizes` is its number of programs, then the symbolic integers that its kernel takes.
_CALL_SIZES = "call sizes"


class _Kernel(TritonTemplateKernel):
    def size(self, name: str | None, index: int) -> str:
        if name == _CALL_SIZES:
            return texpr(self.rename_indexing(self.call_sizes[index]))
        return super().size(name, index)


class _Template(TritonTemplate):
    kernel_type = _Kernel


@SymbolicGridFn
def _grid(programs: Any, *rest: Any, cdiv: Any) -> tuple[Any, int, int]:
    return programs, 1, 1


def call_size(index: int) -> str:
    """Template text for one of the call sizes."""
    return f"{{{{size({_CALL_SIZES!r}, {index})}}}}"


def constant(value: Any) -> str:
    """Triton source for a compile-time constant."""
    if isinstance(value, tl.dtype):
        return f"tl.{value.codegen_name()}"
    return f"float('{value}')" if isinstance(value, float) and "n" in repr(value) else repr(value)


def _parse(kernel: Any) -> ast.FunctionDef:
    function = ast.parse(textwrap.dedent(inspect.getsource(kernel.fn))).body[0]
    assert isinstance(function, ast.FunctionDef)
    # Inductor pastes kernels into a triple-quoted string.
    if ast.get_docstring(function) is not None:
        function.body = function.body[1:]
    return function


@functools.cache
def parameters(kernel: Any) -> dict[str, bool]:
    """Each parameter's name, and whether it is a compile-time constant."""
    return {
        name: parameter.annotation is tl.constexpr
        for name, parameter in inspect.signature(kernel.fn).parameters.items()
    }


def _collect_helpers(kernel: Any, found: dict[str, Any]) -> dict[str, Any]:
    for node in ast.walk(_parse(kernel)):
        if isinstance(node, ast.Name) and isinstance(helper := kernel.fn.__globals__.get(node.id), KernelInterface):
            if node.id not in found:
                found[node.id] = helper
                _collect_helpers(helper, found)
            assert found[node.id] is helper, f"two device functions are named {node.id}"
    return found


def _store_output(indent: int, indices: tuple[str, ...], shape: tuple[str, ...]) -> str:
    return f"{{{{store_output({indices!r}, 'moe_value', 'moe_mask', val_shape={shape!r}, indent_width={indent})}}}}"


@functools.cache
def _body(kernel: Any, result: str | None) -> str:
    """The kernel's statements, with each `store_tile` into `result` handed to Inductor, then its device functions."""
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
    return "\n\n".join(
        ["\n".join(lines), *(ast.unparse(_parse(helper)) for helper in _collect_helpers(kernel, {}).values())]
    )


@functools.cache
def _template(name: str, source: str) -> TritonTemplate:
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]
    return _Template(name=f"moe_{name}_{digest}", grid=_grid, source=source)


def derive(kernel: Any, tensors: Sequence[str], bindings: Mapping[str, str], result: str | None) -> TritonTemplate:
    """The template for a launch. `bindings` gives source text for parameters that are not `tensors`."""
    name = kernel.fn.__name__.removesuffix("_kernel")
    head = [f"{{{{def_kernel({', '.join(map(repr, tensors))})}}}}", f"    # moe_ops kernel: {name}"]
    for parameter, text in bindings.items():
        is_constant = parameters(kernel)[parameter] or text == "None"
        head.append(f"    {parameter}{': tl.constexpr' if is_constant else ''} = {text}")
    return _template(name, "\n".join([*head, _body(kernel, result)]) + "\n")
