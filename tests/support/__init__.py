"""What the tests share. Without a GPU, importing this turns on Triton's interpreter."""

import gc
import importlib.util
import os

import torch

# PyTorch and the compilers hold millions of objects, which every full collection would walk.
gc.set_threshold(50_000, 20, 100)
# Only for its log, Dynamo flushes the CPU's caches and times the guards of every frame that it compiles.
torch._C._dynamo.guards.profile_guard_manager = lambda *arguments: 0.0

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
# Subprocesses that compile for a GPU which is not there set TRITON_INTERPRET=0.
INTERPRETED = HAS_TRITON and not HAS_GPU and os.environ.setdefault("TRITON_INTERPRET", "1") == "1"
KERNEL_DEVICE = "cuda" if HAS_GPU else "cpu"

if INTERPRETED:
    from . import interpreter, interpreter_speed

    interpreter.repair()
    interpreter_speed.speed_up()
