"""`moe_ops.parallel` on 1, 2 and 4 gloo processes. The scenarios are in `tests/parallel/scenarios`."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
import torch.distributed as dist

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

import moe_ops

from ..support import HAS_GPU, HAS_TRITON
from . import on_kernels
from .scenarios import SCENARIOS
from .scenarios.launch import GROUP_TIMEOUT, GROUPS, cpu_environment
from .scenarios.modules import EXAMPLE

TIMEOUT = len(GROUPS) * GROUP_TIMEOUT + 120
# Other scenarios take the same ops through a newer compiler.
COMPILED_AGAIN = {
    "experts_compile_whole",
    "fixed_rows_compile_without_reading_a_tensor",
    "loss_under_inductor",
    "sharded_layer_compiles_whole",
}
assert SCENARIOS.keys() >= COMPILED_AGAIN
CASES = [
    pytest.param(ranks, name, marks=[pytest.mark.every_version] if ranks == 2 and name not in COMPILED_AGAIN else [])
    for name in SCENARIOS
    for ranks in SCENARIOS[name].ranks
]


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    cases = [item.callspec.params for item in request.session.items if "failures" in item.fixturenames]
    chosen = [f"{case['ranks']}:{case['name']}" for case in cases]
    directory = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.parallel.scenarios.launch", directory, *chosen]
    subprocess.run(command, env=cpu_environment(), check=True, timeout=TIMEOUT)
    return json.loads((directory / "failures.json").read_text())


@pytest.mark.xdist_group("ranks")
@pytest.mark.timeout(TIMEOUT + 60)
@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_on_every_rank(failures, ranks, name):
    assert not failures[str(ranks)][name], failures[str(ranks)][name]


@pytest.mark.timeout(on_kernels.SECONDS + 120)
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("ranks", [2, 4] if HAS_GPU else [2])
def test_the_exchanges_on_the_kernels(tmp_path, ranks):
    command = [sys.executable, "-m", on_kernels.__name__, str(ranks), tmp_path]
    environment = {**os.environ, "PYTHONPATH": cpu_environment()["PYTHONPATH"]}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=on_kernels.SECONDS + 60)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not HAS_GPU or "a batch exceeds the symmetric buffers" in done.stdout + done.stderr


@pytest.mark.skipif(importlib.util.find_spec("torchtitan") is None, reason="needs torchtitan")
def test_torchtitan_trains_as_on_its_own_experts(tmp_path):
    command = [sys.executable, "-m", "tests.parallel.titan", tmp_path]
    subprocess.run(command, env=cpu_environment(), check=True, timeout=GROUP_TIMEOUT + 120)


@pytest.mark.one_version  # a scenario runs the example too
def test_example_learns_under_torchrun(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    options = "--steps 20 --layers 1 --hidden 32 --length 8"
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", EXAMPLE, *options.split()]
    with subprocess.Popen(
        [*command, "--checkpoint", tmp_path], env=cpu_environment(), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output = process.communicate(timeout=GROUP_TIMEOUT)[0]
        finally:
            process.terminate()  # unlike a kill, this lets torchrun stop its workers
    assert process.returncode == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] - 0.2
    assert (tmp_path / ".metadata").exists()


def test_the_package_loads_it_on_first_use(monkeypatch):
    parallel = moe_ops.parallel
    monkeypatch.delattr(moe_ops, "parallel")
    assert moe_ops.parallel is parallel
    assert not hasattr(moe_ops, "serial")


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match=r"moe_ops\.parallel\.experts: there is no process group"):
        moe_ops.parallel.experts(*[None] * 5, num_experts=2)
