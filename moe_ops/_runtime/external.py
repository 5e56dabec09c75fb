"""A launch as text, so that compiled code can call one that no template can hold, in any later process too."""

import functools
import importlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .eager import Executor
from .runner import Config, Runner
from .scoping import device_function, scope_of


class Operand(NamedTuple):
    """Stands for the tensor or the symbolic size at this place among the call's reads, writes and sizes."""

    place: int


def _path(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


def _own(module: str) -> str:
    if not module.startswith("moe_ops."):
        raise ValueError(f"moe_ops: an external launch names only its own kernels and types, got one of {module}")
    return module


def _find(path: str) -> Any:
    module, name = path.split(":")
    found = functools.reduce(getattr, name.split("."), importlib.import_module(_own(module)))
    _own(found.__module__)
    return found


def _encode(value: Any) -> Any:
    if isinstance(value, tl.dtype):
        return {"dtype": value.name}
    if isinstance(value, triton.JITFunction):
        return {"function": _path(value.fn), "scope": scope_of(value)}
    if hasattr(value, "_fields"):
        return {"type": _path(type(value)), "parts": [_encode(part) for part in value]}
    return [_encode(part) for part in value] if isinstance(value, tuple) else value


def _decode(value: Any, operands: Sequence[Any]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(part, operands) for part in value)
    if not isinstance(value, dict):
        return value
    if "dtype" in value:
        return tl.dtype(value["dtype"])
    if "function" in value:
        function, scope = _find(value["function"]), value["scope"]
        return function if scope is None else device_function(function, importlib.import_module(_own(scope)))
    made = _find(value["type"])(*_decode(value["parts"], operands))
    return operands[made.place] if isinstance(made, Operand) else made


def describe(kernel: Any, arguments: Mapping[str, Any], config: Config) -> str:
    """`arguments` and the number of CTAs hold an `Operand` for whatever is known only at run time."""
    named = {name: _encode(value) for name, value in {**arguments, **config.constants}.items()}
    shape = _encode((config.ctas, config.warps, config.stages, config.whole_lines))
    return json.dumps({"kernel": _path(kernel.fn), "arguments": named, "shape": shape}, separators=(",", ":"))


def executor_for(description: str, count: int) -> Executor:
    """Makes the launch, given its `count` operands."""
    launch = json.loads(description)

    def program(run: Runner, operands: Sequence[Any]) -> None:
        ctas, *options = _decode(launch["shape"], operands)
        arguments = {name: _decode(value, operands) for name, value in launch["arguments"].items()}
        run.launch(_find(launch["kernel"]), arguments, [Config(ctas, {}, *options)])

    return Executor(program, dict.fromkeys(range(count), 0))
