"""`top_k` and the router's kernels, against float64 formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import moe_ops

from ...support.compare import TOLERANCE, assert_matches, assert_near, relative_error
from ...support.launches import watching_launches

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits, threshold=700).sqrt(),
}
GROUPS = dict(num_groups=3, top_groups=2)


def best(values, count):
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def reference(logits, k, score="softmax", renormalize=False, scale=1, selection_bias=None, num_groups=1, top_groups=1):
    scores = SCORES[score](logits)
    groups = (scores if selection_bias is None else scores + selection_bias).unflatten(-1, (num_groups, -1))
    sums = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
    barred = torch.full_like(sums, -math.inf).scatter(-1, best(sums, top_groups), 0)
    ids = best((groups + barred.unsqueeze(-1)).flatten(-2), k)
    probs = scores.gather(-1, ids)
    return ids, scale * (probs / probs.sum(-1, keepdim=True) if renormalize else probs)


@pytest.mark.parametrize(
    ("dtype", "experts", "biased", "options"),
    [
        (FP32, 16, False, {}),
        (BF16, 130, False, dict(renormalize=True)),
        (FP64, 15, True, dict(scale=0.3, **GROUPS)),
        (FP32, 15, True, dict(score="sigmoid", renormalize=True, scale=2.5, **GROUPS)),
        (FP16, 6, False, dict(score="sigmoid", num_groups=6, top_groups=4)),
        (FP64, 7, True, dict(score="sqrtsoftplus", renormalize=True)),
        (FP32, 12, False, dict(score="sqrtsoftplus", **GROUPS)),
    ],
)
def test_values_and_gradients(eager, dtype, experts, biased, options):
    logits = (3 * torch.randn(2, experts, 19, device=eager.device)).to(dtype)[0].T.unsqueeze(0).requires_grad_()
    options = dict(options, selection_bias=0.2 * torch.randn(2 * experts, device=eager.device)[::2] if biased else None)
    (ids, probs), _ = assert_matches(moe_ops.top_k, reference, (logits, 3), options, tolerance=TOLERANCE[dtype])
    assert ids.dtype == torch.int64 and probs.dtype == (FP64 if dtype == FP64 else FP32)
    eager.assert_ran("top_k", "top_k_backward")


@pytest.mark.parametrize("score", SCORES)
def test_ties_and_numbers_that_are_not_finite(eager, score):
    inf, nan = math.inf, math.nan
    rows = [[1] * 6, [-inf] * 6, [-inf] * 4 + [0, -inf], [-3e38, -1e4, -1e4, -2e4, -inf, -3e4], [inf, 0, inf, 0, 0, 0]]
    logits = torch.tensor([*rows, [nan] * 6, [0, 1, -inf, nan, inf, 2]], device=eager.device)
    for options in ({}, GROUPS, dict(GROUPS, selection_bias=torch.zeros(6, device=eager.device))):
        ids, probs = moe_ops.top_k(logits, 3, score=score, renormalize=True, **options)
        assert ids[:5].tolist() == [[0, 1, 2], [0, 1, 2], [4, 0, 1], [1, 2, 3], [0, 2, 1]]
        assert all(len(set(row) & set(range(6))) == 3 for row in ids.tolist())
        assert probs[:5].sum(1).tolist() == pytest.approx([1] * 5) and probs[5:].isnan().all()


def test_the_square_root_of_a_softplus_that_underflows(eager):
    logits = (torch.randn(9, 8, device=eager.device) - 300).requires_grad_()
    options = dict(score="sqrtsoftplus", renormalize=True)
    assert_matches(moe_ops.top_k, reference, (logits, 3), options, tolerance=TOLERANCE[FP32])


def test_the_op_agrees_with_its_fake(plain):
    arguments = (torch.randn(8, 5).T.requires_grad_(), None, 2, "sigmoid", True, 2.0, 2, 1, FP32)
    # Its check of compiled gradients cannot add up results that start with integers.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.moe._top_k.default, arguments, test_utils=checks)


def test_one_graph_serves_every_token_count(kernels):
    options = dict(score="sigmoid", renormalize=True)
    compiled = torch.compile(lambda logits: moe_ops.top_k(logits, 2, **options), fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (300, "fail_on_recompile")):
        logits = torch.randn(tokens, 6, device=kernels.device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            assert_matches(compiled, lambda each: reference(each, 2, **options), (logits,), tolerance=TOLERANCE[FP32])
    assert kernels.templates() == {"top_k", "top_k_backward"}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (dict(k=7), ValueError, "k must be at most the 6 eligible experts"),
        (dict(k=0), ValueError, "k must be at least 1"),
        (dict(score="sigmiod"), ValueError, "did you mean 'sigmoid'"),
        (dict(num_groups=4), ValueError, "num_groups must divide"),
        (dict(scale=torch.ones(())), TypeError, "scale must be a Python number"),
        (dict(selection_bias=torch.ones(5)), ValueError, r"selection_bias must have shape \[E\] = \[6\]"),
        (dict(logits=torch.ones(2, 6).long()), TypeError, "logits must have one of the dtypes"),
        (dict(logits=torch.ones(1, 20000)), ValueError, "at most 16384 experts"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=f"moe_ops.top_k: .*{words}"):
        moe_ops.top_k(**dict(logits=torch.ones(2, 6), k=2) | options)


def check_router(way, tokens, hidden, experts, dtype, weight_dtype, masked, frozen=None, **options):
    router = moe_ops.nn.Router(
        hidden, experts, 3, balance_loss=0.7, z_loss=0.2, device=way.device, dtype=weight_dtype, **options
    )
    if options.pop("selection_bias", False):
        options["selection_bias"] = router.selection_bias.normal_(std=0.1)
    x = torch.randn(tokens, hidden, device=way.device).to(dtype)
    # Among thousands of tokens, some have logits that fp32 cannot tell apart.
    near_ties = ((x.double() @ router.weight.double().T).topk(4).values.diff().abs() < 1e-5).any(1)
    x = torch.where(near_ties.unsqueeze(1), x[~near_ties][0], x).requires_grad_(frozen != "tokens")
    router.weight.requires_grad_(frozen != "weight")
    mask = torch.rand(tokens, device=way.device) < (0.8 if masked else 2)
    ids, probs, loss, counts = way(router)(x, mask if masked else None)
    upstream = torch.randn_like(probs)
    ((probs * upstream).sum() + tokens * loss).backward()

    wide_x, weight = (each.detach().double().requires_grad_() for each in (x, router.weight))
    logits = wide_x[mask] @ weight.T
    expected_ids, expected = reference(logits, 3, **options)
    loads, scores = expected_ids.flatten().bincount(minlength=experts), SCORES[router.score](logits)
    balance = experts * (loads.double() / loads.sum() * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    expected_loss = 0.7 * balance + 0.2 * logits.logsumexp(1).square().mean()
    ((expected * upstream[mask]).sum() + tokens * expected_loss).backward()
    assert torch.equal(ids[mask], expected_ids) and torch.equal(counts.long(), loads)
    assert (ids[~mask] == -1).all() and (probs[~mask] == 0).all()
    assert_near(probs[mask], expected, TOLERANCE[FP32], "probs")
    assert_near(loss, expected_loss, TOLERANCE[FP32], "loss")
    for ours, theirs in ((x, wide_x), (router.weight, weight)):
        if not ours.requires_grad:
            continue
        one_rounding = relative_error(theirs.grad.to(ours.dtype), theirs.grad)
        assert_near(ours.grad, theirs.grad, one_rounding + TOLERANCE[FP32], "gradient")
    way.assert_ran("router_product", "top_k", "router_totals", "top_k_backward")


@pytest.mark.parametrize(
    ("sizes", "dtype", "weight_dtype", "masked", "options"),
    [
        ((150, 72, 136), BF16, BF16, False, dict(renormalize=True)),
        ((37, 150, 12), FP16, FP16, True, dict(score="sqrtsoftplus")),
        ((37, 33, 9), FP16, FP32, False, {}),
    ],
)
def test_router(eager, sizes, dtype, weight_dtype, masked, options):
    check_router(eager, *sizes, dtype, weight_dtype, masked, **options)


def test_a_router_whose_weight_gradient_is_split(way):
    check_router(way, 530, 40, 6, BF16, FP32, True, score="sigmoid", selection_bias=True, scale=2.5, **GROUPS)
    assert not way.ran("router_sum")


@pytest.mark.parametrize("frozen", ["tokens", "weight"])
def test_a_router_with_one_gradient(fast, frozen):
    check_router(fast, 530, 40, 6, BF16, BF16, False, frozen)
    assert fast.ran("router_sum") == (frozen == "tokens")


def test_an_eager_step_of_a_router_is_six_launches_and_no_dispatch(kernels):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check_router(kernels, 530, 40, 6, BF16, BF16, False, renormalize=True)
    assert not [event.name for event in profile.events() if event.name.startswith("moe::")]
    assert len(kernels.launched) == 6


def test_a_routers_numbers_are_arguments_of_its_launches(kernels):
    launches = []
    with watching_launches(launches.append):
        check_router(kernels, 37, 33, 9, BF16, BF16, False, scale=2.5)
    holders = {name for each in launches for name, value in each.arguments.items() if value in (2.5, 0.7 * 9 / 3, 0.2)}
    assert holders == {"factors_scale", "factors_balance", "factors_z"}


@pytest.mark.parametrize(("balance", "z"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_a_graph_serves_a_routers_later_numbers(plain, balance, z):
    router, x, counter = moe_ops.nn.Router(8, 6, 2), torch.randn(9, 8), CompileCounterWithBackend("aot_eager")

    def formula(x):
        logits = x @ router.weight.double().T
        ids, probs = reference(logits, 2, scale=router.scale)
        load = 6 * (ids.flatten().bincount(minlength=6) / 18 * logits.softmax(1).mean(0)).sum()
        loss = router.balance_loss * load + router.z_loss * logits.logsumexp(1).square().mean()
        return probs + loss + reference(x, 2, scale=router.scale)[1]

    @torch.compile(backend=counter, fullgraph=True)
    def routed(x):
        output = router(x)
        return output.probs + output.aux_loss + moe_ops.top_k(x, 2, scale=router.scale)[1]

    for value in (0.3, 0.5, 1.7, 2.0):
        router.scale, router.balance_loss, router.z_loss = 1 + value, balance * value, z * value / 2
        assert_matches(routed, formula, (x.requires_grad_(),), tolerance=TOLERANCE[FP32])
    assert counter.frame_count == 2


def test_an_ordinary_router_lets_no_bad_option_pass(kernels):
    router = moe_ops.nn.Router(8, 4, 2, device=kernels.device)
    x = torch.ones(3, 8, device=kernels.device, dtype=BF16)
    router(x)
    router.top_k = 5
    with pytest.raises(ValueError, match=r"nn\.Router: top_k must be at most the 4 eligible experts"):
        router(x)


@pytest.mark.gpu
@pytest.mark.parametrize("weight_dtype", [BF16, FP32])
def test_a_router_with_tall_tiles(fast, weight_dtype):
    check_router(fast, 9000, 256, 128, BF16, weight_dtype, False, renormalize=True)


def test_no_tokens(eager):
    router = moe_ops.nn.Router(8, 4, 2, balance_loss=1.0, z_loss=1.0, device=eager.device)
    ids, probs, loss, counts = router(torch.ones(0, 8, device=eager.device, dtype=BF16, requires_grad=True))
    (probs.sum() + loss).backward()
    assert ids.shape == (0, 2) and loss == 0 and counts.tolist() == [0] * 4 and not router.weight.grad.any()
    assert moe_ops.top_k(torch.ones(3, 0, 4, device=eager.device), 2)[1].shape == (3, 0, 2)
    eager.allow_no_kernel()
