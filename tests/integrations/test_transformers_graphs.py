"""`optimize(model, compile=True)`. Without a GPU, a graph is stood in for by calling its function again."""

import contextlib
import copy
import pickle
import runpy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

from moe_ops.integrations._declining import Declined  # noqa: E402
from moe_ops.integrations.transformers import (  # noqa: E402
    _experts,
    _reel,
    load_packed,
    optimize,
    record_routing,
    replay_routing,
    unoptimize,
)
from moe_ops.integrations.transformers._routing import replay  # noqa: E402
from moe_ops.integrations.transformers._stack import capture, decoding, layers  # noqa: E402

from ..support import HAS_GPU  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import step, stock_model  # noqa: E402
from ..support.kernel_names import passes_in  # noqa: E402
from ..support.paths import path_fixture  # noqa: E402
from ..support.ragged import FAMILIES, MASKS, assert_same_gradients, model_pair, ragged, tokens_seen, with_lora  # noqa: E402

DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 8e-2) if HAS_GPU else ("cpu", torch.float32, 2e-4)
on_device = path_fixture("triton" if HAS_GPU else "plain")
pytestmark = pytest.mark.filterwarnings("error:.*moe_ops")


class Repeating:
    def __init__(self, device):
        self.device = device

    def forget(self):
        pass

    def warm_up(self, function):
        function()

    def capture(self, function):
        return function


@pytest.fixture
def replays(monkeypatch):
    """How often each graph so far has been replayed."""
    counts = []

    class Counting(capture.Recorder if HAS_GPU else Repeating):
        def capture(self, function):
            replay, place = super().capture(function), len(counts)
            counts.append(0)

            def counted():
                counts[place] += 1
                replay()

            return counted

    monkeypatch.setattr(capture, "Recorder", Counting)
    if not HAS_GPU:
        monkeypatch.setattr(capture, "check_device", lambda device: None)
    monkeypatch.setattr(layers, "size_for", lambda tokens: tokens + -tokens % 24)
    monkeypatch.setattr(decoding, "_ROOM", 16)
    return counts


@pytest.fixture
def graphs(replays, on_device):
    return replays


def pair(family="qwen3_moe", **settings):
    return model_pair(family, DEVICE, dtype=DTYPE, options={"compile": True}, initializer_range=0.1, **settings)


def mixed():
    return torch.autocast("cuda", torch.bfloat16, enabled=HAS_GPU)


def assert_same(model, stock, *batches, **keywords):
    """All forward passes come before the one backward pass."""
    with mixed():
        ours = sum(model(**inputs, **keywords).loss for inputs in batches)
    theirs = sum(stock(**inputs, **keywords).loss for inputs in batches)
    assert_near(ours, theirs, TOLERANCE / 10)
    if ours.requires_grad:
        ours.backward(), theirs.backward()
        assert_same_gradients(model, stock, TOLERANCE)


@pytest.mark.every_version
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_generates(graphs, family):
    model, stock, report = pair(family, output_router_logits=False)
    assert_same(
        model, stock, ragged(MASKS["left"], DEVICE), output_router_logits="router_logits" in stock.can_record_outputs
    )
    assert graphs == [1] * 4
    assert_generates(model.eval(), stock.eval(), 4)
    assert graphs[4:] == [2] and not report.declined


def test_a_trained_tensor_that_is_no_parameter_gets_its_gradient(graphs):
    model, stock, report = pair()
    for each in (model, stock):
        linear = each.model.layers[0].self_attn.q_proj
        each.source = linear._parameters.pop("weight")
        linear.weight = each.source * 1
    with pytest.warns(UserWarning, match="is no parameter"):
        assert_same(model, stock, ragged(device=DEVICE))
    assert graphs == [1] * 2 and len(report.declined) == 1


def test_steps_with_adapters_accumulation_and_checkpointing(graphs):
    model, stock, report = pair(adapt=with_lora, router_aux_loss_coef=1.0)
    model.gradient_checkpointing_enable()
    for rows in (MASKS["right"], ["11100", "11111"], ["1" * 23]):
        assert_same(model, stock, ragged(rows, DEVICE), ragged(MASKS["right"][::-1], DEVICE), output_router_logits=True)
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            if ours.requires_grad:
                theirs.data.copy_(ours.data.mul_(0.5))
    assert graphs == [6] * 4, "one size, with no repeat for checkpointing"
    assert_same(
        model, stock, ragged(["1" * 30, "1" * 20 + "0" * 10], DEVICE), ragged(device=DEVICE), output_router_logits=True
    )
    assert graphs == [7] * 4 + [1] * 4 and not report.declined


