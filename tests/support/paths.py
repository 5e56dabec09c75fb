"""Runs code on one implementation, with fresh memory poisoned, and records what ran.

plain      PyTorch's own ops, on the CPU
triton     the kernels, on the GPU or else in the interpreter. Under `torch.compile`, the templates too
sm80       the same, as a card without TMA and with little shared memory would launch them
compiled   the same, and `path(function)` compiles the function
"""

import contextlib
import importlib
import re
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

from . import HAS_TRITON, INTERPRETED, KERNEL_DEVICE, launches
from .cases import Maker
from .kernel_names import LOOP_KERNELS, WARP_SPECIALIZED, kernels_for

# The paths that are open. The last is in force, and alone records.
_open = []


@dataclass
class Path:
    name: str
    device: str
    # Kernels launched outside generated code, named without their `_kernel`.
    launched: list = field(default_factory=list)
    # The wrapper code of each call of a graph from Inductor, whenever that graph was compiled.
    graphs: list = field(default_factory=list)
    # Inner ops that have a program, and ran their plain version.
    fell_back: set = field(default_factory=set)
    _hinted: set = field(default_factory=set)
    _allowed: set = field(default_factory=set)
    _needs_a_kernel: bool = True

    def maker(self, dtype=torch.bfloat16):
        return Maker(dtype, self.device)

    def __call__(self, function):
        if self.name != "compiled":
            return function
        return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, dynamic=False)

    def templates(self):
        """Our templates in the graphs that ran."""
        return {name for code in set(self.graphs) for name in templates_in(code)}

    def ran(self, job):
        return bool(kernels_for(job) & {*self.launched, *self.templates()})

    def assert_ran(self, *jobs):
        """These kernels, or jobs of `kernel_names.JOBS`, ran as this path should run them. On "plain" none did."""
        seen = set(self.launched)
        if self.name == "plain":
            assert not seen and not self.templates(), "kernels ran on the plain path"
            return
        if self.name == "compiled":
            outside = seen - LOOP_KERNELS - WARP_SPECIALIZED - self._hinted
            assert not outside, f"{outside} ran outside the compiled code"
            seen |= self.templates()
        missing = [job for job in jobs if not kernels_for(job) & seen]
        assert not missing, f"{missing} did not run, and {sorted(seen)} did"

    def allow_plain(self, *ops):
        """For a test of a fallback: these inner ops may run their plain versions."""
        self._allowed.update(ops)

    def allow_no_kernel(self):
        """For a test of an empty problem, or of one that is refused or only traced."""
        self._needs_a_kernel = False

    def check(self):
        """What holds for every test on this path, whether or not it asks."""
        if self.name == "plain":
            return self.assert_ran()
        fell_back = sorted(self.fell_back - self._allowed)
        assert not fell_back, f"{fell_back} ran in plain PyTorch on the {self.name} path; see Path.allow_plain"
        assert self.name != "compiled" or self.graphs, "no compiled graph ran on the compiled path"
        ran = self.launched or self.templates()
        assert ran or not self._needs_a_kernel, f"no kernel ran on the {self.name} path; see Path.allow_no_kernel"


@contextlib.contextmanager
def _recording(path):
    from torch._inductor.output_code import CompiledFxGraph
    from torch.export.pt2_archive._package import AOTICompiledModel

    # It binds a function that is patched below, and would keep the patch if it were first imported under it.
    importlib.import_module("moe_ops._lowerings.ops")
    call, call_package = CompiledFxGraph.__call__, AOTICompiledModel.__call__

    def note_graph(graph, *arguments, **keywords):
        _open[-1].graphs.append(graph.source_code)
        return call(graph, *arguments, **keywords)

    def note_package(package, *arguments, **keywords):
        _open[-1].allow_no_kernel()  # it launches from C++, unseen
        return call_package(package, *arguments, **keywords)

    def note_launch(launch):
        _open[-1].launched.append(launch.name)
        _open[-1]._hinted.update([launch.name] * launch.hinted)

    def note_plain(op, device):
        if device.type == _open[-1].device:
            _open[-1].fell_back.add(op)

    with contextlib.ExitStack() as stack:
        if not _open:
            stack.enter_context(mock.patch.object(CompiledFxGraph, "__call__", note_graph))
            stack.enter_context(mock.patch.object(AOTICompiledModel, "__call__", note_package))
            stack.enter_context(launches.watching_plain_versions(note_plain))
            if HAS_TRITON:
                stack.enter_context(launches.watching_launches(note_launch))
        _open.append(path)
        stack.callback(_open.pop)
        yield


@contextlib.contextmanager
def _poisoning_every_allocation():
    """In deterministic mode `torch.empty` and its kin fill their result with NaN or the largest integer."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


@contextlib.contextmanager
def _interpreting_templates():
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering

    # Inductor would pass a 0-d CPU tensor as a number to a kernel that expects a pointer.
    with config.patch(cpu_backend="triton"), mock.patch.object(GraphLowering, "is_unspec_arg", lambda *_: False):
        yield


@contextlib.contextmanager
def running_on(name, *, eager=False, check=True):
    """Yields the `Path` of that name, and calls its `check` if the block ends well.

    `eager` poisons what the plain versions allocate too. It is not for code that compiles, whose graphs it changes.
    """
    if name != "plain" and not HAS_TRITON:
        pytest.skip("needs Triton")
    path = Path(name, "cpu" if name == "plain" else KERNEL_DEVICE)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(_recording(path))
        enter(launches.poisoning_allocations())
        if eager and path.device == "cpu":
            enter(_poisoning_every_allocation())
        if name == "plain":
            enter(launches.forcing_plain())
        elif INTERPRETED:
            enter(_interpreting_templates())
        if name == "sm80":
            enter(launches.pretending_card(path.device, capability=80, shared_memory=101376, tma=False))
        if name == "compiled":
            enter(torch._dynamo.config.patch(recompile_limit=256))
        yield path
    if check:
        path.check()


def path_fixture(*names, eager=False):
    """A fixture that runs its test on each of these paths. `conftest.py` calls `check` once the test has passed."""

    @pytest.fixture(params=names if len(names) > 1 else None)
    def fixture(request):
        name = getattr(request, "param", names[0])
        with running_on(name, eager=eager and name != "compiled", check=False) as path:
            yield path

    return fixture


def templates_in(code):
    """Our templates in Inductor's wrapper code, in the order in which it launches them."""
    ours = dict(re.findall(r"^def (triton_\w+)\(.*\n(?:(?: .*)?\n)*? +# moe_ops kernel: (\w+)", code, re.MULTILINE))
    return [ours[name] for name in re.findall(r"(triton_\w+)\.run\(", code) if name in ours]


def op_calls_in(code):
    """Our ops that Inductor's wrapper code calls rather than lowers."""
    return re.findall(r"^\s*(?:\w+ = )?torch\.ops\.moe\.(\w+)\.(?:default|directly)\(", code, re.MULTILINE)


@contextlib.contextmanager
def generated_code():
    """Collects the wrapper code of every graph that Inductor compiles or loads from its cache."""
    from torch._inductor.graph import GraphLowering

    codes = []
    with mock.patch.object(GraphLowering, "save_output_code", codes.append):
        yield codes
