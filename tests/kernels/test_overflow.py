"""Tensors of more than 2**31 elements. Each test needs under 20 GiB.

A 32-bit index wraps at the end of a tensor, so the tests check the last rows. With an upstream gradient that is zero
elsewhere, every gradient equals that of a small problem made of those rows.
"""

import pytest
import torch

import moe_ops

from ..support import HAS_GPU, reference
from ..support.compare import TOLERANCE, assert_near, in_float64, trained
from ..support.paths import path_fixture
from ..support.samples import FP8_TOLERANCE

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.xdist_group("large"),
    pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_properties(0).total_memory < 22 << 30, reason="needs 24 GB"),
]
ROWS, WIDTH, TAIL = 262145, 8192, 200
BF16 = TOLERANCE[torch.bfloat16]

way = path_fixture("triton", "sm80", "compiled")


def normal(way, *shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device=way.device).normal_(std=scale).requires_grad_()


def ints(way, values):
    return torch.tensor(values, dtype=torch.int32, device=way.device)


def assert_tail_matches(result, arguments, expected, small_arguments, tolerance):
    """`expected` comes from `small_arguments`, which are the ends of `arguments`."""
    assert_near(result[-len(expected) :], expected, tolerance)
    upstream = torch.zeros_like(result)
    end = upstream[-len(expected) :].normal_()
    gradients = torch.autograd.grad(result, trained(arguments), upstream)
    wanted = torch.autograd.grad(expected, trained(small_arguments), end.double())
    for index, (ours, theirs) in enumerate(zip(gradients, wanted, strict=True)):
        assert_near(ours[-len(theirs) :], theirs, tolerance, f"gradient {index}")
        assert not ours[: -len(theirs)].any(), f"gradient {index}"


def test_permute(fast):
    """The map reverses the rows, so both the first and the last ones pass 2**31 on one side."""
    backwards = torch.arange(ROWS, dtype=torch.int32, device=fast.device).flip(0)
    x = normal(fast, ROWS, WIDTH)
    rows = fast(moe_ops.permute)(x, (backwards[:, None].clone(), backwards))
    assert torch.equal(rows[-TAIL:], x[:TAIL].flip(0))
    assert torch.equal(rows[:TAIL], x[-TAIL:].flip(0))
    assert torch.equal(torch.autograd.grad(rows, x, rows.detach())[0], x)
    fast.assert_ran("permute", "unpermute")


def test_weighted_unpermute(fast):
    def maps(count):
        same = torch.arange(count, dtype=torch.int32, device=fast.device)
        return same[:, None].clone(), same

    rows, probs = normal(fast, ROWS, WIDTH), torch.rand(ROWS, 1, device=fast.device).requires_grad_()
    small = in_float64((rows[-TAIL:], probs[-TAIL:]))
    expected = reference.unpermute(small[0], *maps(TAIL), small[1])
    assert_tail_matches(fast(moe_ops.unpermute)(rows, maps(ROWS), probs), (rows, probs), expected, small, BF16)
    fast.assert_ran("permute", "unpermute")


def check_many_rows(way, depth, cols, tolerance, **options):
    x, w, bias = normal(way, ROWS, depth), normal(way, 2, depth, cols, scale=depth**-0.5), normal(way, 2, cols)
    small = in_float64((x[-TAIL:], w[1:], bias[1:]))
    y = way(moe_ops.grouped_mm)(x, w, ints(way, [ROWS - TAIL, ROWS]), bias, **options)
    assert_tail_matches(y, (x, w, bias), small[0] @ small[1][0] + small[2], small, tolerance)


@pytest.mark.parametrize(("depth", "cols"), [(WIDTH, 128), (128, WIDTH)], ids=["input", "output"])
def test_grouped_mm_with_many_rows(way, depth, cols):
    check_many_rows(way, depth, cols, BF16)
    way.assert_ran("grouped_mm", "wgrad", "group_sum")


