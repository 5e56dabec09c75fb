"""`optimize` against the stock model."""

import copy
import functools
import inspect
import math
import pickle
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

transformers = pytest.importorskip("transformers")

from moe_ops._runtime import devices  # noqa: E402
from moe_ops.integrations._patching import is_patched  # noqa: E402
from moe_ops.integrations.transformers import fuse_loss, optimize, unoptimize  # noqa: E402
from moe_ops.integrations.transformers._loss import head  # noqa: E402
from moe_ops.integrations.transformers._loss import model as loss_model  # noqa: E402
from moe_ops.integrations.transformers._patches import norms  # noqa: E402

from ..support import KERNEL_DEVICE  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import (  # noqa: E402
    COMMON,
    FAMILIES,
    assert_fused_step,
    assert_same_step,
    batch,
    on_our_experts,
    recorded_calls,
    stock_model,
)

LLAMA4 = {"intermediate_size_mlp": 24, "num_local_experts": 4, "head_dim": 16}
JETMOE = {"num_local_experts": 4, "kv_channels": 8, "num_attention_heads": 4}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
SETTINGS = {
    "qwen3_moe": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    "llama4_text": LLAMA4,
    "jetmoe": JETMOE,
    "deepseek_v3": GROUPED,
}
STOCK_PARTS = dict.fromkeys(("gemma4_text", "llama4_text"), frozenset({"norm"}))


def pair(family="qwen3_moe", device="cpu", **settings):
    stock = stock_model(family, device, **SETTINGS.get(family, {}) | settings)
    with torch.no_grad():
        for name, tensor in stock.state_dict().items():
            if name.endswith(("correction_bias", "gate.weight", "router.weight")):
                tensor.normal_(std=0.2)
    return copy.deepcopy(stock), stock


def left_stock(report):
    return {entry.kind: entry.detail for entry in report.entries if not entry.optimized}


@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text", "jetmoe"])
def test_a_family_trains_as_stock(plain, family):
    model, stock = pair(family)
    random_state, report = torch.get_rng_state(), optimize(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert set(left_stock(report)) == STOCK_PARTS.get(family, set())
    assert list(model.state_dict()) == list(stock.state_dict())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_fused_step(model, stock)
    ran = {event.name for event in profile.events()}
    assert ("moe::grouped_mm" if family == "jetmoe" else "moe::experts") in ran
    assert "moe_top_k" in ran and ("aten::rms_norm" in ran) == (family not in STOCK_PARTS)


COHERE2 = {"num_experts": 4, "mlp_layer_types": ["sparse"], "expert_selection_fn": "sigmoid"}
LAGUNA = {"num_experts": 4, "mlp_layer_types": ["sparse"], "shared_expert_intermediate_size": 8}
LFM2 = {"num_experts": 4, "num_dense_layers": 0, "layer_types": ["full_attention"], "routed_scaling_factor": 2.0}
ROUTERS = {
    "afmoe": {"num_experts": 4, "num_dense_layers": 0, "route_scale": 2.0},
    "aria_text": {"moe_num_experts": 4, "moe_topk": 2},
    "cohere2_moe": COHERE2,
    "cohere2_moe, softmax": COHERE2 | {"expert_selection_fn": "softmax"},
    "laguna": LAGUNA,
    "laguna, capped": LAGUNA | {"moe_router_logit_softcapping": 1.5},
    "lfm2_moe": LFM2,
    "lfm2_moe, unbiased": LFM2 | {"use_expert_bias": False, "norm_topk_prob": False},
    "deepseek_v2": {"n_routed_experts": 4, "first_k_dense_replace": 0, "routed_scaling_factor": 2.0},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2, "head_dim": 16},
    "hy_v3": {"num_experts": 4, "mlp_layer_types": ["sparse"]},
    "minimax_m2": {"num_local_experts": 4},
    "mistral4": GROUPED,
}


