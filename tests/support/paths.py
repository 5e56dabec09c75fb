"""Runs code on one implementation, with fresh memory poisoned, and records which kernels ran."""

import contextlib
import math
import re
from dataclasses import dataclass, field
from unittest import mock

import torch

from moe_ops._runtime import devices

from . import HAS_TRITON, INTERPRETED, KERNEL_DEVICE


@dataclass
class Path:
    name: str
    device: str
    # Kernels launched outside generated code, named without their `_kernel`.
    launched: list = field(default_factory=list)

    def assert_ran(self, *kernels):
        """On the Triton path these kernels ran, and on the plain path none did."""
        if self.name == "plain":
            assert not self.launched
        else:
            assert set(kernels) <= set(self.launched), self.launched


def _poisoning(allocate):
    def poisoned(*arguments, **keywords):
        tensor = allocate(*arguments, **keywords)
        return tensor.fill_(math.nan if tensor.is_floating_point() else min(torch.iinfo(tensor.dtype).max, 2**30 + 7))

    return lambda *a, **k: allocate(*a, **k) if torch.bool in a else poisoned(*a, **k)


@contextlib.contextmanager
def running_on(name):
    """`name` is "plain" or "triton". Under `torch.compile` the latter also runs the generated templates."""
    path = Path(name, "cpu" if name == "plain" else KERNEL_DEVICE)
    with contextlib.ExitStack() as stack:
        patch = lambda *target: stack.enter_context(mock.patch.object(*target))  # noqa: E731
        guards = torch._C._dynamo.guards
        for allocator in ("_empty_strided_cpu", "_empty_strided_cuda"):
            patch(guards, allocator, _poisoning(getattr(guards, allocator)))
        if HAS_TRITON:
            from moe_ops._runtime import plan

            launch = plan.Launch.__call__

            def recorded(self, slots):
                path.launched.append(self.kernel.fn.__name__.removesuffix("_kernel"))
                launch(self, slots)

            patch(plan.Launch, "__call__", recorded)
            patch(plan, "allocate", _poisoning(plan.allocate))
        if name == "plain":
            patch(devices, "interpreting", lambda: False)
        elif INTERPRETED:
            from torch._inductor import config
            from torch._inductor.graph import GraphLowering

            stack.enter_context(config.patch(cpu_backend="triton"))
            # Inductor would pass a 0-d CPU tensor as a number to a kernel that expects a pointer.
            patch(GraphLowering, "is_unspec_arg", lambda self, name: False)
        yield path


def templates_in(code):
    """Our templates in Inductor's wrapper code, in the order in which it launches them."""
    ours = dict(re.findall(r"^def (triton_\w+)\(.*\n(?:(?: .*)?\n)*? +# moe_ops kernel: (\w+)", code, re.MULTILINE))
    return [ours[name] for name in re.findall(r"(triton_\w+)\.run\(", code) if name in ours]


def op_calls_in(code):
    """Our ops that Inductor's wrapper code calls rather than lowers."""
    return re.findall(r"^\s*(?:\w+ = )?torch\.ops\.moe\.(\w+)\.default\(", code, re.MULTILINE)


@contextlib.contextmanager
def generated_code():
    """Collects the wrapper code of every graph that Inductor compiles or loads from its cache."""
    from torch._inductor.graph import GraphLowering

    codes = []
    with mock.patch.object(GraphLowering, "save_output_code", codes.append):
        yield codes
