"""A grouped product whose weight has an adapter, and its backward pass. No width may be 0."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.runner import Runner
from ..._values.operands import Adapted, Packed, Rows, Weight
from ..routing.schedule import Groups
from .grouped_mm import multiply_groups
from .narrow import project
from .narrow_wgrad import Factor, factor_gradients
from .packing import pack
from .product import Multiplication


def kept(
    run: Runner, packed: Sequence[Packed | None], projected: Sequence[Tensor | None], *, like: Tensor, transposed: bool
) -> tuple[Tensor, ...]:
    """For each projection its packed factors and projected rows, or nothing at all if none has an adapter.

    Rows that are not given are zeros, with the dtype and the height of `like`.
    """
    results: list[Tensor] = []
    for factors, rows in zip(packed, projected, strict=True) if any(packed) else ():
        if factors is None:
            results += [run.empty((0,), like.dtype) for _ in range(3)]
        else:
            shape = like.shape[0], factors.a.shape[2 if transposed else 1]
            results += [*factors, run.zeros(shape, like.dtype) if rows is None else rows]
    return tuple(results)


def product(
    run: Runner, rows: Rows, weight: Weight, offsets: Tensor, out_dtype: torch.dtype, transposed: bool
) -> tuple[Tensor, ...]:
    groups = Groups(run, offsets, rows.num_rows)
    packed, (weight,) = pack(run, [weight], rows.data.dtype, transposed)
    if not run.is_empty(rows.data):
        rows, _ = project(groups, rows, weight)
    out = multiply_groups(Multiplication(run, rows, weight), groups, out_dtype, fusable=True)
    return out, *kept(run, packed, [rows.projected], like=rows.data, transposed=transposed)


def product_backward(
    run: Runner, grad: Tensor, x: Tensor | None, weight: Weight, offsets: Tensor, adapted: Adapted, wants_x: bool
) -> tuple[Tensor, ...]:
    """The gradients of the rows and of the two factors. An unwanted one is empty."""
    groups, back, d_rows = Groups(run, offsets, grad.shape[0]), weight.transposed(), Rows(grad)
    if run.is_empty(grad):
        factors = [each and run.zeros(each.stored_shape, each.dtype) for each in (adapted.a, adapted.b)]
    else:
        if wants_x or adapted.a:
            d_rows, _ = project(groups, d_rows, back)
        of_a = Factor(Rows(grad if x is None else x), d_rows.projected, adapted.a)
        factors = factor_gradients(groups, [of_a, Factor(Rows(grad), adapted.projected, adapted.b)])
    dx = multiply_groups(Multiplication(run, d_rows, back), groups, grad.dtype) if wants_x else None
    return tuple(run.empty((0,), grad.dtype) if each is None else each for each in (dx, *factors))
