"""Dense products with fp32 sums, and row scaling, for the loss's chunk loops. On CUDA the products go to cuBLAS."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _kernels
from .._plain import loss as plain
from .._runtime.dtypes import sum_dtype
from .library import inner, pin


@contextlib.contextmanager
def _fp32_reduction() -> Iterator[None]:
    """By default cuBLAS may add the parts of a split bf16 product in bf16."""
    matmul = torch.backends.cuda.matmul
    allowed = matmul.allow_bf16_reduced_precision_reduction
    if allowed:
        matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        if allowed:
            matmul.allow_bf16_reduced_precision_reduction = True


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
        with _fp32_reduction():
            torch.mm(a, b, out=out)
    else:
        total = torch.empty_like(out, dtype=wide)
        add_product(total, a, b, first=True)
        out.copy_(total)


@inner(
    "_scale_rows(Tensor matrix, Tensor factors, ScalarType dtype) -> Tensor",
    plain=plain.scale_rows,
    program=lambda: _kernels.head.logit_grad.scale_rows,
    varying=("matrix", "factors"),
)
def _scale_rows(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix * factors[:, None]` as `dtype`, in one pass."""
    pin(matrix.shape[1])
    return matrix.new_empty(matrix.shape, dtype=dtype)
