import atexit
import gc
import os

import pytest
import torch

from .support import HAS_GPU, selection
from .support.paths import Path, path_fixture

# Compile workers would not inherit the interpreter's repairs, and test processes already fill the cores.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Vectorised C++ takes several times as long to compile, and none of it is ours.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# Without a GPU every problem is small, and further threads only spin.
if "PYTEST_XDIST_WORKER" in os.environ or not HAS_GPU:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="keep one case of most tests")
    parser.addoption("--short", action="store_true", help="keep a few tests of each way to use the package")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "every_version: `--sample` keeps every case")
    config.addinivalue_line("markers", "one_version: `--sample` keeps no case")
    # The interpreter computes masked-out lanes with numpy, which warns about them.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
    config.addinivalue_line("filterwarnings", "ignore:Could not find an active CPU backend")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample") or config.getoption("--short"):
        left_out = set(selection.beyond_short(items) if config.getoption("--short") else selection.repeats(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    # The cases of a compiled test share graphs, which each worker would compile again. A GPU's machine has the cores.
    for item in items:
        if not HAS_GPU and selection.path_name(item) == "compiled" and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.originalname))


def pytest_sessionfinish():
    """pytest ends with five full collections, each of which takes seconds on the compilers' heap."""
    gc.freeze()
    atexit.register(gc.unfreeze)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that passes without running the path that it names fails."""
    result = yield
    for value in getattr(item, "funcargs", {}).values():
        if isinstance(value, Path):
            value.check()
    return result


@pytest.fixture(autouse=True)
def _fresh_state(request):
    torch.manual_seed(0)
    # Tests that compile through `way(function)` share its graphs, and each records those that it runs.
    shares = [name for name in ("way", "fast") if name in request.fixturenames]
    if not any(isinstance(request.getfixturevalue(name), Path) for name in shares):
        torch.compiler.reset()


@pytest.fixture(autouse=True)
def _release_memory():
    """The workers share one GPU, and PyTorch's allocator would keep what each one's largest test took."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


# `support/paths.py` describes the paths. A test on one of the first three may call `torch.compile` itself.
plain = path_fixture("plain")
kernels = path_fixture("triton")
path = path_fixture("plain", "triton")
eager = path_fixture("plain", "triton", eager=True)
way = path_fixture("plain", "triton", "compiled", eager=True)
fast = path_fixture("triton", "compiled", eager=True)
