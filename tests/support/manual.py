"""What the manual's pages take for granted, in small: a model, its data, a checkpoint from the Hub, a mesh."""

import contextlib
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moe_ops

_QWEN = "Qwen/Qwen3-30B-A3B"


def _hf_models():
    pytest.importorskip("transformers")
    from . import hf_models

    return hf_models


@contextlib.contextmanager
def _model():
    pytest.importorskip("trl")
    from moe_ops.integrations.trl import disable

    try:
        yield dict(model=_hf_models().stock_model(), tokens=torch.randint(2, 50, (2, 5)))
    finally:
        disable()


@contextlib.contextmanager
def _checkpoints():
    """A folder in the working directory hides the Hub's repository of that name."""
    _hf_models().stock_model().save_pretrained(_QWEN)
    _hf_models().save_gpt_oss("openai/gpt-oss-120b")
    yield {}


@contextlib.contextmanager
def _trainer(config_name, **settings):
    """One step of a trainer of TRL's, which finds its tokenizer beside the checkpoint."""
    trl, datasets, _ = map(pytest.importorskip, ("trl", "datasets", "peft"))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune_trl.py"))
    settings |= dict(max_steps=1, use_cpu=True, bf16=False, save_strategy="no", report_to=[])
    with _model() as names:
        for each in (names["model"], example["digit_tokenizer"]()):
            each.save_pretrained(_QWEN)
        dataset = datasets.Dataset.from_dict(dict(prompt=["1 + 2 ="], completion=[" 3"]))
        yield names | dict(config=getattr(trl, config_name)(**settings), dataset=dataset)


@contextlib.contextmanager
def _rollouts():
    with _trainer("GRPOConfig", per_device_train_batch_size=2, num_generations=2, max_completion_length=3) as names:
        yield names | dict(
            model=type(names["model"]).from_pretrained(_QWEN),
            reward=lambda completions, **_: [float(place) for place in range(len(completions))],
            prompts=names["tokens"],
            advantages=torch.randn(2, 1),
        )


@contextlib.contextmanager
def _new_op():
    """The op that the page defines ends with this context. The page itself stands in for its kernel's file."""
    triton = pytest.importorskip("triton")
    from moe_ops._kernels.common.tiles import store_tile
    from moe_ops._ops.common import checks, library
    from moe_ops._runtime import runner

    kernels = SimpleNamespace(routing=SimpleNamespace(double=sys.modules["page"]))
    with (
        torch.library._scoped_library("moe", "FRAGMENT") as fragment,
        mock.patch.object(library, "_library", fragment),
        mock.patch.dict(library.INNER_OPS),
    ):
        yield dict(
            triton=triton, tl=triton.language, store_tile=store_tile, Tensor=torch.Tensor, Any=Any, _kernels=kernels,
            Runner=runner.Runner, Config=runner.Config, cdiv=runner.cdiv, Checks=checks.Checks, FLOATS=checks.FLOATS,
            **{name: getattr(library, name) for name in ("backward_of", "call", "composite", "inner", "pin")},
        )  # fmt: skip


@contextlib.contextmanager
def _one_rank():
    from torch.distributed.device_mesh import init_device_mesh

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
                moe_ops=moe_ops, torch=torch, init_device_mesh=mesh_of_one, world_size=8, model=model,
                x=torch.randn(3, 8), expert_ids=expert_ids, probs=probs,
                w_up=torch.randn(64, 16, 8), w_down=torch.randn(64, 8, 8), hidden=torch.randn(3, 2),
                weight_shard=torch.randn(151_936, 2), target=torch.arange(3), start=0,
            )  # fmt: skip
        finally:
            dist.destroy_process_group()


_PAGES = {
    "README.md": _model,
    "architecture.md": _new_op,
    "fine-tuning.md": lambda: _trainer("SFTConfig"),
    "parallelism.md": _one_rank,
    "quantized.md": _checkpoints,
    "reinforcement-learning.md": _rollouts,
    "transformers.md": _model,
}


def given(page):
    """A context in which the page of this name can run. It yields the names that the page does not define."""
    return _PAGES[page]() if page in _PAGES else contextlib.nullcontext({})
