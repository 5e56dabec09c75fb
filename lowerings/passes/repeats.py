"""Casts or quantises a tensor once, however many ops use it. Runs after autograd, where the graph is functional.

The partitioner merges such repeats in a training graph, but nothing does in one without gradients.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from .nodes import is_tensor, same_shape, value_of


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _same(left: Any, right: Any) -> bool:
    """Whether two arguments are equal. Tensors are if they are laid out alike in the same memory."""
    if left is right or not (is_tensor(left) and is_tensor(right)):
        return left == right
    one, other = value_of(left), value_of(right)
    layouts = [(*value.shape, *value.stride(), value.storage_offset()) for value in (one, other)]
    return _base(left) is _base(right) and one.dtype == other.dtype and same_shape(*layouts)


def _is_returned(node: Node) -> bool:
    """The caller may write to what it receives, so two results must not become one tensor."""
    return any(
        user.op == "output" or ((_is_view(user) or user.target is operator.getitem) and _is_returned(user))
        for user in node.users
    )


def _writes_between(first: Node, last: Node) -> bool:
    """FSDP leaves writes to parameters in the graph."""
    while first is not last:
        if isinstance(first.target, torch._ops.OpOverload) and first.target._schema.is_mutable:
            return True
        first = first.next
    return False


def _context(node: Node) -> tuple[Any, ...]:
    """A checkpointed region must be able to make its own copy again, and another stream must not read this one."""
    return tuple(node.meta.get(key) for key in ("recompute", "ac_graph_id", "custom"))


def reuse_earlier(node: Node) -> str | None:
    for earlier in node.graph.find_nodes(op="call_function", target=node.target):
        if earlier is node:
            break
        is_same = len(earlier.args) == len(node.args) and all(map(_same, earlier.args, node.args))
        if not is_same or _context(earlier) != _context(node):
            continue
        if not (_is_returned(earlier) and _is_returned(node)) and not _writes_between(earlier, node):
            node.replace_all_uses_with(earlier)
            node.graph.erase_node(node)
            return "-> the earlier result"
    return None
