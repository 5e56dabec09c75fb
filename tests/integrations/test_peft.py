"""PEFT's adapters on our experts, against PEFT's own code on stock experts."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

from peft.tuners.lora.layer import ParamWrapper  # noqa: E402

import moe_ops  # noqa: E402
from moe_ops.integrations import _declining  # noqa: E402
from moe_ops.integrations.transformers import fuse_loss, optimize, register  # noqa: E402
from moe_ops.integrations.transformers._patches import experts_adapters  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import (  # noqa: E402
    FAMILIES,
    assert_same_step,
    batch,
    experts_of,
    on_our_experts,
    step,
    stock_model,
)


def config_for(model, **options):
    """By default the two projections get different ranks."""
    experts = experts_of(model)
    names = [f"experts.{name}" for name, weight in experts.named_parameters() if weight.ndim == 3]
    defaults = dict(r=3, lora_alpha=5, target_parameters=names, rank_pattern={"down_proj": 2}, init_lora_weights=False)
    return peft.LoraConfig(target_modules=[], **defaults | options)


def pair(family="qwen3_moe", device="cpu", **options):
    """A model on our experts, and its stock twin with the same adapters."""
    base = stock_model(family, device)
    model, stock = (peft.get_peft_model(each, config_for(base, **options)) for each in (on_our_experts(base), base))
    model.load_state_dict(stock.state_dict())
    return model, stock


@contextlib.contextmanager
def merging():
    """Yields a function that lists the modules whose weight PEFT's own code has merged for a call."""
    parametrize = torch.nn.utils.parametrize
    with mock.patch.object(parametrize, "register_parametrization", wraps=parametrize.register_parametrization) as spy:
        yield lambda: [call.args[0] for call in spy.call_args_list]


def assert_fused(model, stock, inputs=None, call=None):
    with merging() as merged:
        output = assert_same_step(model, stock, inputs or batch(), call)
    assert experts_of(stock) in merged() and experts_of(model) not in merged()
    return output


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_stock(plain, family):
    assert_fused(*pair(family))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_on_the_kernels(kernels, family):
    assert_fused(*pair(family, kernels.device), batch(kernels.device))
    kernels.assert_ran("up_projection", "narrow_wgrad")
    assert not kernels.ran("wgrad")


@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        ("llama4_text", {"intermediate_size_mlp": 24, "head_dim": 16}, ["experts.gate_up_proj", "experts.down_proj"]),
        ("jetmoe", {"kv_channels": 8, "num_attention_heads": 4}, ["input_linear.weight", "output_linear.weight"]),
    ],
)
def test_families_without_the_interface(plain, family, settings, targets):
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=targets, init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(family, num_local_experts=4, **settings), config)
    optimize(model := copy.deepcopy(stock))
    with merging() as merged:
        assert_same_step(model, stock, batch())
    assert merged() and not set(merged()) & set(model.modules())
    assert_same_step(model, stock, batch(), torch.compile(model, backend="eager", fullgraph=True))


def test_an_activation_that_is_not_fused(plain):
    model, stock = pair()
    experts_of(model).act_fn = experts_of(stock).act_fn = torch.nn.Softplus()
    assert_fused(model, stock)


def test_switching_adapters(plain):
    (model, stock), inputs = pair(target_parameters=["experts.down_proj"], use_rslora=True), batch()
    for each in (model, stock):
        each.add_adapter("second", config_for(each, target_parameters=["experts.down_proj"], lora_alpha=1))
    model.load_state_dict(stock.state_dict())
    losses = []
    for active in (["default"], ["second"], ["default", "second"]):
        for each in (model, stock):
            each.base_model.set_adapter(active)
        losses.append(assert_fused(model, stock, inputs).loss.item())
    with torch.no_grad():
        with model.disable_adapter(), stock.disable_adapter():
            assert_near(bare := model(**inputs).logits, stock(**inputs).logits, 1e-5)
        adapted = model(**inputs).logits
        model.merge_adapter()
        assert_near(model(**inputs).logits, adapted, 1e-5)
        model.unmerge_adapter()
        assert_near(model(**inputs).logits, adapted, 1e-5)
        assert_near(model.merge_and_unload()(**inputs).logits, adapted, 1e-5)
    assert len(set(losses)) == 3 and not torch.allclose(bare, adapted, atol=1e-4)


def test_saved_adapters_load_both_ways(plain, tmp_path):
    base, inputs = stock_model("gpt_oss"), batch()
    for source, target in ((on_our_experts(base), copy.deepcopy(base)), (copy.deepcopy(base), on_our_experts(base))):
        saved = peft.get_peft_model(source, config_for(base))
        saved.save_pretrained(tmp_path)
        assert_near(peft.PeftModel.from_pretrained(target, tmp_path)(**inputs).logits, saved(**inputs).logits, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(plain, reentrant):
    model, stock = pair()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_fused(model, stock)


def test_it_compiles_whole_and_once(plain):
    (model, stock), graphs = pair(), []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if str(node.target).startswith("moe.")])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(fuse_loss(model), backend=backend, fullgraph=True)
    for _ in range(2):
        assert_same_step(model, stock, batch(), compiled)
    assert graphs == [["moe.experts", "moe.linear_cross_entropy"]]


