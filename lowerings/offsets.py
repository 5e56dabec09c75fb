"""Keeps `grouped_mm_wgrad_` inside its buffer when that is a slice of a larger one, as `main_grad` is.

PyTorch describes a view that an op mutates by its offset from the start of the storage, and Inductor sees only the
graph's input. It then misplaces a slice, a view whose offset is symbolic, and on torch 2.11 any view. So in a graph
that holds the op, each storage is made to start where its first tensor does.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.codegen.common import custom_backend_passes, init_backend_registration
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import has_side_effect

_aten = torch.ops.aten
# Where these ops take a storage offset.
_OFFSET_PLACES: dict[Any, int] = {_aten.as_strided.default: 3, _aten.as_strided_scatter.default: 4}


def _value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _starting_at(value: Tensor, offset: Any) -> Tensor:
    return value.as_strided(value.shape, value.stride(), offset)


def _rebase_views(node: Node, shifts: dict[Node, Any]) -> None:
    """A functionalised op describes each argument that it mutates as a view of one of `_all_bases`."""
    arguments: dict[str, Any] = dict(node.kwargs)
    for key, index in node.kwargs.items():
        if not key.endswith("_base_index") or index is None or (base := arguments["_all_bases"][index]) not in shifts:
            continue
        name = key.removesuffix("_base_index")
        changes = {f"{name}_storage_offset": shifts[base]}
        if (dim := arguments.get(f"{name}_slice_dim")) is not None:
            steps = shifts[base] // _value(base).stride(dim)
            changes = {f"{name}_slice_start": steps, f"{name}_slice_end": steps}
        for changed in changes.keys() & arguments.keys():
            node.update_kwarg(changed, int(_value(arguments[changed]) - changes[changed]))


def _rebase_as_strided(node: Node, shift: Any) -> None:
    place = _OFFSET_PLACES[node.target]
    if len(node.args) > place and node.args[place] is not None:
        node.update_arg(place, int(_value(node.args[place]) - shift))


def _rebase_examples(node: Node, shifts: dict[Node, Any]) -> None:
    """Inductor takes the offsets of the copies that it has yet to make from these."""

    def rebased(argument: Any, example: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return type(example)(map(rebased, argument, example))
        if isinstance(argument, Node) and argument in shifts:
            return _starting_at(example, _value(argument).storage_offset())
        return example

    if node in shifts:
        node.meta["val"] = _starting_at(_value(node), _value(node).storage_offset() - shifts[node])
    if "eager_input_vals" in node.meta:
        args, kwargs = node.meta["eager_input_vals"]
        node.meta["eager_input_vals"] = args, {key: rebased(node.kwargs.get(key), kwargs[key]) for key in kwargs}


@torch.library.custom_op("moe_compiled::forget_input_offsets", mutates_args=())
def _forget_input_offsets() -> None:
    """Exists for its lowering."""


_forget_input_offsets.register_fake(lambda: None)


def _lower_forgetting() -> None:
    """Releases after 2.11 subtract each input's offset, which is now done already."""
    vars(V.graph).get("graph_input_storage_offsets", {}).clear()


def _rebase(graph: Graph) -> None:
    starts: dict[torch.UntypedStorage, Any] = {}
    shifts = {}
    for node in graph.nodes:
        if isinstance(value := _value(node), Tensor) and value.layout == torch.strided:
            start = starts.setdefault(value.untyped_storage(), value.storage_offset())
            if not statically_known_true(start == 0):
                shifts[node] = start
    if not shifts:
        return
    for node in graph.nodes:
        if "_all_bases" in node.kwargs:
            _rebase_views(node, shifts)
        elif node.target in _OFFSET_PLACES and node.args[0] in shifts:
            _rebase_as_strided(node, shifts[node.args[0]])
        _rebase_examples(node, shifts)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        graph.call_function(torch.ops.moe_compiled.forget_input_offsets.default).meta["val"] = None


class _Rebase(CustomGraphModulePass):
    """A device's last pass, which no option turns off. It keeps the pass that was there, and so the cache keys."""

    def __init__(self, earlier: CustomGraphModulePass | None) -> None:
        self.earlier = earlier

    def __call__(self, module: GraphModule) -> None:
        if self.earlier is not None:
            self.earlier(module)
        if any(node.args and node.args[0] is torch.ops.moe._wgrad_add_.default for node in module.graph.nodes):
            _rebase(module.graph)

    def uuid(self) -> Any:
        return None if self.earlier is None else self.earlier.uuid()


def install() -> None:
    register_lowering(has_side_effect(torch.ops.moe_compiled.forget_input_offsets.default))(_lower_forgetting)
    init_backend_registration()
    custom_backend_passes.update({device: _Rebase(earlier) for device, earlier in custom_backend_passes.items()})
