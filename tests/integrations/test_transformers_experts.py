"""`experts_implementation="moe_ops"` against transformers' own eager experts."""

import os
from types import SimpleNamespace

import pytest
import torch

import moe_ops

transformers = pytest.importorskip("transformers")

from moe_ops.integrations.transformers import _gates, fuse_loss, register  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import (  # noqa: E402
    FAMILIES,
    assert_same_step,
    batch,
    experts_of,
    on_our_experts,
    recorded_calls,
    step,
    stock_model,
)
from ..support.paths import generated_code, op_calls_in, templates_in  # noqa: E402

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def compiled_whole(model):
    """The compiled model, and a list that its first call fills with the ops in its graph."""
    ops = []

    def backend(graph, inputs):
        ops.extend(str(node.target) for node in graph.graph.nodes if str(node.target).startswith("moe."))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(model, backend=backend, fullgraph=True), ops


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_eager_and_compiles_whole(plain, family):
    stock = stock_model(family)
    model, inputs = fuse_loss(on_our_experts(stock)), batch()
    with recorded_calls() as calls:
        assert_same_step(model, stock, inputs)
    assert calls == [FAMILIES[family][1], "loss"]
    compiled, ops = compiled_whole(model)
    assert_same_step(model, stock, inputs, compiled)
    assert ops == ["moe.experts", "moe.linear_cross_entropy"]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_on_the_kernels(kernels, family):
    stock = stock_model(family, kernels.device)
    assert_same_step(fuse_loss(on_our_experts(stock)), stock, batch(kernels.device))
    kernels.assert_ran("up_projection", "wgrad")


def test_inductor(kernels):
    stock = stock_model("qwen3_moe", kernels.device)
    # Under torch 2.11, Triton's interpreter gets Inductor's own kernel for an embedding's gradient wrong.
    stock.get_input_embeddings().requires_grad_(kernels.device == "cuda")
    model = fuse_loss(on_our_experts(stock))
    with generated_code() as codes:
        assert_same_step(model, stock, batch(kernels.device), torch.compile(model, fullgraph=True))
    code = "\n".join(codes)
    assert "_reduced_loss" in op_calls_in(code)
    assert "up_projection" in templates_in(code)


@pytest.mark.parametrize(
    ("family", "activation", "path"),
    [
        ("qwen3_moe", "gelu", "geglu"),
        ("qwen3_moe", "gelu_new", "geglu_tanh"),
        ("qwen3_moe", "relu", "reglu"),
        ("qwen3_moe", "swish", "swiglu"),
        ("qwen3_moe", "relu2", "general"),
        ("qwen3_moe", "quick_gelu", "general"),
        ("nemotron_h", "gelu", "gelu"),
        ("nemotron_h", "gelu_new", "general"),
    ],
)
def test_activations(plain, family, activation, path):
    stock = stock_model(family, **{"mlp_hidden_act" if family == "nemotron_h" else "hidden_act": activation})
    with recorded_calls() as calls:
        assert_same_step(on_our_experts(stock), stock, batch())
    assert calls == [path]


def experts_with_the_gate_of(owner, **settings):
    """Ours and stock. `owner` names a class of transformers, within `models` or else within `integrations`."""
    family, name = owner.split(".")
    path = f"integrations.{family}" if family == "finegrained_fp8" else f"models.{family}.modeling_{family}"
    gate = getattr(pytest.importorskip(f"transformers.{path}"), name)._apply_gate
    if settings.get("gate_softcap") and "gate_softcap" not in gate.__code__.co_names:
        pytest.skip("needs a release of transformers in which this gate has caps")
    stock = stock_model()
    stock.set_experts_implementation("batched_mm")
    experts = experts_of(stock)
    experts.__class__ = type(name, (type(experts),), {"_apply_gate": gate})
    vars(experts).update(settings)
    return experts_of(on_our_experts(stock)), experts


FP8_GATE = dict(swiglu_alpha=None, gate_softcap=None, limit_after_act=False, limit=0.6, swiglu_limit=0.6)


