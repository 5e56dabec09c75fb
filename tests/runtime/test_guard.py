"""The guard takes only a private name that has moved for a reason to go without a part."""

import importlib
import warnings

import pytest
import torch

import moe_ops
from moe_ops._runtime import guard

MOVED = {
    "a module": lambda: importlib.import_module("torch._inductor.has_moved"),
    "a name in a module": lambda: torch._C.has_moved,
    "a private method": lambda: torch.ones(1)._has_moved,
    "a signature": lambda: torch._check_value(True, None, "one too many"),
}
OURS = {
    "a module of ours": lambda: importlib.import_module("moe_ops.has_moved"),
    "a name of ours": lambda: moe_ops.has_moved,
    "a public method": lambda: torch.ones(1).has_moved,
    "a missing value": lambda: None.shape,
    "a signature of ours": lambda: moe_ops.experts(),
    "a tuple of ours": lambda: moe_ops.LoRA(),
    "a wrong operand": lambda: None + 1,
    "a refusal": lambda: moe_ops.top_k(torch.ones(1, 2, dtype=torch.int32), 1),
}


@pytest.fixture(autouse=True)
def _unwarned(monkeypatch):
    monkeypatch.setattr(guard, "_warned", set())


@pytest.mark.parametrize("what", MOVED)
def test_each_part_that_has_moved_warns_once(what):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "moe_ops cannot attach")
        assert [guard.guarded(part, lambda: 7)(MOVED[what])() for part in ("one", "one", "two")] == [7, 7, 7]
    assert [str(each.message).split()[3] for each in caught if "moe_ops" in str(each.message)] == ["one", "two"]


@pytest.mark.parametrize("what", OURS)
def test_our_own_errors_come_through(what):
    with pytest.raises((ImportError, AttributeError, TypeError)):
        guard.guarded("one", lambda: 7)(OURS[what])()


def test_tritons_launcher_may_move():
    """Without a binary a launch goes through Triton's own dispatch, as every one in the interpreter does."""
    triton = pytest.importorskip("triton")
    from moe_ops._runtime import launch

    with pytest.warns(UserWarning, match="cannot attach its direct launches"):
        assert launch._loaded_binary(launch.Launch(triton.runtime.KernelInterface(), {}, None)) is None
