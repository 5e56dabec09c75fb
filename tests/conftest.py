import os

import pytest
import torch

from .support import HAS_GPU, HAS_TRITON
from .support.paths import running_on
from .support.ways import running

# Compile workers would not inherit the interpreter's repairs, and test processes already fill the cores.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Vectorised C++ takes several times as long to compile, and none of it is ours.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    # The interpreter computes masked-out lanes with numpy, which warns about them.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
    config.addinivalue_line("filterwarnings", "ignore:Could not find an active CPU backend")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _fresh_state(request):
    torch.manual_seed(0)
    if not {"way", "fast"} & set(request.fixturenames):
        torch.compiler.reset()


def _on(name):
    if name == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    with running_on(name) as path:
        yield path


@pytest.fixture(params=["plain", "triton"])
def path(request):
    """Each implementation in turn."""
    yield from _on(request.param)


@pytest.fixture
def kernels():
    """The Triton kernels: on the GPU, or else in the interpreter."""
    yield from _on("triton")


@pytest.fixture
def plain():
    yield from _on("plain")


@pytest.fixture(params=["plain", "triton", "compiled"])
def way(request):
    with running(request.param) as chosen:
        yield chosen


@pytest.fixture(params=["plain", "triton"])
def eager(request):
    with running(request.param) as chosen:
        yield chosen


@pytest.fixture(params=["triton", "compiled"])
def fast(request):
    with running(request.param) as chosen:
        yield chosen