@pytest.mark.parametrize(
    ("owner", "settings", "path"),
    [
        ("deepseek_v4.DeepseekV4Experts", dict(limit=0.6), "swiglu_clamp_before"),
        ("deepseek_v4.DeepseekV4Experts", dict(limit=0.6, act_fn=torch.nn.GELU()), "general"),
        ("deepseek_v4.DeepseekV4Experts", dict(limit=torch.tensor(0.6)), "general"),
        ("glm5_next.Glm5NextTextExperts", dict(swiglu_limit=1, limit=0.3), "swiglu_clamp_before"),
        ("hy_v4.HYV4Experts", dict(swiglu_limit=0.6), "swiglu_clamp_before"),
        ("step3p7.Step3p7Experts", dict(limit=0.6), "swiglu_clamp_after"),
        ("bailing_hybrid.BailingHybridExperts", dict(limit=0.6, limit_after_act=True), "swiglu_clamp_after"),
        ("bailing_hybrid.BailingHybridExperts", dict(limit=None), "swiglu"),
        ("minimax_m3_vl.MiniMaxM3VLExperts", dict(swiglu_limit=0.6, swiglu_alpha=1.2), "swiglu_oss_halves"),
        ("openai_privacy_filter.OpenAIPrivacyFilterExperts", dict(limit=0.6, alpha=1.2), "swiglu_oss_halves"),
        ("finegrained_fp8.FP8Experts", FP8_GATE, "swiglu_clamp_before"),
        ("finegrained_fp8.FP8Experts", FP8_GATE | dict(swiglu_alpha=1.2), "swiglu_oss_halves"),
        ("finegrained_fp8.FP8Experts", FP8_GATE | dict(gate_softcap=2.0, up_softcap=3.0), "swiglu_softcap"),
    ],
)
@pytest.mark.every_version
def test_the_clamped_gates(plain, owner, settings, path):
    ours, stock = experts_with_the_gate_of(owner, **settings)
    x, ids, probs = torch.randn(9, 32, requires_grad=True), torch.randint(4, (9, 2)), torch.rand(9, 2)
    with recorded_calls() as calls:
        y, expected = ours(x, ids, probs), stock(x, ids, probs)
    assert calls == [path]
    assert_near(y, expected, 1e-5)
    assert_near(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (y, expected)), 1e-4)


@pytest.mark.every_version
def test_a_gate_whose_caps_are_modules(plain):
    ours, stock = experts_with_the_gate_of("inkling2.Inkling2Experts")
    capped = pytest.importorskip("transformers.models.inkling2.modeling_inkling2").Inkling2SoftcappedSwiGLU
    ours.act_fn = stock.act_fn = capped(SimpleNamespace(mlp_gate_softcap=0.4, mlp_up_softcap=0.9))
    arguments, (compiled, ops) = (torch.randn(9, 32), torch.randint(4, (9, 2)), torch.rand(9, 2)), compiled_whole(ours)
    assert_near(compiled(*arguments), stock(*arguments), 1e-5)
    assert ops == ["moe.experts"]
    with recorded_calls() as calls:
        assert_near(ours(*arguments), stock(*arguments), 1e-5)
        ours.act_fn.up_softcap.register_forward_hook(lambda module, args, out: 2 * out)
        assert_near(ours(*arguments), stock(*arguments), 1e-5)
    assert calls == ["swiglu_softcap", "general"]


def test_a_clamped_gate_is_found_while_compiling(plain):
    ours, stock = experts_with_the_gate_of("hy_v4.HYV4Experts", swiglu_limit=0.6)
    _gates._tried.cache_clear()
    arguments, (compiled, ops) = (torch.randn(9, 32), torch.randint(4, (9, 2)), torch.rand(9, 2)), compiled_whole(ours)
    for limit in (0.6, 0.9, 0.4, 1.1):
        ours.swiglu_limit = stock.swiglu_limit = limit
        assert_near(compiled(*arguments), stock(*arguments), 1e-5)
    assert ops == ["moe.experts"] * 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("where", ["class", "instance"])
def test_an_unknown_gate_is_called(plain, family, where):
    def _apply_gate(gate_up):
        return gate_up[:, ::2].clamp(max=0.5) * gate_up[:, 1::2].cos()

    stock = stock_model(family)
    stock.set_experts_implementation("batched_mm")  # unlike the eager loops, it always calls `_apply_gate`
    experts = experts_of(stock)
    if where == "class":
        experts.__class__ = type("Custom", (type(experts),), {"_apply_gate": staticmethod(_apply_gate)})
    else:
        experts._apply_gate = _apply_gate
    model = on_our_experts(stock)
    with recorded_calls() as calls:
        assert_same_step(model, stock, batch())
    assert calls == ["general"]
    if (family, where) == ("qwen3_moe", "instance"):
        compiled, ops = compiled_whole(model)
        assert_same_step(model, stock, batch(), compiled)
        assert ops.count("moe.grouped_mm") == 2


