"""Differences between torch releases."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import autotune_select_algorithm
from torch._inductor.virtualized import V


def select_choice(
    name: str, choices: list[Any], inputs: list[Any], layout: ir.Layout, samples: dict[int, Callable[[Any], Any]]
) -> ir.TensorBox:
    selected = autotune_select_algorithm(name, choices, inputs, layout, input_gen_fns=samples)
    # Releases after 2.11 also return the choice.
    return selected[0] if isinstance(selected, tuple) else selected


def _input_offset(x: Any) -> Any:
    """How far into its storage the graph input behind `x` starts. 0 if `x` is not a view of one."""
    storage = x.data.unwrap_view() if isinstance(x.data, ir.BaseView) else x
    for node in V.graph.graph.find_nodes(op="placeholder"):
        if storage.maybe_get_name() == V.graph.qualify_name(node.target):
            offset = node.meta["val"].storage_offset()
            return offset.node.expr if isinstance(offset, torch.SymInt) else offset
    return 0


def repair_input_offsets() -> None:
    """Keep `grouped_mm_wgrad_` inside its buffer when that is a slice of a larger one, as `main_grad` is.

    Inductor rebuilds a mutated view with `as_strided`, whose offset counts from the start of the storage. Torch 2.11
    counts it from the input's first element instead. Graphs without the op are left as they are.
    """
    if "graph_input_storage_offsets" in inspect.unwrap(lowering.as_strided).__code__.co_names:
        return
    target = torch.ops.aten.as_strided.default
    lower = lowering.lowerings[target]

    def lower_rebased(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        ours = V.graph.graph.find_nodes(op="call_function", target=torch.ops.moe._wgrad_add_.default)
        if ours and storage_offset is not None:
            storage_offset -= _input_offset(x)
        return lower(x, size, stride, storage_offset)

    lowering.lowerings[target] = lower_rebased
