"""Eager execution: finds the plan for a call, or makes it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import devices, invariance, report

if TYPE_CHECKING:
    from .plan import Plan, Planner

# The most plans that share a key. Each serves a class of sizes, of which few exist.
_PLANS_PER_KEY = 128
_MOST_ARGUMENTS = 128
# In place of a varying dimension: the program sees a tensor as the matrix of its last dimension's rows, in the order of
# its memory, which has no gaps. That spares the caller a view of it, and with `empty_like` of the results too.
ROWS = -1
Sequel = Callable[["Planner", Sequence[Any], Any], object]


@functools.lru_cache(maxsize=1024)
def plans_for(*key: Any) -> list["Plan"]:
    return []


class Executor:
    """Runs `program(run, arguments)`.

    `varying` maps an argument's position to its dimension that changes from call to call, or to `ROWS`. For a number
    it is 0. `check` sees the arguments of each call that needs a new plan. A call may name a `sequel(run, arguments,
    results)`, a program that is likely to follow, whose kernels then compile beside those of the first plan.
    """

    pauses = False

    def __init__(
        self, program: Callable[..., Any], varying: Mapping[int, int], check: Callable[..., None] | None = None
    ) -> None:
        self.program, self.varying, self.check = program, varying, check
        self._dims = [varying.get(position) for position in range(_MOST_ARGUMENTS)]

    def __call__(self, device: torch.device, arguments: Sequence[Any], sequel: Sequel | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it enters the frames below one that it has given up on
            return torch.compiler.disable(Executor.__call__)(self, device, arguments, sequel)
        key: list[Any] = []
        sizes: list[int] = []
        for each, dim in zip(arguments, self._dims, strict=False):
            if each is None:
                key.append(None)
            elif not isinstance(each, Tensor):
                if dim is None:
                    key.append(tuple(each) if type(each) is list else each)
                elif type(each) is not float:
                    sizes.append(each)
            elif dim is None:
                key.append((each.shape, each.stride(), each.dtype, each.data_ptr() % 16 == 0))
            elif dim == ROWS:
                sizes.append(each.numel() // (width := each.shape[-1]))
                key.append((width, each.dtype, each.data_ptr() % 16 == 0))
            else:
                shape, strides = tuple(each.shape), each.stride()
                sizes += (shape[dim], *strides[:dim])
                key.append((shape[:dim] + shape[dim + 1 :], strides[dim:], each.dtype, each.data_ptr() % 16 == 0))
        has_fp32 = arguments[0].dtype is torch.float32 or (
            len(arguments) > 1 and getattr(arguments[1], "dtype", None) is torch.float32
        )
        # Programs read PyTorch's TF32 setting for themselves.
        precision = torch.backends.cuda.matmul.fp32_precision if has_fp32 else ""
        plans = plans_for(self, device, devices.card_of(device), precision, invariance.is_on(), *key)
        for plan in plans:
            if plan.holds(*sizes):
                break
        else:
            plan = self._plan(device, arguments, None if plans else sequel)
            plans[:] = [plan, *plans[: _PLANS_PER_KEY - 1]]
        if report.listeners:
            for choice in plan.notes:
                report.chose(choice)
        # Triton keeps its allocator in a context variable. A copied context leaves the caller's in place.
        context, index = contextvars.copy_context(), device.index
        if device.type != "cuda":
            return context.run(plan.run, None, *arguments, *sizes)
        if index == torch._C._cuda_getDevice():
            return context.run(plan.run, torch._C._cuda_getCurrentRawStream(index), *arguments, *sizes)
        with torch.cuda.device(device):
            return context.run(plan.run, torch._C._cuda_getCurrentRawStream(index), *arguments, *sizes)

    def _plan(self, device: torch.device, arguments: Sequence[Any], sequel: Sequel | None) -> "Plan":
        from .plan import Described, Number, Planner  # these import Triton

        assert len(arguments) <= _MOST_ARGUMENTS
        if self.check is not None:
            self.check(arguments)
        planner = Planner(device, devices.card_of(device))
        variables = [f"argument{position}" for position in range(len(arguments))]
        described: list[Any] = []
        for position, each in enumerate(arguments):
            dim = self.varying.get(position)
            if isinstance(each, Tensor):
                shape, strides = list(each.shape), list(each.stride())
                if dim == ROWS:
                    shape, strides = [planner.varying(each.numel() // shape[-1]), shape[-1]], [shape[-1], 1]
                elif dim is not None:
                    shape[dim], *strides[:dim] = map(planner.varying, (shape[dim], *strides[:dim]))
                described.append(Described(variables[position], shape, strides, each.dtype, each.data_ptr() % 16 == 0))
            elif dim is not None and type(each) is float:
                described.append(Number(variables[position], each))
            else:
                described.append(each if dim is None or each is None else planner.varying(each))
        returned = self.program(planner, described)
        if sequel is not None:
            planner.rehearse(lambda run: sequel(run, described, returned))
        return planner.finish(variables, returned, pauses=self.pauses)


def _advance(device: torch.device, context: contextvars.Context, steps: Iterator[Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_advance)(device, context, steps)
    with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return context.run(next, steps, None)


class PausingExecutor(Executor):
    """Runs a program as far as its `run.pause()`, and leaves the rest to the caller."""

    pauses = True

    def begin(
        self, device: torch.device, arguments: Sequence[Any], sequel: Sequel | None = None
    ) -> tuple[Any, Callable[[], None]]:
        """The results, and the function that runs the rest. The first result is unwritten until that has returned."""
        advance = functools.partial(_advance, device, contextvars.copy_context(), self(device, arguments, sequel))
        return advance(), advance
