"""The symmetric memory of a group: one buffer on each rank, which all its layers share."""

import itertools
import socket
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime import devices
from ..._runtime.dtypes import term_dtype
from .dispatch import OP

_ALIGNMENT = 256


class Layout(NamedTuple):
    ranks: int
    max_tokens: int
    width: int
    top_k: int
    dtype: torch.dtype
    probs_dtype: torch.dtype

    def starts(self) -> list[int]:
        """Those of the flag, the shifts, the ids, the probabilities and the rows, in bytes, and then the end."""
        rows = self.ranks * self.max_tokens
        per_row = 4 * self.top_k, self.probs_dtype.itemsize * self.top_k, term_dtype(self.dtype).itemsize * self.width
        sizes = 4, 8 * self.ranks, *(rows * each for each in per_row)
        return list(itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))


class Buffer:
    """`addresses` are those of every rank's `memory`, and `barrier` orders the ranks' current streams."""

    def __init__(self, memory: Tensor, addresses: Sequence[int], rank: int, barrier: Callable[[], object]) -> None:
        self.memory, self.rank, self.barrier = memory, rank, barrier
        self.flag = memory[:4].view(torch.int32)
        self.shifts = memory[_ALIGNMENT:][: 8 * len(addresses)].view(torch.int64)
        self.shifts.copy_(torch.tensor([(each - addresses[rank]) // 16 for each in addresses], device="cpu"))
        self._inboxes: dict[Layout, tuple[Tensor, ...]] = {}
        self._stream: torch.cuda.Stream | None = None

    def inbox(self, layout: Layout) -> tuple[Tensor, ...]:
        """The fields of the kernels' `Inbox`."""
        if layout not in self._inboxes:
            count, starts = layout.ranks * layout.max_tokens, layout.starts()[2:]
            kinds = (layout.top_k, torch.int32), (layout.top_k, layout.probs_dtype), (layout.width, layout.dtype)
            ids, probs, rows = (
                self.memory[start:][: count * width * dtype.itemsize].view(dtype).view(count, width)
                for start, (width, dtype) in zip(starts, kinds, strict=False)
            )
            self._inboxes[layout] = rows, ids, probs, self.shifts
        return self._inboxes[layout]

    def follow_last_use(self) -> None:
        """Exchanges on different streams must not overlap. A capture begins on an idle card."""
        if self.memory.is_cuda and not torch.cuda.is_current_stream_capturing():
            last, self._stream = self._stream, torch.cuda.current_stream(self.memory.device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)


def _from_all(value: Any, group: Any) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def _on_all(attempt: Callable[[], Any], group: Any) -> Any:
    """`attempt()`. If it fails on any rank, all raise, so that none waits for another."""
    result, failure = None, ""
    try:
        result = attempt()
    except RuntimeError as error:
        failure = str(error) or type(error).__name__
    for rank, reason in enumerate(_from_all(failure, group)):
        if reason:
            raise _unavailable(f"on rank {rank}: {reason}")
    return result


def _unavailable(reason: str) -> RuntimeError:
    return RuntimeError(f"moe_ops.{OP}: symmetric memory is unavailable, {reason}; use exchange='all_to_all'")


def allocate(size: int, group: Any, device: torch.device) -> Buffer:
    if device.type != "cuda":
        raise _unavailable(f"since it needs CUDA devices and the tokens are on {device.type}")
    from torch.distributed import _symmetric_memory as symmetric

    def own_part() -> Tensor:
        if not (path := devices.path_for(device)).triton:
            raise RuntimeError(path.reason)
        return symmetric.empty(size, dtype=torch.uint8, device=device)

    if len(hosts := set(_from_all(socket.gethostname(), group))) > 1:
        raise _unavailable(f"since the ranks are on {len(hosts)} hosts, and kernels must reach their peers' memory")
    memory = _on_all(own_part, group)
    handle = _on_all(lambda: symmetric.rendezvous(memory, group), group)
    # A pool may have cut each rank's tensor from a larger allocation, at a place of its own.
    offsets = _from_all(memory.data_ptr() - handle.buffer_ptrs[group.rank()], group)
    addresses = [base + offset for base, offset in zip(handle.buffer_ptrs, offsets, strict=True)]
    # A rank that has died then ends the others, as it would under NCCL.
    patience = int(1000 * group._get_backend(device).options._timeout.total_seconds())
    return Buffer(memory, addresses, group.rank(), lambda: handle.barrier(0, patience))


# Each group's buffers, the largest last. The earlier ones stay, because a CUDA graph may hold their addresses.
_buffers: weakref.WeakKeyDictionary[Any, list[Buffer]] = weakref.WeakKeyDictionary()


def too_many_tokens(tokens: int, max_tokens: int) -> ValueError:
    return ValueError(
        f"moe_ops.{OP}: a rank has {tokens} tokens, and the symmetric buffers hold {max_tokens} for each; pass "
        f"exchange=moe_ops.parallel.Symmetric(max_tokens={tokens}), or more, on every rank"
    )


def _agree_and_allocate(group: Any, layout: Layout, device: torch.device, tokens: int) -> Buffer:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    layouts, counts = zip(*_from_all((tuple(layout), tokens), group), strict=True)
    if len(set(layouts)) > 1:
        raise ValueError(f"moe_ops.{OP}: all ranks must have the same {Layout._fields}, got {layouts}")
    if max(counts) > layout.max_tokens:
        raise too_many_tokens(max(counts), layout.max_tokens)
    return allocate(layout.starts()[-1], group, device)


def buffer_for(name: Any, layout: Layout, device: torch.device, tokens: int) -> Buffer:
    """A call that needs a larger buffer than the group has is a collective on the host too."""
    group, size = dist.distributed_c10d._resolve_process_group(name), layout.starts()[-1]
    made = _buffers.setdefault(group, [])
    if not made or made[-1].memory.numel() < size or made[-1].memory.device != device:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"moe_ops.{OP}: run the layer once before capturing it, which makes its buffers")
        # A new thread is outside inference mode, and outside the pool in which Inductor warms up its CUDA graphs.
        with ThreadPoolExecutor(1) as thread:
            made.append(thread.submit(_agree_and_allocate, group, layout, device, tokens).result())
    made[-1].follow_last_use()
    return made[-1]
