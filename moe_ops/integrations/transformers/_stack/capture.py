"""Captures a function's launches in a CUDA graph, and says which decoders that is right for."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...._runtime import devices
from ..._declining import Declined
from .._compat import experts_implementation
from .._experts import FP8_OF, NAME
from .._weights import uses_interface
from .checks import parts_of

# The streams that no recorder has, by device. cuBLAS keeps a workspace for each stream, which the graphs that are
# captured there use, and which newer releases of PyTorch free with any one of those graphs.
_idle_streams: dict[torch.device, list[Any]] = {}


def check_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise Declined(f"CUDA graphs need a CUDA device, and the call is on {device}")
    if not (path := devices.path_for(device)).triton:
        raise Declined(f"the ops run as plain PyTorch, because {path.reason}")


def check_weights(module: nn.Module, device: torch.device) -> None:
    """A graph holds addresses, and cannot wait for the host as transformers' own experts do."""
    if FP8_OF.get(NAME) is not None:
        raise Declined("its experts run in fp8, whose prequantised copies move from step to step")
    for part in parts_of(module):
        if "has_gate" in part.__dict__ and uses_interface(part) and experts_implementation(part) != NAME:
            raise Declined(f"its experts do not run on {NAME!r}")
        for each in (*part._parameters.values(), *part._buffers.values()):
            if each is not None and not (type(each) in (nn.Parameter, Tensor) and each.device == device):
                raise Declined(f"its weights are not all ordinary tensors on {device}")


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The garbage may hold an old graph, whose end would break a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Recorder:
    """Makes graphs that share their memory, so no result may stay there. They live as long as it does."""

    def __init__(self, device: torch.device) -> None:
        idle = _idle_streams.setdefault(device, [])
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        self.graphs: list[Any] = []
        weakref.finalize(self, idle.append, self.stream)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """On its own stream and this thread, and with no cast of a weight taken from autocast's cache."""
        current, casts = torch.cuda.current_stream(self.device), torch.is_autocast_cache_enabled()
        self.stream.wait_stream(current)
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.cuda.stream(self.stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            torch.set_autocast_cache_enabled(casts)
            current.wait_stream(self.stream)

    def forget(self) -> None:
        """None of its graphs will be replayed. One stays, so that the next reuse their memory."""
        del self.graphs[1:]

    def warm_up(self, function: Callable[[], None]) -> None:
        """Runs it, which compiles its kernels and allocates what outlasts it."""
        with self._aside():
            function()

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """What repeats its launches. It has been warmed up, and nothing runs now."""
        # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes far longer.
        with self._aside(), _without_collections():
            self.graphs.append(graph := torch.cuda.CUDAGraph())
            with torch.inference_mode(False):  # it makes the random generator's tensors, which all graphs share
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        return graph.replay
