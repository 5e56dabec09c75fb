"""Other libraries' quantised parameters, each seen as a `QuantizedWeight` `[E, out, in]` over its own tensors.

None of the libraries is imported: a model that holds their tensors has done that.
"""

from typing import Any, NoReturn

import torch

from ..._formats.encoded import QuantizedWeight
from ..._runtime.compat import version_of
from .._declining import name_of


def refuse(what: str, variant: str) -> NoReturn:
    raise NotImplementedError(f"moe_ops does not support {what} with {variant}")


def from_transformers_fp8(module: Any, name: str) -> QuantizedWeight:
    what, data, scale = "fp8 experts", getattr(module, name), getattr(module, name + "_scale_inv")
    if module.activation_scheme != "dynamic":
        refuse(what, f"activation_scheme={module.activation_scheme!r}")
    if data.dtype != torch.float8_e4m3fn:
        refuse(what, f"weights in {data.dtype}")
    if scale.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        refuse(what, f"scales in {scale.dtype}")
    if module.block_size is None or tuple(module.block_size) != (128, 128):
        refuse(what, f"weight_block_size={module.block_size}")
    # Gate and up have their own blocks, which are the stack's only if the first ends on a boundary.
    if module.has_gate and module.intermediate_dim % 128:
        refuse(what, f"an intermediate size of {module.intermediate_dim}, which 128 does not divide")
    # transformers marks every floating-point parameter as trained, though it trains none of these.
    return QuantizedWeight("fp8", data.detach(), scale.detach())


@torch.compiler.assume_constant_result
def _is_zero(zero_point: Any) -> bool:
    """A symmetric tensor has zero points too. Reading them waits for the device, so the tensor keeps the answer."""
    version = 0 if zero_point.is_inference() else version_of(zero_point)
    if getattr(zero_point, "_moe_ops_zero_at", None) != version and not zero_point.any():
        zero_point._moe_ops_zero_at = version
    return getattr(zero_point, "_moe_ops_zero_at", None) == version


def from_torchao(module: Any, name: str) -> QuantizedWeight:
    w = getattr(module, name)
    kind = name_of(type(w)).rpartition(".")[2]
    what = f"torchao's {kind}"
    if kind not in ("Float8Tensor", "Int8Tensor"):
        refuse("experts", f"weights in {what}")
    if w.qdata.dtype not in (torch.float8_e4m3fn, torch.int8):
        refuse(what, f"data in {w.qdata.dtype}")
    for option in ("act_pre_scale", "act_quant_scale"):
        if getattr(w, option, None) is not None:
            refuse(what, f"an {option}")
    is_shifted = getattr(w, "zero_point", None) is not None and not _is_zero(w.zero_point)
    format = "int8" if w.qdata.dtype == torch.int8 else "fp8"
    data, scale, (experts, rows, cols) = w.qdata, w.scale, w.qdata.shape
    zero_point = w.zero_point.to(torch.int8) if is_shifted else None
    if scale.numel() == 1:
        scale = scale.reshape(1, 1, 1).expand(experts, rows, 1)
        zero_point = None if zero_point is None else zero_point.reshape(1, 1, 1).expand(experts, rows, 1)
    elif tuple(w.block_size) == (1, rows, 1):
        by_columns = QuantizedWeight(
            format, data.mT, scale.mT, zero_point=None if zero_point is None else zero_point.mT
        )
        return by_columns if module.is_transposed else by_columns.mT
    elif tuple(w.block_size) != (1, 1, cols) and (format, *w.block_size) != ("fp8", 1, 128, 128):
        refuse(what, f"block_size={list(w.block_size)}")
    stored = QuantizedWeight(format, data, scale, zero_point=zero_point)
    return stored.mT if module.is_transposed else stored


def from_bitsandbytes(module: Any, name: str) -> QuantizedWeight:
    what, steps = "bitsandbytes' experts", module.parametrizations[name]
    if len(steps) != 1:
        refuse(what, f"a further parametrization, {type(steps[1]).__name__}")
    state = steps[0].quant_state
    experts, rows, cols = state.shape
    if state.quant_type != "nf4":
        refuse(what, f"quant_type={state.quant_type!r}")
    if state.blocksize != 64:
        refuse(what, f"blocksize={state.blocksize}")
    if cols % 64:
        refuse(what, f"rows of {cols} weights, whose blocks run on into the next row")
    scale = state.absmax
    if state.nested:
        outer = state.state2
        factors = outer.absmax.unsqueeze(1).expand(-1, outer.blocksize).flatten()[: scale.numel()]
        scale = outer.code.index_select(0, scale.int()) * factors + state.offset
    data = steps.original.view(experts, rows, cols // 2)
    stored = QuantizedWeight("nf4", data, scale.view(experts, rows, cols // 64))
    return stored.mT if module.is_transposed else stored
