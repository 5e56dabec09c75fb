"""Plain PyTorch versions of the inner ops, for devices without the kernels. They may read tensors on the host."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """The tensor in the dtype of its sums."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
