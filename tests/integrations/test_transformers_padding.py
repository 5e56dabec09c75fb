"""Padding is skipped, and nothing that can be read at a real position or through a label shows it."""

import copy
import unittest

import pytest
import torch

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

from moe_ops.integrations.transformers import load_packed, optimize, record_routing, replay_routing, unoptimize  # noqa: E402
from moe_ops.integrations.transformers._stack import checks  # noqa: E402

from ..support import HAS_GPU  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import assert_same_step, step, stock_model  # noqa: E402
from ..support.kernel_names import passes_in  # noqa: E402
from ..support.packed_models import vision_model  # noqa: E402
from ..support.ragged import FAMILIES, MASKS, assert_same_gradients, model_pair, ragged, tokens_seen, with_lora  # noqa: E402

COMPUTED = {"right": 16, "left": 18, "both, a hole and an empty row": 12}


def assert_same_at_real_positions(model, stock, inputs, tolerance=2e-4):
    inputs = inputs | dict(output_hidden_states=True, output_router_logits="router_logits" in stock.can_record_outputs)
    (output, _), (expected, _) = step(model, inputs), step(stock, inputs)
    real = inputs["attention_mask"].bool()
    read = real | (inputs["labels"].roll(-1, 1) != -100) & (torch.arange(9, device=real.device) < 8)
    assert output.keys() == expected.keys()
    assert_near(output.loss, expected.loss, tolerance)
    assert_near(output.logits[read].float(), expected.logits[read], tolerance)
    for ours, theirs in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert ours.isfinite().all()
        assert_near(ours[read].float(), theirs[read], tolerance)
    for ours, theirs in zip(output.get("router_logits", ()), expected.get("router_logits", ()), strict=True):
        assert_near(ours[real.flatten()].float(), theirs[real.flatten()], tolerance)
    if isinstance(expected.get("aux_loss"), torch.Tensor):
        assert_near(output.aux_loss, expected.aux_loss, tolerance)
    assert_same_gradients(model, stock, tolerance)


@pytest.mark.every_version
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(plain, monkeypatch, family):
    model, stock, _ = model_pair(family, options={"loss": False})
    for name, rows in MASKS.items():
        with tokens_seen(monkeypatch) as counts:
            assert_same_at_real_positions(model, stock, ragged(rows))
        assert set(counts) == {COMPUTED[name]}


def test_every_family_is_tested():
    kinds = {transformers.MODEL_MAPPING[type(transformers.AutoConfig.for_model(name))].__name__ for name in FAMILIES}
    assert kinds == set(checks.FAMILIES)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_in_16_bits_it_runs_on_flash_attention(family):
    model, stock, _ = model_pair(family, "cuda", dtype=torch.bfloat16, options={"loss": False}, initializer_range=0.1)
    for rows in MASKS.values():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert_same_at_real_positions(model, stock, ragged(rows, "cuda"), 8e-2)
        assert "aten::_flash_attention_backward" in {event.name for event in profile.events()}


