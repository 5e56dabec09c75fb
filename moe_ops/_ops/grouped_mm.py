"""`grouped_mm` and `grouped_mm_wgrad_`, and the products that backward passes are made of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plain import grouped_mm as plain
from .._runtime.dtypes import sum_dtype
from .checks import FLOATS, Checks, check_offsets
from .dtypes import cast_weight, is_transposed, operand_dtype
from .fp8 import RECIPES, Source, fp8_linear
from .groups import check_groups
from .library import backward_of, composite, inner, ops, pin


@inner(
    "_product(Tensor x, Tensor w, Tensor offsets, Tensor? bias, ScalarType out_dtype, Tensor? slot_of_row, int top_k)"
    " -> Tensor",
    plain=plain.product,
    program="gemm.grouped_mm.product",
)
def _product(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    slot_of_row: Tensor | None,
    top_k: int,
) -> Tensor:
    """A grouped product with no gradient. With a row map, `x` holds tokens."""
    pin(x.shape[1], *w.shape)
    return x.new_empty((x if slot_of_row is None else slot_of_row).shape[0], w.shape[2], dtype=out_dtype)


@inner(
    "_wgrad(Tensor left, Tensor right, Tensor offsets, ScalarType out_dtype, Tensor? left_slots, Tensor? right_slots,"
    " int top_k) -> Tensor",
    plain=plain.wgrad,
    program="gemm.wgrad.wgrad",
)
def _wgrad(left: Tensor, right: Tensor, offsets: Tensor, out_dtype: torch.dtype, *gather: Any) -> Tensor:
    pin(offsets.shape[0], left.shape[1], right.shape[1])
    return left.new_empty(offsets.shape[0], left.shape[1], right.shape[1], dtype=out_dtype)


@inner(
    "_wgrad_add_(Tensor(a!) out, Tensor left, Tensor right, Tensor offsets) -> ()",
    plain=plain.wgrad_add,
    program="gemm.wgrad.wgrad_add",
    check_values=lambda out, left, right, offsets: check_offsets("grouped_mm_wgrad_", offsets, left.shape[0]),
)
def _wgrad_add(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    pin(*out.shape)


@inner(
    "_group_sum(Tensor x, Tensor offsets, ScalarType out_dtype, Tensor? slot_of_row, Tensor? probs, int top_k)"
    " -> Tensor",
    plain=plain.group_sum,
    program="gemm.wgrad.group_sum",
)
def _group_sum(x: Tensor, offsets: Tensor, out_dtype: torch.dtype, *gather: Any) -> Tensor:
    pin(offsets.shape[0], x.shape[1])
    return x.new_empty(offsets.shape[0], x.shape[1], dtype=out_dtype)


class Rows(NamedTuple):
    """An operand in expert order: `data` itself, or the tokens in `data` seen through a row map."""

    data: Tensor
    slot_of_row: Tensor | None = None
    top_k: int = 1

    def times(self, w: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
        return ops._product(self.data, w, offsets, None, dtype, self.slot_of_row, self.top_k)


class Target(NamedTuple):
    """What a weight's gradient must look like. Matching its layout spares autograd a copy."""

    dtype: torch.dtype
    transposed: bool

    @staticmethod
    def of(w: Tensor, master: Tensor | None) -> "Target":
        return Target((w if master is None else master).dtype, is_transposed(w))

    def gradient(self, left: Rows, right: Rows, offsets: Tensor) -> Tensor:
        """`left.T @ right` for each group."""
        if self.transposed:
            left, right = right, left
        top_k = max(left.top_k, right.top_k)
        result = ops._wgrad(left.data, right.data, offsets, self.dtype, left.slot_of_row, right.slot_of_row, top_k)
        return result.mT if self.transposed else result


@inner(
    "_grouped_mm(Tensor x, Tensor w, Tensor offsets, Tensor? bias, ScalarType out_dtype, Tensor? master) -> Tensor",
    plain=lambda x, w, offsets, bias, out_dtype, master: plain.product(x, w, offsets, bias, out_dtype),
    program="gemm.grouped_mm.grouped_mm",
    check_values=lambda x, w, offsets, *rest: check_offsets("grouped_mm", offsets, x.shape[0]),
)
def _grouped_mm(
    x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype, master: Tensor | None
) -> Tensor:
    return _product(x, w, offsets, bias, out_dtype, None, 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, offsets, bias, _, master = inputs
    trains_weight = w.requires_grad or master is not None
    ctx.save_for_backward(x if trains_weight else None, w if x.requires_grad else None, offsets)
    ctx.dtype = x.dtype
    ctx.target = Target.of(w, master)
    ctx.weight_position = 1 if master is None else 5
    ctx.bias_dtype = None if bias is None else bias.dtype


@backward_of("_grouped_mm", setup=_save)
def _gradient(ctx: Any, grad: Tensor) -> dict[int, Tensor]:
    x, w, offsets = ctx.saved_tensors
    found = {}
    if ctx.needs_input_grad[3]:
        found[3] = ops._group_sum(grad, offsets, ctx.bias_dtype, None, None, 1)
    # One copy of a broadcast gradient, as `sum()` makes, is cheaper than products that cannot use wide loads.
    grad = grad.to(ctx.dtype).contiguous()
    if ctx.needs_input_grad[0]:
        found[0] = ops._grouped_mm(grad, w.mT, offsets, None, ctx.dtype, None)
    if ctx.needs_input_grad[ctx.weight_position]:
        found[ctx.weight_position] = ctx.target.gradient(Rows(x), Rows(grad), offsets)
    return found


@composite(
    "grouped_mm(Tensor x, Tensor w, Tensor offsets, Tensor? bias=None, ScalarType? out_dtype=None, str? fp8=None)"
    " -> Tensor"
)
def grouped_mm(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fp8: str | None = None,
) -> Tensor:
    check = Checks("grouped_mm")
    check.tensor("x", x, FLOATS, "R, K")
    check.tensor("w", w, FLOATS, "E, K, N", None, x.shape[1])
    check_groups(check, x, offsets, w.shape[0])
    check.tensor("bias", bias, FLOATS, "E, N", w.shape[0], w.shape[2])
    check.option("out_dtype", out_dtype, (None, *FLOATS))
    check.option("fp8", fp8, RECIPES)
    dtype = operand_dtype(x)
    if fp8 is not None:
        return fp8_linear(Source(x.to(dtype)), w, offsets, bias, out_dtype or dtype, fp8)
    operand, master = cast_weight(w, dtype)
    return ops._grouped_mm(x.to(dtype), operand, offsets, bias, out_dtype or dtype, master)


@composite("grouped_mm_wgrad_(Tensor(a!) out, Tensor x, Tensor dy, Tensor offsets) -> ()")
def grouped_mm_wgrad_(out: Tensor, x: Tensor, dy: Tensor, offsets: Tensor) -> None:
    check = Checks("grouped_mm_wgrad_")
    check.tensor("x", x, FLOATS, "R, K")
    check.tensor("dy", dy, FLOATS, "R, N", x.shape[0])
    check.tensor("out", out, (sum_dtype(x.dtype),), "E, K, N", None, x.shape[1], dy.shape[1])
    check_groups(check, x, offsets, out.shape[0])
    check.that(
        all(stride != 0 or size <= 1 for size, stride in zip(out.shape, out.stride(), strict=True)),
        lambda: "out must not be an expanded view, whose elements share memory; clone it",
    )
    dtype = operand_dtype(x)
    with torch.no_grad():
        ops._wgrad_add_(out, x.to(dtype), dy.to(dtype), offsets)
