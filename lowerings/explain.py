"""Compiles a function afresh, and reads what happened from the passes' reports and from the generated code."""

import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config
from torch._inductor.graph import GraphLowering

from moe_ops._explain import Explanation

from . import report
from .backend import backend as moe_backend

_TEMPLATE = re.compile(r"^def (triton_\w+)\(.*\n(?:(?: .*)?\n)*? +# moe_ops kernel: (\w+)", re.MULTILINE)
_CALL = re.compile(
    r"^ +(?:\w+ = )?(?:(triton_\w+)\.run|(cpp_\w+|extern_kernels\.\w+)|(torch\.ops\.\w+\.\w+)\.\w+)\(", re.MULTILINE
)


def _launches(code: str) -> list[str]:
    ours = {name: f"moe_ops.{kernel}" for name, kernel in _TEMPLATE.findall(code)}
    return [ours.get(name, name) for name in map("".join, _CALL.findall(code))]


def explain(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], backend: str) -> Explanation:
    codes: list[str] = []
    torch.compiler.reset()
    try:
        with (
            # A cache hit skips the passes.
            config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
            autograd_config.patch(
                enable_autograd_cache=False, enable_remote_autograd_cache=False, force_non_lazy_backward_lowering=True
            ),
            mock.patch.object(GraphLowering, "save_output_code", codes.append),
            report.listening() as events,
        ):
            torch.compile(function, backend=moe_backend if backend == "moe" else backend)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    forward: list[str] = []
    backward: list[str] = []
    for code in codes:
        (backward if re.search(r"^# AOT ID: .*backward", code, re.MULTILINE) else forward).extend(_launches(code))
    return Explanation(events.rewrites, events.declined, forward, backward, events.choices)
