"""`moe_ops.nn`, against float64 definitions that go token by token."""

import copy
import math
import pickle
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from moe_ops import nn

from ..support import reference
from ..support.compare import TOLERANCE, assert_near
from ..support.paths import generated_code, op_calls_in, templates_in

E, K, H, I = 8, 3, 16, 24
DEEPSEEK = dict(score="sigmoid", renormalize=True, scale=2.5, selection_bias=True, num_groups=4, top_groups=2)
LOSSES = dict(balance_loss=0.3, z_loss=0.02)
EVERYTHING = dict(
    **DEEPSEEK, **LOSSES, num_shared_experts=2, bias=True, capacity_factor=0.7, drop_policy="probability",
    track_counts=True,
)  # fmt: skip
MAKERS = {
    "GroupedLinear": lambda **options: nn.GroupedLinear(E, H, I, bias=True, **options),
    "Experts": lambda **options: nn.Experts(E, H, I, bias=True, **options),
    "LinearCrossEntropyLoss": lambda **options: nn.LinearCrossEntropyLoss(H, 50, bias=True, **options),
    "Router": lambda **options: nn.Router(H, E, K, **DEEPSEEK, **LOSSES, **options),
    "MoE": lambda **options: nn.MoE(H, I, E, K, **EVERYTHING, **options),
}
every_module = pytest.mark.parametrize("name", MAKERS)


def inputs_for(name, tokens, device="cpu", dtype=None):
    x = torch.randn(tokens, H, device=device, dtype=dtype, requires_grad=True)
    ids = torch.randint(E, (tokens, K), device=device)
    return {
        "GroupedLinear": (x, torch.full((E,), tokens, device=device)),
        "Experts": (x, ids, torch.rand(tokens, K, device=device)),
        "LinearCrossEntropyLoss": (x, ids[:, 0]),
    }.get(name, (x,))


def total(outputs):
    return sum(output.sum() for output in tree_leaves(outputs) if output.requires_grad)


def routed(router, x, mask=None):
    tokens = x.reshape(-1, H)
    live = [True] * len(tokens) if mask is None else mask.flatten().tolist()
    logits = tokens @ router.weight.T
    scores = logits.softmax(1) if router.score == "softmax" else 1 / (1 + torch.exp(-logits))
    ids, size = [], E // router.num_groups
    for merits in (scores + (0 if router.selection_bias is None else router.selection_bias)).tolist():
        groups = sorted(range(router.num_groups), key=lambda g: -sum(sorted(merits[g * size : (g + 1) * size])[-2:]))
        eligible = [expert for expert in range(E) if expert // size in groups[: router.top_groups]]
        ids.append(sorted(eligible, key=lambda expert: -merits[expert])[:K])
    ids, live = torch.tensor(ids, device=x.device), torch.tensor(live, device=x.device)
    probs = scores.gather(1, ids)
    probs = router.scale * (probs / probs.sum(1, keepdim=True) if router.renormalize else probs) * live[:, None]
    ids = ids.masked_fill(~live[:, None], -1)
    counts = F.one_hot(ids[live], E).sum((0, 1))
    mean_shares = (scores / scores.sum(1, keepdim=True))[live].mean(0)
    balance = E * (counts.double() / counts.sum() * mean_shares).sum()
    aux_loss = router.balance_loss * balance + router.z_loss * (logits[live].exp().sum(1).log() ** 2).mean()
    return ids.view(*x.shape[:-1], K), probs.view(*x.shape[:-1], K), aux_loss, counts.int()


def through_experts(module, x, ids, probs, capacity=None):
    weights = dict(module.named_parameters(recurse=False))
    options = dict(activation=module.activation, alpha=module.alpha, limit=module.limit, capacity=capacity)
    return reference.experts(x.reshape(-1, H), ids.view(-1, K), probs.view(-1, K), **weights, **options).view(x.shape)


def whole_layer(moe, x, mask=None):
    ids, probs, aux_loss, counts = routed(moe.router, x, mask)
    if moe.capacity_factor is not None:
        capacity = max(math.ceil(Fraction(str(moe.capacity_factor)) * ids.numel() / E), moe.min_capacity)
        ids, likelihoods = ids.clone(), probs.flatten().tolist()
        for expert in range(E):
            slots = (ids.flatten() == expert).nonzero().flatten().tolist()
            if moe.drop_policy == "probability":
                slots.sort(key=lambda slot: -likelihoods[slot])
            ids.view(-1)[slots[capacity:]] = -1
    y = through_experts(moe.experts, x, ids, probs)
    if (shared := moe.shared) is not None:
        gate, up = F.linear(x, shared.w_up, shared.up_bias).chunk(2, -1)
        y = y + F.linear(F.silu(gate) * up, shared.w_down, shared.down_bias)
    return y, aux_loss, counts


def check(module, definition, x, *rest, call=None, dtype=None):
    """Compares results and all gradients with `definition`, run on a float64 copy of the module."""
    for name, buffer in module.named_buffers():
        if name.endswith("selection_bias"):
            buffer.normal_(std=0.1)
    wide, wide_x = copy.deepcopy(module).double(), x.detach().double().requires_grad_()
    outputs = tree_leaves((module if call is None else call)(x.requires_grad_(), *rest))
    pairs = list(zip(outputs, tree_leaves(definition(wide, wide_x, *rest)), strict=True))
    tolerance = TOLERANCE[dtype or x.dtype]
    for ours, theirs in pairs:
        assert_near(ours, theirs, tolerance)
    ours, theirs = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    upstream, leaves = [torch.randn_like(each) for each in ours], {"x": x, **dict(module.named_parameters())}
    gradients = torch.autograd.grad(ours, list(leaves.values()), upstream)
    expected = torch.autograd.grad(theirs, [wide_x, *wide.parameters()], [each.double() for each in upstream])
    for (name, leaf), gradient, wanted in zip(leaves.items(), gradients, expected, strict=True):
        assert gradient.dtype == leaf.dtype
        assert_near(gradient, wanted, 2 * tolerance, name)
    return outputs


@pytest.mark.parametrize("bias", [False, True])
def test_grouped_linear(path, bias):
    module = nn.GroupedLinear(3, H, I, bias, device=path.device)
    assert module.weight.shape == (3, I, H)
    rows, offsets = torch.randn(12, H, device=path.device), torch.tensor([5, 5, 11], device=path.device)
    check(module, lambda m, x, ends: reference.grouped_mm(x, m.weight.mT, ends, m.bias), rows, offsets)
    path.assert_ran("grouped_mm", "wgrad")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "relu2"},
        {"activation": "swiglu_oss", "alpha": 1.2, "limit": 0.3, "bias": True},
        {"activation": torch.nn.PReLU(), "gated": False},
        {"activation": F.glu, "gated": True},
    ],
    ids=["swiglu", "ungated", "oss", "module", "function"],
)
def test_experts(plain, options):
    ids, probs = torch.randint(-1, E, (2, 5, K)), torch.rand(2, 5, K)
    check(nn.Experts(E, H, I, **options), through_experts, torch.randn(2, 5, H), ids, probs)
    plain.assert_ran()


