"""The scenarios of `ranks.py`, which share one pair of processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

if not dist.is_available():
    pytest.skip("needs torch.distributed", allow_module_level=True)

from .ranks import RANKS, SCENARIOS, TIMEOUT


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-m", "tests.nn.ranks", directory]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=TIMEOUT + 120)
    return directory


@pytest.mark.xdist_group("module_ranks")
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_on_every_rank(outcomes, name):
    for rank in range(RANKS):
        failure = (outcomes / f"{name}-{rank}").read_text()
        assert not failure, failure