@pytest.mark.parametrize("family", ROUTERS)
def test_further_routers(plain, family):
    settings = COMMON | {"moe_intermediate_size": 8} | ROUTERS[family]
    config = transformers.AutoConfig.for_model(family.partition(",")[0], **settings)
    model = transformers.AutoModel.from_config(config, experts_implementation="eager")
    block = next(module for module in model.modules() if hasattr(module, "experts"))
    router = "router" if hasattr(block, "router") else "gate"
    if isinstance(getattr(block, router), torch.nn.Linear):
        pytest.skip("in this release the block itself chooses the experts")
    for name, tensor in block.state_dict().items():
        tensor.normal_(std=0.1 if name.endswith("bias") else 0.3)
    stock, x = copy.deepcopy(block), torch.randn(2, 9, 32, requires_grad=True)
    assert "router" not in left_stock(optimize(model))
    ours, theirs = (
        (y := each(x), *torch.autograd.grad(y.square().sum(), (x, next(getattr(each, router).parameters()))))
        for each in (block, stock)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, expected, 1e-5)
    assert "_top_k" in plain.fell_back
    if family == "deepseek_v2":
        block.gate.topk_method = "group_limited_greedy"
        assert "group_limited_greedy" in left_stock(optimize(model))["router"]


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_a_norm_keeps_its_dtypes_under_autocast(weight_dtype):
    model, stock = pair(device=KERNEL_DEVICE)
    optimize(model)
    ours, theirs = (each.model.norm.to(weight_dtype) for each in (model, stock))
    theirs.weight.data = ours.weight.data.normal_()
    x = torch.randn(3, 5, len(ours.weight), device=KERNEL_DEVICE).bfloat16()
    with torch.autocast(x.device.type, torch.bfloat16):
        y, expected = ours(x), theirs(x)
    assert y.dtype == expected.dtype
    exact = x.double() * (x.double().square().mean(2, keepdim=True) + ours.variance_epsilon).rsqrt() * ours.weight
    assert_near(y, exact, 4e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", "jetmoe"])
def test_router_logits_and_the_auxiliary_loss(plain, family):
    (model, stock), inputs = pair(family), batch() | {"output_router_logits": True}
    optimize(model)
    ours, theirs = assert_fused_step(model, stock, inputs), stock(**inputs)
    assert theirs.aux_loss > 0
    for actual, expected in zip(
        [ours.aux_loss, *ours.router_logits], [theirs.aux_loss, *theirs.router_logits], strict=True
    ):
        assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text", "jetmoe"])
def test_on_the_kernels(kernels, family):
    (model, stock), inputs = pair(family, kernels.device), batch(kernels.device)
    optimize(model)
    assert_fused_step(model, stock, inputs)
    with torch.no_grad():
        assert_near(model(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits, 2e-4)
    kernels.assert_ran("wgrad", "top_k", "top_k_backward")


def test_a_router_without_gradients(kernels):
    """It skips the dispatcher, unless something is tracing it."""
    model, stock = (each.bfloat16() for each in pair(device=kernels.device, norm_topk_prob=True))
    optimize(model)
    ours, theirs = (each.model.layers[0].mlp.gate.requires_grad_(False) for each in (model, stock))
    tokens = torch.randn(3, 32).to(kernels.device, torch.bfloat16)
    kernels.launched.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits, probs, ids = ours(tokens)
    assert kernels.launched == ["top_k"] and not any("moe::" in event.name for event in profile.events())
    expected_logits, expected_probs, expected_ids = theirs(tokens)
    assert torch.equal(logits, expected_logits) and torch.equal(ids, expected_ids) and probs.dtype == torch.bfloat16
    assert_near(probs, expected_probs, 4e-3)
    assert "moe._top_k" in make_fx(ours)(tokens).code.replace("moe.top_k", "moe._top_k")


@pytest.mark.parametrize("family", ["qwen3_moe", "jetmoe", "llama4_text"])
def test_it_compiles_whole(plain, family):
    model, stock = pair(family, output_router_logits=False)
    optimize(model)
    assert_fused_step(model, stock, call=torch.compile(model, backend="eager", fullgraph=True))


def test_layers_that_are_compiled_one_by_one_share_a_graph(plain):
    model, stock = pair(num_hidden_layers=2, output_router_logits=False)
    optimize(model)
    backend = CompileCounter()
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_fused_step(model, stock)
    assert backend.frame_count == 1


def test_twice_copied_and_undone(plain):
    model, stock = pair(num_hidden_layers=2, output_router_logits=False)
    report = optimize(model)
    assert optimize(model) == report
    assert "model.layers.*.mlp.gate (2): moe_ops.top_k" in str(report)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        with recorded_calls() as calls:
            assert_fused_step(each, stock)
            assert calls == ["swiglu", "swiglu", "loss"]
            assert_same_step(unoptimize(each), stock, batch())
            assert len(calls) == 3
        assert not any("forward" in vars(module) for module in each.modules())


@pytest.mark.parametrize("skips", [True, False])
def test_ignored_tokens_are_skipped_unless_that_was_turned_off(plain, skips):
    model, stock = pair()
    optimize(model if skips else fuse_loss(model, skip_ignored=False))
    with mock.patch.object(head, "linear_cross_entropy", wraps=head.linear_cross_entropy) as loss:
        assert_fused_step(model, stock)
    assert loss.call_args.kwargs["skip_ignored"] is skips


def test_what_was_set_up_before_stays(plain):
    stock = stock_model()
    model = fuse_loss(on_our_experts(stock), in_eval=True)
    optimize(model)
    with recorded_calls() as calls, torch.no_grad():
        unoptimize(model).eval()(**batch())
    assert calls == ["swiglu", "loss"]
    assert left_stock(optimize(stock, loss=False)) == {"loss": "loss=False was passed"}
    assert stock(**batch()).logits.shape[-1]


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]),
        ("llama4_text", ["experts.gate_up_proj", "experts.down_proj"]),
        ("jetmoe", ["mlp.input_linear.weight"]),
    ],
)
def test_before_or_after_peft(plain, family, targets, first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, stock = pair(family)
    if first:
        optimize(model)
    model, stock = adapted(model), adapted(stock)
    if not first:
        assert set(left_stock(optimize(model))) == STOCK_PARTS.get(family, set())
    assert_fused_step(model, stock)
    assert_same_step(unoptimize(model), stock, batch())


def test_a_router_that_peft_has_copied(plain):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(pair()[1], peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["gate"]))
    model = copy.deepcopy(stock)
    assert not left_stock(optimize(model))
    assert_fused_step(model, stock)
    assert "_top_k" in plain.fell_back


