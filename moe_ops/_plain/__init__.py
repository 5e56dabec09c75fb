"""Plain PyTorch versions of the inner ops, for devices without the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the dtype of its sums."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def without_overflow(compute: Callable[[torch.dtype], tuple[Tensor, ...]], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """`compute(dtype)`, where `dtype` is that of the intermediate values. If fp16's range is too small, fp32 is used.

    An intermediate value that overflows either shows in a result or does not matter to any.
    """
    results = compute(dtype)
    extremes = [bound for each in results if dtype == torch.float16 and each.numel() for bound in each.aminmax()]
    return compute(torch.float32) if extremes and not torch.stack(extremes).isfinite().all() else results
