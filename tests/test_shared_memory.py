import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
def test_the_tightest_kernels_fit(capability):
    command = [sys.executable, "-m", "tests.shared_memory", "--quick", str(capability)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) == 3
    assert all(("cp.async.bulk.tensor" in line) == (capability >= 90) for line in lines)
    assert all(("wgmma" in line) == (capability == 90) for line in lines)
