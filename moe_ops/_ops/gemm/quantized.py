"""`grouped_mm` by a frozen, quantised weight. Backward keeps the weight as it came, and decodes it again."""

from typing import Any, cast

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import RECIPES, format_summed_by
from ..._formats.encoded import Encoded
from ..._plain import grouped_mm as plain
from ..._runtime import invariance
from ..._values.operands import LoRA, Rows, Weight
from ..common.adapters import check_adapter
from ..common.checks import Checks
from ..common.dtypes import operand_dtype
from ..common.encodings import check_frozen, check_recipe, pin_weights, stand_in
from ..common.library import backward_of, call, composite, inner, ops, pin
from .adapted import separate_update
from .grouped_mm import check_product, check_product_values

# `transposed` says that the product is by the `mT` of the stored `[E, out, in]`. An integer format's
# `global_scale` is its zero points.
_WEIGHT = "str format, Tensor data, Tensor scale, Tensor? global_scale, bool transposed"
_PRODUCT = f"Tensor x, {_WEIGHT}, Tensor offsets, Tensor? bias, ScalarType out_dtype"


def _encoded(format: str, data: Tensor, scale: Tensor, global_scale: Tensor | None, transposed: bool) -> Encoded:
    return Encoded(format, data, scale, global_scale, transposed=transposed)


def _spelled(w: Encoded) -> tuple[Any, ...]:
    return w.format, w.data, w.scale, w._extra, w.transposed


def _scaled_weight(data: Tensor, scale: Tensor, bias: Tensor | None, summing: str) -> Weight:
    return Weight(data.mT, bias, scale.mT, format_summed_by(summing))


@inner(
    f"_quantized_mm({_PRODUCT}) -> Tensor",
    plain=plain.product,
    program=lambda: _kernels.gemm.grouped_mm.product,
    varying=("x",),
    bundles=dict(w=_encoded, rows=lambda x: Rows(x), weight=lambda w, bias: Weight(cast(Tensor, w), bias)),
    check_values=check_product_values,
)
@inner(
    f"_quantized_fp8_mm({_PRODUCT}, Tensor xq, Tensor x_scale, str summing) -> Tensor",
    plain=plain.product,
    program=lambda: _kernels.gemm.grouped_mm.product,
    varying=dict(x=0, xq=0, x_scale=0),
    bundles=dict(w=_encoded, rows=lambda xq, x_scale: Rows(xq, scales=x_scale), weight=_scaled_weight),
    check_values=check_product_values,
)
def _quantized_mm(x: Tensor, w: Encoded, out_dtype: torch.dtype) -> Tensor:
    """In fp8 the rows are `xq`, and `x` only receives their gradient."""
    pin(x.shape[1])
    pin_weights(w)
    return x.new_empty(x.shape[0], w.shape[2], dtype=out_dtype)


def _save(ctx: Any, output: Tensor, x: Tensor, w: Encoded, offsets: Tensor, bias: Tensor | None) -> None:
    ctx.save_for_backward(w.data, w.scale, w._extra, offsets)
    ctx.format, ctx.transposed, ctx.dtype = w.format, w.transposed, x.dtype
    ctx.bias_dtype = None if bias is None else bias.dtype


@backward_of("_quantized_fp8_mm", setup=_save)
@backward_of("_quantized_mm", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    *parts, offsets = ctx.saved_tensors
    found = {}
    if "bias" in wanted:
        found["bias"] = call("_group_sum", grad, offsets, ctx.bias_dtype, None, None, 1)
    if "x" in wanted:
        grad = grad.to(ctx.dtype).contiguous()
        found["x"] = call("_quantized_mm", grad, ctx.format, *parts, not ctx.transposed, offsets, None, ctx.dtype)
    return found


@composite(
    f"quantized_grouped_mm(Tensor x, {_WEIGHT}, Tensor offsets, Tensor? bias=None, ScalarType? out_dtype=None,"
    " str? fp8=None, Tensor? a=None, Tensor? b=None, float lora_scale=1.0) -> Tensor",
    bundles=dict(w=_encoded),
)
def quantized_grouped_mm(
    x: Tensor,
    w: Encoded,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    fp8: str | None,
    a: Tensor | None,
    b: Tensor | None,
    lora_scale: float,
) -> Tensor:
    check = Checks("grouped_mm")
    check.tensor("x", x, None)
    check_frozen(check, "w", w)
    like = stand_in(w)
    check_product(check, x, like, offsets, bias, out_dtype=out_dtype, fp8=fp8)
    check_adapter(check, "lora", a, b, lora_scale, like.mT)
    x = x.to(operand_dtype(x))
    if fp8 is None:
        out = call("_quantized_mm", x, *_spelled(w), offsets, bias, out_dtype or x.dtype)
    else:
        check_recipe(check, w, fp8)
        recipe, w.scale = RECIPES[fp8], w.scale.float()
        rows = ops.quantize(x.detach(), recipe.rows_block, torch.float8_e4m3fn)
        out = call("_quantized_fp8_mm", x, *_spelled(w), offsets, bias, out_dtype or x.dtype, *rows, recipe.summing)
    if a is None or b is None:
        return out
    return out + separate_update(x, LoRA(a, b, lora_scale), offsets, out_dtype)


def multiply_encoded(
    x: Tensor,
    w: Encoded,
    offsets: Tensor,
    bias: Tensor | None,
    *,
    out_dtype: torch.dtype | None = None,
    fp8: str | None,
    lora: LoRA | tuple[Tensor | None, Tensor | None, float] | None,
) -> Tensor:
    invariance.is_on()  # for Dynamo's guard
    return ops.quantized_grouped_mm(x, *_spelled(w), offsets, bias, out_dtype, fp8, *(lora or (None, None, 1.0)))