def test_post_expert_norm_precedes_the_weighting_and_foreign_ids_drop(plain):
    experts = experts_of(on_our_experts(stock_model()))
    gains = torch.randn(4, 32, requires_grad=True)
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda rows, ids: torch.rms_norm(rows, [32], eps=1e-6) * gains[ids]
    x, probs = torch.randn(5, 32, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    ids = torch.tensor([[0, 3], [4, 3], [4, 4], [2, 0], [3, 2]])  # 4 lives on another rank; 1 is empty

    local = ids.clamp(max=3)
    hidden = experts._apply_gate(torch.einsum("th,tknh->tkn", x, experts.gate_up_proj[local]))
    rows = experts._apply_post_expert_norm(torch.einsum("tki,tkhi->tkh", hidden, experts.down_proj[local]), local)
    expected, y = (rows * (probs * (ids < 4)).unsqueeze(2)).sum(1), experts(x, ids, probs)
    assert_near(y, expected, 1e-5)
    leaves = [x, probs, gains, *experts.parameters()]
    for ours, theirs in zip(*(torch.autograd.grad(out.square().sum(), leaves) for out in (y, expected)), strict=True):
        assert_near(ours, theirs, 1e-4)


def test_weights_are_not_copied_and_the_input_dtype_returns(plain, monkeypatch):
    from moe_ops import _functions

    experts, seen, layer = experts_of(on_our_experts(stock_model("gpt_oss"))), [], _functions.experts
    monkeypatch.setattr(_functions, "experts", lambda *args, **kwargs: seen.extend(args[3:]) or layer(*args, **kwargs))
    x, ids, probs = torch.randn(3, 32), torch.randint(4, (3, 2)), torch.rand(3, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert experts(x, ids, probs).dtype == torch.float32
    assert [weight.data_ptr() for weight in seen] == [experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()]
    assert experts.bfloat16()(x.bfloat16(), ids, probs).dtype == torch.bfloat16


def test_fp8_under_a_name_of_its_own(plain):
    register("moe_ops_fp8", fp8="row")
    model, inputs = on_our_experts(stock_model()), batch()
    exact = step(model, inputs)[0].loss.item()
    model.set_experts_implementation("moe_ops_fp8")
    assert 1e-6 < abs(step(model, inputs)[0].loss.item() / exact - 1) < 0.05
    with pytest.raises(ValueError, match=r"register: fp8 must be one of .* got 'e4m3'"):
        register(fp8="e4m3")


def test_prequantised_experts(plain):
    register("moe_ops_fp8", fp8="block")
    model, inputs = on_our_experts(stock_model()), batch()
    model.set_experts_implementation("moe_ops_fp8")
    expected = step(model, inputs)
    with moe_ops.nn.prequantized(model):
        found = step(model, inputs)
        torch.testing.assert_close((found[0].loss, found[1]), (expected[0].loss, expected[1]), rtol=0, atol=0)
        experts_of(model).down_proj.data.mul_(2)
        with pytest.raises(RuntimeError, match="w_down has changed since prequantize"):
            model(**inputs)
    model(**inputs)


@pytest.mark.skipif(os.environ.get("MOE_OPS_TEST_GRANITE") != "1", reason="downloads 2.7 GB: MOE_OPS_TEST_GRANITE=1")
def test_granite_checkpoint(plain):
    register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    text = tokenizer("A mixture of experts sends each token to a few small networks, and", return_tensors="pt")
    results = []
    for implementation in ("eager", "moe_ops"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            GRANITE, dtype=torch.float32, experts_implementation=implementation
        )
        if implementation == "moe_ops":
            fuse_loss(model, in_eval=True)
        with torch.no_grad(), recorded_calls() as calls:
            loss = model(**text, labels=text.input_ids).loss.item()
            continued = model.generate(**text, max_new_tokens=16, do_sample=False)
        results.append((loss, tokenizer.decode(continued[0]), set(calls)))
        del model
    print(*results, sep="\n")
    assert results[1] == (pytest.approx(results[0][0], rel=1e-5), results[0][1], {"swiglu", "loss"})
