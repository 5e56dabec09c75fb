"""moe_ops keeps to itself: it takes no name from the user, changes no other graph, and survives changes in PyTorch."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ..support import reference
from ..support.compare import assert_matches
from ..support.graphs import Rewritten, handwritten, layer_inputs

ROOT = Path(__file__).parents[2]

USERS_PROGRAM = """
import sys, warnings, torch, torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, lowering
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

warnings.filterwarnings("error", "moe_ops")
a, target = torch.randn(4, 4), torch.arange(4)

def cache_hits_of_a_stock_graph():
    torch.compiler.reset()
    counters.clear()
    torch.compile(lambda a: a @ a)(a)
    return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

def registered():
    passes = [pre_grad.efficient_conv_bn_eval_pass, joint_graph.patterns, *post_grad.pass_patterns]
    patterns = {(op, id(entry)) for each in passes for (_, op), entries in each.patterns.items() for entry in entries}
    return patterns | {(op, id(function)) for op, function in lowering.lowerings.items()}

cache_hits_of_a_stock_graph()
before = registered()
assert "moe_ops" not in sys.modules
real, compile_fx.compile_fx = compile_fx.compile_fx, lambda graph, *args, **kwargs: print(graph.code) or graph
torch.compile(lambda a: F.cross_entropy(a @ a, target), backend="moe")(a)
compile_fx.compile_fx = real

print("others' ops:", sorted({str(op) for op, _ in before ^ registered() if not str(op).startswith("moe")}))
print("cache hits:", cache_hits_of_a_stock_graph())
import lowerings
print("the user's module:", lowerings.MINE)
"""


def printed_by(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def users_output(tmp_path_factory):
    """A program that never imports moe_ops, in a folder that has a `lowerings.py`."""
    folder = tmp_path_factory.mktemp("user")
    (folder / "lowerings.py").write_text("MINE = True\n")
    # This checkout's entry point, whatever is installed.
    (metadata := folder / "torch_moe_ops-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: torch-moe-ops\nVersion: 0\n")
    entry = re.search(r'^moe = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nmoe = {entry}\n")
    return printed_by("-c", USERS_PROGRAM, cwd=folder)


@pytest.mark.xdist_group("user")
def test_the_backend_needs_no_import_and_leaves_the_name_lowerings_to_the_user(users_output):
    assert "torch.ops.moe.linear_cross_entropy" in users_output
    assert "the user's module: True" in users_output


@pytest.mark.xdist_group("user")
def test_other_graphs_keep_their_lowerings_patterns_and_cache_keys(users_output):
    assert "others' ops: []" in users_output
    assert "cache hits: (1, 1)" in users_output


def test_a_checkout_has_one_copy_of_each_module():
    import moe_ops._lowerings.passes.nodes

    import lowerings.passes.nodes

    assert lowerings.passes.nodes is moe_ops._lowerings.passes.nodes is sys.modules["lowerings.passes.nodes"]


def test_each_private_name_may_move():
    """A use that shows no warning is one that no program in `moved_names` reaches yet."""
    unchanged, *lines = printed_by("-m", "tests.support.moved_names", cwd=ROOT).splitlines()
    assert unchanged == "nothing changed: 0"
    assert "lowerings/backend.py: _TorchCompileInductorWrapper called: 1" in lines
    assert [line for line in lines if not line.endswith(": 1")] == []


def test_a_pass_whose_op_refuses_its_arguments_leaves_the_graph_as_it_was(plain):
    layer = Rewritten(handwritten, may_fail=True)
    with mock.patch("lowerings.passes.rewrite.Rewrite.finish", side_effect=ValueError("moe_ops.experts: no")):
        assert_matches(layer, reference.experts, layer_inputs("cpu", torch.float32), tolerance=2e-5)
    assert layer.after == layer.before
    assert "does not take its arguments" in layer.declined[0]


def test_an_error_in_our_own_pass_comes_through(plain):
    failing = mock.patch("lowerings.passes.rewrite.Rewrite.finish", side_effect=TypeError("our own mistake"))
    with failing, pytest.raises(Exception, match="our own mistake"):
        Rewritten(handwritten)(*layer_inputs("cpu", torch.float32))
