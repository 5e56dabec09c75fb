"""What a call costs the host, counted: plans, dispatches and launches."""

import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moe_ops
from moe_ops._runtime.sizes import Size

from ..support import reference
from ..support.compare import assert_matches, trained
from ..support.graphs import layer_inputs

pytest.importorskip("triton")
from moe_ops._runtime import eager


def step(*arguments):
    y = moe_ops.experts(*arguments)
    return torch.autograd.grad(y, trained(arguments), y)


def counting_plans():
    eager.plans_for.cache_clear()
    return mock.patch.object(eager, "Planner", wraps=eager.Planner)


@pytest.mark.parametrize(("fp8", "tolerance"), [(None, 1e-2), ("row", 0.1)])
def test_a_new_token_count_makes_no_plan(kernels, fp8, tolerance):
    with counting_plans() as planner:
        made = []
        for tokens in (25, 31, 29):
            arguments = layer_inputs(kernels.device, tokens=tokens)
            assert_matches(moe_ops.experts, reference.experts, arguments, dict(fp8=fp8), tolerance=tolerance)
            made.append(planner.call_count)
    assert made[0] > 0 and made == made[:1] * 3


def test_a_plan_serves_no_count_for_which_it_would_differ(kernels):
    """Empty, single and padded sizes each change what a program does."""
    with counting_plans():
        for tokens in (40, 0, 1, 2, 70, 40, 1):
            # In bf16, one token's probability gradient is a lone sum that may cancel.
            arguments = layer_inputs(kernels.device, torch.float32, tokens=tokens)
            assert_matches(moe_ops.experts, reference.experts, arguments, tolerance=1e-4)


def test_a_size_keeps_its_formula_and_its_conditions():
    draw = random.Random(0)
    for value in (0, 1, 2, 3, 4, 5, 96, 97, 2**20, *(draw.randrange(10**6) for _ in range(20))):
        conditions = {}
        size = Size(value, "n", conditions)
        derived, top = (3 + size * 5 - 1) // 4 % 1000, size.size_class()
        outcome = derived > 500
        assert eval(repr(derived), {"n": value}) == derived.value == (2 + value * 5) // 4 % 1000
        assert value <= top <= 1.5 * value
        for other in range(max(value - 300, 0), value + 300):
            twin = Size(other, "n", {})
            alike = twin.size_class() == top and ((2 + other * 5) // 4 % 1000 > 500) == outcome
            assert eval(" and ".join(conditions), {"n": other}) == alike


@pytest.mark.parametrize(("tokens", "trains"), [(20, True), (20, False), (5, False)])
def test_an_ordinary_call_needs_no_dispatch_and_gives_the_ops_bits(kernels, tokens, trains):
    arguments = layer_inputs(kernels.device, tokens=tokens)

    def results(function):
        with torch.set_grad_enabled(trains):
            y = function(*arguments)
        return y, *(torch.autograd.grad(y, trained(arguments), y.detach()) if trains else ())

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        direct = results(moe_ops.experts)
    assert not [event.name for event in profile.events() if event.name.startswith("moe::")]
    assert all(map(torch.equal, direct, results(torch.ops.moe.experts)))


@pytest.mark.parametrize(
    ("place", "change", "words"),
    [
        (0, lambda x: x[:-1], "expert_ids must have shape"),
        (0, lambda x: x.long(), "x must have one of the dtypes"),
        (1, lambda ids: ids.float(), "expert_ids must have one of the dtypes"),
        (2, lambda probs: probs[:-1], "probs must have shape"),
        (3, lambda w: w[:, :-1], "w_up must have shape"),
        (3, lambda w: w.to("meta"), "must be on the device"),
        (4, lambda w: w.int(), "w_down must have one of the dtypes"),
        (4, lambda w: w.detach().to_sparse(), "must be a dense tensor"),
    ],
)
def test_a_plan_lets_no_bad_call_pass(kernels, place, change, words):
    arguments = list(layer_inputs(kernels.device, tokens=20))
    moe_ops.experts(*arguments)
    arguments[place] = change(arguments[place])
    with pytest.raises((TypeError, ValueError), match=words):
        moe_ops.experts(*arguments)


@pytest.mark.parametrize("around", ["checkpoint", "skipped frame", "compiled backward", "write to the result"])
def test_an_eager_step_amid_other_machinery(kernels, around):
    arguments = layer_inputs(kernels.device, tokens=20)
    upstream, layer = torch.randn_like(arguments[0]), moe_ops.experts
    expected = torch.autograd.grad(layer(*arguments), trained(arguments), upstream)
    backward = torch.autograd.backward
    if around == "checkpoint":
        y = checkpoint(layer, *arguments, use_reentrant=False)
    elif around == "skipped frame":
        skipped = torch.compiler.disable(layer, recursive=False)
        y = torch.compile(lambda: skipped(*arguments), backend="eager")()
    elif around == "compiled backward":
        y, backward = layer(*arguments), torch.compile(lambda y, grad: y.backward(grad), backend="eager")
    else:
        y = layer(*arguments).add_(1)
    backward(y, upstream)
    assert all(map(torch.equal, expected, [each.grad for each in trained(arguments)]))


def test_a_watched_step_is_three_dispatches(kernels):
    seen = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    arguments = layer_inputs(kernels.device, tokens=20)
    with Counting():
        step(*arguments)
        with torch.no_grad():
            moe_ops.experts(*(each[:16] for each in arguments))
    assert [name for name in seen if name not in ("detach", "slice", "alias")] == [
        "_route",
        "_experts",
        "_experts_backward",
        "_few_tokens",
    ]
