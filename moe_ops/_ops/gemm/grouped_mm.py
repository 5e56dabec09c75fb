"""`grouped_mm` and `grouped_mm_wgrad_`, and the products that backward passes are made of."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import FP8_OPTIONS, RECIPES
from ..._plain import grouped_mm as plain
from ..._runtime import compiler
from ..._runtime.dtypes import sum_dtype
from ..._values.operands import Rows, Target, Weight
from ..common.checks import FLOATS, Checks, check_groups, check_offsets
from ..common.dtypes import cast_weight, operand_dtype, target_of
from ..common.library import backward_of, call, composite, inner, pin
from ..quant.fp8 import Source, fp8_linear


def _sides(
    left: Tensor, right: Tensor, left_slots: Tensor | None, right_slots: Tensor | None, top_k: int
) -> tuple[Rows, Rows]:
    return Rows(left, left_slots, top_k), Rows(right, right_slots, top_k)


def check_product_values(x: Tensor, offsets: Tensor) -> None:
    check_offsets("grouped_mm", offsets, x.shape[0])


_BUNDLES: dict[str, Any] = dict(
    rows=lambda x, slot_of_row=None, top_k=1: Rows(x, slot_of_row, top_k),
    weight=lambda w, bias: Weight(w, bias),
    sides=_sides,
)


@inner(
    "_grouped_mm(Tensor x, Tensor w, Tensor offsets, Tensor? bias, ScalarType out_dtype, Tensor? master) -> Tensor",
    plain=plain.product,
    program=lambda: _kernels.gemm.grouped_mm.product,
    varying=("x",),
    bundles=_BUNDLES,
    check_values=check_product_values,
)
@inner(
    "_product(Tensor x, Tensor w, Tensor offsets, Tensor? bias, ScalarType out_dtype, Tensor? slot_of_row, int top_k)"
    " -> Tensor",
    plain=plain.product,
    program=lambda: _kernels.gemm.grouped_mm.product,
    varying=("x", "slot_of_row"),
    bundles=_BUNDLES,
)
def _product(rows: Rows, w: Tensor, out_dtype: torch.dtype) -> Tensor:
    """`_product` has no gradient, and may gather its rows from tokens."""
    pin(rows.data.shape[1], *w.shape)
    return rows.data.new_empty(rows.num_rows, w.shape[2], dtype=out_dtype)


@inner(
    "_wgrad(Tensor left, Tensor right, Tensor offsets, ScalarType out_dtype, Tensor? left_slots, Tensor? right_slots,"
    " int top_k) -> Tensor",
    plain=plain.wgrad,
    program=lambda: _kernels.gemm.wgrad.wgrad,
    varying=("left", "right", "left_slots", "right_slots"),
    bundles=_BUNDLES,
)
def _wgrad(left: Tensor, right: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    pin(offsets.shape[0], left.shape[1], right.shape[1])
    return left.new_empty(offsets.shape[0], left.shape[1], right.shape[1], dtype=out_dtype)


@inner(
    "_wgrad_add_(Tensor(a!) out, Tensor left, Tensor right, Tensor offsets) -> ()",
    plain=plain.wgrad_add,
    program=lambda: _kernels.gemm.wgrad.wgrad_add,
    varying=("left", "right"),
    check_values=lambda left, offsets: check_offsets("grouped_mm_wgrad_", offsets, left.shape[0]),
)
def _wgrad_add(out: Tensor) -> None:
    pin(*out.shape)


@inner(
    "_group_sum(Tensor x, Tensor offsets, ScalarType out_dtype, Tensor? slot_of_row, Tensor? probs, int top_k)"
    " -> Tensor",
    plain=plain.group_sum,
    program=lambda: _kernels.gemm.group_sum.group_sum,
    varying=("x", "slot_of_row", "probs"),
    bundles=_BUNDLES,
)
def _group_sum(x: Tensor, offsets: Tensor, out_dtype: torch.dtype) -> Tensor:
    pin(offsets.shape[0], x.shape[1])
    return x.new_empty(offsets.shape[0], x.shape[1], dtype=out_dtype)


def grouped_weight_gradient(x: Tensor, grad: Tensor, offsets: Tensor, target: Target) -> Tensor:
    left, right = target.ordered(x, grad)
    return target.viewed(call("_wgrad", left, right, offsets, target.dtype, None, None, 1))


def _save(
    ctx: Any, output: Tensor, x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, master: Tensor | None
) -> None:
    trains_weight = w.requires_grad or master is not None
    ctx.save_for_backward(x if trains_weight else None, w if x.requires_grad else None, offsets)
    ctx.dtype, ctx.target = x.dtype, target_of(w, master)
    ctx.bias_dtype = None if bias is None else bias.dtype


@backward_of("_grouped_mm", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    x, w, offsets = ctx.saved_tensors
    found = {}
    if "bias" in wanted:
        found["bias"] = call("_group_sum", grad, offsets, ctx.bias_dtype, None, None, 1)
    # One copy of a broadcast gradient, as `sum()` makes, is cheaper than products that cannot use wide loads.
    grad = grad.to(ctx.dtype).contiguous()
    if "x" in wanted:
        found["x"] = call("_grouped_mm", grad, w.mT, offsets, None, ctx.dtype, None)
    if wanted & {"w", "master"}:
        found["w"] = found["master"] = grouped_weight_gradient(x, grad, offsets, ctx.target)
    return found


def check_product(
    check: Checks,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    *,
    out_dtype: torch.dtype | None,
    fp8: str | None,
) -> None:
    check.tensor("x", x, FLOATS, "R, K")
    check.tensor("w", w, FLOATS, "E, K, N", None, x.shape[1])
    check_groups(check, x, offsets, w.shape[0])
    check.tensor("bias", bias, FLOATS, "E, N", w.shape[0], w.shape[2])
    check.option("out_dtype", out_dtype, (None, *FLOATS))
    check.option("fp8", fp8, FP8_OPTIONS)


@composite(
    "grouped_mm(Tensor x, Tensor w, Tensor offsets, Tensor? bias=None, ScalarType? out_dtype=None, str? fp8=None)"
    " -> Tensor"
)
def grouped_mm(
    x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, fp8: str | None
) -> Tensor:
    check_product(Checks("grouped_mm"), x, w, offsets, bias, out_dtype=out_dtype, fp8=fp8)
    dtype = operand_dtype(x)
    if fp8 is not None:
        return fp8_linear(Source(x.to(dtype)), w, offsets, bias, out_dtype or dtype, RECIPES[fp8])
    operand, master = cast_weight(w, dtype)
    return call("_grouped_mm", x.to(dtype), operand, offsets, bias, out_dtype or dtype, master)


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
    is_safe = type(out) in (Tensor, torch.nn.Parameter) or compiler.repairs_offsets()
    with torch.no_grad():
        total = out if is_safe else out.new_zeros(out.shape)
        call("_wgrad_add_", total, x.to(dtype), dy.to(dtype), offsets)
        if not is_safe:
            out.add_(total)
