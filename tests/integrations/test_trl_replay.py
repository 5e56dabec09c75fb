"""GRPO with `enable(replay_routing=True)`."""

import runpy
from pathlib import Path

import pytest
import torch

from moe_ops.integrations import trl as ours

from .test_trl import EXAMPLE, PROMPTS, datasets, default, peft, reward, trl  # noqa: F401

from ..support.hf_models import stock_model  # isort: skip
from moe_ops.integrations.transformers import optimize  # isort: skip


@pytest.fixture(autouse=True)
def _replaying(default):  # noqa: F811
    assert ours.enable(replay_routing=True)
    yield
    ours.disable()


def trainer_of(model, folder, peft_config=None, **settings):
    config = trl.GRPOConfig(
        str(folder), max_steps=4, per_device_train_batch_size=2, steps_per_generation=2, num_iterations=2,
        num_generations=2, max_completion_length=6, learning_rate=0.5, optim="sgd", bf16=False, save_strategy="no",
        report_to=[], disable_tqdm=True, **settings,
    )  # fmt: skip
    data, tokenizer = datasets.Dataset.from_dict(dict(prompt=PROMPTS)), EXAMPLE["digit_tokenizer"]()
    return trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer, peft_config=peft_config)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_every_pass_of_the_policy_takes_its_rollouts_experts(default, tmp_path, lora):  # noqa: F811
    """The router is negated while it samples, so no pass agrees with the rollout unless it is replayed."""
    optimize(model := stock_model(vocab_size=16, use_cache=True))
    block, calls, sampled, passes = model.model.layers[0].mlp, [], {}, []
    config = peft.LoraConfig(target_modules=["v_proj"]) if lora else None
    settings = dict(beta=0.1, mask_truncated_completions=True, pad_to_multiple_of=4) if lora else {}
    trainer = trainer_of(model, tmp_path, config, **settings)

    def before(module, args, kwargs):
        calls.append((kwargs["input_ids"], kwargs["attention_mask"], kwargs["use_cache"]))

    def chosen(module, args, output):
        if not calls:  # checkpointing's repeat
            return
        tokens, mask, is_sampling = calls.pop()
        mask = mask if mask is not None else torch.ones(len(tokens), 99, device=tokens.device)
        ids = output[2].view(*tokens.shape, 2)
        if is_sampling:
            rows = sampled.get("rows") if tokens.shape[1] == 1 else None
            sampled["rows"] = (
                (tokens, ids) if rows is None else (torch.cat([rows[0], tokens], 1), torch.cat([rows[1], ids], 1))
            )
            for row, real, own in zip(
                sampled["rows"][0], mask[:, : sampled["rows"][0].shape[1]].bool(), sampled["rows"][1], strict=True
            ):
                sampled[tuple(row[real].tolist())] = own[real]
            return
        for row, real, own in zip(tokens, mask.bool(), ids, strict=True):
            key = tuple(row[real].tolist())
            expected = sampled[key[:-1]] if key[:-1] in sampled else sampled[key][:-1]
            is_reference = lora and model.model.layers[0].self_attn.v_proj.disable_adapters
            passes.append((is_reference, torch.equal(own[real][:-1], expected)))

    model.model.register_forward_pre_hook(before, with_kwargs=True)
    block.gate.register_forward_pre_hook(lambda module, args: -args[0] if calls and calls[-1][2] else None)
    block.gate.register_forward_hook(chosen)
    trainer.train()
    # Of four sequences: the old log-probabilities, two training passes, and the reference's.
    assert passes.count((False, True)) == 12 and passes.count((True, False)) == 4 * lora == len(passes) - 12
    default.assert_ran("top_k")


def test_what_cannot_replay_is_refused(default, tmp_path):  # noqa: F811
    default.allow_no_kernel()
    trainer = trainer_of(stock_model(vocab_size=16), tmp_path)
    with pytest.raises(ValueError, match="call optimize"):
        trainer.train()
    trainer.use_vllm = True
    with pytest.raises(NotImplementedError, match="use_vllm"):
        trainer.train()


def test_the_last_call_decides(default):  # noqa: F811
    default.allow_no_kernel()
    replaying = trl.GRPOTrainer.compute_loss
    ours.enable()
    assert trl.GRPOTrainer.compute_loss is replaying.__wrapped__


def test_the_example(default, tmp_path):  # noqa: F811
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo_replay.py"))
    rewards = example["main"](["--steps", "12", "--output", str(tmp_path)])
    assert rewards[-1] > rewards[0]
    default.assert_ran("top_k", "top_k_backward")