@pytest.mark.every_version
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_adds_no_pass_to_a_graph(graphs, monkeypatch, reentrant):
    passes = []
    for is_checkpointed in (False, True):
        model, stock, _ = pair()
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with tokens_seen(monkeypatch) as counts:
            assert_same(model, stock, ragged(device=DEVICE))
        passes.append(len(counts))
    assert passes[0] == passes[1] > 0 and graphs == [1] * 8


@pytest.mark.every_version
@pytest.mark.parametrize(("family", "skips"), [("qwen3_moe", True), ("granitemoe", True), ("qwen2_moe", False)])
def test_the_graph_of_backward_repeats_only_what_it_reads(replays, kernels, family, skips):
    """Qwen2-MoE gates its shared expert after the routed ones."""
    model, stock, _ = pair(family, adapt=with_lora if family == "qwen3_moe" else None, num_hidden_layers=1)
    assert_same(model, stock, ragged(device=DEVICE))
    # Each pass runs twice, to warm up and then for its graph. Before those of backward comes a checkpoint's first.
    assert passes_in(kernels.launched) == (5, 3 if skips else 5)
    assert_same(model, stock, ragged(MASKS["right"][::-1], DEVICE))
    assert replays == [2, 2]


def test_fp8_turned_on_later_is_not_replayed_in_16_bits(graphs, monkeypatch):
    (model, stock, report), inputs = pair(), ragged(device=DEVICE)
    assert_same(model, stock, inputs)
    monkeypatch.setitem(_experts.FP8_OF, _experts.NAME, "block")
    with pytest.warns(UserWarning, match="run in fp8"):
        assert_same(model, stock, inputs)
    assert graphs == [1] * 4 and report.declined


def test_a_change_to_the_model_is_never_replayed_stale(graphs):
    (model, stock, _), inputs = pair(adapt=with_lora), ragged(device=DEVICE)

    def captures():
        before = len(graphs)
        with torch.no_grad(), mixed():
            ours = model(input_ids=inputs["input_ids"]).logits
        assert_near(ours.float(), stock(input_ids=inputs["input_ids"]).logits.detach(), TOLERANCE / 2)
        return len(graphs) - before

    assert [captures(), captures()] == [2, 0]
    for expected in (2, 0):
        with model.disable_adapter(), stock.disable_adapter():
            assert captures() == expected
        assert captures() == 0
    for change in (
        lambda layer: layer.self_attn.o_proj.set_scale("default", 8.0),
        lambda layer: setattr(layer.mlp.gate.weight, "data", layer.mlp.gate.weight.data * -4),
        lambda layer: setattr(layer.self_attn, "scaling", 2.0),
    ):
        for each in (model, stock):
            change(each.get_decoder().layers[1])
        assert captures() == 1


def test_dropout_draws_the_same_in_both_passes(graphs):
    model, _, _ = pair(adapt=lambda each: with_lora(each, target_parameters=None, lora_dropout=0.5))
    eager, inputs = copy.deepcopy(model), ragged(["1" * 24], DEVICE)
    optimize(eager)
    losses = []
    for each in (model, eager):
        torch.manual_seed(0)
        with mixed():
            losses.append(torch.stack([each(**inputs).loss for _ in range(2)]))
        losses[-1].sum().backward()
    assert graphs == [2] * 4 and losses[0][0] != losses[0][1]
    assert_near(*losses, TOLERANCE / 10)
    assert_same_gradients(model, eager.float(), TOLERANCE / 2)


def test_a_parameter_that_changes_before_backward_is_refused(graphs):
    model, _, _ = pair()
    loss = model(**ragged(device=DEVICE)).loss
    with torch.no_grad():
        model.model.layers[0].mlp.gate.weight.add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_inference_mode_and_threads(graphs):
    (model, stock, _), batches = pair(), [ragged(device=DEVICE) for _ in range(4)]
    with torch.inference_mode():
        assert_same(model, stock, batches[0])
    with ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(lambda inputs: model(**inputs).loss, batches))
    for loss, inputs in zip(losses, batches, strict=True):
        assert_near(loss, stock(**inputs).loss, TOLERANCE / 10)
    assert graphs == [1, 1, 4, 0, 4, 0]


def test_under_ddp(graphs, tmp_path):
    model, stock, _ = pair(adapt=with_lora)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # DDP raises in the second step if it has missed a gradient in the first
            assert_same(wrapped, stock, ragged(device=DEVICE))
    finally:
        torch.distributed.destroy_process_group()
    assert graphs == [2] * 4


