"""TRL's real trainers, with and without `enable`: the same losses, gradients and logged metrics."""

import copy
import importlib
import inspect
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from moe_ops import _functions
from moe_ops.integrations import trl as ours

from ..support import HAS_GPU
from ..support.compare import assert_near
from ..support.paths import path_fixture

trl = pytest.importorskip("trl")
datasets, peft, transformers = map(pytest.importorskip, ("datasets", "peft", "transformers"))

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_trl.py"))
# The trainers take the GPU if there is one.
default = path_fixture("triton" if HAS_GPU else "plain")
PROMPTS, GOOD, BAD = (
    ["1 + 2 =", "3 + 4 + 1 =", "5 + 0 =", "2 + 2 ="],
    [" 3", " 8 8", " 5", " 4"],
    [" 7 7", " 1", " 2", " 9"],
)


@pytest.fixture(autouse=True)
def _stock_afterwards():
    yield
    ours.disable()


def model_from(seed, **settings):
    torch.manual_seed(seed)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
    config = transformers.Gemma2Config(
        **sizes | settings, vocab_size=16, num_key_value_heads=1, final_logit_softcapping=2.0, initializer_range=0.3
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def reward(completion_ids, **unused):
    return [float(sum(ids)) for ids in completion_ids]


def trainer_of(name, folder):
    sampling = dict(max_completion_length=3, temperature=0.7)
    kind, columns, settings, more = {
        "sft": ("SFT", dict(completion=GOOD), {}, {}),
        "lora": ("SFT", dict(completion=GOOD), {}, dict(peft_config=peft.LoraConfig(target_modules=["v_proj"]))),
        "dpo": ("DPO", dict(chosen=GOOD, rejected=BAD), dict(use_weighting=True), dict(ref_model=model_from(1))),
        "kto": ("KTO", dict(completion=GOOD, label=[True, False] * 2), {}, dict(ref_model=model_from(1))),
        "grpo": ("GRPO", {}, dict(sampling, num_generations=2), dict(reward_funcs=reward)),
        "distillation": (
            "Distillation",
            {},
            dict(sampling, beta=0.4),
            dict(teacher_model=model_from(1, hidden_size=24)),
        ),
    }[name]
    config = getattr(trl, f"{kind}Config")(
        folder, max_steps=2, per_device_train_batch_size=4, logging_steps=1, learning_rate=0.1, optim="sgd", bf16=False,
        gradient_checkpointing=False, save_strategy="no", report_to=[], disable_tqdm=True, **settings,
    )  # fmt: skip
    data = datasets.Dataset.from_dict(dict(prompt=PROMPTS, **columns))
    return getattr(trl, f"{kind}Trainer")(
        model_from(0), args=config, train_dataset=data, processing_class=EXAMPLE["digit_tokenizer"](), **more
    )


def trained(name, folder):
    """The metrics of each step, and each step's gradients."""
    trainer, gradients = trainer_of(name, str(folder)), []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *unused, model, **others):
            gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))

    trainer.add_callback(Recorder())
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    clocked = ("time", "second", "per_sec", "perf")
    return [
        {key: value for key, value in step.items() if not any(word in key for word in clocked)} for step in steps
    ], gradients


@pytest.mark.parametrize("name", ["sft", "lora", "dpo", "kto", "grpo", "distillation"])
def test_a_trainer_gives_what_stock_does(default, tmp_path, name):
    stock_steps, stock_gradients = trained(name, tmp_path)
    assert not default.launched and not default.fell_back
    assert ours.enable()
    steps, gradients = trained(name, tmp_path)
    assert len(steps) == len(gradients) == 2 and gradients[0].any()
    for step, expected in zip(steps, stock_steps, strict=True):
        assert step == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True)
    for gradient, expected in zip(gradients, stock_gradients, strict=True):
        assert_near(gradient, expected, 1e-4)
    op, kernel = {"lora": ("_stats_and_exps", "finish_exps"), "distillation": ("_divergence_rows", "divergence")}.get(
        name, ("_stats_grad", "logit_grad")
    )
    assert op in default.fell_back or default.ran(kernel)


def head_call(device, **keywords):
    torch.manual_seed(0)
    x, w, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((9, 16), (30, 16), (30,)))
    padded = [torch.cat([each, each[: keywords.get("padding", 0)] * 2]) for each in (w, bias)]
    targets, ids = (x @ w.T).argmax(1).roll(1), torch.randint(-1, 30, (9, 3), device=device)
    targets[:4] = (x @ w.T + bias).argmax(1)[:4]
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    arguments = x, *padded, targets, 0.7, 8, 9.0, 0.5, outputs, keywords.get("support_ids"), ids
    results = trl.trainer.utils._ChunkedLogProbFunction.apply(*arguments, *keywords.get("further", ()))
    total = sum((each * torch.randn_like(each)).sum() for each in results if each.requires_grad)
    return *results, *torch.autograd.grad(total, (x, w, bias))


def test_every_output_of_the_head(default):
    expected = head_call(default.device)
    assert ours.enable()
    torch.testing.assert_close(head_call(default.device), expected, rtol=1e-4, atol=1e-4)
    assert "_stats_grad" in default.fell_back or default.ran("logit_grad")


def divergence_call(device, **keywords):
    torch.manual_seed(0)
    x, w, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 5, 16), (30, 16), (30,)))
    teacher, mask = [each.detach().flip(0) for each in (x, w, bias)], torch.rand(2, 5, device=device) > 0.3
    results = importlib.import_module("trl.trainer.distillation_trainer")._chunked_divergence_loss(
        x, teacher[0], w, teacher[1], mask, 0.3, student_lm_head_bias=bias, teacher_lm_head_bias=teacher[2], **keywords
    )
    return *results, *torch.autograd.grad(results[0], (x, w, bias))


