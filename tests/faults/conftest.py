import pytest
import torch

from .ways import running


@pytest.fixture(autouse=True)
def _fresh_state():
    """Unlike the fixture that it overrides, this keeps compiled code for the next test."""
    torch.manual_seed(0)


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
