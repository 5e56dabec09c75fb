"""Plans. A program runs once on descriptions of its tensors, and leaves a function that only allocates and launches.

That function is generated source, with the sizes that vary as variables. So one plan serves a whole class of token
counts, at the cost of straight-line Python.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import triton
from torch import Tensor

from .devices import Card
from .dtypes import FP8_BITS
from .launch import Launch, Pointer, bind, scratch_allocator, signature_of
from .runner import Config, Runner, cdiv, map_parts
from .sizes import Size, value_of

# Temporaries up to this size share one allocation, which spares the host. Larger ones are freed as early as can be.
POOLED_BYTES = 32 << 20
_ALIGNMENT = 256


class Described:
    """As much of a tensor as programs read, and the variable that holds its memory."""

    def __init__(
        self, variable: str, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, aligned: bool
    ) -> None:
        self.variable, self.shape, self.strides = variable, tuple(shape), tuple(strides)
        self.dtype, self.aligned = dtype, aligned

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_contiguous(self) -> bool:
        dense = _dense_strides(self.shape)
        return all(a == b or size <= 1 for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    def permute(self, dims: Sequence[int]) -> "Described":
        shape, strides = ([sizes[dim] for dim in dims] for sizes in (self.shape, self.strides))
        return Described(self.variable, shape, strides, self.dtype, self.aligned)

    def reshape(self, shape: Sequence[int]) -> "Described":
        assert self.is_contiguous() and math.prod(shape) == math.prod(self.shape)
        return Described(self.variable, shape, _dense_strides(shape), self.dtype, self.aligned)

    @property
    def mT(self) -> "Described":
        rank = len(self.shape)
        return self.permute((*range(rank - 2), rank - 1, rank - 2))


class Number:
    """A float that a plan passes on, and that no program may read."""

    def __init__(self, variable: str, value: float) -> None:
        self.variable, self.value = variable, value


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class _Step(NamedTuple):
    # Makes the line of source. That of a launch is known only once the launch is bound.
    line: Callable[[], str]
    variables: set[str]
    # The variable that it allocates, if it is no launch.
    makes: str | None = None


class Plan(NamedTuple):
    holds: Callable[..., bool]  # of the sizes
    run: Callable[..., Any]  # of the stream, the arguments and the sizes
    notes: list[str]


class Planner(Runner):
    def __init__(self, device: torch.device, card: Card) -> None:
        self.device, self.card = device, card
        self.launches: list[Launch] = []
        self._rehearsed: list[Launch] = []
        self._sizes: list[str] = []
        self._conditions: dict[str, None] = {}
        self._steps: list[_Step] = []
        self._pause: int | None = None  # the number of steps before it
        self._temporaries: dict[str, Described] = {}
        # The bytes of each temporary that only launches touch, and those of them that are addresses in the pool.
        self._poolable: dict[str, int] = {}
        self._pooled: set[str] = set()
        self._notes: list[str] = []
        self._globals: dict[str, Any] = {}

    def varying(self, value: int) -> int:
        """The next of the sizes that the plan is called with."""
        self._sizes.append(f"size{len(self._sizes)}")
        return cast(int, Size(value, self._sizes[-1], self._conditions))

    def _named(self, value: Any) -> str:
        self._globals[name := f"given{len(self._globals)}"] = value
        return name

    def _make(
        self, shape: Sequence[int], dtype: torch.dtype, source: Callable[[Described], str], *reads: str
    ) -> Tensor:
        """`source` makes the memory of a dense tensor, as the view that it is given."""
        variable = f"made{len(self._temporaries)}"
        made = self._temporaries[variable] = Described(variable, shape, _dense_strides(shape), dtype, True)

        def line() -> str:
            return "" if variable in self._pooled else f"{variable} = {source(self._temporaries[variable])}"

        self._steps.append(_Step(line, {variable, *reads}, variable))
        return cast(Tensor, made)

    def _allocation(self, like: Described, layout: str = "") -> str:
        """Inductor's allocator takes a quarter of the host time of `torch.empty`."""
        name = "_empty_strided_cuda" if self.device.type == "cuda" else "_empty_strided_cpu"
        layout = layout or f"{like.shape}, {like.strides}"
        return f"{self._named(torch._C._dynamo.guards)}.{name}({layout}, {self._named(like.dtype)})"

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        made = self._make(shape, dtype, self._allocation)
        self._poolable[cast(Described, made).variable] = math.prod(shape) * dtype.itemsize
        return made

    def empty_like(self, argument: Tensor) -> Tensor:
        name = cast(Described, argument).variable
        layout = f"tuple({name}.shape), {name}.stride()"
        return self._make(argument.shape, argument.dtype, lambda like: self._allocation(like, layout))

    def like(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return cast(Tensor, Described("", shape, _dense_strides(shape), dtype, True))

    def full(self, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
        source = value.variable if isinstance(value, Number) else self._named(value)
        return self._make(shape, dtype, lambda like: f"{self._allocation(like)}.fill_({source})")

    def contiguous(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        source, shape, strides = cast(Described, tensor).variable, tensor.shape, tensor.stride()
        self._poolable.pop(source, None)
        return self._make(
            shape, tensor.dtype, lambda _: f"{source}.as_strided({shape}, {strides}).contiguous()", source
        )

    def hint(self, size: int) -> int:
        return size.size_class() if isinstance(size, Size) else size

    def known(self, condition: bool) -> bool:
        return condition

    def larger(self, one: int, other: int) -> int:
        return max(one, other)

    def smaller(self, one: int, other: int) -> int:
        return min(one, other)

    def aligned(self, tensor: Tensor) -> bool:
        return cast(Described, tensor).aligned

    def note(self, choice: str) -> None:
        self._notes.append(choice)

    def pause(self) -> None:
        self._pause = len(self._steps)

    def _passed_dtype(self, tensor: Described) -> torch.dtype:
        return tensor.dtype if self.card.fp8 else FP8_BITS.get(tensor.dtype, tensor.dtype)

    def _source(self, argument: Any, launch: Launch) -> str:
        if isinstance(argument, Described):
            if argument.variable in self._pooled:
                return argument.variable
            if launch.binary is not None:
                return f"{argument.variable}.data_ptr()"
            dtype = self._passed_dtype(argument)
            return argument.variable + ("" if dtype == argument.dtype else f".view({self._named(dtype)})")
        if isinstance(argument, Number):
            return argument.variable
        if not isinstance(argument, tuple):
            return repr(argument) if isinstance(argument, (int, Size)) else self._named(argument)
        parts = "".join(f"{self._source(part, launch)}, " for part in argument)
        # A binary's launcher reads tuples by position.
        named = hasattr(argument, "_fields") and launch.binary is None
        return f"{self._named(type(argument)) if named else ''}({parts})"

    def launch(self, kernel: Any, arguments: Mapping[str, Any], configs: Sequence[Config], **for_inductor: Any) -> None:
        config, (parameters, _, unspecialised) = configs[0], signature_of(kernel)
        given = {**arguments, **config.constants}
        variables: set[str] = set()
        varying: set[str] = set()

        def example(parameter: str) -> Any:
            def of_part(name: str, part: Any) -> Any:
                if isinstance(part, Described):
                    varying.add(parameter)
                    variables.add(part.variable)
                    return Pointer(self._passed_dtype(part), part.aligned)
                if isinstance(part, Number):
                    varying.add(parameter)
                    return part.value
                if isinstance(part, Size):
                    varying.add(parameter)
                    _note_specialisation(part, by_value=name not in unspecialised)
                return value_of(part)

            return map_parts(of_part, parameter, given[parameter])

        launch = Launch(kernel, {parameter: example(parameter) for parameter in parameters}, config)
        self.launches.append(launch)

        def line() -> str:
            sources = (self._source(given[n], launch) if n in varying else self._named(given[n]) for n in parameters)
            return f"{self._named(launch)}({config.ctas!r}, stream, {', '.join(sources)})"

        self._steps.append(_Step(line, variables))

    def rehearse(self, program: Callable[["Planner"], object]) -> None:
        """Compiles the kernels of another program along with this plan's. It leaves no trace in the plan."""
        stage, conditions = Planner(self.device, self.card), dict(self._conditions)
        program(stage)
        self._rehearsed += stage.launches
        self._conditions.clear()  # the sizes hold this very dictionary
        self._conditions.update(conditions)

    def _prologue(self, results: Sequence[str]) -> list[str]:
        """Provides for Triton's scratch memory and, if the launches take addresses, for the small temporaries."""
        set_allocator = self._named(triton.set_allocator)
        scratch = [
            each.config.ctas * each.binary.scratch for each in self.launches if each.binary and each.binary.scratch
        ]
        if any(each.binary is None for each in self.launches):
            return [f"{set_allocator}({self._named(scratch_allocator(self.device))})"]
        sizes = {name: size for name, size in self._poolable.items() if name not in results and size <= POOLED_BYTES}
        if scratch:  # launches on one stream can share it
            sizes["scratch"] = max(scratch)
        self._pooled = set(sizes)
        if not sizes:
            return []
        *starts, total = itertools.accumulate(
            (cdiv(size, _ALIGNMENT) * _ALIGNMENT for size in sizes.values()), initial=0
        )
        pool = cast(Described, self.like((total,), torch.uint8))
        lines = [f"pool = {self._allocation(pool)}", "address = pool.data_ptr()"]
        lines += [f"{name} = address + {start!r}" for name, start in zip(sizes, starts, strict=True)]
        return lines + [f"{set_allocator}(lambda size, alignment, stream: scratch)"] * bool(scratch)

    def _yielding(self, results: Sequence[str]) -> list[_Step]:
        """The steps of a generator that hands out the results at the pause, and so allocates all of them before it."""
        pause = len(self._steps) if self._pause is None else self._pause
        before, after = self._steps[:pause], self._steps[pause:]
        allocations = [step for step in after if step.makes in results]
        assert all(step.variables == {step.makes} for step in allocations), "a result is a copy made after the pause"
        handing = _Step(lambda: f"yield {', '.join(results)}", set())
        return [*before, *allocations, handing, *(step for step in after if step.makes not in results)]

    def finish(self, parameters: Sequence[str], returned: Any, *, pauses: bool = False) -> Plan:
        """`parameters` are the variables of the arguments, and `returned` is what the program returned.

        That is a tensor, or a sequence or a dictionary of them. One that is a view is allocated as that view.
        """
        bind(self.launches + self._rehearsed, self.device)
        tensors = returned.values() if isinstance(returned, dict) else returned or ()
        tensors = [tensors] if isinstance(tensors, Described) else tensors
        self._temporaries.update({each.variable: each for each in tensors})
        results = [each.variable for each in tensors]
        steps = self._yielding(results) if pauses else self._steps
        last_use = {variable: step for step in steps for variable in step.variables}
        lines = self._prologue(results)
        freed = [name for name in self._temporaries if name not in (*results, *self._pooled)]
        for step in steps:
            lines.append(step.line())
            lines += [f"del {name}" for name in freed if last_use[name] is step]
        if isinstance(returned, dict):
            lines.append(f"return {{{', '.join(f'{name!r}: {each.variable}' for name, each in returned.items())}}}")
        elif not pauses:
            lines.append(f"return {', '.join(results)}")
        source = f"def holds({', '.join(self._sizes)}): return {' and '.join(self._conditions) or True}\n"
        source += "\n    ".join([f"def run({', '.join(['stream', *parameters, *self._sizes])}):", *lines])
        exec(compile(source, "<moe_ops plan>", "exec"), self._globals)
        return Plan(self._globals["holds"], self._globals["run"], self._notes)


def _note_specialisation(size: Any, *, by_value: bool) -> tuple[bool, ...]:
    """Triton gives an integer its type by its range, and compiles in whether it is 1 or a multiple of 16."""
    return (size < 2**31, size == 1, size % 16 == 0) if by_value else (size < 2**31,)
