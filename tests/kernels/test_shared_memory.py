import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_the_tightest_kernels_fit_every_card():
    command = [sys.executable, "-m", "tests.kernels.shared_memory", "--quick"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    for capability in (80, 86, 89, 90, 100, 120):
        lines = [line for line in result.stdout.splitlines() if line.startswith(f"sm_{capability} fits")]
        assert len(lines) == 3, capability
        assert all(("cp.async.bulk.tensor" in line) == (capability >= 90) for line in lines), lines
        assert all(("wgmma" in line) == (capability == 90) for line in lines), lines