def test_fp32_adapters_over_bf16_get_fp32_gradients(plain):
    base = on_our_experts(stock_model().bfloat16())
    model = peft.get_peft_model(base, config_for(base))
    trained, seen = [each for each in model.parameters() if each.requires_grad], []
    for each in trained:
        each.register_hook(lambda grad: seen.append((grad.dtype, grad.is_contiguous())))
    step(model, batch())
    assert seen == [(torch.float32, True)] * 4


def test_what_is_not_fused_runs_pefts_code_and_says_so_once(plain, monkeypatch):
    monkeypatch.setattr(_declining, "_warned", set())
    model, stock = pair("gpt_oss", target_parameters=["experts.gate_up_proj", "experts.down_proj_bias"])
    with warnings.catch_warnings(record=True) as said, merging() as merged:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_step(model, stock, batch())
    assert ["down_proj_bias is not" in str(each.message) for each in said if "moe_ops" in str(each.message)] == [True]
    assert merged().count(experts_of(model)) == 2


def test_an_unknown_release_is_left_alone(monkeypatch):
    def doubled(self, x, **keywords):
        return 2 * stock_forward(self, x, **keywords)

    register()
    stock_forward = ParamWrapper.forward.__wrapped__
    monkeypatch.setattr(ParamWrapper, "forward", doubled)
    monkeypatch.setattr(experts_adapters.PATCH, "undos", [])
    monkeypatch.setattr(_declining, "_warned", set())
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="this release of PEFT is not understood"):
        register()
    assert ParamWrapper.forward is doubled and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["MoE", "GroupedLinear"])
def test_our_own_modules(plain, kind):
    register()
    if kind == "MoE":
        module, targets, arguments = moe_ops.nn.MoE(16, 8, 4, 2), ["experts.w_up", "experts.w_down"], ()
    else:
        module, targets, arguments = moe_ops.nn.GroupedLinear(4, 16, 16), ["weight"], (torch.tensor([2, 2, 5, 9]),)
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model, x = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"part": module})), torch.randn(9, 16)

    def results():
        y = model["part"](x, *arguments)
        y = y if kind == "GroupedLinear" else y[0]
        return y, *torch.autograd.grad(y.square().sum(), [each for each in model.parameters() if each.requires_grad])

    with merging() as merged:
        ours = results()
    assert not merged() and len(ours) == 1 + 2 * len(targets)
    with mock.patch.object(ParamWrapper, "forward", ParamWrapper.forward.__wrapped__):
        for actual, expected in zip(ours, results(), strict=True):
            assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize("owner", ["class", "instance"])
def test_a_forward_of_its_own_runs_pefts_code(plain, monkeypatch, owner):
    class Doubled(moe_ops.nn.GroupedLinear):
        pass

    @functools.wraps(Doubled.forward)
    def doubled(self, rows, offsets, **dropped):
        return 2 * moe_ops.nn.GroupedLinear.forward(self, rows, offsets)

    module = Doubled(2, 4, 6)
    if owner == "class":
        Doubled.forward = doubled
    else:
        module.forward = functools.partial(doubled, module)
    register()
    monkeypatch.setattr(_declining, "_warned", set())
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["weight"], init_lora_weights=False)
    wrapper = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"part": module}))["part"]
    x = torch.randn(3, 4)
    with pytest.warns(UserWarning, match="Doubled has a forward of its own"):
        y = wrapper(x, torch.tensor([3, 3]))
    assert_near(y, 2 * x @ (wrapper.get_param() + wrapper.get_delta_weight("default"))[0].T, 1e-5)


@pytest.mark.every_version
def test_an_optimised_model_with_adapters_compiles_whole(plain):
    base = stock_model()
    config = config_for(base)
    config.target_modules = {"q_proj", "lm_head"}
    stock = peft.get_peft_model(base, config)
    model = copy.deepcopy(stock)
    assert all(entry.optimized for entry in optimize(model).entries)
    output = assert_same_step(model, stock, batch(), torch.compile(model, backend="aot_eager", fullgraph=True))
    assert output.logits.shape[-1] == 0 and "_top_k" in plain.fell_back


def test_a_scale_that_changes_under_the_compiler(plain):
    model, stock = pair(target_parameters=["experts.down_proj"])
    ours, theirs = (each.get_decoder().layers[0].mlp for each in (model, stock))
    compiled, x = torch.compile(ours, backend="aot_eager", fullgraph=True), torch.randn(2, 5, 32)
    for scale in (0.3, 0.5, 1.0, 0.0, 1.0, 2.0):
        ours.experts.scaling["default"] = theirs.experts.scaling["default"] = scale
        with torch.no_grad():
            assert_near(compiled(x), theirs(x), 1e-5)
