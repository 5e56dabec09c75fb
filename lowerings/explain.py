"""Compiles a function afresh, and reads what happened from the passes' reports and from the generated code."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch

from moe_ops._runtime import report
from moe_ops._runtime.guard import guarded

from .backend import backend as moe_backend

_TEMPLATE = re.compile(r"^def (triton_\w+)\(.*\n(?:(?: .*)?\n)*? +# moe_ops kernel: (\w+)", re.MULTILINE)
_CALL = re.compile(
    r"^ +(?:\w+ = )?(?:(triton_\w+)\.run|(cpp_\w+|extern_kernels\.\w+)|(torch\.ops\.\w+\.\w+)\.\w+)\(", re.MULTILINE
)
_EXTERNAL = re.compile(r'torch\.ops\.moe\._launch\.\w+\(.*?"kernel":"[\w.]+:(\w+)_kernel"')


def _launches(code: str) -> list[str]:
    ours = {name: f"moe_ops.{kernel}" for name, kernel in _TEMPLATE.findall(code)}
    external = (f"moe_ops.{kernel}" for kernel in _EXTERNAL.findall(code))
    calls = map("".join, _CALL.findall(code))
    return [next(external, name) if name == "torch.ops.moe._launch" else ours.get(name, name) for name in calls]


@guarded("`explain`", lambda stack: None)
def _collect_code(stack: contextlib.ExitStack) -> list[str] | None:
    """A list that receives the code of every graph, the backward ones included. A cache hit would skip the passes."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering

    stack.enter_context(config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
    stack.enter_context(autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False))
    stack.enter_context(autograd_config.patch(force_non_lazy_backward_lowering=True))
    codes: list[str] = []
    stack.callback(setattr, GraphLowering, "save_output_code", GraphLowering.save_output_code)
    GraphLowering.save_output_code = codes.append
    return codes


def explain(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], backend: str) -> report.Explanation:
    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        codes = _collect_code(stack)
        found = stack.enter_context(report.listening())
        torch.compile(fn, backend=moe_backend if backend == "moe" else backend)(*args, **kwargs)
    if codes is None:
        return dataclasses.replace(found, forward=["unknown"], backward=["unknown"])
    for code in codes:
        is_backward = re.search(r"^# AOT ID: .*backward", code, re.MULTILINE)
        (found.backward if is_backward else found.forward).extend(_launches(code))
    return found
