"""What a fresh process sees: a light import, training without Triton, and `python -m moe_ops`."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import moe_ops
from moe_ops.__main__ import main

from ..support import HAS_GPU, HAS_TRITON
from ..support.launches import pretending_card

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


def printed_by(script, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | settings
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
from moe_ops._ops.common.library import INNER_OPS
before = set(INNER_OPS)
moe_ops.parallel
for each in pkgutil.walk_packages(moe_ops._ops.__path__, "moe_ops._ops."):
    importlib.import_module(each.name)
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


def test_the_report_says_why_slower_kernels_run(kernels, capsys):
    unknown = pretending_card(kernels.device, capability=90, no_gluon="this Triton is unknown")
    with unknown, mock.patch("moe_ops.__main__._samples", dict):
        assert main([]) == 0
    assert "off, so slower ones run, because this Triton is unknown" in capsys.readouterr().out
    kernels.allow_no_kernel()


def test_the_self_check_reports_a_failure(plain, capsys):
    with mock.patch.object(moe_ops, "sort_chunks", lambda rows, *rest: rows * torch.nan):
        assert main(["--device", "cpu"]) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line] == ["sort_chunks"]


INTERPRET = """
import os, sys, torch, moe_ops
torch.manual_seed(0)
x, ids, probs, labels = torch.randn(20, 32), torch.randint(2, (20, 2)), torch.rand(20, 2), torch.randint(32, (20,))
dense = torch.randn(2, 64, 32) / 6, torch.randn(2, 32, 32) / 6

def step(dtype, format):
    weights = [moe_ops.quantize_weight(w, format) if format else w.clone().requires_grad_() for w in dense]
    tokens = x.to(dtype).requires_grad_()
    y = moe_ops.experts(tokens, ids, probs, *weights)
    loss = moe_ops.linear_cross_entropy(y, dense[1][0], labels, reduction="sum")
    with torch.no_grad():
        few = moe_ops.experts(tokens[:2], ids[:2], probs[:2], *weights)
    return y, few, *torch.autograd.grad(loss, [tokens, *(w for w in weights if isinstance(w, torch.Tensor))])

# The other tests cover every format on the same repairs.
cases = [(torch.float32, "nvfp4"), (torch.bfloat16, None), (torch.float16, "int8")]
interpreted = [step(*case) for case in cases]
print("triton.runtime.interpreter" in sys.modules, "tests" in sys.modules)
del os.environ["TRITON_INTERPRET"]
for (dtype, format), found in zip(cases, interpreted):
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(found, step(torch.float64, format))]
    bound = 2e-5 if dtype == torch.float32 else 0.02
    if not all(error < bound for error in errors):
        print(dtype, format, errors)
"""


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_the_interpreter_is_right_in_a_process_of_its_own():
    assert printed_by(INTERPRET, TRITON_INTERPRET="1") == ["True False"]
