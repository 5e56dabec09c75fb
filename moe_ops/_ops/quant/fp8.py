"""The differentiable fp8 product behind the `fp8=` recipes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import RECIPES, Fp8
from ..._formats.fp8 import E4M3, FP8_BLOCK, WHOLE, column_tiles
from ..._plain import fp8 as plain
from ..._plain.experts import activation_backward
from ..._plain.grouped_mm import product
from ..._runtime.dtypes import sum_dtype, term_dtype
from ..._values.activations import Activation, activation_of
from ..._values.operands import Fp8Copies, Rows
from ..common.checks import check_offsets
from ..common.dtypes import target_of
from ..common.library import backward_of, call, inner, pin
from .quantize import quantize_rows, quantize_stack
from .scaled_mm import SCALED_BUNDLES, SCALED_PRODUCT, scaled_product


@inner(
    "_transpose(Tensor x) -> Tensor",
    plain=lambda x: x.mT.clone(memory_format=torch.contiguous_format),
    program=lambda: _kernels.quant.quantize.transpose,
)
def _transpose(x: Tensor) -> Tensor:
    pin(*x.shape)
    return x.new_empty(x.shape[0], x.shape[2], x.shape[1])


@inner(
    "_by_columns(Tensor x, Tensor offsets, Tensor? slot_of_row, int top_k, str recipe) -> (Tensor, Tensor)",
    plain=plain.by_columns,
    program=lambda: _kernels.quant.by_columns.by_columns,
    varying=("x", "slot_of_row"),
    bundles=dict(rows=lambda x, slot_of_row, top_k: Rows(x, slot_of_row, top_k), format=lambda recipe: RECIPES[recipe]),
)
def _by_columns(rows: Rows, offsets: Tensor, format: Fp8) -> tuple[Tensor, Tensor]:
    """An operand of the weight gradient and its scales. If the format keeps the scales that it has, `x` is fp8."""
    x, experts = rows.data, offsets.shape[0]
    pin(x.shape[1], experts)
    tiles = column_tiles(rows.num_rows, experts)
    q = x.new_empty(x.shape[1], tiles * FP8_BLOCK, dtype=format.gradient_dtype(x.dtype))
    return q, x.new_empty(format.gradient_scale_rows(experts, tiles), x.shape[1], dtype=torch.float32)


@inner(
    "_scaled_wgrad(Tensor left, Tensor right, Tensor left_scales, Tensor right_scales, Tensor offsets, SymInt num_rows,"
    " bool blockwise, ScalarType out_dtype) -> Tensor",
    plain=plain.scaled_wgrad,
    program=lambda: _kernels.quant.fp8_wgrad.scaled_wgrad,
    varying=dict(left=1, right=1, left_scales=0, right_scales=0),
)
def _scaled_wgrad(left: Tensor, right: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    return left.new_empty(offsets.shape[0], left.shape[0], right.shape[0], dtype=out_dtype)


@inner(
    "_activation_backward(Tensor hidden, Tensor? grad, str activation, float alpha, float limit, Tensor? clamp,"
    " bool[] wanted) -> (Tensor, Tensor, Tensor)",
    plain=lambda hidden, grad, curve, wanted: activation_backward(hidden, grad, None, None, curve, wanted),
    program=lambda: _kernels.layer.activation_backward.activation_backward,
    varying=("hidden", "grad", "alpha", "limit"),
    bundles=dict(curve=activation_of),
)
def _activation_backward(hidden: Tensor, curve: Activation, wanted: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
    """The pre-activation's gradient, the activation, and each row's sum of that times `grad`, where wanted."""
    of_hidden, of_activated, of_sums = (hidden.shape[0] if want else 0 for want in wanted)
    return (
        hidden.new_empty(of_hidden, hidden.shape[1]),
        hidden.new_empty(of_activated, hidden.shape[1] // curve.inputs),
        hidden.new_empty(of_sums, 1, dtype=sum_dtype(hidden.dtype)),
    )


class Source(NamedTuple):
    """A product's rows: `data` itself, the tokens in it under a routing, or its activation."""

    data: Tensor
    row_of_slot: Any = None
    slot_of_row: Any = None
    activation: str | None = None
    alpha: float = 0.0
    limit: float = 0.0
    clamp: Tensor | None = None

    def quantized(self, offsets: Tensor, format: Fp8) -> tuple[Tensor, Tensor]:
        block, maps = format.rows_block, (self.row_of_slot, self.slot_of_row)
        if self.slot_of_row is None:
            return quantize_rows(self.data, block, E4M3, offsets, self.activation, self.alpha, self.limit, self.clamp)
        tokens = self.data
        if block[0] == WHOLE:  # a token without a row must not count towards the scale that all share
            tokens = tokens.detach().masked_fill((maps[0] < 0).all(1, keepdim=True), 0)
        q, scale = quantize_rows(tokens, block, E4M3)
        return call("_permute", q, *maps), scale if block[0] == WHOLE else call("_permute", scale, *maps)

    def by_columns(self, offsets: Tensor, format: Fp8, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As an operand of the weight gradient. `scale` is that of data which is fp8 already."""
        top_k = 1 if self.row_of_slot is None else max(int(self.row_of_slot.shape[1]), 1)
        q, scales = call("_by_columns", self.data, offsets, self.slot_of_row, top_k, format.name)
        return q, scales if scale is None else scale.expand(offsets.shape[0], q.shape[0])


# `w` and `data` are the high-precision tensors. They receive the gradients, and backward may quantise them afresh.
inner(
    f"_fp8_mm({SCALED_PRODUCT}, str recipe, Tensor w, Tensor data, Tensor? row_of_slot, Tensor? slot_of_row,"
    " str? activation, float alpha, float limit, Tensor? clamp=None) -> Tensor",
    plain=product,
    program=lambda: _kernels.gemm.grouped_mm.product,
    varying=("xq", "x_scale", "data", "row_of_slot", "slot_of_row", "alpha", "limit"),
    bundles=dict(SCALED_BUNDLES, source=Source, format=lambda recipe: RECIPES[recipe]),
    check_values=lambda xq, offsets: check_offsets("grouped_mm", offsets, xq.shape[0]),
)(scaled_product)


def _save(
    ctx: Any,
    output: Tensor,
    rows: Rows,
    wq: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    format: Fp8,
    w: Tensor,
    source: Source,
) -> None:
    reuses_rows = format.gradient_rows is None
    weight = (wq, w_scale) if format.transposes else (w, None)
    quantized = (rows.data, rows.scales) if reuses_rows and w.requires_grad else (None, None)
    data = source.data if source.activation is not None or (not reuses_rows and w.requires_grad) else None
    ctx.save_for_backward(*weight, *quantized, data, offsets, source.row_of_slot, source.slot_of_row, source.clamp)
    ctx.format, ctx.dtype, ctx.target = format, source.data.dtype, target_of(w, None)
    ctx.activation = None if source.activation is None else (source.activation, source.alpha, source.limit)
    ctx.bias_dtype = None if bias is None else bias.dtype


@backward_of("_fp8_mm", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    w, w_scale, xq, x_scale, data, offsets, row_of_slot, slot_of_row, clamp = ctx.saved_tensors
    format, want_data, want_w = ctx.format, "data" in wanted, "w" in wanted
    reuses_rows = format.gradient_rows is None
    found = {}
    if "bias" in wanted:
        found["bias"] = call("_group_sum", grad, offsets, ctx.bias_dtype, None, None, 1)
    if want_data or (want_w and reuses_rows):
        grad_q, grad_scale = Source(grad).quantized(offsets, format)

    if want_data:
        if format.transposes:
            back, back_scale = call("_transpose", w.mT).mT, w_scale.mT
        else:
            back, back_scale = quantize_stack(w.mT, format.weight_block, E4M3, transposed=True)
        dtype = ctx.dtype if slot_of_row is None else term_dtype(ctx.dtype)
        d_rows = call("_scaled_mm", grad_q, back, grad_scale, back_scale, offsets, None, format.summing, dtype)
        del back
        if slot_of_row is not None:
            d_rows = call("_unpermute", d_rows, row_of_slot, slot_of_row, None).to(ctx.dtype)
        found["data"] = d_rows
    wants_activation = want_w and not reuses_rows
    if ctx.activation is not None and (want_data or wants_activation):
        flags = [want_data, wants_activation, False]
        found["data"], data, _ = call("_activation_backward", data, found.get("data"), *ctx.activation, clamp, flags)

    if want_w:
        if reuses_rows:
            sides = (
                Source(xq).by_columns(offsets, format, x_scale),
                Source(grad_q).by_columns(offsets, format, grad_scale),
            )
        else:
            sides = (
                Source(data, row_of_slot, slot_of_row).by_columns(offsets, format),
                Source(grad).by_columns(offsets, format),
            )
        (left, left_scales), (right, right_scales) = ctx.target.ordered(*sides)
        sizes = offsets, grad.shape[0], format.summing == "blockwise", ctx.target.dtype
        dw = call("_scaled_wgrad", left, right, left_scales, right_scales, *sizes)
        found["w"] = ctx.target.viewed(dw)
    return found


def fp8_linear(
    source: Source,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    format: Fp8,
    copies: Fp8Copies | None = None,
) -> Tensor:
    """Quantisation stays outside the differentiable op, as nodes that a compiler can share between uses."""
    xq, x_scale = source.quantized(offsets, format)
    if copies is None:
        wq, w_scale = quantize_stack(w, format.weight_block, E4M3, transposed=True)
    else:
        wq, w_scale = copies.data.mT, copies.scale.mT
    product = xq, wq, x_scale, w_scale, offsets, bias, format.summing, out_dtype
    return call("_fp8_mm", *product, format.name, w, *source)