def test_packed_weights(graphs, tmp_path):
    stock_model(**FAMILIES["qwen3_moe"], hidden_size=64, moe_intermediate_size=64).to(DTYPE).save_pretrained(tmp_path)
    model, eager = (with_lora(load_packed(tmp_path, quantize="nf4").to(DEVICE)).train() for _ in range(2))
    report, inputs = optimize(model, compile=True), ragged(device=DEVICE)
    optimize(eager)
    with mixed():
        assert_near(step(model, inputs)[0].loss, step(eager, inputs)[0].loss, TOLERANCE / 10)
    assert_same_gradients(model, eager, TOLERANCE)
    assert model.eval().generate(inputs["input_ids"], max_new_tokens=4, use_cache=True).shape == (3, 13)
    assert graphs == [1, 1, 2] and not report.declined


def assert_generates(model, stock, count, **options):
    """Each step's logits are those that stock gives for the same tokens."""
    inputs = ragged(MASKS["left"], DEVICE)
    del inputs["labels"]
    options |= dict(use_cache=True, return_dict_in_generate=True, output_logits=True, do_sample=True)
    output = model.generate(**inputs, max_new_tokens=count, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count), value=1)
    expected = stock(input_ids=output.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert_near(torch.stack(output.logits, 1), expected.logits[:, 8:-1].detach(), TOLERANCE / 2)
    return output.get("cache", output.get("past_key_values"))


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its auxiliary loss refuses a step's mask")
def test_generate_with_the_routers_logits_in_the_config(graphs):
    model, _, report = pair(output_router_logits=True)
    eager, tokens = copy.deepcopy(model), ragged(device=DEVICE)["input_ids"]
    optimize(eager)
    outputs = []
    for each in (model, eager):
        each.register_forward_hook(lambda module, args, output: outputs.append(output))
        each.generate(tokens, max_new_tokens=3, use_cache=True, suppress_tokens=list(range(60)))
    assert graphs == [1] and not report.declined
    assert outputs[2].keys() == outputs[5].keys()
    assert_near(outputs[2].logits, outputs[5].logits, TOLERANCE / 2)


def test_generate_between_training_steps(graphs):
    model, stock, report = pair(adapt=with_lora)
    cache = assert_generates(model, stock, 30)
    assert type(cache) is transformers.DynamicCache and cache.get_seq_length() == 38
    assert graphs == [22, 5], "the static cache has grown once"
    assert_same(model, stock, ragged(device=DEVICE))
    with model.disable_adapter(), stock.disable_adapter(), torch.inference_mode():
        assert type(assert_generates(model, stock, 6, cache_implementation="static")) is transformers.StaticCache
    assert graphs[6:] == [4] and not report.declined


def test_a_sliding_window_with_a_cache_that_knows_of_none(graphs):
    model, stock, report = pair("mixtral", sliding_window=4, output_router_logits=False)
    warnings.filterwarnings("ignore", "moe_ops runs a call without CUDA graphs")
    assert_generates(model, stock, 3, past_key_values=transformers.DynamicCache())
    assert not graphs and "sliding window" in str(report)


def test_a_call_that_it_cannot_serve_runs_without_and_is_reported(graphs):
    (model, stock, report), inputs = pair(), ragged(device=DEVICE)
    warnings.filterwarnings("ignore", "moe_ops runs a call without CUDA graphs")
    assert_same(model, stock, inputs, output_hidden_states=True)
    assert_same(model, stock, inputs, use_cache=True)
    with torch.no_grad():
        assert_same(model, stock, inputs, use_cache=True)
    for each in (model, stock):
        each.model.layers[0].register_forward_hook(lambda module, args, output: 2 * output)
    assert_same(model, stock, inputs)
    assert_generates(model, stock, 4)
    assert not graphs and list(report.declined.values()) == [1, 2, 2]
    assert "Without graphs (2), because its Qwen3MoeDecoderLayer has a hook." in str(report)
    assert "compile model: stock, because its Qwen3MoeDecoderLayer has a hook" in str(optimize(model, compile=True))
    assert "stock, because CUDA graphs are for the decoders" in str(optimize(stock_model("gpt_oss"), compile=True))
    with pytest.raises(TypeError, match="compile must be True or False"):
        optimize(model, compile="yes")


def test_routing_is_recorded_and_replayed_in_the_graphs(graphs):
    (model, stock, report), total = pair(num_experts_per_tok=2), 0
    optimize(stock, exclude=["padding"])
    for rows in (MASKS["left"], MASKS["left"][::-1]):
        inputs, ids = ragged(rows, DEVICE), torch.rand(3, 9, 2, 4, device=DEVICE).argsort(3)[..., :2]
        with mixed(), replay_routing(model, ids), record_routing(model) as routing:
            total += model(**inputs, output_router_logits=True).loss
        with replay_routing(stock, ids):
            stock(**inputs, output_router_logits=True).loss.backward()
        assert torch.equal(routing.expert_ids, ids.masked_fill(inputs["attention_mask"][..., None, None] == 0, -1))
    total.backward()
    assert_same_gradients(model, stock, TOLERANCE)
    assert graphs == [2] * 4
    prompts, options = inputs["input_ids"][:, :4], dict(max_new_tokens=6, use_cache=True)
    with replay_routing(model.eval(), ids), record_routing(model) as routing:
        model.generate(prompts, **options)
    assert torch.equal(routing.expert_ids, ids)
    with record_routing(model) as routing:
        sequences = model.generate(prompts, **options)
    with record_routing(stock) as expected:
        stock(sequences[:, :-1])
    assert (routing.expert_ids == expected.expert_ids).float().mean() >= (0.8 if HAS_GPU else 1)
    assert graphs[4:] == [4, 4] and not report.declined


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("interrupted", [False, True])
def test_routing_follows_a_long_generation(graphs, monkeypatch, interrupted, cache):
    """It outlasts its reel, its first cache and the given ids. Steps may run eagerly, and be read while it goes on."""
    for module in (_reel, replay):
        monkeypatch.setattr(module, "STEPS", 5)
    (model, *_), prompts = pair(num_experts_per_tok=2), ragged(device=DEVICE)["input_ids"][:, :4]
    ids, step_of = torch.rand(3, 35, 2, 4, device=DEVICE).argsort(3)[..., :2], decoding.Steps.step

    def declining(steps, decoder, given):
        if (position := int(given["position_ids"][0, 0])) in (8, 9, 20):
            raise Declined("the test says so")
        if position == 13:
            assert torch.equal(inner.expert_ids, ids[:, :13])
        return step_of(steps, decoder, given)

    if interrupted:
        monkeypatch.setattr(decoding.Steps, "step", declining)
        warnings.filterwarnings("ignore", ".*the test says so")
    options = dict(max_new_tokens=40, use_cache=True, eos_token_id=None, cache_implementation=cache)
    with replay_routing(model.eval(), ids), record_routing(model) as outer, record_routing(model) as inner:
        sequences = model.generate(prompts, **options)
    assert torch.equal(outer.expert_ids, inner.expert_ids) and torch.equal(outer.expert_ids[:, :35], ids)
    assert outer.expert_ids.shape[1] == 43 and outer.expert_ids.min() >= 0 and sum(graphs) >= 30
    monkeypatch.setattr(decoding.Steps, "step", step_of)
    if not (HAS_GPU and interrupted):  # an eager step rounds its attention differently
        with replay_routing(model, ids):
            assert torch.equal(model.generate(prompts, **options), sequences)


@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_routing_adds_no_op_to_a_step_outside_its_graph(graphs, monkeypatch):
    (model, *_), prompts = pair(num_experts_per_tok=2), ragged(device=DEVICE)["input_ids"]
    ids, options = torch.rand(3, 20, 2, 4, device=DEVICE).argsort(3)[..., :2], dict(use_cache=True, eos_token_id=None)
    monkeypatch.setattr(capture.Recorder, "capture", lambda self, function: lambda: None)

    def ops(tokens, *blocks):
        with contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block(model))
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                model.eval().generate(prompts, max_new_tokens=tokens, **options)
        return sum(each.name.startswith("aten::") and each.cpu_parent is None for each in profile.events())

    both = record_routing, lambda model: replay_routing(model, ids)
    ops(4), ops(4, *both)
    assert ops(9, *both) - ops(4, *both) == ops(9) - ops(4) > 0


