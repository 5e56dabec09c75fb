"""Eager launches, each bound in advance to the binary that its plan needs."""

import contextvars
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .devices import interpreting
from .guard import guarded
from .ptx import reassemble
from .runner import Config, map_parts

if interpreting():
    from .interpreter import repair

    repair()


class Pointer:
    """All that Triton reads of a tensor to choose a binary."""

    def __init__(self, dtype: torch.dtype, aligned: bool) -> None:
        self.dtype, self._address = dtype, 16 if aligned else dtype.itemsize

    def data_ptr(self) -> int:
        return self._address


class Signature(NamedTuple):
    parameters: list[str]
    constants: set[str]
    # The integers whose value Triton does not compile into the kernel in any way.
    unspecialised: Sequence[str]


def is_gluon(kernel: Any) -> bool:
    return isinstance(kernel, triton.JITFunction) and kernel.is_gluon()


@functools.cache
def signature_of(kernel: Any) -> Signature:
    parameters = inspect.signature(kernel.fn).parameters
    constants = {name for name, each in parameters.items() if each.annotation in (tl.constexpr, "tl.constexpr")}
    options = kernel.kwargs if hasattr(kernel, "rewrite") else vars(kernel)  # the interpreter keeps them apart
    return Signature(list(parameters), constants, list(options.get("do_not_specialize") or ()))


def _marked(name: str, part: Any) -> Any:
    return tl.constexpr(part) if isinstance(part, (int, float, str)) else part


class Binary(NamedTuple):
    """A compiled kernel's launcher, and what it takes between the stream and the kernel's arguments."""

    run: Callable[..., None]
    handles: tuple[Any, ...]
    # The bytes that each CTA needs for the tensor descriptors that it makes.
    scratch: int


class Launch:
    """One launch of a plan. `examples` are arguments that Triton treats as it would those of every call."""

    def __init__(self, kernel: Any, examples: Mapping[str, Any], config: Config) -> None:
        self.kernel, self.examples, self.config = kernel, examples, config
        # Without a binary, calls go through Triton's own dispatch and must pass tensors. With one they pass addresses.
        self.binary: Binary | None = None

    def keywords(self, arguments: Iterable[Any]) -> dict[str, Any]:
        """For Triton's own dispatch. Its compiler needs each number in a constant tuple to be marked as constant."""
        parameters, constants, _ = signature_of(self.kernel)
        named = dict(zip(parameters, arguments, strict=True))
        if not interpreting():
            named.update(
                {name: map_parts(_marked, name, named[name]) for name in constants if isinstance(named[name], tuple)}
            )
        return {**named, **self.config.options()}

    def __call__(self, ctas: int, stream: int | None, *arguments: Any) -> None:
        if self.binary is None:
            self.kernel[ctas, 1, 1](**self.keywords(arguments))
        else:
            self.binary.run(ctas, 1, 1, stream, *self.binary.handles, *arguments)


# Triton unloads a kernel that nothing refers to, and its cache drops one of two that were compiled side by side. Plans
# and captured CUDA graphs hold bare handles, so every kernel that has been loaded stays here.
_loaded: dict[tuple[str, int], Any] = {}
_loading = threading.Lock()


@guarded("its direct launches", lambda launch: None)
def _loaded_binary(launch: Launch) -> Binary | None:
    compiled = launch.kernel.warmup(grid=(1, 1, 1), **launch.keywords(launch.examples.values()))
    if compiled is None:  # the interpreter compiles nothing
        return None
    reassemble(compiled, launch.config.whole_lines)
    with _loading:
        compiled = _loaded.setdefault((compiled.hash, torch.cuda.current_device()), compiled)
        run = compiled.run  # loads it
    # As in Inductor's code, there are no launch hooks and no metadata for them.
    binary = Binary(
        run, (compiled.function, compiled.packed_metadata, None, None, None), compiled.metadata.global_scratch_size
    )
    # A launch of no CTAs does nothing, but fails if the launcher wants other arguments.
    addresses = map_parts(lambda _, part: 0 if isinstance(part, Pointer) else part, "", (*launch.examples.values(),))
    triton.set_allocator(lambda size, alignment, stream: None)
    binary.run(0, 1, 1, 0, *binary.handles, *addresses)
    return binary


def bind(launches: Sequence[Launch], device: torch.device) -> None:
    """Find or compile the binaries side by side. Most of a compilation runs in other processes."""

    def load(launch: Launch) -> None:
        with torch.cuda.device(device):
            launch.binary = contextvars.copy_context().run(_loaded_binary, launch)

    if device.type != "cuda" or not launches:
        return
    triton.runtime.driver.active.get_current_target()  # starts Triton's driver, once
    # Triton's front end changes the warning filters, and from several threads it may not put them back.
    with warnings.catch_warnings(), ThreadPoolExecutor(len(launches)) as pool:
        attempts = [pool.submit(load, launch) for launch in launches]
    for launch, attempt in zip(launches, attempts, strict=True):
        # The driver's error, as after an assertion on the card, leaves a kernel half loaded, and a retry hides it.
        if type(error := attempt.exception()) is RuntimeError and "[CUDA]" in str(error):
            raise error
        if error is not None:  # some releases of Python's parser fail in threads
            load(launch)


def scratch_allocator(device: torch.device) -> Callable[[int, int, int | None], torch.Tensor]:
    """For the tensor descriptors that kernels make."""
    return lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device)
