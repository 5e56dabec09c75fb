"""The forward pass of a few tokens, which needs no sort."""

import math

import pytest
import torch

import moe_ops
from moe_ops._values.activations import ACTIVATIONS

from ..support import reference
from ..support.compare import TOLERANCE, assert_matches, assert_near, in_float64

FEW = ["few_up", "few_down"]
BF16 = TOLERANCE[torch.bfloat16]


def arguments_of(make, tokens, top_k=2, activation="swiglu", *, width=40, inner=24, transposed=False, weights=None):
    shapes = (4, inner * ACTIVATIONS[activation].inputs, width), (4, width, inner)
    w_up, w_down = (make.data(*shape, scale=shape[2] ** -0.5, transposed=transposed, dtype=weights) for shape in shapes)
    ids = make.ids(tokens, top_k, 4)
    ids[0, 0] = 2
    return [each.detach() for each in (make.data(tokens, width), ids, make.probs(tokens, top_k), w_up, w_down)]


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oss", "relu2"])
def test_each_layout_of_the_activation(way, activation):
    make = way.maker()
    arguments = arguments_of(make, 5, 3, activation, transposed=activation == "swiglu_oss")
    biases = [make.data(*w.shape[:2]).detach() for w in arguments[3:]]
    options = dict(activation=activation, up_bias=biases[0], down_bias=biases[1])
    assert_matches(way(moe_ops.experts), reference.experts, arguments, options, tolerance=BF16)
    way.assert_ran(*FEW)


@pytest.mark.parametrize(
    ("tokens", "top_k", "dtype", "options"),
    [
        (1, 1, torch.bfloat16, dict(width=296, inner=9)),
        (1, 11, torch.float16, {}),
        (16, 2, torch.bfloat16, dict(weights=torch.float32)),
        (3, 2, torch.float32, dict(width=9, inner=7)),
        (3, 2, torch.float64, {}),
    ],
    ids=str,
)
def test_two_launches(kernels, tokens, top_k, dtype, options):
    arguments = arguments_of(kernels.maker(dtype), tokens, top_k, **options)
    assert_matches(moe_ops.experts, reference.experts, arguments, tolerance=TOLERANCE[dtype])
    assert kernels.launched == FEW


def test_an_expert_with_more_slots_than_a_tile_has_rows(kernels):
    x, ids, *rest = arguments_of(kernels.maker(), 13, 3, width=16, inner=8)
    assert_matches(moe_ops.experts, reference.experts, (x, torch.full_like(ids, 3), *rest), tolerance=BF16)
    assert kernels.launched == FEW


def test_nan_stays_with_its_token_and_a_dropped_slot_counts_for_nothing(path):
    x, ids, probs, *weights = arguments_of(path.maker(), 4)
    ids[:] = torch.tensor([[2, 0], [2, 2], [-1, 2], [2**40, -5]])
    x[0], x[3], probs[2, 0], probs[3] = math.nan, math.nan, math.nan, math.inf
    y = moe_ops.experts(x, ids, probs, *weights)
    assert y[0].isnan().all() and not y[3].any()
    assert_near(y[1:], reference.experts(*in_float64((x[1:], ids[1:], probs[1:], *weights))), BF16)
    path.assert_ran(*FEW)


@pytest.mark.parametrize("reason", ["17 tokens", "a gradient", "a capacity"])
def test_what_takes_the_general_path(kernels, reason):
    arguments = arguments_of(kernels.maker(), 17 if reason == "17 tokens" else 4)
    arguments[2].requires_grad_(reason == "a gradient")
    options = dict(capacity=1) if reason == "a capacity" else {}
    assert_matches(moe_ops.experts, reference.experts, arguments, options, tolerance=BF16)
    kernels.assert_ran("route", "up_projection")


def test_a_program_exported_without_gradients_still_has_them(plain):
    class Layer(torch.nn.Module):
        def forward(self, *arguments):
            return moe_ops.experts(*arguments)

    arguments = arguments_of(plain.maker(torch.float32), 4)
    program = torch.export.export(Layer(), tuple(arguments)).run_decompositions()
    assert "_few_tokens" in str(program.graph)
    arguments = [each.requires_grad_(each.is_floating_point()) for each in arguments]
    assert_matches(program.module(), reference.experts, arguments, tolerance=TOLERANCE[torch.float32])


@pytest.mark.gpu
def test_every_run_gives_the_same_bits(kernels):
    """Whichever program finishes last makes the sum, and must see what all the others stored."""
    make = kernels.maker()
    x, _, probs, *weights = arguments_of(make, 16, 8, width=2048, inner=256)
    calls = [(x * scale, make.ids(16, 8, 4), probs, *weights) for scale in (1, 2, 3)]
    firsts = [moe_ops.experts(*call) for call in calls]
    assert_near(firsts[0], reference.experts(*in_float64(calls[0])), BF16)
    assert not sum((moe_ops.experts(*calls[turn % 3]) != firsts[turn % 3]).sum() for turn in range(1000))
    kernels.assert_ran(*FEW)