def test_replay_alone_and_in_a_call_that_graphs_decline(graphs):
    (model, stock, _), inputs = pair(num_experts_per_tok=2), ragged(device=DEVICE)
    optimize(stock, exclude=["padding"])
    ids = torch.rand(3, 9, 2, 4, device=DEVICE).argsort(3)[..., :2]
    with replay_routing(model, ids), replay_routing(stock, ids):
        assert_same(model, stock, inputs)
    assert graphs == [1] * 4
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.compile(backend="aot_eager")
    with pytest.warns(UserWarning, match="is compiled"), replay_routing(model, ids), record_routing(model) as routing:
        model(**inputs).loss.backward()
    assert torch.equal(routing.expert_ids, ids.masked_fill(inputs["attention_mask"][..., None, None] == 0, -1))


def test_beam_search_and_disable_compile_run_eagerly(graphs):
    (model, _, _), tokens = pair(), ragged(device=DEVICE)["input_ids"]
    for options in ({"num_beams": 2}, {"disable_compile": True}):
        assert model.generate(tokens, max_new_tokens=3, use_cache=True, **options).shape == (3, 12)
    assert not graphs


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_under_trls_trainers(graphs, tmp_path, name):
    """At their defaults, but for the sizes."""
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    tokenizer = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_trl.py"))["digit_tokenizer"]()
    settings = dict(max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1)
    settings |= dict(use_cpu=not HAS_GPU, bf16=HAS_GPU, save_strategy="no", report_to=[], disable_tqdm=True)
    logs = []
    for compile in (True, False):
        torch.manual_seed(0)
        model = pair(use_cache=True, vocab_size=len(tokenizer))[0]
        report, model = optimize(model, compile=compile, loss=False), with_lora(model)
        if name == "sft":
            data = datasets.Dataset.from_dict({"input_ids": [[3, 9, 4, 7, 5, 6, 8][:n] for n in (7, 3, 5, 2)]})
            trainer = trl.SFTTrainer(model, trl.SFTConfig(tmp_path, **settings), None, data, processing_class=tokenizer)
        else:
            data = datasets.Dataset.from_dict({"prompt": ["1 2 3 4", "5", "6 7", "8 9 1"]})
            config = trl.GRPOConfig(tmp_path, num_generations=2, max_completion_length=5, beta=0.1, **settings)
            trainer = trl.GRPOTrainer(
                model, lambda completions, **_: [*range(len(completions))], config, data, processing_class=tokenizer
            )
        try:
            trainer.train()
        finally:
            sys.modules["accelerate"].state.AcceleratorState._reset_state(True)
        assert not report.declined
        logs.append(torch.tensor([[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:2]]))
    assert sum(graphs) >= 16 and logs[0].isfinite().all()
    if name == "sft" or not HAS_GPU:  # in 16 bits, other tokens may be drawn
        assert_near(*logs, TOLERANCE)


