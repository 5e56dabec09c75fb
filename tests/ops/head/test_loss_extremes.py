"""Logits from -200 to 200. Each token's results and gradients keep their relative precision, however small they are.

The input is the identity, so the weight holds the logits exactly, and its gradient is theirs.
"""

import math

import pytest
import torch

import moe_ops
from moe_ops._ops.parallel import sharded_loss

from . import head_reference as reference

T, V = 32, 300
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
# For results, which are fp32 and carry the rounding of an exponent near 60, and for gradients in each dtype.
RESULT, GRADIENT = 5e-5, {torch.float32: 2e-4, torch.bfloat16: 2e-2}


def extremes(seed, dtype, device):
    """Rows at any level and of any spread. In most, one class leads by up to 60, and in half it is the label."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high, *shape):
        return torch.rand(shape, generator=generator) * (high - low) + low

    scores = uniform(-170, 140, T, 1) + uniform(-1, 0, T, V) * uniform(0, 30, T, 1)
    scores[:2] = uniform(-200, 200, 2, V)
    rows, top = torch.arange(2, T - 2), torch.randint(V, (T,), generator=generator)
    scores[rows, top[rows]] = scores[rows].amax(1) + uniform(0, 60, len(rows))
    labels = torch.where(torch.arange(T) % 2 == 0, top, torch.randint(V, (T,), generator=generator))
    x, w = torch.eye(T), scores.T.contiguous()
    return x.to(device, dtype).requires_grad_(), w.to(device, dtype).requires_grad_(), labels.to(device)


def assert_rows_near(actual, expected, tolerance):
    actual, expected = (each.detach().double().reshape(len(each), -1) for each in (actual, expected))
    # fp32 ends near 1e-38.
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-32)
    assert errors.max() <= tolerance, f"token {errors.argmax()}: relative error {errors.max():.3g}"


def check(function, expected, x, w, *others, tolerance=RESULT):
    wide = w.detach().double().requires_grad_()
    ours, theirs = function(x, w, *others), expected(x.detach().double(), wide, *others)
    assert_rows_near(ours.reshape(-1), theirs.reshape(-1), tolerance)
    (dw,), (wanted,) = torch.autograd.grad(ours.sum(), w), torch.autograd.grad(theirs.sum(), wide)
    assert_rows_near(dw.T, wanted.T, GRADIENT[w.dtype])


@pytest.mark.parametrize("way_of_scoring", ["token_logprobs", "frozen", "low_memory", "summed"])
def test_a_confident_token(eager, way_of_scoring):
    x = torch.eye(1, 16, device=eager.device).requires_grad_()
    w = x.new_zeros(8, 16)
    w[:, 0], w[3, 0] = 10, 26
    w.requires_grad_(way_of_scoring != "frozen")
    label = torch.tensor([3], device=eager.device)
    if way_of_scoring in ("token_logprobs", "frozen"):
        logprob = moe_ops.token_logprobs(x, w, label).logprob.sum()
    else:
        logprob = -moe_ops.linear_cross_entropy(x, w, label, low_memory=way_of_scoring == "low_memory")
    others = 7 * math.exp(-16)
    assert logprob.item() == pytest.approx(-math.log1p(others), rel=1e-5, abs=0)
    assert torch.autograd.grad(logprob, x)[0][0, 0].item() == pytest.approx(16 * others / (1 + others), rel=1e-5, abs=0)
    eager.assert_ran("logit_stats")


@every_dtype
@pytest.mark.parametrize("field", ["logprob", "lse", "entropy"])
@pytest.mark.parametrize("seed", range(2))
def test_statistics(eager, seed, field, dtype):
    check(
        lambda *given: getattr(moe_ops.token_logprobs(*given), field),
        lambda *given: reference.token_scores(*given)[field],
        *extremes(seed, dtype, eager.device),
    )
    eager.assert_ran("merge_stats", "logit_grad")


def test_further_ids(eager):
    x, w, labels = extremes(2, torch.float32, eager.device)
    ids = w.argmax(0).unsqueeze(1)
    check(
        lambda *given: moe_ops.token_scores(*given, ids=ids).id_logprobs,
        lambda *given: reference.token_scores(*given, ids=ids)["id_logprobs"],
        x, w, labels,
    )  # fmt: skip
    eager.assert_ran("logit_grad")


LOSSES = {
    "summed": dict(reduction="sum"),
    "skipping": dict(skip_ignored=True),
    "z_loss": dict(z_loss=1e-12),
    "low_memory": dict(low_memory=True),
    "per token": dict(reduction="none"),
    "smoothed": dict(reduction="none", label_smoothing=1e-9),
}


@every_dtype
@pytest.mark.parametrize("options", LOSSES.values(), ids=LOSSES)
def test_losses(eager, options, dtype):
    x, w, labels = extremes(3, dtype, eager.device)
    losses = [lambda *given, api=api: api.linear_cross_entropy(*given, **options) for api in (moe_ops, reference)]
    check(*losses, x, w, labels)
    # Without the other tokens, whose losses would hide theirs.
    sure = -reference.token_scores(x.double(), w.double(), labels)["logprob"] < 1e-8
    assert sure.sum() > 3
    check(*losses, x, w, torch.where(sure, labels, -100))
    eager.assert_ran("logit_stats")


@pytest.mark.parametrize("low_memory", [False, True])
def test_the_gradient_where_the_cap_bites(eager, low_memory):
    """The cap's slope falls to 1e-8, which float64's `1 - tanh**2` still resolves."""
    options = dict(softcap=20.0, low_memory=low_memory)
    losses = [lambda *given, api=api: api.linear_cross_entropy(*given, **options) for api in (moe_ops, reference)]
    check(*losses, *extremes(4, torch.float32, eager.device))
    eager.assert_ran("logit_stats")


def test_a_frozen_head(eager):
    """Further columns of the weight, which the input does not read, show each token's gradient in `dx`."""
    x, w, labels = extremes(5, torch.float32, eager.device)
    x = torch.cat([x, x.new_zeros(T, 16)], 1).detach().requires_grad_()
    w, wide = torch.cat([w, torch.randn(V, 16).to(w)], 1).detach(), x.detach().double().requires_grad_()
    ours, theirs = moe_ops.token_logprobs(x, w, labels), reference.token_scores(wide, w.double(), labels)
    assert_rows_near(ours.logprob, theirs["logprob"], RESULT)
    assert_rows_near(ours.entropy, theirs["entropy"], RESULT)
    (dx,), (wanted,) = torch.autograd.grad(ours.logprob.sum(), x), torch.autograd.grad(theirs["logprob"].sum(), wide)
    assert_rows_near(dx[:, T:], wanted[:, T:], GRADIENT[torch.float32])
    eager.assert_ran("finish_exps")


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("teacher", ["unrelated", "near"])
def test_divergence(eager, teacher, beta):
    x, w, _ = extremes(6, torch.float32, eager.device)
    theirs = extremes(7, torch.float32, eager.device)[1] if teacher == "unrelated" else w + torch.randn(V, T).to(w)

    def through(api):
        return lambda x, w: api.linear_divergence(x, w, x, theirs.to(w.dtype), beta=beta, reduction="none")

    if teacher == "unrelated" and 0 < beta < 1:
        # Disjoint distributions sit on the bound, where float64's own gradient is rounding alone.
        assert_rows_near(through(moe_ops)(x, w), through(reference)(x.double(), w.double()), RESULT)
    else:
        check(through(moe_ops), through(reference), x, w, tolerance=2e-4)
    eager.assert_ran("divergence")


def test_shards_are_joined_without_cancelling(eager):
    bounds = torch.tensor([[0, 100], [100, 290], [290, V]], device=eager.device)

    def sharded(x, w, labels):
        shards = [
            moe_ops.token_logprobs(
                x, w[start:end], torch.where((labels >= start) & (labels < end), labels - start, -100)
            )
            for start, end in bounds.tolist()
        ]
        lse, logprob = (torch.stack([getattr(shard, name) for shard in shards]) for name in ("lse", "logprob"))
        return sharded_loss._whole_logprob(labels, bounds, lse, logprob)

    check(sharded, lambda *given: reference.token_scores(*given)["logprob"], *extremes(8, torch.float32, eager.device))
    eager.assert_ran("logit_grad")
