"""`scaled_grouped_mm`, and the differentiable fp8 product behind the `fp8=` recipes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plain import fp8 as plain
from .._runtime.dtypes import FP8_BLOCK, column_tiles
from .checks import FLOATS, Checks, check_offsets, surely
from .dtypes import is_transposed
from .groups import check_groups
from .library import FP8_DTYPES, backward_of, composite, inner, ops, pin
from .quantize import quantize_rows, quantize_stack

E4M3 = torch.float8_e4m3fn
# Each recipe's block for activations, and for weights.
_BLOCKS = {
    "tensor": ((-1, -1), (-1, -1)),
    "row": ((1, -1), (-1, 1)),
    "block": ((1, FP8_BLOCK), (FP8_BLOCK, FP8_BLOCK)),
}
RECIPES = (None, *_BLOCKS)
_PRODUCT = (
    "Tensor xq, Tensor wq, Tensor x_scale, Tensor w_scale, Tensor offsets, Tensor? bias, str summing,"
    " ScalarType out_dtype"
)


@inner(
    f"_scaled_mm({_PRODUCT}) -> Tensor",
    plain=plain.scaled_product,
    program="gemm.grouped_mm.scaled_product",
    check_values=lambda xq, *rest: check_offsets("scaled_grouped_mm", rest[3], xq.shape[0]),
)
def _scaled_mm(xq: Tensor, wq: Tensor, *rest: Any) -> Tensor:
    """`summing` is "blockwise", or else "fast" or "promoted" with scales that broadcast over rows and columns."""
    pin(xq.shape[1], *wq.shape)
    return xq.new_empty(xq.shape[0], wq.shape[2], dtype=rest[5])


@inner(
    "_transpose(Tensor x) -> Tensor",
    plain=lambda x: x.mT.clone(memory_format=torch.contiguous_format),
    program="quant.quantize.transpose",
)
def _transpose(x: Tensor) -> Tensor:
    pin(*x.shape)
    return x.new_empty(x.shape[0], x.shape[2], x.shape[1])


@inner(
    "_by_columns(Tensor x, Tensor offsets, Tensor? slot_of_row, int top_k, str recipe) -> (Tensor, Tensor)",
    plain=plain.by_columns,
    program="quant.by_columns.by_columns",
)
def _by_columns(
    x: Tensor, offsets: Tensor, slot_of_row: Tensor | None, top_k: int, recipe: str
) -> tuple[Tensor, Tensor]:
    """An operand of the weight gradient and its scales. For the tensor recipe `x` is fp8, and keeps its scale."""
    pin(x.shape[1], offsets.shape[0])
    tiles = column_tiles((x if slot_of_row is None else slot_of_row).shape[0], offsets.shape[0])
    scale_rows = {"tensor": 0, "row": offsets.shape[0], "block": tiles}[recipe]
    q = x.new_empty(x.shape[1], tiles * FP8_BLOCK, dtype=x.dtype if recipe == "tensor" else E4M3)
    return q, x.new_empty(scale_rows, x.shape[1], dtype=torch.float32)


@inner(
    "_scaled_wgrad(Tensor left, Tensor right, Tensor left_scales, Tensor right_scales, Tensor offsets, SymInt num_rows,"
    " bool blockwise, ScalarType out_dtype) -> Tensor",
    plain=plain.scaled_wgrad,
    program="quant.fp8_wgrad.scaled_wgrad",
)
def _scaled_wgrad(
    left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, offsets: Tensor, *rest: Any
) -> Tensor:
    return left.new_empty(offsets.shape[0], left.shape[0], right.shape[0], dtype=rest[-1])


def _summing(blockwise: bool, fast: bool = True) -> str:
    return "blockwise" if blockwise else "fast" if fast else "promoted"


def _is_blockwise(check: Checks, xq: Tensor, wq: Tensor, x_scale: Tensor, w_scale: Tensor) -> bool:
    """Tells the recipes apart by the scales' shapes. Where two recipes give one shape, they mean the same."""
    rows, (experts, depth, cols) = xq.shape[0], wq.shape
    deep, wide = (-(-int(size) // FP8_BLOCK) for size in (depth, cols))

    def accepted() -> str:
        return (
            f"x_scale and w_scale must be float32, shaped [1, 1] and [{experts}, 1, 1] (per tensor), "
            f"[{rows}, 1] and [{experts}, 1, {cols}] (per row), or [{rows}, {deep}] and [{experts}, {deep}, {wide}] "
            f"(per block), got {x_scale.dtype} {list(x_scale.shape)} and {w_scale.dtype} {list(w_scale.shape)}; "
            "quantize() makes them"
        )

    check.that(x_scale.dtype == w_scale.dtype == torch.float32 and (x_scale.ndim, w_scale.ndim) == (2, 3), accepted)
    widths = (int(x_scale.shape[1]), *map(int, w_scale.shape))
    blockwise = widths not in ((1, experts, 1, 1), (1, experts, 1, cols))
    check.that(not blockwise or widths == (deep, experts, deep, wide), accepted)
    if blockwise or not surely(x_scale.shape[0] == 1):
        check.that(x_scale.shape[0] == rows, accepted)
    return blockwise


@composite(
    "scaled_grouped_mm(Tensor xq, Tensor wq, Tensor x_scale, Tensor w_scale, Tensor offsets, Tensor? bias=None,"
    " ScalarType? out_dtype=None, bool use_fast_accum=True) -> Tensor"
)
def scaled_grouped_mm(
    xq: Tensor,
    wq: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    check = Checks("scaled_grouped_mm")
    check.tensor("xq", xq, FP8_DTYPES, "R, K")
    check.tensor("wq", wq, FP8_DTYPES, "E, K, N", None, xq.shape[1])
    check.tensor("x_scale", x_scale, None)
    check.tensor("w_scale", w_scale, None)
    check_groups(check, xq, offsets, wq.shape[0])
    check.tensor("bias", bias, FLOATS, "E, N", wq.shape[0], wq.shape[2])
    check.option("out_dtype", out_dtype or torch.bfloat16, FLOATS)
    summing = _summing(_is_blockwise(check, xq, wq, x_scale, w_scale), use_fast_accum)
    xq, wq, x_scale, w_scale = (tensor.detach() for tensor in (xq, wq, x_scale, w_scale))
    bias = None if bias is None else bias.detach()
    return ops._scaled_mm(xq, wq, x_scale, w_scale, offsets, bias, summing, out_dtype or torch.bfloat16)


class Source(NamedTuple):
    """A product's rows: `data` itself, the tokens in it under a routing, or its activation."""

    data: Tensor
    row_of_slot: Tensor | None = None
    slot_of_row: Tensor | None = None
    activation: str | None = None
    alpha: float = 0.0
    limit: float = 0.0

    def quantized(self, offsets: Tensor, recipe: str) -> tuple[Tensor, Tensor]:
        block, maps = _BLOCKS[recipe][0], (self.row_of_slot, self.slot_of_row)
        if self.slot_of_row is None:
            return quantize_rows(self.data, block, E4M3, offsets, self.activation, self.alpha, self.limit)
        q, scale = quantize_rows(self.data, block, E4M3)
        return ops._permute(q, *maps), scale if recipe == "tensor" else ops._permute(scale, *maps)


# Positions in `_fp8_mm` of the bias, and of the high-precision tensors, which only receive gradients.
_BIAS, _WEIGHT, _DATA = 5, 9, 10


@inner(
    f"_fp8_mm({_PRODUCT}, str recipe, Tensor w, Tensor data, Tensor? row_of_slot, Tensor? slot_of_row, str? activation,"
    " float alpha, float limit) -> Tensor",
    plain=lambda *arguments: plain.scaled_product(*arguments[:8]),
    program="gemm.grouped_mm.scaled_product",
    check_values=lambda xq, *rest: check_offsets("grouped_mm", rest[3], xq.shape[0]),
)
def _fp8_mm(*arguments: Any) -> Tensor:
    return _scaled_mm(*arguments)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    xq, wq, x_scale, w_scale, offsets, bias, _, _, ctx.recipe, w, data, *routed = inputs
    row_of_slot, slot_of_row, *ctx.activation = routed
    # Square blocks serve the transposed product as they are. Other scales run the wrong way, so it starts afresh.
    weight = (w, None) if ctx.recipe == "row" else (wq, w_scale)
    rows = (xq, x_scale) if ctx.recipe == "tensor" and w.requires_grad else (None, None)
    keeps_data = ctx.activation[0] is not None or (ctx.recipe != "tensor" and w.requires_grad)
    ctx.save_for_backward(*weight, *rows, data if keeps_data else None, offsets, row_of_slot, slot_of_row)
    ctx.dtype, ctx.w_dtype, ctx.transposed = data.dtype, w.dtype, is_transposed(w)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _columns(source: Source, scale: Tensor | None, offsets: Tensor, recipe: str) -> tuple[Tensor, Tensor]:
    top_k = 1 if source.row_of_slot is None else max(int(source.row_of_slot.shape[1]), 1)
    q, scales = ops._by_columns(source.data, offsets, source.slot_of_row, top_k, recipe)
    return q, scales if scale is None else scale.expand(offsets.shape[0], q.shape[0])


@backward_of("_fp8_mm", setup=_save)
def _gradient(ctx: Any, grad: Tensor) -> dict[int, Tensor]:
    w, w_scale, xq, x_scale, data, offsets, row_of_slot, slot_of_row = ctx.saved_tensors
    wants, recipe, blockwise = ctx.needs_input_grad, ctx.recipe, ctx.recipe == "block"
    found = {}
    if wants[_BIAS]:
        found[_BIAS] = ops._group_sum(grad, offsets, ctx.bias_dtype, None, None, 1)
    if wants[_DATA] or (wants[_WEIGHT] and recipe == "tensor"):
        grad_q, grad_scale = Source(grad).quantized(offsets, recipe)

    if wants[_DATA]:
        if recipe == "row":
            back, back_scale = quantize_stack(w.mT, _BLOCKS[recipe][1], E4M3, transposed=True)
        else:
            back, back_scale = ops._transpose(w.mT).mT, w_scale.mT
        d_rows = ops._scaled_mm(grad_q, back, grad_scale, back_scale, offsets, None, _summing(blockwise), ctx.dtype)
        del back
        found[_DATA] = d_rows if slot_of_row is None else ops._unpermute(d_rows, row_of_slot, slot_of_row, None)
    if ctx.activation[0] is not None:
        wanted = [wants[_DATA], wants[_WEIGHT] and recipe != "tensor", False]
        if any(wanted):
            found[_DATA], data, _ = ops._activation_backward(
                data, found.get(_DATA), None, None, 0, *ctx.activation, wanted
            )

    if wants[_WEIGHT]:
        sides: Sequence[tuple[Source, Tensor | None]]
        if recipe == "tensor":
            sides = (Source(xq), x_scale), (Source(grad_q), grad_scale)
        else:
            sides = (Source(data, row_of_slot, slot_of_row), None), (Source(grad), None)
        left, right = (_columns(*side, offsets, recipe) for side in (sides[::-1] if ctx.transposed else sides))
        dw = ops._scaled_wgrad(left[0], right[0], left[1], right[1], offsets, grad.shape[0], blockwise, ctx.w_dtype)
        found[_WEIGHT] = dw.mT if ctx.transposed else dw
    return {position: gradient for position, gradient in found.items() if wants[position]}


def fp8_linear(
    source: Source, w: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype, recipe: str
) -> Tensor:
    """Quantisation stays outside the differentiable op, as nodes that a compiler can share between uses."""
    xq, x_scale = source.quantized(offsets, recipe)
    wq, w_scale = quantize_stack(w, _BLOCKS[recipe][1], E4M3, transposed=True)
    return ops._fp8_mm(
        xq, wq, x_scale, w_scale, offsets, bias, _summing(recipe == "block"), out_dtype, recipe, w, *source
    )