@pytest.mark.gpu
def test_a_label_on_left_padding_gets_what_stocks_kernel_gives():
    model, stock, _ = model_pair(
        "qwen3_moe", "cuda", dtype=torch.bfloat16, options={"loss": False}, initializer_range=0.1
    )
    inputs = {name: each.cuda() for name, each in ragged(MASKS["left"]).items()}
    (ours, _), (theirs, _) = step(model, inputs), step(stock.bfloat16(), inputs)
    assert_near(ours.logits[[1, 2], [3, 6]], theirs.logits[[1, 2], [3, 6]], 5e-2)
    assert_same_gradients(model, stock, 8e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_adapters_and_checkpointing(plain, monkeypatch, reentrant):
    model, stock, _ = model_pair(adapt=with_lora, use_cache=True)
    for each in (model, stock):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with tokens_seen(monkeypatch) as counts:
        assert_same_step(model, stock, ragged(MASKS["left"]) | {"output_router_logits": True})
    assert counts == [18] * 4


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_unoptimize_before_backward(plain, reentrant):
    (model, stock, _), inputs = model_pair(), ragged()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = model(**inputs).loss
    unoptimize(model)
    if reentrant is not None:
        with pytest.raises(RuntimeError, match="unoptimize has been called since"):
            loss.backward(retain_graph=True)
        model.zero_grad()
        optimize(model)
    loss.backward(), stock(**inputs).loss.backward()
    assert_same_gradients(model, stock, 2e-4)


@pytest.mark.parametrize("adapt", [None, with_lora])
def test_checkpointing_repeats_no_down_product(kernels, adapt):
    (model, *_), inputs = model_pair(device=kernels.device, adapt=adapt), ragged(device=kernels.device)
    whole = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    whole.gradient_checkpointing_enable({"use_reentrant": False, "early_stop": False})
    for each, finished in ((model, 0), (whole, 2)):
        loss = each(**inputs).loss
        kernels.launched.clear()
        loss.backward()
        assert passes_in(kernels.launched) == (2, finished)
    assert_same_gradients(model, whole, 1e-5 if HAS_GPU else 0)  # attention's backward adds in any order on a GPU


@pytest.mark.skipif(not hasattr(peft, "VeloraConfig"), reason="this release of PEFT has no VeLoRA")
def test_a_variant_of_lora_that_averages_over_the_batch_sees_all_of_it(plain):
    options = dict(target_parameters=None, velora_config=peft.VeloraConfig(num_groups=4))
    model, stock, _ = model_pair(adapt=lambda each: with_lora(each, **options))
    assert_same_step(model, stock, ragged())


def test_under_fsdp(plain, monkeypatch, tmp_path):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    (model, stock, _), inputs = model_pair(), ragged(MASKS["left"]) | {"output_router_logits": True}
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        with tokens_seen(monkeypatch) as counts:
            (output, gradients), (expected, wanted) = step(model, inputs), step(stock, inputs)
        gradients = [each.full_tensor() for each in gradients]
    finally:
        torch.distributed.destroy_process_group()
    assert counts == [18] * 2
    for ours, theirs in zip((output.loss, *gradients), (expected.loss, *wanted), strict=True):
        assert_near(ours, theirs, 2e-4)


def test_offloaded_experts_skip_it_and_get_no_graphs(plain, monkeypatch, tmp_path):
    stock_model(num_hidden_layers=2).save_pretrained(tmp_path)
    options = dict(quantize="int8", device_map="cpu")
    model, resident = (with_lora(load_packed(tmp_path, offload=each, **options)).train() for each in (True, False))
    assert "compile model: stock, because its experts are in host memory" in str(optimize(model, compile=True))
    with tokens_seen(monkeypatch) as counts:
        results = [step(each, inputs) for inputs in [ragged()] for each in (model, resident)]
    ours, theirs = ([output.loss, *(each for each in grads if each is not None)] for output, grads in results)
    for one, other in zip(ours, theirs, strict=True):
        assert_near(one, other, 2e-4)
    assert counts == [16, 16, 27, 27]
    model.gradient_checkpointing_enable()
    with record_routing(model) as routing:
        twin, inputs = copy.deepcopy(model), ragged(MASKS["left"])
        assert_near(step(model, inputs)[0].loss, resident(**inputs).loss, 1e-5)
    with replay_routing(twin, routing.expert_ids):
        assert_near(step(twin, inputs)[0].loss, resident(**inputs).loss, 1e-5)
    assert_same_gradients(twin, model, 2e-4)
    texts = [each.eval().generate(inputs["input_ids"], max_new_tokens=3, use_cache=True) for each in (model, resident)]
    assert torch.equal(*texts)


def test_embeddings_positions_shifted_labels_and_a_tuple(plain, monkeypatch):
    (model, stock, _), inputs = model_pair(), ragged(MASKS["left"])
    inputs["shift_labels"] = inputs["labels"].masked_fill(inputs["input_ids"] % 2 == 0, -100)
    inputs["position_ids"] = torch.randint(60, (3, 9))
    embeddings = stock.model.embed_tokens(inputs.pop("input_ids")).detach().requires_grad_()
    with tokens_seen(monkeypatch) as counts:
        ours, theirs = (each(inputs_embeds=embeddings, **inputs, return_dict=False)[0] for each in (model, stock))
    assert counts == [18] * 2
    assert_near(ours, theirs, 1e-5)
    assert_near(*(torch.autograd.grad(each, embeddings)[0] for each in (ours, theirs)), 2e-4)


def test_sequences_that_come_packed_get_no_mask(plain, monkeypatch):
    (model, stock, _), inputs = model_pair(), ragged(["1" * 9] * 2)
    del inputs["attention_mask"]
    inputs["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 0, 0, 1, 2], [3, 4, 5, 6, 0, 1, 2, 3, 4]])
    bounds = torch.tensor([0, 3, 5, 6, 9, 13, 18], dtype=torch.int32)
    inputs |= dict(
        cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=5, max_length_k=5, seq_idx=torch.zeros(2, 9)
    )
    expected, _ = step(stock, inputs)
    monkeypatch.setattr("moe_ops.integrations.transformers._attention.sdpa_attention_forward", None)
    assert_near(step(model, inputs)[0].loss, expected.loss, 1e-5)
    assert_same_gradients(model, stock, 2e-4)


def test_trls_head_skips_it_too(plain, monkeypatch):
    add_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    model, stock, _ = model_pair()
    add_head(model), add_head(stock)
    model, stock, inputs = with_lora(model), with_lora(stock), ragged(MASKS["left"])
    with tokens_seen(monkeypatch) as counts:
        assert_same_step(model, stock, inputs | {"fused_lm_head": True, "output_router_logits": True})
        assert_same_step(model, stock, inputs | {"fused_lm_head": True, "labels": inputs["input_ids"]})
    assert counts == [18, 18, 27, 27]


def test_while_routing_is_recorded_or_replayed_every_position_is_computed(plain, monkeypatch):
    (model, stock, _), inputs = model_pair(num_experts_per_tok=2), ragged(MASKS["left"])
    model.gradient_checkpointing_enable()
    with tokens_seen(monkeypatch) as counts:
        with record_routing(model) as routing:
            model(**inputs)
        optimize(model)  # whose wrapper then lies outside the recorder's, until the next block
        with replay_routing(model, routing.expert_ids):
            replayed = model(**inputs).loss
        free = model(**inputs).loss
        (replayed + free).backward()
    assert counts == [18] * 10
    (2 * stock(**inputs).loss).backward()
    assert_same_gradients(model, stock, 2e-4)


def test_refused_ids_leave_the_model_as_it_was(plain):
    model, _, _ = model_pair()
    before = [dict(vars(each)) for each in model.modules()]
    with pytest.raises(ValueError, match="must have shape"), replay_routing(model, torch.zeros(1, 1).long()):
        pass
    assert [vars(each) for each in model.modules()] == before


def _hook(model, inputs):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))


