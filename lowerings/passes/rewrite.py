"""Replaces part of a graph from before autograd, which may mutate tensors and switch grad mode or autocast."""

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.fx.node import map_arg

from moe_ops._runtime.compat import warn_of_fallback

from .. import report
from .nodes import name_of, static_int, value_of

_AUGMENTED = {f"i{name}" for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]}
_AUGMENTED |= {"iand", "ior", "ixor", "ilshift", "irshift"}
# These write to an argument, though nothing in their names says so.
_WRITERS = {"setitem", "batch_norm", "instance_norm", "embedding", "embedding_bag", "backward", *_AUGMENTED}
_ASSERTIONS = {"_assert_tensor_metadata", "_assert_scalar", "_check", "sym_constrain_range_for_size"}
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", "recompute", "ac_graph_id", "seq_nr")


def attempt(rewrite: Callable[[Node], None], node: Node) -> None:
    """Run a pass on `node`. Whatever stops it, the program is still valid as it was written, so it stays so.

    A pass only adds nodes until its last step, which needs nothing private.
    """
    graph = node.graph
    original = set(graph.nodes)
    try:
        rewrite(node)
    except Exception as error:
        for added in reversed(graph.nodes):
            if added not in original and not added.users:
                graph.erase_node(added)
        report.declined(node.name, f"a pass failed with {error!r}")
        warn_of_fallback(error)


def is_pure(node: Node) -> bool:
    """Whether a node is known to do nothing but compute its value."""
    if node.op in ("placeholder", "get_attr") or node.target is torch._C._log_api_usage_once:
        return True
    name, target, value = name_of(node), node.target, value_of(node)
    if name in _ASSERTIONS:
        return True
    if name is None or name in _WRITERS or (name.endswith("_") and name not in ("and_", "or_", "not_")):
        return False
    if isinstance(target, OpOverload) and target._schema.is_mutable:
        return False
    if isinstance(target, OpOverloadPacket) and "." in name and any(s.is_mutable for s in target._schemas.values()):
        return False
    if value is None or node.kwargs.get("out") is not None or node.kwargs.get("inplace"):
        return False
    # `F.relu(x, True)` and its like return their input.
    return getattr(F, name, None) is not target or all(value is not value_of(each) for each in node.all_input_nodes)


def _is_undisturbed(nodes: Collection[Node], last: Node) -> bool:
    """Whether the work of `nodes` can be put off until `last`."""
    node = min(nodes, default=last)
    while node is not last:
        if not is_pure(node):
            return False
        node = node.next
    # The annotations name the stream, among other things.
    return all(node.meta.get("custom") == last.meta.get("custom") for node in nodes)


def _dependents(nodes: Iterable[Node], matched: Collection[Node]) -> set[Node] | None:
    """Unmatched users that go when `nodes` do, such as size queries and unused chunks. `None` if one has to stay."""
    found: set[Node] = set()
    pending = [user for node in nodes for user in node.users]
    while pending:
        user = pending.pop()
        if user in matched or user in found:
            continue
        if not is_pure(user) or (user.users and isinstance(value_of(user), torch.Tensor)):
            return None
        if not user.users and name_of(user) in _ASSERTIONS - {"_assert_tensor_metadata"}:
            return None
        found.add(user)
        pending += user.users
    return found


class Rewrite:
    """The replacement of `last`, which makes `private` unnecessary and repeats the work of `shared`."""

    def __init__(self, last: Node, private: Collection[Node], shared: Collection[Node] = ()) -> None:
        self.last = last
        self._private = set(private)
        self._matched = {*private, *shared}

    def is_allowed(self, what: str) -> bool:
        if _dependents(self._private, {*self._matched, self.last}) is None:
            report.declined(what, "an intermediate result is used elsewhere")
        elif not _is_undisturbed(self._matched, self.last):
            report.declined(what, "a mutation, an opaque call or a change of grad mode or autocast lies within it")
        else:
            return True
        return False

    def call(self, target: Any, *args: Any, value: Any = None) -> Node:
        """Add a call. Pass its `value` if that depends on autocast, whose state inside the graph is not known here.

        Targets are ops or `getitem`: AOTAutograd does not cache a graph that calls other functions.
        """
        with self.last.graph.inserting_before(self.last):
            node = self.last.graph.call_function(target, args)
        if value is None:
            with self._fake_mode():
                value = target(*map_arg(args, value_of))
        node.meta.update({key: self.last.meta[key] for key in _INHERITED if key in self.last.meta})
        node.meta["example_value" if "example_value" in self.last.meta else "val"] = value
        return node

    def pair(self, node: Node) -> tuple[Node, Node]:
        return self.call(operator.getitem, node, 0), self.call(operator.getitem, node, 1)

    def size(self, node: Node, dim: int) -> Node | int:
        size = static_int(value_of(node).shape[dim])
        return self.call(torch.ops.aten.sym_size.int, node, dim) if size is None else size

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value_of(node).dtype == dtype else self.call(torch.ops.aten.to.dtype, node, dtype)

    def empty(self, shape: Iterable[Any], dtype: torch.dtype) -> torch.Tensor:
        """A value for `call`."""
        with self._fake_mode():
            return torch.empty(tuple(shape), dtype=dtype, device=self._example().device)

    def finish(self, result: Node | tuple[Node, ...], what: str) -> None:
        """Put `result` in the place of `last`. A tuple stands for the elements of a tuple."""
        unused = _dependents(self._private, {*self._matched, self.last}) or set()
        if isinstance(result, tuple):
            for user in list(self.last.users):  # Dynamo and export unpack every tuple
                user.replace_all_uses_with(result[user.args[1]])  # type: ignore[index]
                user.graph.erase_node(user)
        else:
            self.last.replace_all_uses_with(result)
        for node in sorted({self.last, *self._matched, *unused}, reverse=True):
            if not node.users:
                node.graph.erase_node(node)
        report.rewrote(what)

    def _example(self) -> Any:
        value = value_of(self.last)
        return value[0] if isinstance(value, (tuple, list)) else value

    def _fake_mode(self) -> Any:
        return self._example().fake_mode
