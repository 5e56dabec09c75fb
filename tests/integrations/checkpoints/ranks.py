"""Packed models under FSDP2, on two gloo ranks. The arguments are a dense checkpoint and a scratch folder."""

import copy
import datetime
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from trl import SFTConfig, SFTTrainer

from moe_ops.integrations import trl
from moe_ops.integrations.transformers import load_packed, optimize, save_adapter, save_merged, save_packed

from ...support.compare import assert_near
from ...support.gloo import run_ranks
from ...support.hf_models import batch
from ...support.packed_models import with_lora
from ...support.published import tensors_in

BF16 = torch.bfloat16


def assert_sharded(model):
    parts = [each for name, each in model.named_parameters() if name.endswith(("_blocks", "_scales", "_points"))]
    assert len(parts) >= 4 and all(len(each.to_local()) < len(each) for each in parts)


def sharded(model, layers):
    options = dict(mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(BF16, torch.float32))
    for each in (*layers, model):
        fully_shard(each, **options)
    assert_sharded(model)
    return model


def by_hand(rank, dense, folder, format, dtype):
    model, inputs = with_lora(load_packed(dense, quantize=format, dtype=dtype)), batch()
    if format != "nf4":
        optimize(model)
    whole = copy.deepcopy(model)
    sharded(model, model.base_model.model.model.layers)
    for save in (save_merged, save_adapter):
        save(whole, folder / f"{save.__name__}-{rank}")
        save(model, folder / save.__name__)
        stored = (tensors_in(folder / f"{save.__name__}{end}") for end in ("", f"-{rank}"))
        torch.testing.assert_close(*stored, rtol=0, atol=0)
    for parameter in whole.parameters():
        parameter.data = parameter.data.to(BF16) if parameter.is_floating_point() else parameter.data
    loss, expected = model(**inputs).loss, whole(**inputs).loss
    assert_near(loss, expected, 1e-5)
    (loss + expected).backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        if theirs.requires_grad:
            assert_near(ours.grad.full_tensor(), theirs.grad, 1e-2)


def saved_packed(folder):
    """With zero points."""
    model = load_packed(Path(__file__).parents[2] / "fixtures" / "published" / "awq", dtype=BF16)
    state = copy.deepcopy(model.state_dict())
    save_packed(sharded(model, model.model.layers), folder)
    torch.testing.assert_close(load_packed(folder).state_dict(), state, rtol=0, atol=0)
    with pytest.raises((OSError, RuntimeError), match="File exists"):
        save_packed(model, folder / "config.json")


def by_sft_trainer(dense, folder):
    start = accelerate.state.AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        """accelerate turns FSDP on only for accelerators."""
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            fsdp_plugin.set_mixed_precision("bf16")

    tokenizer = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "finetune_trl.py"))["digit_tokenizer"]()
    model, tokens = with_lora(load_packed(dense, quantize="nf4", dtype=BF16)), batch(rows=1)["input_ids"]
    expected = model(input_ids=tokens, labels=tokens).loss.item()
    optimize(model)
    trl.enable()
    options = dict(max_steps=2, logging_steps=1, learning_rate=1e-2, use_cpu=True, bf16=True, save_strategy="no")
    config = SFTConfig(
        folder, per_device_train_batch_size=1, fsdp=True, fsdp_config={"version": 2}, report_to=[], **options
    )
    dataset = Dataset.from_dict(dict(input_ids=tokens.tolist() * 4))
    with mock.patch.object(accelerate.state.AcceleratorState, "__init__", with_fsdp):
        trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
        trainer.train()
    assert_sharded(trainer.model)
    first, second = (each["loss"] for each in trainer.state.log_history[:2])
    assert second < first == pytest.approx(expected, rel=1e-2)


def main(dense, folder):
    def serve(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost")
        torch.manual_seed(0)
        for format, dtype in [("nf4", torch.float32), ("fp8", BF16), ("nvfp4", BF16), ("int4", BF16)]:
            by_hand(rank, dense, folder / format, format, dtype)
        saved_packed(folder / "packed")
        by_sft_trainer(dense, folder / "sft")

    torch.set_num_threads(1)
    return run_ranks(serve, 2, folder / "store", collective_timeout=datetime.timedelta(seconds=200), seconds=400)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])) != [0, 0])
