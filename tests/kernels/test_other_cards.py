"""Every kernel that the ops would launch compiles for each supported card, and fits its shared memory."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from moe_ops._runtime.devices import GLUON_RELEASES

from ..support import HAS_GPU
from ..support.kernel_names import WARP_SPECIALIZED

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="stands in for a GPU")
ROOT = Path(__file__).parents[2]
SOURCE = "".join(path.read_text() for path in (ROOT / "moe_ops/_kernels").rglob("*.py"))
KERNELS = set(re.findall(r"^def _?(\w+)_kernel\(", SOURCE, re.MULTILINE))


@pytest.mark.parametrize("capabilities", ["90", "80 86 89", "100 120"])
def test_every_kernel_compiles_and_fits(capabilities):
    command = [sys.executable, "-m", "tests.kernels.shared_memory", "--quick", *capabilities.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    for capability in map(int, capabilities.split()):
        own = [line for line in result.stdout.splitlines() if line.startswith(f"sm_{capability} ")]
        check_card(capability, [line.split(": ")[1:] for line in own])


@pytest.mark.every_version
@pytest.mark.skipif(not triton.__version__.startswith(GLUON_RELEASES), reason="needs a release whose Gluon is used")
def test_every_form_of_the_gluon_kernels_passes_the_front_end():
    command = [sys.executable, "-m", "tests.kernels.shared_memory", "--front-end"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"hopper_wgrad FP8", "hopper_up_projection FP8 RANK"} <= set(result.stdout.splitlines())


def check_card(capability, lines):
    missing = set() if capability == 90 else {"down_backward"}
    if capability != 90 or not triton.__version__.startswith(GLUON_RELEASES):
        missing |= WARP_SPECIALIZED
    assert {kernel for _, kernel, _ in lines} == KERNELS - missing
    products = {title: features for title, kernel, features in lines if kernel == "grouped_mm"}
    # Only Hopper has short sums. Elsewhere that case repeats the row recipe's kernel, and is not listed again.
    fp8 = products["short sums" if capability == 90 else "row recipe"]
    assert ("cp.async.bulk.tensor" in fp8) == (capability >= 90)
    assert ("wgmma" in fp8) == (capability == 90)
    reassembled = {kernel for _, kernel, features in lines if "reassembled" in features}
    expected = {"grouped_mm", *WARP_SPECIALIZED} - {"hopper_down_backward", *missing}
    assert reassembled == (expected if capability == 90 else set())
    if "hopper_product" not in missing:
        assert ["quantised product with a decoder", "hopper_product"] in [line[:2] for line in lines]
    if capability in (89, 120):  # adding in fp32 must not cost them their fp8 product
        assert "e4m3.e4m3" in products["row recipe"]
