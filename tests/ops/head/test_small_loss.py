"""A small eager step of the loss: its values, and what it costs the host, counted."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moe_ops
from moe_ops._ops.head import small_loss

from ...support import reference
from ...support.compare import TOLERANCE, assert_matches, assert_near, in_float64, trained
from ...support.launches import unchecked_values

H, V, BF16 = 24, 70, TOLERANCE[torch.bfloat16]


def inputs(path, shape=(20,), dtype=torch.bfloat16, vocabulary=V):
    make = path.maker(dtype)
    return make.data(*shape, H), make.data(vocabulary, H, scale=H**-0.5), make.labels(shape, vocabulary)


@contextlib.contextmanager
def taking_the_shortcut(times=1):
    with mock.patch.object(small_loss._SmallLoss, "apply", wraps=small_loss._SmallLoss.apply) as apply:
        yield
    assert apply.call_count == times


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("case", ["mean", "batched", "options", "fp32", "frozen head", "frozen input"])
def test_values(kernels, case, skip):
    dtype = torch.float32 if case == "fp32" else torch.bfloat16
    x, w, target = inputs(kernels, (3, 7) if case == "batched" else (20,), dtype)
    x, w, options = x.requires_grad_(case != "frozen input"), w.requires_grad_(case != "frozen head"), {}
    if case == "options":
        target = target.clamp(min=3)
        bias = kernels.maker().data(V).detach()
        options = dict(linear_bias=bias, reduction="sum", ignore_index=3, softcap=4.0, logit_scale=2, z_loss=0.1)

    def loss(*arguments, **options):
        return moe_ops.linear_cross_entropy(*arguments, **options, skip_ignored=skip)

    with taking_the_shortcut():
        assert_matches(loss, reference.linear_cross_entropy, (x, w, target), options, tolerance=TOLERANCE[dtype])
    kernels.assert_ran("finish_exps", *["split_product"] * (skip and x.requires_grad))


def test_an_fp32_weight_under_autocast_gets_an_fp32_gradient(kernels):
    x, w, target = inputs(kernels)
    arguments = x.detach().float().requires_grad_(), w.detach().float().requires_grad_(), target
    with taking_the_shortcut():
        loss = torch.autocast(kernels.device, torch.bfloat16)(moe_ops.linear_cross_entropy)
        _, (_, dw) = assert_matches(loss, reference.linear_cross_entropy, arguments, tolerance=BF16)
    assert not torch.equal(dw, dw.bfloat16().float())


def test_a_step_is_five_launches_and_no_dispatch(kernels):
    x, w, target = inputs(kernels, vocabulary=64)
    with unchecked_values(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(moe_ops.linear_cross_entropy(x, w, target), (x, w))
    assert not [event.name for event in profile.events() if event.name.startswith("moe::")]
    assert kernels.launched == ["mark_tokens", "logit_stats", "finish_exps", "scale_rows", "scale_rows"]


def test_a_new_token_count_or_option_makes_no_plan(kernels):
    from moe_ops._runtime import eager, plan

    made = []
    eager.plans_for.cache_clear()
    with mock.patch.object(plan, "Planner", wraps=plan.Planner) as planner, taking_the_shortcut(3):
        for tokens in (25, 31, 29):
            arguments, options = inputs(kernels, (tokens,)), dict(softcap=tokens / 7)
            loss = moe_ops.linear_cross_entropy
            assert_matches(loss, reference.linear_cross_entropy, arguments, options, tolerance=BF16)
            made.append(planner.call_count)
    assert made == [2, 2, 2]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, w, target: dict(target=target[:-1]), "target must have the shape"),
        (lambda x, w, target: dict(target=target.float()), "target must have one of the dtypes"),
        (lambda x, w, target: dict(linear_weight=w[:, :-1]), "linear_weight must have shape"),
        (lambda x, w, target: dict(linear_weight=w.int()), "linear_weight must have one of the dtypes"),
        (lambda x, w, target: dict(linear_bias=w[0].detach()), "linear_bias must have shape"),
        (lambda x, w, target: dict(softcap=0.0), "softcap must be positive"),
        (lambda x, w, target: dict(z_loss=-1.0), "z_loss must be finite"),
        (lambda x, w, target: dict(logit_scale=x[0, 0]), "logit_scale must be a Python number"),
        (lambda x, w, target: dict(reduction="max"), "reduction must be one of"),
    ],
)
def test_a_plan_lets_no_bad_call_pass(kernels, change, words):
    x, w, target = inputs(kernels)
    moe_ops.linear_cross_entropy(x, w, target)
    with unchecked_values(), pytest.raises((TypeError, ValueError), match=words):
        moe_ops.linear_cross_entropy(**dict(input=x, linear_weight=w, target=target) | change(x, w, target))


def test_a_bad_label_raises_on_the_cpu_and_is_nan_on_a_gpu(kernels):
    x, w, target = inputs(kernels)
    target[3] = V
    if kernels.device == "cpu":
        with pytest.raises(ValueError, match="target must hold labels"):
            moe_ops.linear_cross_entropy(x, w, target)
    with unchecked_values(), taking_the_shortcut():
        loss = moe_ops.linear_cross_entropy(x, w, target)
    assert loss.isnan() and torch.autograd.grad(loss, w)[0].isnan().any()


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("around", ["checkpoint", "watched backward", "compiled backward", "second backward"])
def test_a_step_amid_other_machinery(kernels, around):
    arguments = inputs(kernels)
    wide = in_float64(arguments)
    (3 * reference.linear_cross_entropy(*wide)).backward()

    def loss():
        return 3 * moe_ops.linear_cross_entropy(*arguments, skip_ignored=True)

    with taking_the_shortcut(2 if around == "checkpoint" else 1):
        value = checkpoint(loss, use_reentrant=False) if around == "checkpoint" else loss()
        if around == "second backward":
            torch.autograd.grad(value, trained(arguments), retain_graph=True)
        backward = torch.autograd.backward
        with Watching() if around == "watched backward" else contextlib.nullcontext():
            (torch.compile(backward, backend="eager") if around == "compiled backward" else backward)(value)
    for ours, theirs in zip(trained(arguments), trained(wide), strict=True):
        assert_near(ours.grad, theirs.grad, BF16)