def test_loss(path):
    options = dict(reduction="sum", ignore_index=3, label_smoothing=0.1, softcap=2.0, logit_scale=3.0, z_loss=0.01)
    module = nn.LinearCrossEntropyLoss(H, 7, bias=True, weight=torch.rand(7), device=path.device, **options)
    x, target = torch.randn(2, 5, H, device=path.device), torch.arange(10, device=path.device).view(2, 5) % 7
    head = module.linear

    def definition(m, x, target):
        return reference.linear_cross_entropy(x, m.linear.weight, target, m.linear.bias, m.weight, **options)

    check(module, definition, x, target)
    assert_near(module.logits(x), reference.logits(x, head.weight, head.bias, 2.0, 3.0), 1e-6)
    path.assert_ran("logit_stats")


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"renormalize": True, **LOSSES}, {**DEEPSEEK, **LOSSES}, {"num_groups": 8, "top_groups": 4}],
    ids=str,
)
def test_router(plain, options, masked):
    check(nn.Router(H, E, K, **options), routed, torch.randn(2, 9, H), torch.rand(2, 9) < 0.7 if masked else None)
    plain.assert_ran()


def test_router_scores_in_fp32(plain):
    router, x = nn.Router(H, E, K, dtype=torch.bfloat16), torch.randn(40, H).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        probs = router(x).probs
    assert probs.dtype == torch.float32
    assert_near(probs, routed(router.double(), x.double())[1], 1e-6)


def test_router_survives_saturation_and_masked_nan(plain):
    router = nn.Router(H, E, K, **DEEPSEEK, **LOSSES)
    torch.nn.init.ones_(router.weight)
    x = torch.tensor([[-100.0], [math.nan], [1.0]]).expand(3, H)
    outputs = router(x, torch.tensor([True, False, True]))
    total(outputs).backward()
    assert all(each.isfinite().all() for each in (*outputs, router.weight.grad))
    assert outputs.counts.sum() == 2 * K