def test_what_stays_stock_says_why(plain, monkeypatch):
    model = stock_model()
    block = model.model.layers[0].mlp
    block.experts.down_proj = torch.nn.Parameter(block.experts.down_proj.to(torch.float8_e4m3fn))
    model.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
    forward = type(block.gate).forward

    def hotter(router, hidden_states):
        logits, probs, ids = forward(router, hidden_states)
        return logits, probs * 1.01, ids

    hotter.__module__ = forward.__module__
    monkeypatch.setattr(type(block.gate), "forward", hotter)
    reasons = left_stock(report := optimize(model))
    assert "quantised" in reasons["experts"] and "the hook" in reasons["loss"]
    assert "computes something other" in reasons["router"] and str(report).count("stock, because") == 3
    assert model.config._experts_implementation == "eager" and "forward" not in vars(block.gate)
    assert "No experts were found" in str(optimize(stock_model("llama")))
    with pytest.raises(TypeError, match="optimize: model must be a transformers model"):
        optimize(block)


@pytest.mark.parametrize("kind", ["experts", "router", "norm", "mask", "loss"])
def test_a_kind_can_be_excluded(plain, kind):
    model, stock = pair()
    optimize(model)
    assert left_stock(optimize(model, exclude=[kind])) == {kind: "it is excluded"}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same_step(model, stock, batch())
    ran = {event.name for event in profile.events()}
    ops = dict(experts="moe::experts", router="moe_top_k", norm="aten::rms_norm", loss="moe::linear_cross_entropy")
    assert {each for each, op in ops.items() if op in ran} == ops.keys() - {kind}
    assert is_patched(model.model, "mask") == (kind != "mask")


