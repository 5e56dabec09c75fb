"""`expert_ids=` on `top_k` and the modules, against float64 formulas."""

import pytest
import torch

import moe_ops

from ...support.compare import TOLERANCE, assert_matches, assert_near
from .test_top_k import BF16, FP32, FP64, GROUPS, SCORES, reference


def replayed(logits, k, expert_ids, **options):
    ids = reference(logits, k, **options)[0]
    for token, row in enumerate(expert_ids.reshape(-1, k).tolist()):
        if all(0 <= each < logits.shape[-1] for each in row):
            ids.view(-1, k)[token] = torch.tensor(row)
    probs = SCORES[options.get("score", "softmax")](logits).gather(-1, ids)
    return ids, options.get("scale", 1) * (probs / probs.sum(-1, keepdim=True) if options.get("renormalize") else probs)


def given_ids(tokens, experts, device, dtype=torch.int64):
    """With repeats, a free row and ids out of range."""
    ids = torch.randint(experts, (3, tokens)).T
    ids[0], ids[1], ids[2, 1], ids[3, 0], ids[4, 2], ids[5, 1] = -1, 2, experts, -1, ids[4, 0], 2**32 + 1
    return ids.to(device, dtype)


@pytest.mark.parametrize(
    ("dtype", "id_dtype", "experts", "options"),
    [
        (FP32, torch.int64, 16, {}),
        (BF16, torch.uint8, 130, dict(renormalize=True)),
        (FP32, torch.int32, 15, dict(score="sigmoid", renormalize=True, scale=2.5, **GROUPS)),
        (FP64, torch.uint16, 7, dict(score="sqrtsoftplus")),
    ],
)
def test_values_and_gradients(eager, dtype, id_dtype, experts, options):
    logits = (3 * torch.randn(1, 19, experts, device=eager.device)).to(dtype).requires_grad_()
    options = dict(options, expert_ids=given_ids(19, experts, eager.device, id_dtype)[None])
    assert_matches(moe_ops.top_k, replayed, (logits, 3), options, tolerance=TOLERANCE[dtype])
    eager.assert_ran("top_k", "top_k_backward")


@pytest.mark.parametrize("renormalize", [False, True])
def test_its_own_choice_gives_the_same_bits(eager, renormalize):
    logits = torch.randn(40, 24, device=eager.device)
    ids, probs = moe_ops.top_k(logits, 4, renormalize=renormalize)
    again = moe_ops.top_k(logits, 4, renormalize=renormalize, expert_ids=ids)
    assert torch.equal(again[0], ids) and torch.equal(again[1], probs) and again[0].data_ptr() != ids.data_ptr()
    assert moe_ops.top_k(logits[:0], 4, expert_ids=ids[:0])[1].shape == (0, 4)


def test_one_graph_serves_every_token_count(kernels):
    compiled = torch.compile(moe_ops.top_k, fullgraph=True, dynamic=True)
    for tokens, stance in ((9, "default"), (70, "fail_on_recompile")):
        logits = torch.randn(tokens, 6, device=kernels.device, requires_grad=True)
        options = dict(renormalize=True, expert_ids=given_ids(tokens, 6, kernels.device))
        with torch.compiler.set_stance(stance):
            assert_matches(compiled, replayed, (logits, 3), options, tolerance=TOLERANCE[FP32])
    assert kernels.templates() == {"top_k", "top_k_backward"}


@pytest.mark.parametrize(("dtype", "masked"), [(BF16, False), (FP32, True)])
def test_a_routers_counts_and_losses_follow_the_ids(eager, dtype, masked):
    options = dict(score="sigmoid", renormalize=True)
    router = moe_ops.nn.Router(16, 6, 3, balance_loss=0.7, device=eager.device, **options)
    x, given = torch.randn(2, 10, 16, device=eager.device).to(dtype), given_ids(20, 6, eager.device).reshape(2, 10, 3)
    mask = torch.arange(20, device=eager.device).view(2, 10) < (15 if masked else 20)
    ids, probs, loss, counts = router(x, mask if masked else None, expert_ids=given)
    upstream = torch.randn_like(probs)
    ((probs * upstream).sum() + loss).backward()

    weight = router.weight.detach().double().requires_grad_()
    logits = x[mask].double() @ weight.T
    expected_ids, expected = replayed(logits, 3, given[mask], **options)
    loads, scores = expected_ids.flatten().bincount(minlength=6), logits.sigmoid()
    expected_loss = 0.7 * 6 * (loads / loads.sum() * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    ((expected * upstream[mask]).sum() + expected_loss).backward()
    assert torch.equal(ids[mask], expected_ids) and (ids[~mask] == -1).all() and torch.equal(counts.long(), loads)
    for ours, theirs in ((probs[mask], expected), (loss, expected_loss), (router.weight.grad, weight.grad)):
        assert_near(ours, theirs, TOLERANCE[FP32])
    eager.assert_ran("top_k", "router_totals", "top_k_backward")


def test_a_layer_runs_the_given_experts(plain):
    layer, x, given = moe_ops.nn.MoE(8, 8, 6, 3), torch.randn(9, 8), given_ids(9, 6, "cpu")
    ids, probs = replayed(x @ layer.router.weight.T, 3, given)
    for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert_near(call(x, expert_ids=given).output, layer.experts(x, ids, probs), TOLERANCE[FP32])


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (torch.zeros(4, 2), TypeError, "must have one of the dtypes"),
        (torch.zeros(4, 2).bool(), TypeError, "must have one of the dtypes"),
        (torch.zeros(3, 2).long(), ValueError, r"must have .*\[4, 2\], got \[3, 2\]"),
        (torch.zeros(2, 4).long(), ValueError, r"must have .*\[4, 2\], got \[2, 4\]"),
        (torch.zeros(8).long(), ValueError, r"must have .*\[4, 2\], got \[8\]"),
    ],
)
def test_bad_ids(eager, given, error, words):
    x, layer = torch.randn(4, 8, device=eager.device, dtype=BF16), moe_ops.nn.MoE(8, 8, 4, 2, device=eager.device)
    moe_ops.top_k(x, 2, expert_ids=torch.zeros(4, 2, device=eager.device).long())
    for call in (lambda **ids: moe_ops.top_k(x, 2, **ids), lambda **ids: layer(x, **ids)):
        with pytest.raises(error, match=f"expert_ids {words}"):
            call(expert_ids=given.to(eager.device))
