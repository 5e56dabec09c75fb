"""`nn.Router` at logits from -200 to 200, element by element, against float64 sums that cancel nothing."""

from decimal import Decimal, localcontext

import pytest
import torch

from moe_ops import nn

T, E, K = 96, 8, 3
# What fp32 cannot hold to full precision.
FLOOR = 1e-36


def router_of_logits(path, experts=E, top_k=K, **options):
    """It runs on the path's device, and takes and returns CPU tensors."""
    router = nn.Router(experts, experts, top_k, device=path.device, **options)
    torch.nn.init.eye_(router.weight)
    router.register_forward_pre_hook(lambda module, args: args[0].to(module.weight.device))
    router.register_forward_hook(lambda module, args, output: type(output)(*(each.cpu() for each in output)))
    return router


def extreme_logits():
    """Rows that span the whole range, and rows that cluster anywhere within it."""
    spreads = torch.tensor([200.0, 40, 10, 2]).repeat(T // 4).unsqueeze(1)
    logits = (torch.rand(T, 1) * 2 - 1) * (200 - spreads) + (torch.rand(T, E) * 2 - 1) * spreads
    logits[0] = torch.tensor([0.0, -20, -25, -30, -40, -50, -60, -70])  # its log-sum-exp is 2e-9
    return logits


def exact_choice(router, logits):
    """Float64 cannot tell `sigmoid(40)` from `sigmoid(50)`, so this uses 200 digits."""
    size, ids = E // router.num_groups, []
    biases = [0] * E if router.selection_bias is None else router.selection_bias.tolist()
    with localcontext() as context:
        context.prec = 200
        for row in logits.double().exp().tolist():
            powers = [Decimal(each) for each in row]
            scores = [each / (sum(powers) if router.score == "softmax" else 1 + each) for each in powers]
            merits = [score + Decimal(bias) for score, bias in zip(scores, biases, strict=True)]
            sums = [sum(sorted(merits[start : start + size])[-2:]) for start in range(0, E, size)]
            groups = sorted(range(router.num_groups), key=sums.__getitem__)[-router.top_groups :]
            eligible = [expert for expert in range(E) if expert // size in groups]
            ids.append(sorted(eligible, key=merits.__getitem__, reverse=True)[:K])
    return torch.tensor(ids)


def shares_and_gradient(scores, slopes, upstream):
    """Normalised scores, the gradient of their logits, and the size of the terms that each gradient sums."""
    shares = scores / scores.sum(1, keepdim=True)
    terms = (shares * slopes)[:, :, None] * shares[:, None, :] * (upstream[:, :, None] - upstream[:, None, :])
    return shares, terms.sum(2), terms.abs().sum(2)


def scores_and_slopes(logits, score):
    """Unnormalised scores, and the derivatives of their logarithms."""
    logits = logits.detach().double()
    if score == "softmax":
        return logits.exp(), torch.ones_like(logits)
    return 1 / (1 + (-logits).exp()), 1 / (1 + logits.exp())


def assert_precise(actual, expected, size=None):
    size = expected.abs() if size is None else size
    errors = (actual.detach().double() - expected).abs() / (size + FLOOR / 1e-4)
    assert errors.max() < 1e-4


def test_underflowed_sigmoids_are_renormalised(path):
    router = router_of_logits(path, 4, 2, score="sigmoid", renormalize=True, balance_loss=1.0)
    output = router(torch.tensor([[-55.0, -56, -60, -60]]))
    assert output.probs[0].tolist() == pytest.approx([0.7311, 0.2689], abs=1e-4)
    assert output.aux_loss.item() == pytest.approx(1.9805, abs=1e-4)


@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "top_groups": 2}], ids=["all", "groups"])
@pytest.mark.parametrize(
    "bias", [None, [0.0] * E, [0.5, 0.5, 0, 0.5, 0.5, 0.5, -0.25, 0]], ids=["none", "zero", "bias"]
)
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_choice(path, score, bias, groups):
    router, logits = router_of_logits(path, score=score, selection_bias=bias is not None, **groups), extreme_logits()
    if bias is not None:
        router.selection_bias.copy_(torch.tensor(bias))
    assert torch.equal(router(logits).expert_ids, exact_choice(router, logits))
    path.assert_ran("top_k")


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_probabilities_and_their_gradient(path, score, renormalize, decomposed):
    """The compiler replaces the operators and their gradients with formulas of its own."""
    logits, upstream = extreme_logits().requires_grad_(), torch.randn(T, K)
    router = router_of_logits(path, score=score, renormalize=renormalize)
    ids, probs, _, _ = (torch.compile(router, backend="aot_eager_decomp_partition") if decomposed else router)(logits)
    probs.backward(upstream)
    scores, slopes = scores_and_slopes(logits, score)
    upstream = torch.zeros_like(scores).scatter(1, ids, upstream.double())
    if renormalize:
        scores = scores * torch.zeros_like(scores).scatter(1, ids, 1)
    if renormalize or score == "softmax":
        expected, gradient, size = shares_and_gradient(scores, slopes, upstream)
    else:
        expected, gradient, size = scores, upstream * scores * slopes, None
    assert_precise(probs, expected.gather(1, ids))
    assert_precise(logits.grad, gradient, size)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_balance_loss_and_its_gradient(path, score):
    for logits in extreme_logits().split(4):  # few tokens, so that experts often have equal counts
        _, _, loss, counts = router_of_logits(path, score=score, balance_loss=1.0)(logits.requires_grad_())
        loss.backward()
        loads = (E * counts.double() / counts.sum() / len(logits)).expand_as(logits)
        shares, gradient, size = shares_and_gradient(*scores_and_slopes(logits, score), loads)
        assert_precise(loss, (shares * loads).sum())
        assert_precise(logits.grad, gradient, size)


def test_z_loss_and_its_gradient(path):
    router = router_of_logits(path, z_loss=1.0)
    for logits in extreme_logits().split(1):
        loss = router(logits.requires_grad_()).aux_loss
        loss.backward()
        powers = logits.detach().double().exp()
        assert_precise(loss, powers.sum().log() ** 2)
        assert_precise(logits.grad, 2 * powers.sum().log() * powers / powers.sum())
