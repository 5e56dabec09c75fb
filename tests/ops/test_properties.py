"""Drawn sizes, strides, dtypes, skew, drops and padding, against float64. Every run draws the same examples."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

import moe_ops
from moe_ops._values.activations import ACTIVATIONS

from ..support import HAS_GPU, reference
from ..support.cases import Maker
from ..support.compare import TOLERANCE, assert_matches


@pytest.fixture(autouse=True)
def _no_constants_from_source(monkeypatch):
    """Hypothesis draws constants from loaded modules, generated ones too, so earlier tests would change examples."""
    monkeypatch.setattr(providers, "_get_local_constants", lambda: providers.Constants(), raising=False)


class Draws:
    """On a GPU each new width, dtype or layout compiles kernels, so there only rows and values vary freely."""

    def __init__(self, data, path):
        self.draw, self.narrow = data.draw, HAS_GPU and path.name == "triton"
        torch.manual_seed(self.number(0, 2**16))
        self.dtype = self.choice(torch.float16, torch.float32, torch.float64, torch.bfloat16)
        self.make = Maker(self.dtype, path.device)

    def number(self, least, most):
        return self.draw(st.integers(least, most))

    def choice(self, *options):
        """Something that kernels are compiled for."""
        return options[0] if self.narrow else self.draw(st.sampled_from(options))

    def width(self):
        return self.choice(24, 8, 13, 33, 72)

    def data(self, *shape, scale=1.0):
        layout = self.choice("dense", "transposed", "sliced")
        if layout == "sliced":
            return self.make.data(*shape[:-1], shape[-1] + 3, scale=scale).detach()[..., 1:-2].requires_grad_()
        return self.make.data(*shape, scale=scale, transposed=layout == "transposed" and len(shape) > 1)

    def ids(self, tokens, top_k, experts):
        """From even to all on one expert, with none, some or all dropped."""
        weights = torch.rand(experts, dtype=torch.float64) ** self.draw(st.sampled_from([0, 3, 30]))
        ids = torch.multinomial(weights, tokens * top_k + 1, replacement=True)[1:].view(tokens, top_k)
        dropped = torch.rand(tokens, top_k) < self.draw(st.sampled_from([0.3, 0.0, 1.0]))
        return ids.masked_fill(dropped, self.draw(st.sampled_from([-1, experts]))).to(self.make.device)

    def check(self, function, expected, *arguments, **options):
        assert_matches(function, expected, arguments, options, tolerance=TOLERANCE[self.dtype])


def drawn(*kernels):
    """Turns a function of `Draws` into a test on each path. Few examples run the kernels, which cost far more."""

    def decorate(check):
        def test(path):
            @settings(
                max_examples=30 if path.name == "plain" else 4,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate, Phase.shrink] if path.name == "plain" else [Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(st.data())
            def examples(data):
                check(Draws(data, path))

            examples()
            path.assert_ran(*kernels)

        return test

    return decorate


@drawn("place", "permute", "unpermute")
def test_routing_and_moving(draws):
    tokens, top_k, experts, align = (
        draws.number(0, 150),
        draws.choice(3, 1, 9),
        draws.choice(5, 1),
        draws.choice(8, 1, 3),
    )
    ids, capacity = draws.ids(tokens, top_k, experts), draws.draw(st.none() | st.integers(0, 100))
    routing = moe_ops.route(ids, experts, align=align, capacity=capacity)
    row_of_slot, slot_of_row, offsets, counts = reference.route(ids, experts, align, capacity)
    slot_of_row += [-1] * (len(routing.slot_of_row) - len(slot_of_row))
    assert [each.flatten().tolist() for each in routing] == [row_of_slot, slot_of_row, offsets, counts]
    width = draws.width()
    draws.check(torch.ops.moe.permute, reference.permute, draws.data(tokens, width), *routing[:2])
    rows, probs = draws.data(len(slot_of_row), width), draws.make.probs(tokens, top_k)
    draws.check(torch.ops.moe.unpermute, reference.unpermute, rows, *routing[:2], probs)


@drawn("grouped_mm", "wgrad")
def test_grouped_mm(draws):
    experts, depth, cols, rows = draws.choice(3, 1, 5), draws.width(), draws.width(), draws.number(0, 200)
    ends = sorted(draws.number(0, rows) for _ in range(experts))
    offsets = draws.make.ints(ends, draws.choice(torch.int32, torch.int64))
    bias = draws.data(experts, cols) if draws.choice(True, False) else None
    x, w = draws.data(rows, depth), draws.data(experts, depth, cols, scale=depth**-0.5)
    draws.check(moe_ops.grouped_mm, reference.grouped_mm, x, w, offsets, bias)


@drawn("up_projection", "activation_gradient", "wgrad")
def test_experts(draws):
    tokens, top_k, experts = draws.number(0, 80), draws.choice(2, 1, 3), draws.choice(3, 1, 4)
    width, inner, activation = draws.width(), draws.width(), draws.choice(*ACTIVATIONS)
    up = inner * ACTIVATIONS[activation].inputs
    options = dict(activation=activation, capacity=draws.draw(st.none() | st.integers(0, 60)))
    if draws.choice(True, False):
        options.update(up_bias=draws.data(experts, up), down_bias=draws.data(experts, width))
    routed = draws.data(tokens, width), draws.ids(tokens, top_k, experts), draws.make.probs(tokens, top_k)
    weights = draws.data(experts, up, width, scale=width**-0.5), draws.data(experts, width, inner, scale=inner**-0.5)
    draws.check(moe_ops.experts, reference.experts, *routed, *weights, **options)


def drawn_head(draws):
    tokens, width, vocabulary = draws.number(0, 70), draws.width(), draws.choice(300, 7, 64, 257)
    labels = torch.randint(vocabulary, (tokens,))
    labels[torch.rand(tokens) < draws.draw(st.sampled_from([0.25, 0.0, 1.0]))] = -100
    options = dict(softcap=draws.choice(None, 4.0), logit_scale=draws.choice(1.0, 0.5))
    if draws.choice(True, False):
        options["linear_bias"] = draws.data(vocabulary)
    w = draws.data(vocabulary, width, scale=width**-0.5)
    return (draws.data(tokens, width), w, labels.to(draws.make.device)), options


@drawn("logit_stats")
def test_linear_cross_entropy(draws):
    arguments, options = drawn_head(draws)
    options.update(
        reduction=draws.draw(st.sampled_from(["mean", "sum", "none"])),
        low_memory=draws.draw(st.booleans()),
        label_smoothing=draws.choice(0.0, 0.1),
        z_loss=draws.choice(0.0, 0.01),
        weight=draws.make.probs(len(arguments[1])).detach() if draws.choice(False, True) else None,
    )
    draws.check(moe_ops.linear_cross_entropy, reference.linear_cross_entropy, *arguments, **options)


@drawn("logit_stats", "logit_grad")
def test_token_logprobs(draws):
    arguments, options = drawn_head(draws)
    draws.check(moe_ops.token_logprobs, reference.token_logprobs, *arguments, **options)
