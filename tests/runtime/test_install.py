"""What a fresh process sees: a light import, training without Triton, and `python -m moe_ops`."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

import moe_ops
from moe_ops.__main__ import main

from ..support import HAS_GPU

TRAIN = """
x, ids, probs, labels = torch.randn(32, 8), torch.randint(4, (32, 2)), torch.rand(32, 2), torch.randint(5, (32,))
weights = [(0.3 * torch.randn(shape)).requires_grad_() for shape in ((4, 12, 8), (4, 8, 6), (5, 8))]

def loss_of(w_up, w_down, head):
    return moe_ops.linear_cross_entropy(x + moe_ops.experts(x, ids, probs, w_up, w_down), head, labels)

def train(function):
    losses = []
    for _ in range(20):
        losses.append(function(*weights))
        for weight, gradient in zip(weights, torch.autograd.grad(losses[-1], weights)):
            weight.detach().sub_(0.3 * gradient)
    return bool(losses[-1] < losses[0])
"""


def printed_by(script):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_importing_loads_no_compiler_and_leaves_cuda_alone():
    script = f"""
import sys, torch
before = set(sys.modules)
import moe_ops
heavy = ("torch._inductor", "torch._dynamo", "lowerings", "triton", "transformers", "sympy")
print([name for name in heavy if name in set(sys.modules) - before], torch.cuda.is_initialized())
{TRAIN}
print(train(loss_of), "torch._inductor" in sys.modules)
"""
    assert printed_by(script) == ["[] False", "True False"]


def test_importing_defines_every_inner_op():
    """Or else an exported program that holds one could not load."""
    script = """
import importlib, pkgutil, moe_ops
from moe_ops._ops.library import INNER_OPS
before = set(INNER_OPS)
moe_ops.parallel
for each in pkgutil.iter_modules(moe_ops._ops.__path__):
    importlib.import_module(f"moe_ops._ops.{each.name}")
print(set(INNER_OPS) - before)
"""
    assert printed_by(script) == ["set()"]


def test_it_trains_without_triton():
    """`None` in `sys.modules` makes both `import` and `find_spec` report a missing package."""
    script = f"""
import sys, warnings
sys.modules["triton"] = None
warnings.filterwarnings("error", "moe_ops")
import torch, moe_ops
{TRAIN}
traced = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
print(moe_ops._runtime.devices.has_triton(), train(loss_of), train(traced))
# A graph of our ops alone goes through Inductor without waiting for a C++ compiler.
product = x, torch.randn(2, 8, 3), torch.tensor([9, 30])
print(torch.equal(torch.compile(moe_ops.grouped_mm, fullgraph=True)(*product), moe_ops.grouped_mm(*product)))
"""
    assert printed_by(script) == ["False True True", "True"]


def test_the_report_names_each_path(plain, capsys):
    assert main(["--device", "cpu"]) == 0
    header, table = capsys.readouterr().out.split("\n\n")
    assert f"moe_ops {moe_ops.__version__}, torch {torch.__version__}" in header
    assert "path: plain PyTorch, because the kernels need a CUDA device" in header
    assert all(" plain   ok " in line for line in table.splitlines())
    plain.assert_ran()


def test_the_self_check_runs_the_kernels(kernels, capsys):
    assert main([]) == 0
    assert f"path: Triton, because {'the card is' if HAS_GPU else 'TRITON_INTERPRET=1'}" in capsys.readouterr().out
    kernels.assert_ran("route", "permute", "chunk_maps", "grouped_mm", "up_projection", "logit_stats")
    kernels.allow_plain(*kernels.fell_back)  # it compares each op with its plain version


def test_the_self_check_reports_a_failure(plain, capsys):
    with mock.patch.object(moe_ops, "sort_chunks", lambda rows, *rest: rows * torch.nan):
        assert main(["--device", "cpu"]) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line] == ["sort_chunks"]
