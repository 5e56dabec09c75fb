"""Any size, any stride, any card."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import moe_ops

from ..support import HAS_GPU, reference, samples
from ..support.cases import Maker, case
from ..support.compare import TOLERANCE, assert_matches, assert_near, trained
from ..support.launches import watching_launches
from ..support.paths import running_on
from ..support.samples import H, T, V, every_loss, k

BF16 = TOLERANCE[torch.bfloat16]


def scattered(tensor):
    """The same values with no unit stride, the dimensions stored in reverse, and a base that is not aligned."""
    reverse = list(reversed(range(tensor.ndim)))
    filler = math.nan if tensor.is_floating_point() else 1
    storage = tensor.new_full((*reversed(tensor.shape), 2), filler)
    return storage[..., 1].permute(reverse).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def one_of_each(calls):
    return [getattr(torch.ops.moe, op)(*args, **kwargs) for op, (args, kwargs) in calls.items()]


def test_strided_arguments_and_upstream_gradients(way):
    names = "permute-padded permute_probs-padded unpermute-weighted sort_chunks-rank3 grouped_mm-odd experts-odd"
    chosen = [case(name) for name in f"{names} linear_cross_entropy-options token_logprobs-options".split()]
    calls = tree_map_only(torch.Tensor, scattered, {each.op: each.make(way.maker(torch.float32)) for each in chosen})

    def function(calls):
        results = tree_leaves(way(one_of_each)(calls))
        for result in trained(results):
            result.register_hook(scattered)
        return results

    def expected(calls):
        return [each.reference(*calls[each.op][0], **calls[each.op][1]) for each in chosen]

    assert_matches(function, expected, (calls,), tolerance=TOLERANCE[torch.float32])
    way.assert_ran("permute", "unpermute", "grouped_mm", "wgrad", "up_projection", "finish_exps", "logit_grad")


def test_a_transposed_upstream_gradient_of_token_losses(eager):
    arguments = samples.head_arguments(eager.maker(), torch.randint(V, (2, T // 2)))
    losses, upstream = samples.token_losses(*arguments), torch.randn(T // 2, 2, device=eager.device).T
    by_view, by_copy = (
        torch.autograd.grad(losses, trained(arguments), each, retain_graph=True)
        for each in (upstream, upstream.contiguous())
    )
    assert all(map(torch.equal, by_view, by_copy))
    eager.assert_ran("logit_grad")


def test_broadcast_arguments(eager):
    """Strides of zero: one row, one matrix and one bias stand for all."""

    def through(function):
        def call(x, w, offsets, bias):
            return function(x[:1].expand_as(x), w[:1].expand_as(w), offsets, bias[:1].expand_as(bias))

        return call

    arguments = samples.product_arguments(eager.maker(torch.float16), [5, 19, 30])
    tolerance = TOLERANCE[torch.float16]
    assert_matches(through(moe_ops.grouped_mm), through(reference.grouped_mm), arguments, tolerance=tolerance)
    eager.assert_ran("grouped_mm", "wgrad")


@every_loss
def test_tile_padding_takes_no_probability(way, loss):
    x, w, labels, bias = samples.head_arguments(way.maker(), torch.randint(V, (T,)))
    with torch.no_grad():
        x.fill_(1), w.fill_(-20 / H), bias.zero_()
    result = way(loss)(x, w, labels, bias)
    assert_near(result, torch.full_like(result, math.log(V)), 1e-5)
    way.assert_ran("logit_stats")


def test_thousands_of_experts(eager):
    if eager.name == "triton" and not HAS_GPU:
        pytest.skip("the interpreter would take minutes")
    experts, make = 4096, eager.maker(torch.float16)
    ids = torch.randint(experts, (T, k), device=eager.device)
    ids[:3, 0] = torch.tensor([experts - 1, 0, experts])
    used, renumbered = ids.unique(return_inverse=True)

    def on_used_experts(x, ids, probs, w_up, w_down):
        return reference.experts(x, renumbered, probs, w_up[used[:-1]], w_down[used[:-1]])

    arguments = make.data(T, H), ids, make.probs(T, k), make.data(experts, 32, H), make.data(experts, H, 16)
    assert_matches(moe_ops.experts, on_used_experts, arguments, tolerance=TOLERANCE[torch.float16])
    eager.assert_ran("route", "up_projection", "grouped_mm", "wgrad")


def test_more_experts_than_the_schedule_reads_at_once(kernels):
    make = Maker(torch.float16, kernels.device)
    x, w, offsets = make.data(9, H), make.data(514, H, H), make.ints([2] * 511 + [4, 5, 9])
    y = moe_ops.grouped_mm(x, w, offsets)
    assert_near(y, reference.grouped_mm(x.double(), w.double(), offsets), TOLERANCE[torch.float16])
    kernels.assert_ran("schedule", "grouped_mm")


@pytest.mark.parametrize(
    "name", ["grouped_mm-ragged", "experts-large", "linear_cross_entropy-kept", "linear_cross_entropy-low_memory"]
)
def test_a_card_without_tma(name):
    sample = case(name)
    settings = set()

    def note(launch):
        settings.update(value for name, value in launch.arguments.items() if name.endswith(("TMA", "STORE", "LOAD")))

    with running_on("sm80", eager=True) as way, watching_launches(note):
        assert_matches(sample.function, sample.reference, *sample.make(way.maker()), tolerance=BF16)
        way.assert_ran(*sample.kernels)
    assert settings == {False, "pointers"}
