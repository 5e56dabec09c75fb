"""The ways to run a function: plain, on the kernels, on the kernels as an older card would, and compiled."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from . import HAS_TRITON, launches
from .cases import Maker
from .paths import Path, generated_code, running_on, templates_in

# The loss's chunk loops launch these themselves, in compiled code too.
_LOOP_KERNELS = {"logit_stats", "finish_exps", "logit_grad", "scale_rows"}
# Compiled code outlives a test here, so its record does too.
_templates = set()


@dataclass
class Way:
    name: str
    path: Path
    codes: list

    @property
    def device(self):
        return self.path.device

    def maker(self, dtype=torch.bfloat16):
        return Maker(dtype, self.device)

    def __call__(self, function):
        if self.name != "compiled":
            return function
        return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), fullgraph=True, dynamic=False)

    def templates(self):
        return {name for code in self.codes for name in templates_in(code)}

    def assert_ran(self, *kernels):
        if self.name != "compiled":
            return self.path.assert_ran(*kernels)
        assert set(self.path.launched) <= _LOOP_KERNELS
        assert set(kernels) <= _templates | self.templates() | set(self.path.launched)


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
def running(name):
    """`name` is "plain", "triton", "sm80" or "compiled"."""
    if name != "plain" and not HAS_TRITON:
        pytest.skip("needs Triton")
    with contextlib.ExitStack() as stack:
        way = Way(name, stack.enter_context(running_on("plain" if name == "plain" else "triton")), [])
        if name == "compiled":
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
            way.codes = stack.enter_context(generated_code())
            stack.callback(lambda: _templates.update(way.templates()))
        elif way.device == "cpu":
            stack.enter_context(_poisoning_every_allocation())
        if name == "sm80":
            stack.enter_context(launches.pretending_card(way.device, capability=80, shared_memory=101376, tma=False))
        yield way
