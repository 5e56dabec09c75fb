"""Which implementation a device gets: the Triton kernels, or plain PyTorch."""

import functools
import importlib.util
import os
from typing import NamedTuple

import torch


class Path(NamedTuple):
    triton: bool
    reason: str
    # Whether Triton can compile fp8 types for the device.
    fp8: bool = False


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _cuda_path(device: torch.device) -> Path:
    if torch.version.hip:
        return Path(False, "the kernels are written for NVIDIA GPUs")
    if not has_triton():
        return Path(False, "Triton is not installed")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return Path(False, f"the kernels need sm_80 or later, and this card is sm_{major}{minor}")
    return Path(True, f"the card is sm_{major}{minor}", fp8=(major, minor) >= (8, 9))


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and has_triton()


def path_for(device: torch.device) -> Path:
    if device.type == "cuda":
        return _cuda_path(device)
    if device.type == "cpu" and interpreting():
        return Path(True, "TRITON_INTERPRET=1 runs the kernels in Triton's interpreter", fp8=True)
    return Path(False, f"the kernels need a CUDA device, and this is {device.type}")


def checks_values(device: torch.device) -> bool:
    """Whether ops read offsets, row maps and labels to check them. Only on the CPU does that cost no wait."""
    return device.type == "cpu"
