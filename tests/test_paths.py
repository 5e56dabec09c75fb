"""The fixtures' own checks, on which every other test's claim about its path rests."""

import pytest
import torch

import moe_ops

from .support import INTERPRETED, launches
from .support.paths import running_on


def route(path):
    return moe_ops.route(torch.tensor([[0, 1], [2, 0]], device=path.device), 3)


@pytest.mark.parametrize(("name", "words"), [("triton", "no kernel ran"), ("compiled", "no compiled graph ran")])
def test_a_path_on_which_nothing_ran_fails(name, words):
    with pytest.raises(AssertionError, match=words), running_on(name):
        pass


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter can be turned off")
def test_one_fallback_among_kernels_fails():
    with pytest.raises(AssertionError, match=r"_route.* ran in plain PyTorch"), running_on("triton") as path:
        route(path)
        with launches.forcing_plain():
            route(path)


def test_eager_launches_do_not_pass_for_compiled_code():
    with running_on("compiled", check=False) as path:
        route(path)
    with pytest.raises(AssertionError, match="outside the compiled code"):
        path.assert_ran("route")


def test_a_template_counts_where_it_runs_and_not_where_it_was_compiled():
    with running_on("compiled") as first:
        ids = torch.tensor([[0, 1], [2, 0]], device=first.device)
        first(moe_ops.route)(ids, 3)
    first.assert_ran("route")
    with running_on("compiled") as second:
        assert not second.ran("route")
        with torch.compiler.set_stance("fail_on_recompile"):
            second(moe_ops.route)(ids, 3)
    second.assert_ran("route")
