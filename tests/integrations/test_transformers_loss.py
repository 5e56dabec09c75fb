"""`fuse_loss` against the model's own loss, alone and under the tools that wrap a model."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers")

from moe_ops.integrations.transformers import fuse_loss, unfuse_loss  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import (  # noqa: E402
    VOCABULARY,
    assert_same_step,
    batch,
    on_our_experts,
    recorded_calls,
    step,
    stock_model,
)

pytestmark = pytest.mark.usefixtures("plain")


def pair(*args, **settings):
    stock = stock_model(*args, **settings)
    return fuse_loss(on_our_experts(stock)), stock


def is_fused(model):
    return model(**batch()).logits.shape[-1] == 0


def test_softcap_reaches_the_loss():
    model = fuse_loss(stock_model("gemma4_text", vocab_size=2, final_logit_softcapping=30.0, tie_word_embeddings=False))
    model.model.norm.register_forward_hook(lambda module, args, output: torch.ones_like(output))
    model.lm_head.weight.data = torch.tensor([[100 / 32], [0]]).repeat(1, 32)
    tokens = torch.ones(1, 2, dtype=torch.int64)
    output = model(input_ids=tokens, labels=tokens)
    assert output.logits.shape == (1, 2, 0)
    assert output.loss.item() == pytest.approx(29.9237, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
        ("hyperclovax", {"logits_scaling": 4.0}),
        ("phi", {}),  # its head has a bias
    ],
)
def test_each_familys_logit_rule(family, settings):
    stock = stock_model(family, **settings)
    output = assert_same_step(fuse_loss(copy.deepcopy(stock)), stock, batch())
    assert output.logits.shape == (2, 7, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": torch.arange(14).view(2, 7), "ignore_index": 5},
        {"shift_labels": torch.arange(6).view(2, 3), "logits_to_keep": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_loss_options(options):
    assert assert_same_step(*pair(), batch() | options).logits.shape[-1] == 0


def test_positional_labels_tuples_and_low_memory():
    model, stock = pair()
    fuse_loss(model, low_memory=True)
    inputs = batch()
    names = list(inspect.signature(model.forward).parameters)
    assert names == list(inspect.signature(stock.forward).parameters)
    loss, logits = model(*map(inputs.get, names[: names.index("labels") + 1]), return_dict=False)[:2]
    assert logits.shape[-1] == 0
    assert_near(loss, stock(**inputs).loss, 1e-5)


def test_no_counted_label_gives_zero():
    output, gradients = step(pair()[0], batch() | {"labels": torch.full((2, 7), -100)})
    assert output.loss == 0
    assert not any(gradient.any() for gradient in gradients)


def test_logits_stay_where_they_are_needed():
    model, stock = (each.eval() for each in pair())
    inputs = batch()
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True}
    assert torch.equal(model.generate(inputs["input_ids"], **options), stock.generate(inputs["input_ids"], **options))
    assert_near(model(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits, 1e-5)
    assert is_fused(model)
    with torch.no_grad():
        output, expected = model(**inputs), stock(**inputs)
        assert_near(output.logits, expected.logits, 1e-5)
        assert_near(output.loss, expected.loss, 1e-5)
        assert is_fused(fuse_loss(model, in_eval=True))


def test_a_failed_call_leaves_nothing_behind():
    model, inputs = pair()[0], batch()
    with pytest.raises(ValueError, match="target must hold labels"):
        model(**inputs | {"labels": torch.full((2, 7), VOCABULARY)})
    assert model(inputs["input_ids"]).logits.shape[-1] == VOCABULARY


def test_state_dict_saving_and_reversal(tmp_path):
    model = stock_model("granitemoe")
    before = list(model.state_dict()), set(vars(model)), set(vars(model.lm_head))
    assert fuse_loss(fuse_loss(model)) is model
    assert list(model.state_dict()) == before[0]
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.save_pretrained(tmp_path)
    assert_same_step(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), batch())

    assert unfuse_loss(unfuse_loss(model)) is model
    assert type(model.lm_head) is nn.Linear
    assert (list(model.state_dict()), set(vars(model)), set(vars(model.lm_head))) == before
    assert not is_fused(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(duplicate):
    model, stock = pair()
    twin = duplicate(model)
    nn.init.zeros_(unfuse_loss(model).lm_head.weight)
    assert assert_same_step(twin, stock, batch()).logits.shape[-1] == 0


def test_compiled_once_and_across_graph_breaks():
    model, stock = pair()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same_step(model, stock, batch() | {"num_items_in_batch": torch.tensor(9)}, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(model, stock, batch() | {"num_items_in_batch": torch.tensor(5)}, compiled)
    assert not is_fused(unfuse_loss(compiled))

    torch.compiler.reset()
    fuse_loss(model).lm_head.register_forward_pre_hook(lambda *args: torch._dynamo.graph_break())
    assert assert_same_step(model, stock, batch(), torch.compile(model, backend="eager")).logits.shape[-1] == 0


def test_gradient_checkpointing():
    model, stock = pair()
    model.gradient_checkpointing_enable()
    with recorded_calls() as calls:
        assert_same_step(model, stock, batch())
    assert calls == ["swiglu", "loss", "swiglu"]


def test_trainer_with_accumulation_and_metrics(tmp_path):
    pytest.importorskip("accelerate")
    inputs = batch(rows=8)
    inputs["labels"][1::2, 2:] = -100  # unequal counts, so that a mean of means would be wrong
    data = [
        {"input_ids": tokens, "labels": labels, "unused": "x"} for tokens, labels in zip(*inputs.values(), strict=True)
    ]
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "use_cpu": True}
    settings |= {"optim": "sgd", "learning_rate": 0.5, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}

    def run(model):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **settings),
            train_dataset=data,
            compute_metrics=lambda result: {"width": result.predictions.shape[-1]},
        )
        return trainer.train().training_loss, trainer.evaluate(data)

    model, stock = pair()
    with recorded_calls() as calls:
        loss, metrics = run(model)
    expected_loss, expected = run(stock)
    assert calls.count("loss") == 8
    assert (loss, metrics["eval_loss"]) == pytest.approx((expected_loss, expected["eval_loss"]), rel=1e-4)
    assert metrics["eval_width"] == VOCABULARY
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(ours, theirs, 1e-4)


def test_trainer_evaluates_with_empty_logits(tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": tokens, "labels": tokens} for tokens in batch(rows=4)["input_ids"]]
    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, per_device_eval_batch_size=2, report_to="none")
    model, stock = pair()
    ours, theirs = (
        transformers.Trainer(each, settings).predict(data) for each in (fuse_loss(model, in_eval=True), stock)
    )
    assert ours.predictions.shape == (4, 7, 0)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-5)


def test_under_accelerates_wrappers():
    hooks = pytest.importorskip("accelerate.hooks")
    stock = stock_model()
    model = copy.deepcopy(stock)
    for module in (model, model.lm_head):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    hooked = model.forward
    assert assert_same_step(fuse_loss(model), stock, batch()).logits.shape[-1] == 0
    assert unfuse_loss(model).forward is hooked

    model.forward = torch.autocast("cpu", torch.bfloat16)(fuse_loss(model).forward)
    assert is_fused(model)
    assert unfuse_loss(model)(**batch()).logits.dtype == torch.bfloat16
    assert not is_fused(model)
    assert is_fused(fuse_loss(model))


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_peft(fuse_first, saved):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules=["q_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
            modules_to_save=saved,
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, config)

    stock = stock_model()
    model = on_our_experts(stock)
    model, stock = adapted(fuse_loss(model)) if fuse_first else fuse_loss(adapted(model)), adapted(stock)
    with recorded_calls() as calls:
        for _ in range(2):  # the second step sees new expert weights
            assert_same_step(model, stock, batch())
            for each in (model, stock):
                torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert calls == ["swiglu", "loss"] * 2
    assert not is_fused(unfuse_loss(model))


@pytest.mark.parametrize("fuse_first", [True, False])
def test_fsdp_gathers_the_head_for_both_passes(tmp_path, fuse_first):
    from torch.distributed.fsdp import fully_shard

    stock, inputs = stock_model(), batch()
    model = on_our_experts(stock)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        if fuse_first:
            fuse_loss(model, low_memory=True)  # which reads the weight again in backward
        for module in (model.lm_head, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        if not fuse_first:
            fuse_loss(model, low_memory=True)
        output, gradients = step(model, inputs)
        assert output.logits.shape[-1] == 0
        for ours, theirs in zip(gradients, step(stock, inputs)[1], strict=True):
            assert_near(ours.full_tensor(), theirs, 2e-4)
        assert not is_fused(unfuse_loss(model))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("loss_of", "reason"),
    [
        (lambda loss, logits, labels: loss(logits.clamp(max=20), labels), "more to the logits than scale"),
        (lambda loss, logits, labels: loss(logits[:, :1], labels), "changes the shape of the logits"),
        (lambda loss, logits, labels: loss(logits, labels.flip(1)), "changes the labels"),
        (lambda loss, logits, labels: loss(logits, labels) + logits.logsumexp(-1).mean(), "adds a term"),
        (lambda loss, logits, labels: loss(logits[..., 1:], labels), "more to the logits than scale"),
        (lambda loss, logits, labels: loss(logits.detach(), labels), "does not come from a call of its head"),
        (lambda loss, logits, labels: loss(logits, labels, shift_labels=labels), "changes the labels"),
        (lambda loss, logits, labels: logits.mean(), "one call of `loss_function`"),
        (lambda loss, logits, labels: loss(logits - 0 * logits.amax(), labels), "more than a backbone"),
    ],
)
def test_a_loss_that_is_not_understood_is_refused(loss_of, reason):
    class Custom(transformers.Qwen3MoeForCausalLM):
        def forward(self, input_ids, labels):
            return (loss_of(self.loss_function, self.lm_head(self.model(input_ids)[0]), labels),)

    model = stock_model()
    model.__class__ = Custom
    with pytest.raises(ValueError, match=f"cannot fuse the loss of Custom: .*{reason}"):
        fuse_loss(model)
    assert type(model.lm_head) is nn.Linear


def test_other_models_are_refused():
    model = stock_model()
    with pytest.raises(TypeError, match="must be a transformers model or a wrapper around one, got Linear"):
        fuse_loss(model.lm_head)
    with pytest.raises(ValueError, match="not a causal language model"):
        fuse_loss(model.model)
    model.loss_function = lambda *args, **kwargs: 0
    with pytest.raises(ValueError, match="`loss_function` is not transformers'"):
        fuse_loss(model)


def test_a_model_on_the_meta_device_can_be_fused():
    stock = stock_model("granitemoe", tie_word_embeddings=False)
    model = fuse_loss(copy.deepcopy(stock).to("meta"))
    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    model.model.rotary_emb = stock.model.rotary_emb  # its buffers are not in the state dict
    assert assert_same_step(model, stock, batch()).logits.shape[-1] == 0


def test_transformers_own_loss_stays_assigned():
    model, stock = stock_model("llama"), stock_model("llama")
    stock.load_state_dict(model.state_dict())
    model.loss_function = assigned = model.loss_function
    model.loss_type = "ForMaskedLM"  # which the assignment overrides
    compiled = torch.compile(fuse_loss(model), backend="eager", fullgraph=True)
    assert assert_same_step(model, stock, batch(), compiled).logits.shape[-1] == 0
    for each in (pickle.loads(pickle.dumps(model)), model):
        assert is_fused(each) and unfuse_loss(each).loss_function is assigned
