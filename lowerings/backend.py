"""`torch.compile(backend="moe")`: Inductor, after rewrites of stock PyTorch into our ops.

The `torch_dynamo_backends` entry point registers it. Doing so here as well would be refused as a duplicate.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from moe_ops._runtime.compiler import install_lowerings
from moe_ops._runtime.guard import guarded


@guarded("its rewrites of stock code", lambda graph, inputs: None)
def _rewrite(graph: GraphModule, inputs: Sequence[Any]) -> None:
    from .passes.stock import rewrite_stock_code

    rewrite_stock_code(graph, inputs)


@guarded("its backend", lambda mode, options, settings: None)
def _inductor(mode: str | None, options: dict[str, Any] | None, settings: dict[str, Any]) -> Any:
    inductor = torch._TorchCompileInductorWrapper(mode, options, None, **settings)
    # The call itself stays outside the guard, which would hide the errors of the user's program.
    inspect.signature(inductor).bind("graph", "inputs")
    return inductor


class Backend:
    __name__ = "moe"

    def __init__(self) -> None:
        self._inductors: list[Any] = []

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        **settings: Any,
    ) -> Callable[..., Any]:
        # Dynamo has traced none of our ops if the code is all stock, so nothing has installed them yet.
        if install_lowerings():
            _rewrite(graph, inputs)
        inductor = _inductor(mode, options, settings)
        if inductor is None:
            return graph.forward
        if inductor not in self._inductors:
            self._inductors.append(inductor)
        return inductor(graph, inputs)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, and Inductor then frees its CUDA graphs."""
        while self._inductors:
            self._inductors.pop().reset()


backend = Backend()
