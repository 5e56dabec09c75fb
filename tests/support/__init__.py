"""What the tests share. Without a GPU, importing this turns on Triton's interpreter."""

import importlib.util
import os

import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
# Subprocesses that compile for a GPU which is not there set TRITON_INTERPRET=0.
INTERPRETED = HAS_TRITON and not HAS_GPU and os.environ.setdefault("TRITON_INTERPRET", "1") == "1"
KERNEL_DEVICE = "cuda" if HAS_GPU else "cpu"

if INTERPRETED:
    from . import interpreter

    interpreter.repair()
