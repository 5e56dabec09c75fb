"""transformers' expert parallelism on our implementation, against its own."""

import importlib.util
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_ops import parallel

from ...support.compare import assert_near
from .registry import Collectives, scenario


def has_registry():
    spec = importlib.util.find_spec("transformers")
    return spec is not None and (Path(spec.origin).parent / "distributed" / "expert_parallel.py").exists()


def load(directory, family, implementation, **sizes):
    import transformers
    from transformers.distributed import DistributedConfig

    from ...support.hf_models import stock_model

    if dist.get_rank() == 0 and not (directory / family).exists():
        with mock.patch.object(dist, "is_initialized", lambda: False):
            stock_model(family, vocab_size=64).save_pretrained(directory / family)
    dist.barrier()
    config = DistributedConfig(ep_size=2, ep_implementation=implementation, **sizes)
    return transformers.AutoModelForCausalLM.from_pretrained(directory / family, distributed_config=config).train()


def losses_under_trainer(model, folder):
    import transformers

    tokens = torch.randint(64, (4, 9), generator=torch.Generator().manual_seed(0))
    options = dict(max_steps=3, logging_steps=1, learning_rate=1e-2, use_cpu=True, save_strategy="no", report_to=[])
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, optim="adamw_torch", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=[dict(input_ids=row, labels=row) for row in tokens])
    trainer.train()
    return [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history[:3]]


def transformers_trains_as_on_its_own_exchange(directory):
    from moe_ops.integrations.transformers import register

    register()
    register("chunked", exchange=parallel.AllToAll(chunks=2))
    rank = str(dist.get_rank())
    with mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="localhost"):
        stock = losses_under_trainer(load(directory, "qwen3_moe", "all_to_all", fsdp_size=2), directory / "run")
        with Collectives(also=("_experts",)) as seen:
            ours = losses_under_trainer(load(directory, "qwen3_moe", "moe_ops", fsdp_size=2), directory / "run")
        assert seen.names.count("_experts") == 3 and stock[-1][0] < stock[0][0]
        assert ours == [pytest.approx(each, rel=1e-4) for each in stock]

        # Under tensor parallelism both ranks hold the same tokens, here an odd number of them.
        tokens = torch.randint(64, (1, 7), generator=torch.Generator().manual_seed(0))
        models = [load(directory, "gpt_oss", name, tp_size=2) for name in ("chunked", "all_to_all")]
        losses = [model(input_ids=tokens, labels=tokens).loss for model in models]
        assert_near(*losses, 1e-5)
        sum(losses).backward()
        for (name, one), other in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
            assert_near(*(getattr(each.grad, "_local_tensor", each.grad) for each in (one, other)), 1e-4, name)


if has_registry():
    scenario(2)(transformers_trains_as_on_its_own_exchange)
