"""Runs code on one implementation, with fresh memory poisoned, and records which kernels ran."""

import contextlib
import re
from dataclasses import dataclass, field
from unittest import mock

from . import HAS_TRITON, INTERPRETED, KERNEL_DEVICE, launches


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


@contextlib.contextmanager
def running_on(name):
    """`name` is "plain" or "triton". Under `torch.compile` the latter also runs the generated templates."""
    path = Path(name, "cpu" if name == "plain" else KERNEL_DEVICE)
    with contextlib.ExitStack() as stack:
        stack.enter_context(launches.poisoning_allocations())
        if HAS_TRITON:
            stack.enter_context(launches.watching_launches(lambda launch: path.launched.append(launch.name)))
        if name == "plain":
            stack.enter_context(launches.forcing_plain())
        elif INTERPRETED:
            from torch._inductor import config
            from torch._inductor.graph import GraphLowering

            stack.enter_context(config.patch(cpu_backend="triton"))
            # Inductor would pass a 0-d CPU tensor as a number to a kernel that expects a pointer.
            stack.enter_context(mock.patch.object(GraphLowering, "is_unspec_arg", lambda self, name: False))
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
