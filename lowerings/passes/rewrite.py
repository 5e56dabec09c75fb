"""Replaces part of a graph from before autograd, which may mutate tensors and switch grad mode or autocast."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_arg

from moe_ops._runtime import report

from . import effects
from .effects import is_pure
from .nodes import by_position, name_of, needs_grad, same_shape, sources_of, static_int, tensors_of, value_of
from .snapshot import snapshot

DISTURBED = "a mutation, an opaque call or a change of grad mode or autocast lies within it"
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", "recompute", "ac_graph_id", "seq_nr")


class Declined(Exception):
    """The code stays as it is written, for the reason given."""


def attempt(what: str, rewrite: Callable[[Node], str | None], node: Node) -> None:
    """Run a pass on `node`, and report what became of `what`. If it stops half way, the graph stays as it was written.

    A pass only adds nodes until its last step, which needs nothing private.
    """
    graph = node.graph
    original = set(graph.nodes)
    try:
        if outcome := rewrite(node):
            report.rewrote(f"{what} {outcome}")
    except Exception as error:
        for added in reversed(graph.nodes):
            if added not in original and not added.users:
                graph.erase_node(added)
        is_refusal = str(error).startswith("moe_ops.") or isinstance(error, GuardOnDataDependentSymNode)
        if not (is_refusal or isinstance(error, Declined)):
            raise
        report.declined(what, f"the fused op does not take its arguments: {error}" if is_refusal else str(error))


def _stand_in(node: Node) -> Node | int | None:
    """A constant or an input of the graph that equals `node`, if that is a size."""
    size = value_of(node)
    if type(size) not in (int, torch.SymInt):
        return None
    inputs = (each for each in node.graph.find_nodes(op="placeholder") if isinstance(value_of(each), torch.SymInt))
    return next((each for each in inputs if same_shape([value_of(each)], [size])), static_int(size))


class Rewrite:
    """The replacement of `last`, which repeats the work of `steps`. It is `Declined` if the graph does not allow that.

    The steps that are computed from `source` become unnecessary, so nothing else may use them. `advice` is for a user
    whose code does. `across_autocast` needs `without_autocast` to follow.
    """

    def __init__(
        self,
        last: Node,
        steps: Sequence[Node] = (),
        source: Node | None = None,
        *,
        advice: Callable[[Node], str] = lambda user: "",
        across_autocast: bool = False,
    ) -> None:
        self.last, self._matched = last, set(steps)
        self._example = tensors_of(last)[0]
        self._value_key = "example_value" if "example_value" in last.meta else "val"
        # Unmatched users that go when the steps do, such as unused chunks, and sizes that have a stand-in.
        self._unused: set[Node] = set()
        self._sizes: dict[Node, Node | int] = {}
        private: set[Node] = set()
        for step in steps:
            if any(each is source or each in private for each in sources_of(step)):
                private.add(step)
        # If no step reads `source`, another of the operands is itself an intermediate result.
        if user := self._user_that_stays(private) if private else source:
            raise Declined(f"an intermediate result is used elsewhere{advice(user)}")
        if not self._is_undisturbed(across_autocast):
            raise Declined(DISTURBED)

    def _user_that_stays(self, private: Iterable[Node]) -> Node | None:
        pending = [user for node in private for user in node.users]
        while pending:
            user = pending.pop()
            if user is self.last or user in self._matched or user in self._unused:
                continue
            if not is_pure(user) or (user.users and isinstance(value_of(user), torch.Tensor)):
                return user
            if not user.users and name_of(user) in effects.ASSERTIONS - {"_assert_tensor_metadata"}:
                return user
            self._unused.add(user)
            if (stand_in := _stand_in(user)) is None:
                pending += user.users
            else:
                self._sizes[user] = stand_in
        return None

    def _is_undisturbed(self, across_autocast: bool) -> bool:
        """Whether the matched work can be put off until `last`."""
        involved = {each for node in self._matched for each in (node, *node.all_input_nodes)}
        if any(map(effects.is_redescribed, involved | {self.last, *self.last.all_input_nodes})):
            return False
        memory = set().union(*map(effects.storages, involved))
        node = min(self._matched, default=self.last)
        while node is not self.last:
            writes_elsewhere = (written := effects.written_by(node)) and not memory & effects.storages(written)
            if not (is_pure(node) or writes_elsewhere or (across_autocast and effects.switches_autocast(node))):
                return False
            node = node.next
        # The annotations name the stream, among other things.
        return all(node.meta.get("custom") == self.last.meta.get("custom") for node in self._matched)

    def call(self, target: Any, /, *args: Any, value: Any = None, **named: Any) -> Node:
        """Add a call. Pass its `value` if that depends on autocast, whose state inside the graph is not known here.

        Targets are ops or `getitem`: AOTAutograd does not cache a graph that calls other functions.
        """
        args += by_position(target, named, start=len(args)) if named else ()
        with self.last.graph.inserting_before(self.last):
            node = self.last.graph.call_function(target, args)
        if value is None:
            with self._example.fake_mode:
                value = target(*map_arg(args, value_of))
        node.meta.update({key: self.last.meta[key] for key in _INHERITED if key in self.last.meta})
        node.meta[self._value_key] = value
        return node

    def kept(self, node: Any, *, was_saved: bool = False, is_read: bool = True) -> Any:
        """An argument that the new op saves for backward, copied if the program is free to change it until then.

        It is not if the code as written saved it too. The caller's writes matter only if backward reads it, whereas
        autograd notices any write in the graph.
        """
        if node is None or was_saved or not needs_grad(self.last):
            return node
        if effects.may_be_written(node, self.last) or (is_read and effects.is_exposed(node)):
            return self.call(snapshot, node)
        return node

    @contextlib.contextmanager
    def without_autocast(self, is_needed: bool) -> Iterator[None]:
        """Calls that are added meanwhile compute in the dtype of their activations, as the stock products do."""
        if not is_needed:
            yield
            return
        graph = self.last.graph
        with graph.inserting_before(self.last):
            state = graph.call_function(_enter_autocast, (self._example.device.type, None, False, None))
        yield
        with graph.inserting_before(self.last):
            graph.call_function(_exit_autocast, (state,))

    def unpack(self, node: Node) -> tuple[Node, ...]:
        return tuple(self.call(operator.getitem, node, place) for place in range(len(value_of(node))))

    def size(self, node: Node, dim: int) -> Node | int:
        size = static_int(value_of(node).shape[dim])
        return self.call(torch.ops.aten.sym_size.int, node, dim) if size is None else size

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value_of(node).dtype == dtype else self.call(torch.ops.aten.to.dtype, node, dtype)

    def empty(self, shape: Iterable[Any], dtype: torch.dtype) -> torch.Tensor:
        """A value for `call`."""
        with self._example.fake_mode:
            return torch.empty(tuple(shape), dtype=dtype, device=self._example.device)

    def finish(self, result: Node | tuple[Node, ...]) -> None:
        """Put `result` in the place of `last`. A tuple stands for the elements of a tuple."""
        if isinstance(result, tuple):
            for user in list(self.last.users):  # Dynamo and export unpack every tuple
                user.replace_all_uses_with(result[user.args[1]])  # type: ignore[index]
                user.graph.erase_node(user)
        else:
            # Later passes read the gradient flag, and find the result's views by its storage.
            result.meta[self._value_key] = value_of(self.last)
            self.last.replace_all_uses_with(result)
        for size in self._sizes:
            for user in list(size.users):
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: self._sizes.get(n, n))
        for node in sorted({self.last, *self._matched, *self._unused}, reverse=True):
            if not node.users:
                node.graph.erase_node(node)