def test_a_call_that_raises_has_changed_nothing(plain, monkeypatch):
    model, stock = pair()
    state = lambda: [(dict(vars(each)), model.config._experts_implementation) for each in model.modules()]  # noqa: E731
    for is_optimized in (False, True):
        before = state()
        with pytest.raises(ValueError, match=r"optimize: exclude takes the kinds 'experts', .* got 'norms'"):
            optimize(model, exclude=["router", "norms"])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(norms, "_is_plain", mock.Mock(side_effect=KeyboardInterrupt))
            optimize(model, loss=False)
        assert state() == before
        assert (assert_same_step(model, stock, batch()).logits.shape[-1] == 0) == is_optimized
        optimize(model)


def test_the_report_names_slower_kernels(monkeypatch):
    model, hopper = stock_model(), devices.Card(90, 132, 232448, True)
    monkeypatch.setattr(devices, "path_for", lambda device: devices.Path(False, "Triton is not installed"))
    assert "On cpu the ops run as plain PyTorch, because Triton is not installed." in str(optimize(model))
    monkeypatch.setattr(devices, "path_for", lambda device: devices.Path(True, ""))
    unchecked = hopper._replace(no_gluon="Triton 9 is unknown")
    for card, is_named in ((hopper, False), (unchecked, True), (unchecked._replace(capability=80), False)):
        monkeypatch.setattr(devices, "card_of", lambda device, card=card: card)
        report = optimize(model)
        assert len(report.notes) == is_named
        assert str(report).endswith("in place of the Gluon ones, because Triton 9 is unknown.") == is_named


@pytest.mark.parametrize("when", ["before", "after", "compiled"])
def test_more_choices_than_the_chosen_groups_hold_give_stocks_result(plain, when):
    model, stock = pair("deepseek_v3", topk_group=1)
    optimize(model)
    for each in (model, stock):
        each.model.layers[0].mlp.gate.top_k = 3
    if when == "before":
        assert "experts in its chosen groups" in left_stock(optimize(model))["router"]
    assert_fused_step(
        model, stock, call=torch.compile(model, backend="eager", fullgraph=True) if when == "compiled" else None
    )


def test_a_trial_has_the_modules_own_attributes(plain, monkeypatch):
    """It neither lends a module one that it lacks, nor hides one that it has."""
    model, stock = pair()
    block, norm = model.model.layers[0].mlp, model.model.norm

    def with_a_gain(forward):
        def gained(self, hidden_states):
            return forward(self, hidden_states * getattr(self, "gain", 1))

        gained.__module__ = forward.__module__
        return gained

    for kind in (type(block.gate), type(norm)):
        monkeypatch.setattr(kind, "forward", with_a_gain(kind.forward))
    assert not left_stock(optimize(model))
    for each in (model, stock):
        each.model.layers[0].mlp.gate.gain = each.model.norm.gain = 0.5
    assert set(left_stock(optimize(model))) == {"router", "norm"}
    assert_fused_step(model, stock)


