"""Dtypes on which the ops, the kernels and the plain path must agree."""

import torch

SINGLE_OR_HALF = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# What a kernel receives in their place on a card without fp8. The sign tells the two apart.
FP8_BITS = {torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.int8}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def term_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of values which are still to be weighted or summed. In fp16 one could overflow where the result fits."""
    return torch.float32 if dtype == torch.float16 else dtype