@pytest.mark.filterwarnings("error:moe_ops")
def test_a_padded_vocabulary_is_cut_off(default):
    if "vocab_size" not in inspect.signature(trl.trainer.utils._ChunkedLogProbFunction.forward).parameters:
        pytest.skip("this release of TRL has no such argument")

    def calls():
        return head_call(default.device, padding=7, further=[30]), divergence_call(default.device, vocab_size=23)

    expected = calls()
    assert ours.enable()
    torch.testing.assert_close(calls(), expected, rtol=1e-4, atol=1e-4)
    assert {"_stats_grad", "_divergence_rows"} <= default.fell_back or default.ran("divergence")


def test_a_new_optional_argument_sends_only_the_calls_that_set_it_to_stock(default, monkeypatch):
    module = importlib.import_module("trl.trainer.distillation_trainer")
    stock, calls = module._chunked_divergence_loss, []

    def later(*args, factor=1.0, **kwargs):
        calls.append(factor)
        loss, *others = stock(*args, **kwargs)
        return loss * factor, *others

    factor = inspect.Parameter("factor", inspect.Parameter.KEYWORD_ONLY, default=1.0)
    later.__signature__ = inspect.Signature([*inspect.signature(stock).parameters.values(), factor])
    monkeypatch.setattr(module, "_chunked_divergence_loss", later)
    expected = divergence_call(default.device)
    assert ours.enable()
    calls.clear()
    for given in ({}, {"factor": 1.0}):
        torch.testing.assert_close(divergence_call(default.device, **given), expected, rtol=1e-4, atol=1e-4)
    with pytest.warns(UserWarning, match="it sets `factor`"):
        assert_near(divergence_call(default.device, factor=3.0)[0], 3 * expected[0], 1e-5)
    assert calls == [3.0]
    ours.disable()


def test_floats_that_change_under_the_compiler(plain):
    torch.manual_seed(0)
    x, w, mask, targets = torch.randn(2, 5, 16), torch.randn(30, 16), torch.rand(2, 5) > 0.3, torch.randint(30, (10,))
    distillation = importlib.import_module("trl.trainer.distillation_trainer")

    def heads(beta, temperature, scale):
        loss = distillation._chunked_divergence_loss(
            x, x.flip(0), w, w, mask, beta, student_logit_scale=scale, temperature=temperature
        )
        scores = trl.trainer.utils._ChunkedLogProbFunction.apply(
            x.flatten(0, 1), w, None, targets, temperature, 8, None, scale
        )
        return loss[0], *scores[:2]

    values = [(0.3, 0.7, 0.3), (0.5, 2.0, 0.5), (1.0, 1.0, 1.0), (0.0, 0.5, 0.0), (0.4, 1.0, 2.0)]
    expected = [heads(*each) for each in values]
    assert ours.enable()
    compiled = torch.compile(heads, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close([compiled(*each) for each in values], expected, rtol=1e-4, atol=1e-4)
    assert "_divergence_rows" in plain.fell_back


def test_a_call_with_a_support_stays_stock_and_says_so():
    device = "cuda" if HAS_GPU else "cpu"
    support = torch.arange(30, device=device).repeat(9, 1)
    expected = head_call(device, support_ids=support)
    ours.enable()
    with pytest.warns(UserWarning, match="sampler's support"):
        torch.testing.assert_close(head_call(device, support_ids=support), expected)


def test_disable_restores_what_two_enables_replaced():
    stock = trl.trainer.utils._ChunkedLogProbFunction
    assert ours.enable() and ours.enable() and trl.trainer.utils._ChunkedLogProbFunction is not stock
    ours.disable()
    assert trl.trainer.utils._ChunkedLogProbFunction is stock


@pytest.mark.parametrize(("other", "words"), [(None, "has no"), (lambda hidden: None, "takes other arguments")])
def test_an_unknown_release_is_left_alone(monkeypatch, other, words):
    stock = trl.trainer.utils._ChunkedLogProbFunction
    monkeypatch.setattr("trl.trainer.distillation_trainer._chunked_divergence_loss", other)
    with pytest.warns(UserWarning, match=f"leaves TRL {trl.__version__} as it is: .*{words}"):
        assert not ours.enable()
    assert trl.trainer.utils._ChunkedLogProbFunction is stock


def test_a_model_with_a_fused_loss_trains_without_a_warning(default, tmp_path, recwarn):
    from moe_ops.integrations.transformers import fuse_loss

    ours.enable()
    data = datasets.Dataset.from_dict(dict(prompt=PROMPTS, completion=GOOD))
    config = trl.SFTConfig(str(tmp_path), max_steps=12, bf16=False, save_strategy="no", report_to=[], disable_tqdm=True)
    model = fuse_loss(copy.deepcopy(model_from(0)))
    trl.SFTTrainer(model, args=config, train_dataset=data, processing_class=EXAMPLE["digit_tokenizer"]()).train()
    assert [str(each.message) for each in recwarn if "fuse_loss" in str(each.message)] == []
    assert "_stats_grad" in default.fell_back or default.ran("logit_grad")


def test_the_example_learns(default, tmp_path):
    with mock.patch.object(_functions, "experts", wraps=_functions.experts) as experts:
        losses = EXAMPLE["main"](["--steps", "6", "--output", str(tmp_path)])
    assert experts.call_args.kwargs["up_lora"] and experts.call_args.kwargs["down_lora"]
    assert losses[-1] < losses[0]
    assert "_stats_and_exps" in default.fell_back or default.ran("finish_exps")
