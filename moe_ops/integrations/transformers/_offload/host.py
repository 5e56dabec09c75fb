"""Pinned host memory of exact sizes. PyTorch's own allocator would round each up to a power of two, and keep it."""

import contextlib
import math
import mmap
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Every card may copy from the memory, and kernels may read it.
_PORTABLE_AND_MAPPED = 3
_CGROUP = Path("/sys/fs/cgroup")
# Pages that no tensor needs, and that are still pinned.
_dead: list[tuple["_Pages", int, torch.device]] = []


class _Pages(mmap.mmap):
    """They live as long as any tensor on them."""

    # The address, the card and the process that have pinned them.
    pinned: tuple[int, torch.device, int] | None = None

    def pin(self, address: int, device: torch.device) -> None:
        if sys.platform == "linux":  # a fork, such as a data loader's, would copy pinned pages at once
            self.madvise(mmap.MADV_DONTFORK)
        with torch.cuda.device(device):
            runtime: Any = torch.cuda.cudart()
            error = runtime.cudaHostRegister(address, len(self), _PORTABLE_AND_MAPPED)
        if error != runtime.cudaError.success:
            with contextlib.suppress(RuntimeError):  # the next launch reports the error once more
                torch.ones(1, device=device)
            raise MemoryError(f"moe_ops cannot pin the experts in host memory: {runtime.cudaGetErrorString(error)}")
        self.pinned = address, device, os.getpid()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self.pinned is None or is_finalizing() or self.pinned[2] != os.getpid():
            return
        _dead.append((self, *self.pinned[:2]))
        # A collection may come at any time, and a wait would spoil a graph that is being captured.
        while _dead and not torch.cuda.is_current_stream_capturing():
            _pages, address, device = _dead.pop()
            torch.cuda.synchronize(device)  # a copy may still read them
            runtime: Any = torch.cuda.cudart()
            runtime.cudaHostUnregister(address)


def pinned_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host, and pinned if `device` is a card."""
    pages = _Pages(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        tensor = torch.frombuffer(pages, dtype=dtype).view(*shape).detach()
    if device.type == "cuda":
        # Threads fault pages in side by side, where the driver would take them one after the other.
        tensor.view(-1)[:: mmap.PAGESIZE // dtype.itemsize].zero_()
        pages.pin(tensor.data_ptr(), device)
    return tensor


def available_bytes() -> int:
    """What the machine can give without swapping, within a container's limit."""
    import psutil  # accelerate needs it, and any `device_map` needs accelerate

    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        used = re.findall(r"^(?:anon|shmem) (\d+)", (_CGROUP / "memory.stat").read_text(), re.MULTILINE)
        available = min(available, int((_CGROUP / "memory.max").read_text()) - sum(map(int, used)))
    return available