def test_selection_bias_evens_the_load_and_stays_fp32(plain):
    router, x = nn.Router(H, E, K, selection_bias=True), torch.randn(200, H) + 1
    before = router(x).counts
    for _ in range(100):
        router.update_selection_bias(router(x).counts, 0.003)
    assert router(x).counts.float().std() < before.float().std() / 4
    bias = router.selection_bias.clone()
    assert torch.equal(router.bfloat16().selection_bias, bias)
    assert router.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"capacity_factor": 0.5},
        {"capacity_factor": 0.1, "min_capacity": 3, "drop_policy": "probability"},
        {"num_shared_experts": 1, "shared_intermediate_size": 5},
    ],
    ids=str,
)
def test_moe(plain, options):
    check(nn.MoE(H, I, E, K, **options), whole_layer, torch.randn(2, 9, H), torch.rand(2, 9) < 0.8)
    plain.assert_ran()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_moe_with_every_option_and_fp32_weights(path, dtype):
    x = torch.randn(2, 9, H, device=path.device, dtype=dtype)
    y, aux_loss, counts = check(MAKERS["MoE"](device=path.device), whole_layer, x)
    assert (y.dtype, aux_loss.dtype, counts.dtype, counts.device) == (dtype, torch.float32, torch.int32, x.device)
    path.assert_ran("up_projection", "wgrad")


def test_moe_under_autocast_and_checkpointing(plain):
    moe = MAKERS["MoE"]()
    call = torch.autocast("cpu", torch.bfloat16)(lambda x: checkpoint(moe, x, use_reentrant=False))
    assert check(moe, whole_layer, torch.randn(9, H), call=call, dtype=torch.bfloat16)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["GroupedLinear", "Experts", "MoE"])
def test_fp8_reaches_the_products(plain, name):
    exact, rounded, inputs = MAKERS[name](), MAKERS[name](fp8="row"), inputs_for(name, 20)
    rounded.load_state_dict(exact.state_dict())
    ours, theirs = (tree_leaves(module(*inputs))[0] for module in (rounded, exact))
    assert 1e-3 < (ours - theirs).norm() / theirs.norm() < 0.1


def test_moe_compiles_once_for_any_token_count(kernels):
    moe = MAKERS["MoE"](device=kernels.device)
    compiled = torch.compile(moe, fullgraph=True, dynamic=True)
    with generated_code() as codes:
        for length in (9, 5, 13):
            check(moe, whole_layer, torch.randn(2, length, H, device=kernels.device), call=compiled)
    forward, backward = codes
    assert templates_in(forward).count("up_projection") == 2
    assert "wgrad" in templates_in(backward)
    assert not op_calls_in(forward + backward)
    assert not kernels.launched
    assert moe.total_counts.sum() == 2 * (9 + 5 + 13) * K


@pytest.mark.parametrize("name", ["GroupedLinear", "LinearCrossEntropyLoss"])
def test_other_modules_compile_once_too(plain, name):
    module = MAKERS[name]()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        inputs = inputs_for(name, tokens)
        with torch.compiler.set_stance(stance):
            assert_near(compiled(*inputs), module(*inputs), 1e-6)


@every_module
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_no_tokens(plain, name, backend):
    module = MAKERS[name]()
    outputs = torch.compile(module, backend=backend, fullgraph=True) if backend else module
    result = total(outputs(*inputs_for(name, 0)))
    result.backward()
    assert result == 0
    assert all(each.grad.shape == each.shape and not each.grad.any() for each in module.parameters())


@every_module
def test_on_the_meta_device(name):
    """Meta tensors have no values, so this also shows that no module reads one."""
    module = MAKERS[name](device="meta", dtype=torch.bfloat16)
    total(module(*inputs_for(name, 5, "meta", torch.bfloat16))).backward()
    assert all(each.grad.is_meta and each.dtype == torch.bfloat16 for each in module.parameters())

    module.to_empty(device="cpu")
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.detach().fill_(100)
    module.reset_parameters()
    assert not any(buffer.any() for buffer in module.buffers())
    for key, parameter in module.named_parameters():
        fan_in = (2 * I if "shared" in key else I) if "down" in key else H
        assert 0.6 < parameter.abs().max() * fan_in**0.5 < 1.01, key


def test_class_weights_survive_the_meta_device():
    weight = torch.rand(7)
    module = nn.LinearCrossEntropyLoss(H, 7, weight=weight, device="meta")
    module.to_empty(device="cpu").reset_parameters()
    assert torch.equal(module.weight, weight)