def _forward(model, inputs):
    forward = (mlp := model.model.layers[0].mlp).forward
    mlp.forward = lambda x: forward(x.cumsum(1))


def _own_loss(model, inputs):
    model.loss_function = lambda logits, *args, **kwargs: logits.square().mean()


def _own_forward(model, inputs):
    class RegularisedForCausalLM(type(model)):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.loss += output.logits.square().mean()
            return output

    model.__class__ = RegularisedForCausalLM


def _mask_from_a_hook(model, inputs):
    inputs["attention_mask"], mask = None, {"attention_mask": ragged()["attention_mask"]}
    model.model.register_forward_pre_hook(lambda module, args, kwargs: (args, kwargs | mask), with_kwargs=True)


UNSURE = {
    "no labels say": lambda model, inputs: inputs.pop("labels", None),
    "no labels": _own_loss,
    "labels say": _own_forward,
    "labels say that": _mask_from_a_hook,
    "results go unread": lambda model, inputs: setattr(model, "loss_type", "ForMaskedLM"),
    "go unread": lambda model, inputs: inputs.update(logits_to_keep=torch.arange(9).flip(0)),
    "a label counts within the padding": lambda model, inputs: inputs.update(labels=inputs["input_ids"]),
    "uses a cache": lambda model, inputs: inputs.update(use_cache=True),
    "sets `is_causal`": lambda model, inputs: inputs.update(is_causal=False),
    "memory of the longest": lambda model, inputs: inputs.update(
        attention_mask=None, position_ids=torch.tensor([[0, 1, 2, 3, 4, 0, 0, 0, 0]])
    ),
    "has a hook": _hook,
    "has been replaced": _forward,
    "holds a torch.nn.modules.batchnorm": lambda model, inputs: setattr(model.model, "norm", torch.nn.BatchNorm1d(9)),
    "not 'sdpa'": lambda model, inputs: model.set_attn_implementation("eager"),
    "sliding window": lambda model, inputs: setattr(model.config, "sliding_window", 3),
}


@pytest.mark.parametrize("reason", UNSURE)
def test_where_it_cannot_be_sure_all_positions_are_stocks(plain, reason):
    (model, stock, _), inputs = model_pair(options={"loss": False}), ragged()
    for each in (model, stock):
        UNSURE[reason](each, inputs)
    with unittest.TestCase().assertLogs("moe_ops", "DEBUG") as logged:
        assert_near(model(**inputs).logits, stock(**inputs).logits, 2e-4)
    assert reason in "".join(logged.output)


def test_the_report_promises_nothing_that_no_call_gets(plain):
    def details(model):
        return {entry.kind: entry.detail for entry in optimize(model, compile=True).entries}

    found = details(stock_model(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)))
    assert found["padding"] == found["compile"] == "its rotary embedding depends on the batch's length"
    classifier = transformers.AutoModelForSequenceClassification.from_config(stock_model().config)
    assert details(classifier)["padding"].startswith("computed")
    assert "rotary" not in details(stock_model("deepseek_v3", rope_interleave=True))
    assert "rotary" in details(stock_model("deepseek_v3", rope_interleave=False))
    names = [entry.name for entry in optimize(vision_model("qwen3_vl_moe")).entries if entry.kind == "rotary"]
    assert names == ["model.language_model.rotary_emb"]


def test_the_report_exclusion_copies_and_the_undo(plain, monkeypatch):
    (model, stock, report), inputs = model_pair(), ragged()
    assert [entry.optimized for entry in report.entries if entry.kind == "padding"] == [True]
    with tokens_seen(monkeypatch) as counts:
        assert_same_step(copy.deepcopy(model), stock, inputs)
        optimize(model, exclude=["padding"])
        assert_same_step(model, stock, inputs)
    assert counts == [16, 16, 27, 27]
    _hook(model, inputs)
    assert "padding model: stock, because its Qwen3MoeSparseMoeBlock has a hook" in str(optimize(model))
    assert [vars(each).keys() for each in unoptimize(model).modules()] == [
        vars(each).keys() for each in stock.modules()
    ]