@pytest.mark.parametrize(
    ("depth", "cols", "recipe"), [(WIDTH, 128, "block"), (128, WIDTH, "row"), (WIDTH, 128, "tensor")]
)
def test_fp8_with_many_rows(kernels, depth, cols, recipe):
    check_many_rows(kernels, depth, cols, FP8_TOLERANCE, fp8=recipe)
    kernels.assert_ran("quantize", "scaled_wgrad", "group_sum")


def test_grouped_mm_with_many_weights(way):
    x, w = normal(way, 1, WIDTH // 2), normal(way, 129, WIDTH // 2, WIDTH // 2, scale=1 / 64)
    small = in_float64((x, w[-1:]))
    y = way(moe_ops.grouped_mm)(x, w, ints(way, [0] * 128 + [1]))
    assert_tail_matches(y, (x, w), small[0] @ small[1][0], small, BF16)
    way.assert_ran("grouped_mm", "wgrad")


def test_adding_to_many_weights(fast):
    x, dy = (normal(fast, 1, WIDTH // 2).detach() for _ in range(2))
    out = torch.zeros(129, WIDTH // 2, WIDTH // 2, device=fast.device)
    out[-1] = 1
    fast(moe_ops.grouped_mm_wgrad_)(out, x, dy, ints(fast, [0] * 128 + [1]))
    assert_near(out[-1], 1 + x.double().T @ dy.double(), TOLERANCE[torch.float32])
    assert not out[:-1].any()
    fast.assert_ran("wgrad")


def test_experts_with_a_large_pre_activation(fast):
    width, inner = 64, WIDTH // 2
    ids = (torch.arange(ROWS, device=fast.device) >= ROWS - TAIL).long()[:, None]
    x, probs = normal(fast, ROWS, width), torch.rand(ROWS, 1, device=fast.device).requires_grad_()
    w_up, w_down = normal(fast, 2, WIDTH, width, scale=width**-0.5), normal(fast, 2, width, inner, scale=inner**-0.5)
    small = in_float64((x[-TAIL:], probs[-TAIL:], w_up[1:], w_down[1:]))
    expected = reference.experts(small[0], ids[-TAIL:] - 1, *small[1:])
    y = fast(moe_ops.experts)(x, ids, probs, w_up, w_down)
    assert_tail_matches(y, (x, probs, w_up, w_down), expected, small, BF16)
    fast.assert_ran("up_projection", "permute", "wgrad")


@pytest.mark.parametrize("low_memory", [False, True])
def test_loss_with_a_large_head_and_many_logits(kernels, low_memory):
    """The weight has `ROWS` classes, and there are more tokens than `WIDTH`. Only the last few count."""
    x, w = normal(kernels, WIDTH + 8, WIDTH), normal(kernels, ROWS, WIDTH, scale=WIDTH**-0.5)
    counted = torch.arange(ROWS - 16, ROWS, device=kernels.device)
    labels = torch.cat([counted.new_full((len(x) - 16,), -100), counted])
    loss = moe_ops.linear_cross_entropy(x, w, labels, low_memory=low_memory)
    dx, dw = torch.autograd.grad(loss, (x, w))

    tail, parts = x.detach()[-16:].double(), w.detach().split(WIDTH)
    logits = torch.cat([tail @ part.double().T for part in parts], 1).requires_grad_()
    expected = torch.nn.functional.cross_entropy(logits, counted)
    (d_logits,) = torch.autograd.grad(expected, logits)
    assert_near(loss, expected, 1e-4)
    pieces = zip(d_logits.split(WIDTH, 1), parts, strict=True)
    assert_near(dx[-16:], sum(piece @ part.double() for piece, part in pieces), BF16, "dx")
    assert not dx[:-16].any()
    for classes in (slice(0, TAIL), slice(-TAIL, -16), slice(-16, None)):
        assert_near(dw[classes], d_logits[:, classes].T @ tail, BF16, f"dw[{classes}]")
    kernels.assert_ran("logit_stats", "logit_grad" if low_memory else "finish_exps")
