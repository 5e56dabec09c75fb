"""Low-rank adapters in plain PyTorch, in the same steps as the kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.dtypes import sum_dtype
from .._values.operands import Adapted, FactorTarget, Packed, Rows, Weight
from . import without_overflow
from .grouped_mm import Groups, multiply, outer_sums


def pack(weight: Weight, dtype: torch.dtype, transposed: bool) -> tuple[Packed | None, Weight]:
    """The weight's adapter packed, if it has one, and the weight with that in the place of its own."""
    if weight.adapter is None:
        return None, weight
    a, b, scale = weight.adapter
    packed = Packed(*(a.new_zeros(shape, dtype=dtype) for shape in Packed.shapes(weight.adapter, transposed)))
    adapter, rank = packed.adapter(transposed), a.shape[1]
    adapter.a[:, :rank], adapter.b[:, :, :rank] = a.to(sum_dtype(dtype)) * scale, b
    return packed, weight._replace(adapter=adapter)


def project(x: Tensor, weight: Weight, groups: Groups) -> Rows:
    """The rows `x` as a product with `weight`, whose adapter is packed, takes them."""
    if weight.adapter is None:
        return Rows(x)
    return Rows(x, projected=groups.with_zero_tail(multiply(Rows(x), Weight(weight.adapter.a.mT), groups, x.dtype)))


def kept(x: Tensor, packed: Packed | None, projected: Tensor | None, save: bool = True) -> Sequence[Tensor]:
    if packed is None or projected is None:
        return [x.new_empty(0) for _ in range(3)]
    return [*packed, projected.to(x.dtype) if save else x.new_empty(0, projected.shape[1])]


def factor_gradient(wide: Tensor, narrow: Tensor | None, groups: Groups, target: FactorTarget | None) -> Tensor:
    if target is None or narrow is None:
        return wide.new_empty(0)
    # The scale is applied afterwards, for which fp16 has too little range.
    dtype = wide.dtype if wide.dtype == target.dtype == torch.bfloat16 else sum_dtype(wide.dtype)
    total = outer_sums(wide, narrow, groups, dtype)[:, :, : target.shape[2]]
    return total.new_empty(target.stored_shape, dtype=target.dtype).copy_((total * target.scale).permute(target.order))


def product(
    rows: Rows, weight: Weight, offsets: Tensor, out_dtype: torch.dtype, transposed: bool
) -> tuple[Tensor, ...]:
    x, groups = rows.data, Groups(offsets, rows.num_rows)
    packed, weight = pack(weight, x.dtype, transposed)

    def compute(dtype: torch.dtype) -> tuple[Tensor, ...]:
        inputs = project(x.to(dtype), weight, groups)
        out = groups.with_zero_tail(multiply(inputs, weight, groups, out_dtype))
        return out, *kept(x, packed, inputs.projected)

    return without_overflow(compute, x.dtype)


def product_backward(
    grad: Tensor, x: Tensor | None, weight: Weight, offsets: Tensor, adapted: Adapted, wants_x: bool
) -> tuple[Tensor, ...]:
    groups, back = Groups(offsets, len(grad)), weight.transposed()

    def compute(dtype: torch.dtype) -> tuple[Tensor, ...]:
        d_rows, projected = project(grad.to(dtype), back, groups), adapted.projected
        rows = d_rows.data if x is None else x.to(dtype)
        if dtype != grad.dtype and x is not None:  # what forward kept may have overflowed
            projected = project(rows, weight, groups).projected
        return (
            groups.with_zero_tail(multiply(d_rows, back, groups, grad.dtype)) if wants_x else grad.new_empty(0),
            factor_gradient(rows, d_rows.projected, groups, adapted.a),
            factor_gradient(d_rows.data, projected, groups, adapted.b),
        )

    return without_overflow(compute, grad.dtype)
