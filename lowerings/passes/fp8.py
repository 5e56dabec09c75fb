"""Moves quantisation to where it is cheapest, and scales into the product."""

from typing import NamedTuple

import torch
from torch.fx import Node

from moe_ops._runtime.dtypes import FP8_DTYPES

from .activation import match_activation
from .nodes import (
    cast_source,
    either_order,
    has_shape,
    holds,
    is_tensor,
    op_arguments,
    peel,
    same_shape,
    static_int,
    steps_to,
    transpose_source,
    value_of,
    wide_cast_source,
)
from .rewrite import Declined, Rewrite

_aten, _moe = torch.ops.aten, torch.ops.moe
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def quantize_before_permute(last: Node) -> str | None:
    """`quantize(permute(x))` quantises each token once and copies bytes. The results are the same, bit for bit."""
    call = op_arguments(last, "quantize")
    dispatch = op_arguments(call["x"], "permute") if call else None
    if call is None or dispatch is None or not is_tensor(dispatch["x"]):
        return None
    height = static_int(call["block"][0])
    if height not in (1, -1):
        raise Declined("a block spans some of the rows")
    x, maps = dispatch["x"], (dispatch["row_of_slot"], dispatch["slot_of_row"])
    rewrite = Rewrite(last, [call["x"]], x)
    if height == -1:
        # A token that has no row must not count towards a scale that all rows share.
        dropped = rewrite.call(_aten.all.dim, rewrite.call(_aten.lt.Scalar, maps[0], 0), 1, True)
        x = rewrite.call(_aten.masked_fill.Scalar, x, dropped, 0)
    data, scale = rewrite.unpack(rewrite.call(_moe.quantize.default, x, call["block"], call["dtype"]))
    data = rewrite.call(_moe.permute.default, data, *maps)
    if height == 1:
        # Rows without a slot are zeros, whose scale is 1.
        padding = rewrite.call(_aten.unsqueeze.default, rewrite.call(_aten.lt.Scalar, maps[1], 0), 1)
        scale = rewrite.call(_aten.masked_fill.Scalar, rewrite.call(_moe.permute.default, scale, *maps), padding, 1)
    rewrite.finish((data, scale))
    return "-> permute of quantize"


def fuse_activation(last: Node) -> str | None:
    """`quantize(activation(hidden))` becomes one op."""
    call = op_arguments(last, "quantize")
    activation = match_activation(call["x"]) if call else None
    if call is None or activation is None or not value_of(hidden := activation.hidden).is_floating_point():
        return None
    steps = steps_to(last, hidden)
    if not all(holds(value_of(cast).dtype, value_of(hidden).dtype) for cast in filter(cast_source, steps)):
        raise Declined("it casts to a lower precision on the way")
    rewrite = Rewrite(last, steps, hidden)
    named = dict(activation.arguments(), block=call["block"], dtype=value_of(last)[0].dtype)
    rewrite.finish(rewrite.unpack(rewrite.call(_moe._activate_quantize.default, hidden, **named)))
    return f"({activation.name}) -> one fused op"


class _Scaled(NamedTuple):
    """`data * scale`, with its last two dimensions swapped if `transposed`."""

    data: Node
    scale: Node
    transposed: bool

    def scale_shape(self) -> list[int | None]:
        """As it lines up with the product's operand. A symbolic size is `None`."""
        shape = [static_int(size) for size in value_of(self.scale).shape]
        shape = [*[1] * (value_of(self.data).ndim - len(shape)), *shape]
        return [shape[0], shape[2], shape[1]] if self.transposed else shape


def _dequantized(operand: Node) -> _Scaled | None:
    product = peel(operand, wide_cast_source, transpose_source)
    for widened, scale in either_order(product, "mul"):
        data = cast_source(peel(widened, wide_cast_source))
        if data is None or value_of(data).dtype not in FP8_DTYPES or not is_tensor(scale):
            continue
        fits = value_of(scale).dtype in _FLOATS and value_of(scale).device == value_of(data).device
        if fits and has_shape(data, value_of(product).shape):
            swaps = list(filter(transpose_source, [operand, *steps_to(operand, product)]))
            return _Scaled(data, scale, transposed=len(swaps) % 2 == 1)
    return None


def _operands(rewrite: Rewrite, scaled: _Scaled, spread: tuple[int, ...]) -> tuple[Node, Node]:
    """The data as the product sees it, and its scale in fp32, with the data's sizes in the dimensions `spread`."""
    data, scale = scaled.data, rewrite.cast(scaled.scale, torch.float32)
    while value_of(scale).ndim < value_of(data).ndim:
        scale = rewrite.call(_aten.unsqueeze.default, scale, 0)
    if scaled.transposed:
        data, scale = (rewrite.call(_aten.transpose.int, node, 1, 2) for node in (data, scale))
    if missing := [dim for dim in spread if not same_shape([value_of(scale).shape[dim]], [value_of(data).shape[dim]])]:
        sizes = [rewrite.size(data, dim) if dim in missing else -1 for dim in range(value_of(data).ndim)]
        scale = rewrite.call(_aten.expand.default, scale, sizes)
    return data, scale


def fold_scales(last: Node) -> str | None:
    """A `grouped_mm` of operands that were just dequantised becomes `scaled_grouped_mm`."""
    call = op_arguments(last, "grouped_mm")
    if call is None or call["fp8"] is not None or not is_tensor(last):
        return None
    x, w = _dequantized(call["x"]), _dequantized(call["w"])
    if x is None or w is None:
        return None
    if value_of(last).requires_grad:
        raise Declined("it needs a gradient")
    if x.scale_shape()[1] != 1 or w.scale_shape()[1] != 1:
        raise Declined("a scale varies along the reduction")
    if value_of(call["x"]).dtype not in _FLOATS or value_of(last).dtype not in _FLOATS:
        raise Declined("it asks for fp64")
    # Dequantised operands may have other users: the fp8 product is the faster one even so.
    rewrite = Rewrite(last, steps_to(last, x.data, x.scale, w.data, w.scale, call["offsets"], call["bias"]))
    per_row = x.scale_shape()[0] != 1 or w.scale_shape()[2] != 1
    xq, x_scale = _operands(rewrite, x, (0,) if per_row else ())
    wq, w_scale = _operands(rewrite, w, (0, 2) if per_row else (0,))
    # The code asked for sums in fp32, so the rewrite does not take the fast accumulation.
    named = dict(offsets=call["offsets"], bias=call["bias"], out_dtype=value_of(last).dtype, use_fast_accum=False)
    rewrite.finish(rewrite.call(_moe.scaled_grouped_mm.default, xq, wq, x_scale, w_scale, **named))
    return "-> scaled_grouped_mm"