@pytest.mark.gpu
def test_moe_never_waits(kernels):
    moe, inputs = MAKERS["MoE"](device="cuda"), inputs_for("MoE", 64, "cuda", torch.bfloat16)
    total(moe(*inputs)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = moe(*inputs)
        total(outputs).backward()
        moe.router.update_selection_bias(outputs.counts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    kernels.assert_ran("up_projection", "wgrad")


def test_running_total(plain):
    moe, x = MAKERS["MoE"](), torch.randn(9, H)
    counts = moe(x).counts + moe(-x).counts
    moe.eval()(x)
    assert torch.equal(moe.total_counts, counts.long())
    assert "total_counts" not in moe.state_dict()
    assert moe.to("meta").total_counts.is_meta


def test_capacity_factor_can_change(plain):
    moe, x = nn.MoE(H, I, E, K, capacity_factor=0.2), torch.randn(20, H)
    tight = moe(x).output
    moe.capacity_factor = None
    assert not torch.allclose(check(moe, whole_layer, x)[0], tight)


def test_repr_and_pickle(plain):
    moe, x = MAKERS["MoE"](), torch.randn(4, H)
    for words in ("capacity_factor=0.7", "top_k=3, score='sigmoid'", "num_experts=8, hidden_size=16", "bias=True"):
        assert words in repr(moe)
    assert repr(nn.GroupedLinear(2, 3, 4)) == "GroupedLinear(num_experts=2, in_features=3, out_features=4, bias=False)"
    assert torch.equal(pickle.loads(pickle.dumps(moe))(x).output, moe(x).output)


def test_a_stored_state_dict_loads_and_gives_the_stored_output(path):
    """Checkpoints that users have saved depend on these names and layouts. Never regenerate the file."""
    stored = torch.load(Path(__file__).parents[1] / "fixtures" / "moe.pt", map_location=path.device, weights_only=True)
    moe = nn.MoE(**stored["arguments"], device=path.device)
    moe.load_state_dict(stored["state_dict"], strict=True)
    for ours, theirs in zip(moe(stored["x"]), stored["outputs"], strict=True):
        assert_near(ours, theirs, TOLERANCE[torch.float32])
    path.assert_ran("up_projection")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: nn.GroupedLinear(0, H, I), ValueError, "GroupedLinear: num_experts must be at least 1, got 0"),
        (lambda: nn.GroupedLinear(E, H, I, fp8="e4m3"), ValueError, "GroupedLinear: fp8 must be one of"),
        (lambda: nn.Experts(E, H, 2.5), TypeError, "Experts: intermediate_size must be an int, got 2.5"),
        (lambda: nn.Experts(E, H, I, activation="tanh"), ValueError, "Experts: activation must be one of"),
        (lambda: nn.Experts(E, H, I, activation=torch.tanh), ValueError, "Experts: gated must say whether"),
        (lambda: nn.Experts(E, H, I, gated=False), ValueError, "Experts: gated must be True or None for 'swiglu'"),
        (lambda: nn.Experts(E, H, I)(torch.ones(2, 3, H), *torch.ones(2, 3, 2, K)), ValueError, "Experts: expert_ids"),
        (lambda: nn.LinearCrossEntropyLoss(H, 5, reduction="avg"), ValueError, "LinearCrossEntropyLoss: reduction"),
        (lambda: nn.Router(H, E, E + 1), ValueError, "Router: top_k must be at most the 8 eligible experts, got 9"),
        (lambda: nn.Router(H, E, K, num_groups=4), ValueError, "Router: top_k must be at most the 2 eligible"),
        (lambda: nn.Router(H, E, K, num_groups=3), ValueError, "Router: num_groups must divide num_experts = 8"),
        (lambda: nn.Router(H, E, K, top_groups=2), ValueError, "Router: top_groups must be at most num_groups = 1"),
        (lambda: nn.Router(H, E, K, score="relu"), ValueError, "Router: score must be one of"),
        (lambda: nn.Router(H, E, K)(torch.ones(2, H), torch.ones(3)), ValueError, "Router: mask must have the shape"),
        (lambda: nn.Router(H, E, K).update_selection_bias(torch.ones(E)), ValueError, "Router: there is no selection"),
        (lambda: MAKERS["Router"]().update_selection_bias(torch.ones(1)), ValueError, "Router: counts must have shape"),
        (lambda: nn.MoE(H, I, E, K, capacity_factor=0), ValueError, "MoE: capacity_factor must be positive"),
        (lambda: nn.MoE(H, I, E, K, drop_policy="probs"), ValueError, "MoE: drop_policy must be one of"),
        (lambda: nn.MoE(H, I, E, K, shared_intermediate_size=4), ValueError, "MoE: num_shared_experts, given a"),
        (lambda: nn.MoE(H, I, E, K)(torch.ones(2, 2 * H)), ValueError, r"MoE: x must have shape .*got \[2, 32\]"),
        (lambda: nn.MoE(H, I, E, K)(torch.ones(2, H).long()), TypeError, "MoE: x must have a floating-point dtype"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=f"moe_ops.nn.{words}"):
        call()