def with_an_option(forward):
    """As a later release might have it."""
    signature = inspect.signature(forward)

    @functools.wraps(forward)
    def later(self, hidden_states, *args, gain=1, **kwargs):
        return forward(self, hidden_states * gain, *args, **kwargs)

    option = inspect.Parameter("gain", inspect.Parameter.KEYWORD_ONLY, default=1)
    later.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])
    return later


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("part", "op"), [("mlp.gate", "top_k"), ("input_layernorm", "rms_norm"), ("mlp.experts", "experts")]
)
def test_a_new_optional_argument_sends_only_the_calls_that_set_it_to_stock(plain, monkeypatch, part, op, compiled):
    model, stock = pair()
    ours, theirs = (each.model.layers[0].get_submodule(part) for each in (model, stock))
    kind, arguments = type(ours), [torch.randn(5, 32)]
    if op == "experts":
        arguments += [torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)]

        def forward(self, hidden_states, top_k_index, top_k_weights, gain=1, eager=kind.forward.__wrapped__):
            return eager(self, hidden_states * gain, top_k_index, top_k_weights)

        later = transformers.integrations.moe.use_experts_implementation(type("Later", (), {"forward": forward}))
        monkeypatch.setattr(kind, "forward", later.forward)
    else:
        monkeypatch.setattr(kind, "forward", with_an_option(kind.forward))
    assert left_stock(optimize(model)).keys() <= {"padding", "checkpointing"}
    call = torch.compile(ours, backend="eager", fullgraph=True) if compiled else ours
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(call(*arguments, gain=1), theirs(*arguments))
    assert any(op in event.name for event in profile.events())
    monkeypatch.setattr("moe_ops.integrations._declining._warned", set())
    with pytest.warns(UserWarning, match="it sets `gain`"):
        # The eager experts branch on their data.
        torch.testing.assert_close((ours if op == "experts" else call)(*arguments, gain=3), theirs(*arguments, gain=3))


def test_a_new_option_of_the_loss_gives_the_models_own(plain, monkeypatch):
    model, stock = pair()
    optimize(model)
    monkeypatch.setattr(loss_model, "_NEW_OPTIONS", {"weighted": False})
    assert_fused_step(model, stock, batch() | {"weighted": False})
    with pytest.warns(UserWarning, match="its loss gets `weighted`"):
        assert assert_same_step(model, stock, batch() | {"weighted": True}).logits.shape[-1]


def test_a_hook_on_the_activation_runs(plain):
    model, stock = pair()
    optimize(model)
    for each in (model, stock):
        each.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda module, args, y: y.square())
    assert_fused_step(model, stock)
    assert "the model's own activation" in str(optimize(model))


def test_experts_under_transformers_expert_parallelism_are_reported_as_ours(plain, tmp_path):
    parallel = pytest.importorskip("transformers.distributed.expert_parallel")
    model, stock = pair()
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        parallel.EpDispatchExpertsParallel().install_forward(model.model.layers[0].mlp.experts, mesh, tp_mesh=mesh)
        assert left_stock(optimize(model)).keys() == {"padding", "checkpointing"}
        with recorded_calls() as calls:
            assert_fused_step(model, stock)
        assert calls == ["swiglu", "loss"]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("family", "settings", "part", "name", "values"),
    [
        ("deepseek_v3", {}, "mlp.gate", "routed_scaling_factor", [2.5, 0.5, 1.0, 0.0, 1.0, 3.0]),
        ("laguna", LAGUNA, "mlp.gate", "router_logit_softcapping", [1.5, 0.5, 0.0, 1.0, 0.0, 2.0]),
        ("qwen3_moe", {}, "input_layernorm", "variance_epsilon", [0.3, 0.5, 1.0, 0.0, math.inf, 0.1]),
        ("gpt_oss", {}, "mlp.experts", "limit", [0.3, 0.5, 1.0, math.inf, 0.0, 0.7]),
        ("gpt_oss", {}, "mlp.experts", "alpha", [0.3, 0.5, 1.0, 0.0, 1.0, 0.7]),
    ],
)
def test_a_float_that_changes_under_the_compiler(plain, family, settings, part, name, values):
    model, stock = pair(family, **settings)
    optimize(model)
    owner = part.partition(".")[0]
    blocks, x = [each.model.layers[0].get_submodule(owner) for each in (model, stock)], torch.randn(2, 5, 32)
    compiled = torch.compile(lambda x: blocks[0](x), backend="aot_eager", fullgraph=True)
    for value in values:
        for each in (model, stock):
            setattr(each.model.layers[0].get_submodule(part), name, value)
        with torch.no_grad():
            ours, theirs = (each[0] if isinstance(each, tuple) else each for each in (compiled(x), blocks[1](x)))
        torch.testing.assert_close(
            ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda text, value=value: f"at {value}: {text}"
        )