def test_on_the_cpu_it_warns_and_runs_without(plain):
    model, stock, report = model_pair(options={"compile": True})
    with pytest.warns(UserWarning, match="CUDA graphs need a CUDA device"):
        assert_near(model(**(inputs := ragged())).loss, stock(**inputs).loss, 1e-5)
    assert len(report.declined) == 1


def test_each_kind_may_be_excluded_and_come_back(graphs):
    (model, stock, report), inputs = pair(), ragged(device=DEVICE)
    report = optimize(model, compile=True, exclude={entry.kind for entry in report.entries})
    assert_same(model, stock, inputs)
    assert not graphs and {entry.detail for entry in report.entries} == {"it is excluded"}
    optimize(model, compile=True, exclude=["padding"])
    with record_routing(model):  # its patch stays, and keeps those under it in their order
        pass
    report = optimize(model, compile=True)
    assert_same(model, stock, inputs)
    assert graphs == [1] * 4 and not report.declined
    assert vars(unoptimize(model).model).keys() == vars(stock.model).keys()


def test_copies_pickles_and_the_undo(graphs):
    (model, stock, _), inputs = pair(), ragged(device=DEVICE)
    assert_same(model, stock, inputs)
    assert model.state_dict().keys() == stock.state_dict().keys()
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert [vars(each).keys() for each in unoptimize(model).modules()] == [
        vars(each).keys() for each in stock.modules()
    ]
    for parameter in model.parameters():
        parameter.data.zero_()
    for twin in twins:
        graphs.clear(), twin.zero_grad(), stock.zero_grad()
        assert_same(twin, stock, inputs)
        assert_generates(twin, stock, 3)
        assert graphs == [1] * 5


def test_sizes_are_few_and_waste_little():
    sizes = {tokens: layers.size_for(tokens) for tokens in range(1, 16385)}
    assert len(set(sizes.values())) == 20
    assert all(tokens <= size < max(tokens + 256, 1.25 * tokens) for tokens, size in sizes.items())
