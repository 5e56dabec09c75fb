"""What a call costs the host, counted: plans, dispatches and launches."""

import functools
import random
import re
import unittest
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moe_ops
from moe_ops._ops.common.adapters import FlatLoRA, Folding
from moe_ops._runtime.runner import map_parts
from moe_ops._runtime.sizes import Size

from ..support import reference
from ..support.compare import assert_matches, trained
from ..support.graphs import layer_inputs, swiglu

pytest.importorskip("triton")
from moe_ops._runtime import eager, plan
from moe_ops._runtime.launch import Pointer


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def step(*arguments):
    y = moe_ops.experts(*arguments)
    return torch.autograd.grad(y, trained(arguments), y)


def counting_plans():
    eager.plans_for.cache_clear()
    return mock.patch.object(plan, "Planner", wraps=plan.Planner)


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


def test_backwards_kernels_compile_beside_forwards(kernels):
    def binary(launch):
        def read(name, part):
            return (part.dtype, part.data_ptr()) if isinstance(part, Pointer) else part

        return launch.kernel, launch.config.options(), map_parts(read, "", tuple(launch.examples.values()))

    with counting_plans(), mock.patch.object(plan, "bind", wraps=plan.bind) as bind:
        step(*layer_inputs(kernels.device))
    first, second = ([binary(launch) for launch in call.args[0]] for call in bind.call_args_list)
    assert second and first[-len(second) :] == second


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


def pytorch_calls(profile):
    """Ours, and PyTorch's views. The interpreter makes the other calls."""
    return [each.name for each in profile.events() if each.name.startswith(("moe::", "aten::permute", "aten::transp"))]


@pytest.mark.parametrize(
    ("tokens", "trains", "extras", "launches"),
    [
        (20, True, "", 12),
        (20, False, "", 6),
        (5, False, "", 2),
        (20, True, "adapted", 16),
        (20, True, "quantized", 11),
        (20, False, "quantized", 6),
        (5, False, "quantized adapted", 2),
    ],
)
def test_an_ordinary_call_needs_no_dispatch_and_gives_the_ops_bits(kernels, tokens, trains, extras, launches):
    make, arguments, options = kernels.maker(), list(layer_inputs(kernels.device, tokens=tokens)), {}
    if "adapted" in extras:
        for name, w in zip(("up_lora", "down_lora"), arguments[3:], strict=True):
            options[name] = moe_ops.LoRA(make.data(4, 3, w.shape[2]), make.data(4, w.shape[1], 3), 0.5)
    if extras:
        frozen = [w.detach() for w in arguments[3:]]
        arguments[3:] = [moe_ops.quantize_weight(w, "int8") for w in frozen] if "quantized" in extras else frozen

    def results():
        with torch.set_grad_enabled(trains):
            y = moe_ops.experts(*arguments, **options)
        return y, *(torch.autograd.grad(y, trained((arguments, options)), y.detach()) if trains else ())

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        direct = results()
    assert not pytorch_calls(profile)
    assert len(kernels.launched) == launches, kernels.launched
    with Counting() as seen:
        assert all(map(torch.equal, direct, results()))
    assert any(name.endswith(("_experts", "_few_tokens")) for name in seen.ops)


@pytest.mark.parametrize("flipped", [False, True])
def test_flat_factors_need_no_view_and_give_the_stacks_bits(kernels, flipped):
    make, (x, ids, probs, w_up, w_down) = kernels.maker(torch.float32), layer_inputs(kernels.device)
    a, b = (make.data(16, 12), make.data(12, 48)) if flipped else (make.data(12, 16), make.data(48, 12))
    flat = FlatLoRA(a, b, 0.5, Folding(3, flipped))
    layer = functools.partial(moe_ops.experts, x.detach(), ids, probs.detach(), w_up.detach(), w_down.detach())
    layer(up_lora=flat)  # the checks of a new plan take views
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = layer(up_lora=flat)
        direct = torch.autograd.grad(y, (a, b), y.detach(), retain_graph=True)
    assert not pytorch_calls(profile) and all(each.is_contiguous() for each in direct)
    with Counting():
        assert all(map(torch.equal, direct, torch.autograd.grad(y, (a, b), y.detach())))
    assert all(map(torch.equal, direct, torch.autograd.grad(layer(up_lora=flat.unfolded()), (a, b), y.detach())))


def test_a_plan_lets_no_trained_scale_pass(kernels):
    *tokens, w_up, w_down = layer_inputs(kernels.device, tokens=2)
    w_up, w_down = (moe_ops.quantize_weight(w, "int8") for w in (w_up, w_down))
    moe_ops.experts(*tokens, w_up, w_down)
    with pytest.raises(ValueError, match="w_up must have shape"):
        moe_ops.experts(*tokens, w_down, w_down)
    w_up.scale.requires_grad_()
    with pytest.raises(ValueError, match="a quantised weight is frozen"):
        moe_ops.experts(*tokens, w_up, w_down)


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
    arguments = layer_inputs(kernels.device, tokens=20)
    with Counting() as seen:
        step(*arguments)
        with torch.no_grad():
            moe_ops.experts(*(each[:16] for each in arguments))
    assert [name for name in seen.ops if name not in ("detach", "slice", "alias")] == [
        "_route",
        "_experts",
        "_experts_backward",
        "_few_tokens",
    ]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x, *rest: moe_ops.experts(x, *rest, capacity=3), "experts goes .* fp8 or a capacity"),
        (lambda x, *rest: moe_ops.experts(x, *rest, activation=swiglu), "experts goes .* not a name"),
        (lambda x, *rest: torch.vmap(lambda x: moe_ops.experts(x, *rest))(x[None]), "experts goes .* transformed"),
        (lambda x, *rest: moe_ops.top_k(x[None], 2), "top_k goes .* not a matrix"),
        (lambda x, ids, _, w, *rest: moe_ops.linear_cross_entropy(x.half(), w[0], ids[:, 0] * 0), "than fp16 has"),
    ],
)
def test_the_fast_path_says_why_it_declined(kernels, call, reason):
    with unittest.TestCase().assertLogs("moe_ops", "DEBUG") as logged:
        call(*layer_inputs(kernels.device, tokens=20))
    assert re.search(reason, logged.records[0].getMessage())
