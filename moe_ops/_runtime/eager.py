"""Eager execution: finds the plan for a call, or makes it."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import devices, notes
from .launch import current_stream
from .plan import Described, Plan, Planner

# The most plans that share a key. Each serves a class of sizes, of which few exist.
_PLANS_PER_KEY = 128


@functools.lru_cache(maxsize=1024)
def plans_for(*key: Any) -> list[Plan]:
    return []


class Executor:
    """Runs `program(run, arguments)`.

    `varying` maps an argument's position to its dimension that changes from call to call. For an integer it is 0.
    `check` sees the arguments of each call that needs a new plan.
    """

    def __init__(
        self, program: Callable[..., Any], varying: Mapping[int, int], check: Callable[..., None] | None = None
    ) -> None:
        self.program, self.varying, self.check = program, varying, check

    def __call__(self, device: torch.device, arguments: Sequence[Any]) -> Any:
        key: list[Any] = []
        sizes: list[int] = []
        varying, has_fp32 = self.varying.get, False
        for position, each in enumerate(arguments):
            dim = varying(position)
            if isinstance(each, Tensor):
                shape, strides, dtype = tuple(each.shape), each.stride(), each.dtype
                if dim is not None:
                    sizes += (shape[dim], *strides[:dim])
                    shape, strides = shape[:dim] + shape[dim + 1 :], strides[dim:]
                key.append((shape, strides, dtype, each.data_ptr() % 16 == 0))
                has_fp32 |= position < 2 and dtype is torch.float32
            elif dim is None or each is None:
                key.append(tuple(each) if type(each) is list else each)
            else:
                sizes.append(each)
        # Programs read PyTorch's TF32 setting for themselves.
        precision = torch.backends.cuda.matmul.fp32_precision if has_fp32 else ""
        plans = plans_for(self, device, devices.card_of(device), precision, *key)
        for plan in plans:
            if plan.holds(*sizes):
                break
        else:
            plan = self._plan(device, arguments)
            plans[:] = [plan, *plans[: _PLANS_PER_KEY - 1]]
        if notes.listeners:
            notes.tell(plan.notes)
        # Triton keeps its allocator in a context variable. A copied context leaves the caller's in place.
        context, index = contextvars.copy_context(), device.index
        if device.type != "cuda":
            return context.run(plan.run, None, *arguments, *sizes)
        if index == torch.cuda.current_device():
            return context.run(plan.run, current_stream(index), *arguments, *sizes)
        with torch.cuda.device(device):
            return context.run(plan.run, current_stream(index), *arguments, *sizes)

    def _plan(self, device: torch.device, arguments: Sequence[Any]) -> Plan:
        if self.check is not None:
            self.check(arguments)
        planner = Planner(device, devices.card_of(device))
        variables = [f"argument{position}" for position in range(len(arguments))]
        described: list[Any] = []
        for position, each in enumerate(arguments):
            dim = self.varying.get(position)
            if isinstance(each, Tensor):
                shape, strides = list(each.shape), list(each.stride())
                if dim is not None:
                    shape[dim], *strides[:dim] = map(planner.varying, (shape[dim], *strides[:dim]))
                described.append(Described(variables[position], shape, strides, each.dtype, each.data_ptr() % 16 == 0))
            else:
                described.append(each if dim is None or each is None else planner.varying(each))
        return planner.finish(variables, self.program(planner, described))
