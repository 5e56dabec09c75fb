"""One dense product with fp32 sums, by the fastest means that PyTorch has for it on the device."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._runtime.compat import onednn_multiplies
from . import widened

_SHORT_SUMS = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}
# Up to this many rows, dot products in 16 bits take less time than widening the weight does.
_FEW_ROWS = 4


@contextlib.contextmanager
def fp32_sums(operand: Tensor) -> Iterator[None]:
    """By default cuBLAS may add the parts of a split 16-bit product in 16 bits."""
    setting, matmul = _SHORT_SUMS.get(operand.dtype), torch.backends.cuda.matmul
    if setting is None or not operand.is_cuda or not getattr(matmul, setting):
        yield
        return
    setattr(matmul, setting, False)
    try:
        yield
    finally:
        setattr(matmul, setting, True)


def _is_fast(a: Tensor, b: Tensor) -> bool:
    """On a CPU without 16-bit instructions, PyTorch's 16-bit products are 4 to 20 times slower than fp32 ones."""
    if a.dtype not in _SHORT_SUMS or not a.is_cpu or onednn_multiplies(a.dtype):
        return True
    return a.shape[0] <= _FEW_ROWS and a.stride(1) == b.stride(0) == 1


@functools.cache
def _returns_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a product of this dtype can hand over its fp32 sums."""
    if device.type != "cuda" or dtype not in _SHORT_SUMS:
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)


def as_operand(matrix: Tensor) -> Tensor:
    """For many calls of `wide_product`, each of which might widen it."""
    return matrix if _returns_fp32(matrix.device, matrix.dtype) else widened(matrix)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in the dtype of sums."""
    if a.dtype == b.dtype and _returns_fp32(a.device, a.dtype) and a.numel() and b.numel():
        return torch.mm(a, b, out_dtype=torch.float32)
    return widened(a) @ widened(b)


def write_product(out: Tensor, a: Tensor, b: Tensor, start: Tensor | None = None) -> None:
    """`out = start + a @ b`, rounded once. Call it under `fp32_sums`."""
    if not (out.dtype == a.dtype == b.dtype and _is_fast(a, b)):
        total = wide_product(a, b)
        out.copy_(total if start is None else total.add_(start))
    elif start is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(start.to(a.dtype), a, b, out=out)
