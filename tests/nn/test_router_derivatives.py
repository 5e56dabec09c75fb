"""What a router written in plain PyTorch allows: learned factors, any derivative, and writing to its counts."""

import copy

import numpy as np
import pytest
import torch

from moe_ops import nn

from ..support.compare import TOLERANCE, assert_near

T, H, E, K = 9, 16, 6, 2
SCORES = dict(
    softmax=lambda logits: logits.softmax(1),
    sigmoid=torch.sigmoid,
    sqrtsoftplus=lambda logits: logits.exp().log1p().sqrt(),
)
both_ops = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def make(path, dtype, **options):
    """A router, its float64 twin, and the tokens for each."""
    router = nn.Router(H, E, K, **dict(balance_loss=0.7, z_loss=0.2) | options, device=path.device)
    x = torch.randn(T, H, device=path.device).to(dtype).requires_grad_()
    return router, x, copy.deepcopy(router).double(), x.detach().double().requires_grad_()


def ours(router, x):
    _, probs, loss, _ = router(x)
    return probs.square().sum() + T * loss


def formula(router, x):
    logits = x @ router.weight.T
    scores = SCORES[router.score](logits)
    probs, ids = scores.sort(descending=True, stable=True)
    probs = probs[:, :K] / probs[:, :K].sum(1, keepdim=True) if router.renormalize else probs[:, :K]
    loads = (ids[:, :K].reshape(-1, 1) == torch.arange(E, device=x.device)).double().mean(0)
    balance = E * (loads * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    loss = router.balance_loss * balance + router.z_loss * logits.logsumexp(1).square().mean()
    return (probs * router.scale).square().sum() + T * loss


def assert_same_gradients(actual, leaves, expected, wide_leaves, tolerance):
    pairs = zip(torch.autograd.grad(actual, leaves), torch.autograd.grad(expected, wide_leaves), strict=True)
    for gradient, wanted in pairs:
        assert_near(gradient, wanted, tolerance)


@pytest.mark.parametrize("compiled", [False, True])
def test_learned_factors(path, compiled):
    router, x, _, wide_x = make(path, torch.bfloat16, scale=torch.nn.Parameter(torch.tensor(1.5)))
    router.balance_loss, router.z_loss = (torch.nn.Parameter(torch.tensor(value)) for value in (0.7, 0.0))
    wide = copy.deepcopy(router.to(path.device)).double()
    actual = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(router, x)
    leaves, wide_leaves = list(router.parameters()), list(wide.parameters())
    assert len(leaves) == 4
    assert_same_gradients(actual, leaves, formula(wide, wide_x), wide_leaves, TOLERANCE[torch.float32])
    path.assert_ran("router_product", "top_k", "top_k_backward")


def test_numpy_factors_compile(plain):
    router, x, wide, wide_x = make(plain, torch.float32, scale=1.5)
    router.scale, router.z_loss = np.float32(1.5), np.float64(0.2)
    actual = torch.compile(ours, backend="aot_eager", fullgraph=True)(router, x)
    assert_near(actual, formula(wide, wide_x), TOLERANCE[torch.float32])


@both_ops
@pytest.mark.parametrize(("score", "renormalize"), [("softmax", False), ("sigmoid", True), ("sqrtsoftplus", False)])
def test_a_gradient_penalty(path, dtype, score, renormalize):
    router, x, wide, wide_x = make(path, dtype, score=score, renormalize=renormalize)
    x.data[0] = wide_x.data[0] = 0  # the formulas change branch at a logit of 0

    def penalty(function, router, x):
        gradients = torch.autograd.grad(function(router, x), (x, router.weight), create_graph=True)
        return sum(each.double().square().sum() for each in gradients)

    actual, expected = penalty(ours, router, x), penalty(formula, wide, wide_x)
    assert_same_gradients(actual, (x, router.weight), expected, (wide_x, wide.weight), TOLERANCE[dtype])
    path.assert_ran("top_k")


@both_ops
def test_torch_func(plain, dtype):
    router, x, wide, wide_x = make(plain, dtype, score="sigmoid")
    x, wide_x = x.detach(), wide_x.detach()
    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.hessian):
        actual = transform(lambda x: ours(router, x))(x)
        assert_near(actual, transform(lambda x: formula(wide, x))(wide_x), TOLERANCE[dtype])


@pytest.mark.every_version
def test_counts_may_be_reduced_in_place_before_backward(way):
    """Like a collective, a write through `data` passes autograd's check of versions."""
    router, x, wide, wide_x = make(way, torch.bfloat16)
    _, probs, loss, counts = way(router)(x)
    counts.data += torch.arange(E, device=way.device) * 5
    actual = probs.square().sum() + T * loss
    assert_same_gradients(actual, [router.weight], formula(wide, wide_x), [wide.weight], TOLERANCE[torch.float32])
