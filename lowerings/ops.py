"""Inductor lowerings for the inner ops. An op with a kernel program is lowered by running that program."""

from collections.abc import Callable
from typing import Any, cast

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch.utils import _pytree

from moe_ops._ops.common.library import INNER_OPS
from moe_ops._ops.parallel.symmetric import EXCHANGES
from moe_ops._runtime import devices
from moe_ops._runtime.dtypes import FP8_DTYPES
from moe_ops._runtime.guard import guarded


def _emits_templates(device: torch.device) -> bool:
    if not devices.path_for(device).triton or (device.type != "cuda" and config.cpu_backend != "triton"):
        return False
    if devices.card_of(device).fp8:
        return True
    # Here Inductor can generate nothing that touches fp8, and the op's own launches pass it as integers.
    node = V.graph.current_node
    values = _pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return not any(getattr(value, "dtype", None) in FP8_DTYPES for value in values)


def _program_lowering(name: str) -> Callable[..., Any]:
    call_op = lowering.fallback_handler(getattr(torch.ops.moe, name).default, add_to_fallback_set=False)

    @guarded("its lowerings", call_op)
    def lower(*arguments: Any) -> Any:
        device = arguments[0].get_device()
        if not _emits_templates(device):
            return call_op(*arguments)
        from .runner import TemplateRunner, Value, to_size

        def wrap(argument: Any) -> Any:
            if isinstance(argument, ir.IRNode):
                return Value.of(argument)
            return to_size(argument) if isinstance(argument, sympy.Expr) else argument

        run = TemplateRunner(device)
        return _pytree.tree_map_only(Value, run.node_of, INNER_OPS[name].program(run, [*map(wrap, arguments)]))

    return lower


def _lower_cast(w: ir.TensorBox, dtype: torch.dtype) -> ir.TensorBox:
    """One contiguous copy, which every user then reads."""
    copy = lowering.to_dtype(w, dtype, copy=True)
    copy.realize()
    return ir.TensorBox(ir.ExternKernel.require_contiguous(copy))


def _in_order(op: Any) -> Callable[..., Any]:
    """Ranks may hold graphs for other sizes, and Inductor's own order of independent calls depends on the sizes."""
    call_op = lowering.fallback_handler(op, add_to_fallback_set=False)

    def lower(*arguments: Any) -> Any:
        results = call_op(*arguments)
        *earlier, own = (each for each in V.graph.operations if getattr(each, "op_overload", None) in EXCHANGES)
        if earlier:
            V.graph.additional_buffer_deps[own.get_operation_name()].add(cast(Any, earlier[-1]).get_name())
        return results

    return lower


def install() -> None:
    if devices.has_triton():
        from . import runner  # noqa: F401  (fails now, rather than in a compilation, if Inductor has changed)

    # The default type promotion would turn int32 offsets into the activations' dtype.
    for name in (name for name, op in INNER_OPS.items() if op.has_program):
        lowering.register_lowering(getattr(torch.ops.moe, name).default, type_promotion_kind=None)(
            _program_lowering(name)
        )
    lowering.register_lowering(torch.ops.moe._cast.default, type_promotion_kind=None)(_lower_cast)
    for op in EXCHANGES:
        lowering.register_lowering(op, type_promotion_kind=None)(_in_order(op))
