"""Inductor lowerings for the inner ops. An op with a kernel program is lowered by running that program."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch.utils import _pytree

from moe_ops._ops.library import PROGRAMS, load_program, takes_kernels
from moe_ops._runtime import devices
from moe_ops._runtime.compat import INTERFACE_ERRORS, warn_of_fallback


def _emits_templates(device: torch.device, arguments: tuple[Any, ...]) -> bool:
    dtypes = [argument.get_dtype() if isinstance(argument, ir.IRNode) else argument for argument in arguments]
    return takes_kernels(device, dtypes) and (device.type == "cuda" or config.cpu_backend == "triton")


def _program_lowering(name: str) -> Callable[..., Any]:
    call_op = lowering.fallback_handler(getattr(torch.ops.moe, name).default, add_to_fallback_set=False)

    def lower(*arguments: Any) -> Any:
        device = arguments[0].get_device()
        if not _emits_templates(device, arguments):
            return call_op(*arguments)
        from .runner import NoTemplates, TemplateRunner, Value, to_size

        def wrap(argument: Any) -> Any:
            if isinstance(argument, ir.IRNode):
                return Value.of(argument)
            return to_size(argument) if isinstance(argument, sympy.Expr) else argument

        try:
            run = TemplateRunner(device)
            return _pytree.tree_map_only(Value, run.node_of, load_program(name)(run, *map(wrap, arguments)))
        except NoTemplates:
            return call_op(*arguments)
        except INTERFACE_ERRORS as error:
            warn_of_fallback(error)
            return call_op(*arguments)

    return lower


def _lower_cast(w: ir.TensorBox, dtype: torch.dtype) -> ir.TensorBox:
    """One contiguous copy, which every user then reads."""
    copy = lowering.to_dtype(w, dtype, copy=True)
    copy.realize()
    return ir.TensorBox(ir.ExternKernel.require_contiguous(copy))


def install() -> None:
    if devices.has_triton():
        from . import runner  # noqa: F401  (fails now, rather than in a compilation, if Inductor has changed)

    # The default type promotion would turn int32 offsets into the activations' dtype.
    for name in PROGRAMS:
        lowering.register_lowering(getattr(torch.ops.moe, name).default, type_promotion_kind=None)(
            _program_lowering(name)
        )
    lowering.register_lowering(torch.ops.moe._cast.default, type_promotion_kind=None)(_lower_cast)
