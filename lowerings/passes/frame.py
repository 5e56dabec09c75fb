"""What the rewrites of stock code need to know about the compilation that they are part of."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._dynamo import config
from torch._guards import CompileContext
from torch.fx import GraphModule, Node

from moe_ops._runtime.compat import concrete

from .effects import switches_autocast
from .nodes import static_int, symbols_of, value_of

VARYING = "a width of its weights varies between calls, and each value would be compiled anew"
# For each function that Dynamo compiles, the widths at which each call in it was first rewritten.
_first_widths: dict[Any, dict[tuple[str, str], list[int]]] = {}


class Frame:
    def __init__(self, root: GraphModule, inputs: Sequence[Any]) -> None:
        self.modules = {module: name for name, module in root.named_modules() if isinstance(module, GraphModule)}
        self._switches = any(switches_autocast(node) for module in self.modules for node in module.graph.nodes)
        self._marked = symbols_of(
            value_of(node).shape[dim]
            for node, given in zip(root.graph.find_nodes(op="placeholder"), inputs, strict=False)
            for dim in getattr(given, "_dynamo_dynamic_indices", ())
        )
        compilation = CompileContext.current_compile_id()
        function = compilation.frame_id if compilation else None
        if not compilation or compilation.frame_compile_id == 0:
            _first_widths.pop(function, None)
        self._widths = _first_widths.setdefault(function, {})

    def may_autocast(self, product: torch.Tensor) -> bool:
        """Whether autocast may make one of our ops compute in another dtype than `product` has."""
        kind = product.device.type
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return self._switches or (is_on and torch.get_autocast_dtype(kind) != product.dtype)

    def may_pin(self, node: Node, widths: Iterable[Any]) -> bool:
        """Whether our ops may make these sizes static, which costs a graph for each value that they take.

        A size is symbolic because it has changed, or was marked, or `dynamic=True` made every size so. Only the last
        says nothing about it, so there it counts as fixed until it is seen to change.
        """
        widths = list(widths)
        symbolic = [width for width in widths if static_int(width) is None]
        if not symbolic:
            return True
        if config.assume_static_by_default or symbols_of(symbolic) & self._marked:
            return False
        now = [concrete(width) for width in widths]
        key = self.modules[node.graph.owning_module], node.name  # type: ignore[index]
        return all(isinstance(width, int) for width in now) and self._widths.setdefault(key, now) == now
