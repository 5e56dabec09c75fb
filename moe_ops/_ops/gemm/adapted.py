"""`grouped_mm` with an adapter. It is an op of its own, so that no graph pass can mistake it for the plain product."""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import adapters as plain
from ..._values.operands import Adapted, LoRA, Packed, Rows, Weight
from ..common.adapters import adapted_of, as_factor, check_adapter, factor_gradients_like, gradient_order, kept_like
from ..common.checks import Checks, surely
from ..common.dtypes import cast_weight, is_transposed, operand_dtype, target_of
from ..common.library import backward_of, call, composite, inner, ops, pin
from .grouped_mm import check_product, check_product_values, grouped_weight_gradient

_ADAPTER = "Tensor a, Tensor b, float scale, bool transposed"


@inner(
    "_adapted_mm(Tensor x, Tensor w, Tensor offsets, Tensor? bias, ScalarType out_dtype, Tensor? master,"
    f" {_ADAPTER}) -> (Tensor, Tensor, Tensor, Tensor)",
    plain=plain.product,
    program=lambda: _kernels.gemm.adapted.product,
    varying=("x",),
    bundles=dict(
        rows=lambda x: Rows(x), weight=lambda w, bias, a, b, scale: Weight(w, bias, adapter=LoRA(a, b, scale))
    ),
    check_values=check_product_values,
)
def _adapted_mm(x: Tensor, weight: Weight, out_dtype: torch.dtype, transposed: bool) -> tuple[Tensor, ...]:
    """The product, and what is kept of the adapter."""
    pin(x.shape[1], *weight.data.shape)
    out = x.new_empty(x.shape[0], weight.data.shape[2], dtype=out_dtype)
    return out, *kept_like(x, weight.adapter, x.shape[0], transposed)


@inner(
    f"_adapted_mm_backward(Tensor grad, Tensor? x, Tensor w, Tensor offsets, {_ADAPTER}, Tensor packed_a,"
    " Tensor packed_b, Tensor projected, bool wants_x, int[] a_order, int[] b_order) -> (Tensor, Tensor, Tensor)",
    plain=plain.product_backward,
    program=lambda: _kernels.gemm.adapted.product_backward,
    varying=("grad", "x", "projected"),
    bundles=dict(
        weight=lambda w, packed_a, packed_b, transposed: Weight(
            w, adapter=Packed(packed_a, packed_b).adapter(transposed)
        ),
        adapted=lambda a, b, scale, projected, a_order, b_order: adapted_of(
            LoRA(a, b, scale), projected, a_order, b_order
        ),
    ),
)
def _adapted_mm_backward(grad: Tensor, w: Tensor, adapted: Adapted, wants_x: bool) -> tuple[Tensor, ...]:
    return grad.new_empty((grad.shape[0], w.shape[1]) if wants_x else 0), *factor_gradients_like(grad, adapted)


def _save(
    ctx: Any,
    output: Any,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    master: Tensor | None,
    a: Tensor,
    b: Tensor,
    scale: float,
    transposed: bool,
) -> None:
    _, *kept = output
    ctx.mark_non_differentiable(*kept)
    reads_x = w.requires_grad or master is not None or a.requires_grad
    ctx.save_for_backward(x if reads_x else None, w, offsets, a, b, *kept)
    ctx.dtype, ctx.target, ctx.scale, ctx.transposed = x.dtype, target_of(w, master), scale, transposed
    ctx.bias_dtype = None if bias is None else bias.dtype


@backward_of("_adapted_mm", setup=_save)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor, *of_kept: None) -> dict[str, Tensor]:
    x, w, offsets, a, b, *kept = ctx.saved_tensors
    found = {}
    if "bias" in wanted:
        found["bias"] = call("_group_sum", grad, offsets, ctx.bias_dtype, None, None, 1)
    grad = grad.to(ctx.dtype).contiguous()
    if wanted & {"x", "a", "b"}:
        orders = dict(a=gradient_order(a, "a", wanted), b=gradient_order(b, "b", wanted))
        found["x"], found["a"], found["b"] = call(
            "_adapted_mm_backward",
            grad,
            x,
            w,
            offsets,
            a,
            b,
            ctx.scale,
            ctx.transposed,
            *kept,
            "x" in wanted,
            orders["a"],
            orders["b"],
        )
        found.update({name: as_factor(found[name], name, order) for name, order in orders.items() if order})
    if wanted & {"w", "master"}:
        found["w"] = found["master"] = grouped_weight_gradient(x, grad, offsets, ctx.target)
    return found


def separate_update(x: Tensor, lora: LoRA, offsets: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """What an adapter adds to a product, as two products of its own."""
    projected = ops.grouped_mm(x, (lora.a * lora.scale).mT, offsets)
    return ops.grouped_mm(projected, lora.b.mT, offsets, None, out_dtype)


@composite(
    "lora_grouped_mm(Tensor x, Tensor w, Tensor offsets, Tensor a, Tensor b, float scale=1.0, Tensor? bias=None,"
    " ScalarType? out_dtype=None, str? fp8=None) -> Tensor"
)
def lora_grouped_mm(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    fp8: str | None,
) -> Tensor:
    check = Checks("grouped_mm")
    check_product(check, x, w, offsets, bias, out_dtype=out_dtype, fp8=fp8)
    check_adapter(check, "lora", a, b, scale, w.mT)
    x = x.to(operand_dtype(x))
    if fp8 is not None or any(surely(size == 0) for size in w.shape):
        # The adapter stays in the activations' dtype, as fp8 would round its small update away.
        update = separate_update(x, LoRA(a, b, scale), offsets, out_dtype)
        return ops.grouped_mm(x, w, offsets, bias, out_dtype, fp8) + update
    operand, master = cast_weight(w, x.dtype)
    transposed = not is_transposed(w)
    return call("_adapted_mm", x, operand, offsets, bias, out_dtype or x.dtype, master, a, b, scale, transposed)[0]
