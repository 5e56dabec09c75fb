"""Turns in-place calls on a graph's own temporaries into calls that return a new tensor, which patterns can read."""

import operator
from typing import Any

import torch
from torch.fx import Node

from .effects import aliases
from .nodes import EMPTY, ZEROS, is_input, is_tensor, name_of, value_of

_METHODS = {"add_", "mul_", "clamp_", "masked_fill_", "scatter_", "index_copy_", "index_add_"}
_OPERATORS: dict[Any, Any] = {operator.iadd: operator.add, operator.imul: operator.mul}


def _out_of_place(node: Node) -> tuple[Any, tuple[Any, ...]] | None:
    """The target and arguments of the call that returns what `node` writes."""
    if node.op == "call_method" and node.target in _METHODS:
        return str(node.target).removesuffix("_"), node.args
    if node.op == "call_function" and node.target in _OPERATORS:
        return _OPERATORS[node.target], node.args
    if node.op == "call_function" and node.target is operator.setitem:
        tensor, index, source = node.args
        if is_tensor(index) and is_tensor(source) and value_of(index).dtype == torch.int64:
            return torch.ops.aten.index_put.default, (tensor, [index], source)
    return None


class Conversions:
    """Converts calls after `start`, in order. Grad mode and autocast must stay as they are at `start`."""

    def __init__(self, start: Node) -> None:
        self._start = start
        self._earlier: list[tuple[Node, dict[str, Any]]] = []

    def _is_temporary(self, tensor: Node, writer: Node) -> bool:
        """Whether the write is seen only through `tensor`, and a new tensor would have the same description."""
        value = value_of(tensor)
        if not value.is_contiguous() or not (tensor > self._start or name_of(tensor) in EMPTY | ZEROS):
            return False
        operands = [value_of(each) for each in writer.all_input_nodes if is_tensor(each)]
        # Only a float or an int64 tensor keeps its dtype beside any index or mask.
        indexing = (torch.bool, torch.int64) if value.is_floating_point() or value.dtype == torch.int64 else ()
        if any(each.dtype not in (value.dtype, *indexing) or each.ndim > value.ndim for each in operands):
            return False
        earlier = [alias for alias in aliases(tensor) if alias < writer]
        others = [user for alias in earlier if alias is not tensor for user in alias.users]
        return not any(map(is_input, earlier)) and not any(user > writer for user in others)

    def convert(self, node: Node) -> bool:
        call = _out_of_place(node)
        if call is None or not is_tensor(tensor := call[1][0]) or not self._is_temporary(tensor, node):
            return False
        for user in [node, *(user for user in tensor.users if user > node)]:
            self._earlier.append((user, {name: getattr(user, name) for name in ("target", "args", "kwargs", "meta")}))
            if user is not node:
                user.replace_input_with(tensor, node)
        node.target, node.args = call
        node.meta = node.meta | {"example_value": value_of(tensor)}
        return True

    def keep(self) -> None:
        self._earlier.clear()

    def undo(self) -> None:
        while self._earlier:
            node, fields = self._earlier.pop()
            for name, value in fields.items():
                setattr(node, name, value)
