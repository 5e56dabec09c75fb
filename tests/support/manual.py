"""What the manual's pages take for granted, in small: a model, its data, a checkpoint from the Hub, a mesh."""

import contextlib
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_ops


def _hf_models():
    pytest.importorskip("transformers")
    from . import hf_models

    return hf_models


@contextlib.contextmanager
def _model():
    pytest.importorskip("trl")
    from moe_ops.integrations.trl import disable

    try:
        yield dict(model=_hf_models().stock_model())
    finally:
        disable()


@contextlib.contextmanager
def _checkpoints():
    """A folder in the working directory hides the Hub's repository of that name."""
    pytest.importorskip("peft")
    _hf_models().stock_model().save_pretrained("Qwen/Qwen3-30B-A3B")
    _hf_models().save_gpt_oss("openai/gpt-oss-120b")
    yield {}


@contextlib.contextmanager
def _training():
    trl, datasets, _ = map(pytest.importorskip, ("trl", "datasets", "peft"))
    from moe_ops.integrations.trl import disable

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_trl.py"))
    try:
        yield dict(
            model=_hf_models().stock_model(),
            config=trl.SFTConfig(max_steps=1, use_cpu=True, bf16=False, save_strategy="no", report_to=[]),
            dataset=datasets.Dataset.from_dict(dict(prompt=["1 + 2 ="], completion=[" 3"])),
            tokenizer=example["digit_tokenizer"](),
        )
    finally:
        disable()


@contextlib.contextmanager
def _one_rank():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import parallelize_module

    from .gloo import LOOPBACK

    def mesh_of_one(device=None, shape=None, mesh_dim_names=None):
        names = mesh_dim_names and (*mesh_dim_names, "tp")
        return init_device_mesh("cpu", (1,) * len(names or shape), mesh_dim_names=names)

    model, (expert_ids, probs) = torch.nn.Module(), moe_ops.top_k(torch.randn(3, 64), 2)
    model.blocks = torch.nn.ModuleList([torch.nn.Module()])
    model.blocks[0].moe = moe_ops.nn.MoE(8, 8, 8, 2)
    with mock.patch.dict(os.environ, LOOPBACK):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield dict(
                moe_ops=moe_ops, torch=torch, MixedPrecisionPolicy=MixedPrecisionPolicy, fully_shard=fully_shard,
                parallelize_module=parallelize_module, init_device_mesh=mesh_of_one, world_size=8, model=model,
                mesh=mesh_of_one(mesh_dim_names=("ep",)), x=torch.randn(3, 8), expert_ids=expert_ids, probs=probs,
                w_up=torch.randn(64, 16, 8), w_down=torch.randn(64, 8, 8), hidden=torch.randn(3, 2),
                weight_shard=torch.randn(151_936, 2), target=torch.arange(3), start=0,
            )  # fmt: skip
        finally:
            dist.destroy_process_group()


_PAGES = {
    "README.md": _model,
    "fine-tuning.md": _checkpoints,
    "from-trl.md": _training,
    "offloading.md": _checkpoints,
    "parallelism.md": _one_rank,
    "quantized.md": _checkpoints,
    "reinforcement-learning.md": _model,
}


def given(page):
    """A context in which the page of this name can run. It yields the names that the page does not define."""
    return _PAGES[page]() if page in _PAGES else contextlib.nullcontext({})
