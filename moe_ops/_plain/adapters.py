"""Low-rank adapters in plain PyTorch, in the same steps as the kernels take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.dtypes import sum_dtype
from .._values.operands import Adapted, FactorTarget, Packed, Rows, Weight
from . import grouped_mm


def pack(weight: Weight, dtype: torch.dtype, transposed: bool) -> tuple[Packed | None, Weight]:
    """The weight's adapter packed, if it has one, and the weight with that in the place of its own."""
    if weight.adapter is None:
        return None, weight
    a, b, scale = weight.adapter
    packed = Packed(*(a.new_zeros(shape, dtype=dtype) for shape in Packed.shapes(weight.adapter, transposed)))
    adapter, rank = packed.adapter(transposed), a.shape[1]
    adapter.a[:, :rank], adapter.b[:, :, :rank] = a.to(sum_dtype(dtype)) * scale, b
    return packed, weight._replace(adapter=adapter)


def project(rows: Rows, weight: Weight, offsets: Tensor) -> Rows:
    """`rows` as a product with `weight`, whose adapter is packed, takes them."""
    if weight.adapter is None:
        return rows
    return rows._replace(projected=grouped_mm.product(rows, Weight(weight.adapter.a.mT), offsets, rows.data.dtype))


def kept(x: Tensor, packed: Packed | None, projected: Tensor | None) -> Sequence[Tensor]:
    return [x.new_empty(0) for _ in range(3)] if packed is None or projected is None else [*packed, projected]


def factor_gradient(wide: Rows, narrow: Tensor | None, offsets: Tensor, target: FactorTarget | None) -> Tensor:
    if target is None or narrow is None:
        return wide.data.new_empty(0)
    total = grouped_mm.wgrad((wide, Rows(narrow[:, : target.shape[2]])), offsets, sum_dtype(narrow.dtype))
    return total.new_empty(target.stored_shape, dtype=target.dtype).copy_((total * target.scale).permute(target.order))


def product(
    rows: Rows, weight: Weight, offsets: Tensor, out_dtype: torch.dtype, transposed: bool
) -> tuple[Tensor, ...]:
    packed, weight = pack(weight, rows.data.dtype, transposed)
    rows = project(rows, weight, offsets)
    return grouped_mm.product(rows, weight, offsets, out_dtype), *kept(rows.data, packed, rows.projected)


def product_backward(
    grad: Tensor, x: Tensor | None, weight: Weight, offsets: Tensor, adapted: Adapted, wants_x: bool
) -> tuple[Tensor, ...]:
    d_rows = project(Rows(grad), weight.transposed(), offsets)
    return (
        grouped_mm.product(d_rows, weight.transposed(), offsets, grad.dtype) if wants_x else grad.new_empty(0),
        factor_gradient(Rows(grad if x is None else x), d_rows.projected, offsets, adapted.a),
        factor_gradient(Rows(grad), adapted.projected, offsets, adapted.b),
    )
