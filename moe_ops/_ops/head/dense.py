"""Dense products with fp32 sums, and row scaling, for the head's chunk loops.

On CUDA the products go to cuBLAS, unless a `count` on the device says how many rows there are.
"""

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import loss as plain
from ..._plain.matmul import fp32_sums
from ..._runtime.dtypes import sum_dtype
from ..common.library import call, inner, pin


def add_product(total: Tensor, a: Tensor, b: Tensor, *, first: bool = False) -> None:
    """`total += a @ b`, for a `total` in the dtype of sums. `first` overwrites whatever it holds."""
    beta = 0 if first else 1
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


def write_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    """`out = a @ b`, rounded once."""
    wide = sum_dtype(a.dtype)
    if out.dtype == wide:
        add_product(out, a, b, first=True)
    elif a.is_cuda and out.dtype == a.dtype == torch.bfloat16:
        with fp32_sums(a):
            torch.mm(a, b, out=out)
    else:
        total = torch.empty_like(out, dtype=wide)
        add_product(total, a, b, first=True)
        out.copy_(total)


def add_input_gradient(total: Tensor, grad: Tensor, w: Tensor, count: Tensor | None, *, first: bool) -> None:
    """`total += grad @ w`. With `first`, the rows from `count` on become zeros."""
    if count is None:
        add_product(total, grad, w, first=first)
    else:
        call("_add_counted_product_", total, grad, w, count, first)


def weight_gradient(grad: Tensor, x: Tensor, count: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`grad.T @ x`."""
    if count is not None:
        return call("_wgrad", grad, x, count, dtype, None, None, 1).squeeze_(0)
    out = x.new_empty(grad.shape[1], x.shape[1], dtype=dtype)
    write_product(out, grad.T, x)
    return out


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, count: Tensor | None) -> None:
    if count is None:
        add_product(total, grad.T, x)
    else:
        call("_wgrad_add_", total.unsqueeze(0), grad, x, count)


@inner(
    "_add_counted_product_(Tensor(a!) total, Tensor a, Tensor b, Tensor count, bool first) -> ()",
    plain=plain.add_counted_product,
    program=lambda: _kernels.head.dense.add_counted_product,
    varying=("total", "a"),
)
def _add_counted_product(b: Tensor) -> None:
    """`total` is contiguous, and has at least one row."""
    pin(*b.shape)


@inner(
    "_scale_rows(Tensor matrix, Tensor factors, ScalarType dtype) -> Tensor",
    plain=plain.scale_rows,
    program=lambda: _kernels.head.dense.scale_rows,
    varying=("matrix", "factors"),
)
@inner(
    "_amplify_rows(Tensor matrix, Tensor? factors, Tensor gain, ScalarType dtype) -> Tensor",
    plain=plain.scale_rows,
    program=lambda: _kernels.head.dense.scale_rows,
    varying=("matrix", "factors"),
)
def _scale_rows(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix * factors[:, None]`, times the one element of `gain`, as `dtype` and in one pass."""
    pin(matrix.shape[1])
    return matrix.new_empty(matrix.shape, dtype=dtype)


def input_gradient(grad: Tensor, w: Tensor, factors: Tensor, count: Tensor | None) -> Tensor:
    """`factors[:, None] * (grad @ w)`, rounded once."""
    unscaled = grad.new_empty(grad.shape[0], w.shape[1], dtype=factors.dtype)
    add_input_gradient(unscaled, grad, w, count, first=True)
    return call("_scale_rows", unscaled, factors, w.dtype)


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
