"""Eager execution. A program is planned once for each set of shapes, and later calls only allocate and launch."""

import contextvars
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import triton
from torch import Tensor

from .runner import Card, Config, Runner, card_of

# A plan's tensors, by slot. The op's arguments come first, and the current stream comes last.
_Slots = list[Any]


class _Spec(NamedTuple):
    """As much of a tensor as programs read."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def mT(self) -> "_Spec":
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


class Launch:
    """One kernel launch. Triton picks the binary on the first call, and the plan's key keeps that choice valid."""

    def __init__(self, kernel: Any, arguments: Mapping[str, Any], config: Config) -> None:
        self.kernel, self.config = kernel, config
        named = {**arguments, **config.constants}
        self.arguments = [named[name] for name in kernel.arg_names]
        self.tensors = [(place, each.slot) for place, each in enumerate(self.arguments) if isinstance(each, _Spec)]
        self._binary: Callable[..., None] | None = None

    def __call__(self, slots: _Slots) -> None:
        arguments = self.arguments.copy()
        if self._binary is not None:
            for place, slot in self.tensors:
                arguments[place] = slots[slot].data_ptr()
            self._binary(*arguments, stream=slots[-1])
            return
        for place, slot in self.tensors:
            arguments[place] = slots[slot]
        grid = (self.config.programs, 1, 1)
        # Triton 3.9 warns unless told whether to fuse multiplications with additions, and 3.10 will not by default.
        compiled = self.kernel[grid](
            *arguments, num_warps=self.config.warps, num_stages=self.config.stages, enable_fp_fusion=True
        )
        if compiled is not None:  # the interpreter compiles nothing
            self._binary = compiled[grid]


class _Planner(Runner):
    def __init__(self, device: torch.device, card: Card, inputs: int) -> None:
        self.device, self.card = device, card
        self.steps: list[Callable[[_Slots], None]] = []
        # For each slot, the last step that needs it.
        self.last_use = [-1] * inputs

    def _add(self, shape: Sequence[int], dtype: torch.dtype, make: Callable[[_Slots], Tensor]) -> Tensor:
        slot = len(self.last_use)
        self.last_use.append(len(self.steps))
        self.steps.append(lambda slots: slots.__setitem__(slot, make(slots)))
        return cast(Tensor, _Spec(slot, tuple(shape), _dense_strides(shape), dtype, True))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._add(shape, dtype, lambda slots: allocate(shape, dtype, self.device))

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
        return self._add(shape, dtype, lambda slots: torch.full(shape, value, dtype=dtype, device=self.device))

    def contiguous(self, tensor: Tensor) -> Tensor:
        slot, shape, strides, dtype, _ = cast(_Spec, tensor)
        if all(size <= 1 or a == b for size, a, b in zip(shape, strides, _dense_strides(shape), strict=True)):
            return tensor
        self.last_use[slot] = len(self.steps)
        return self._add(shape, dtype, lambda slots: slots[slot].as_strided(shape, strides).contiguous())

    def hint(self, size: int) -> int:
        return size

    def known(self, condition: bool) -> bool:
        return condition

    def aligned(self, tensor: Tensor) -> bool:
        return cast(_Spec, tensor).aligned

    def launch(self, kernel: Any, arguments: Mapping[str, Any], configs: Sequence[Config], **for_inductor: Any) -> None:
        step = Launch(kernel, arguments, configs[0])
        for _, slot in step.tensors:
            self.last_use[slot] = len(self.steps)
        self.steps.append(step)


class _Plan:
    def __init__(self, program: Callable[..., Any], device: torch.device, card: Card, described: Sequence[Any]) -> None:
        planner = _Planner(device, card, len(described))
        self.returned = program(planner, *described)
        results = [self.returned] if isinstance(self.returned, _Spec) else self.returned or ()
        self.results = [spec.slot for spec in results]
        self.scratch = lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device)
        self.temporaries = [None] * (len(planner.last_use) - len(described))
        self.steps: list[tuple[Callable[[_Slots], None], list[int]]] = [(step, []) for step in planner.steps]
        for slot, step in enumerate(planner.last_use):
            if slot >= len(described) and slot not in self.results:
                self.steps[step][1].append(slot)

    def run(self, arguments: Sequence[Any], stream: int | None) -> Any:
        triton.set_allocator(self.scratch)  # for tensor descriptors
        slots = [*arguments, *self.temporaries, stream]
        for step, finished in self.steps:
            step(slots)
            for slot in finished:
                slots[slot] = None
        if isinstance(self.returned, _Spec):
            return slots[self.results[0]]
        return tuple([slots[slot] for slot in self.results]) or None


@functools.lru_cache(maxsize=1024)
def plan_for(
    program: Callable[..., Any], device: torch.device, card: Card, precision: str, key: tuple[Any, ...]
) -> _Plan:
    """`precision` is PyTorch's TF32 setting, which programs read for themselves."""
    described = [
        _Spec(slot, *each[1:]) if type(each) is tuple and each[0] is Tensor else each for slot, each in enumerate(key)
    ]
    return _Plan(program, device, card, described)


def execute(program: Callable[..., Any], device: torch.device, arguments: Sequence[Any]) -> Any:
    key: list[Any] = []
    precision = ""
    for each in arguments:
        if isinstance(each, Tensor):
            key.append((Tensor, each.shape, each.stride(), each.dtype, each.data_ptr() % 16 == 0))
        else:
            key.append(tuple(each) if type(each) is list else each)
    if any(each.dtype is torch.float32 for each in arguments[:2] if isinstance(each, Tensor)):
        precision = torch.backends.cuda.matmul.fp32_precision
    plan = plan_for(program, device, card_of(device), precision, tuple(key))
    # Triton keeps its allocator in a context variable. A copied context leaves the caller's in place.
    context = contextvars.copy_context()
    if device.type != "cuda":
        return context.run(plan.run, arguments, None)
    stream = triton.runtime.driver.active.get_current_stream(device.index)
    if device.index == torch.cuda.current_device():
        return context.run(plan.run, arguments, stream)
    with torch.cuda.device(device):
        return context.run(plan.run, arguments, stream)
