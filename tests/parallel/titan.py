"""`python -m tests.parallel.titan DIRECTORY` runs torchtitan's trainer on two gloo ranks, stock and overridden.

The trainer expects an accelerator, so the CPU gets the few functions of one that it calls, and a plain attention.
"""
# ruff: noqa: E402

import datetime
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

utils.device_type, utils.device_module = "cpu", mock.MagicMock(device_count=lambda: 1, current_device=lambda: 0)
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties.return_value.total_memory = 1
utils.device_module.memory_stats.return_value = {}

from torchtitan.components.data import ConcatThenSplitPackingConfig, IndexedJsonlSource
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.config import OverrideConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import utils as distributed
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.qwen3 import flavors
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

from moe_ops._ops.common.library import INNER_OPS
from moe_ops.integrations.torchtitan import routed_experts

from ..support.compare import assert_near
from ..support.gloo import run_ranks

OVERRIDE, STEPS = "moe_ops.integrations.torchtitan.routed_experts", 4
LAYERS = flavors._build_qwen3_moe_layers


def attention(self, q_THK, k_THK, v_THV, *, scale=None, **unused):
    q, k, v = (each.transpose(0, 1).float() for each in (q_THK, k_THK, v_THV))
    return (
        F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1).bfloat16()
    )


def uneven_all_to_all(outputs, inputs, group):
    """gloo has it only for a single tensor."""
    joined, sizes = torch.cat(outputs), [len(each) for each in outputs]
    dist.all_to_all_single(joined, torch.cat(inputs), sizes, [len(each) for each in inputs], group)
    torch._foreach_copy_(list(outputs), joined.split(sizes))


def divide_without_the_backend(module, factor, stock=FSDPModule.set_gradient_divide_factor, **options):
    module.set_force_sum_reduction_for_comms(True)
    stock(module, factor, **options)


def small_layers(**sizes):
    """Every token takes every expert, so that no rounding can change a choice."""
    return LAYERS(**sizes | dict(n_layers=2, n_heads=2, n_kv_heads=2, moe_hidden_dim=32, num_experts=4, top_k=4))


def config_of(directory, expert_ranks, imports):
    with mock.patch.object(flavors, "_build_qwen3_moe_layers", small_layers):
        config = qwen3_moe_debug(8, parallelism=ParallelismConfig(expert_parallel_degree=expert_ranks))
    dataset = replace(DATASETS["c4_test"], source=IndexedJsonlSource.Config(patterns=(str(directory / "text.jsonl"),)))
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=dataset)
    config.hf_assets_path, config.dump_folder, config.override = (
        str(directory),
        str(directory),
        OverrideConfig(imports=imports),
    )
    config.training.steps, config.training.disable_cuda_graphs, config.debug.seed = STEPS, True, 0
    config.model.local_compile_regions = []
    return config


def history(config):
    """The loss and the gradient's norm at each step, the experts' mean gradients, and the calls of our layer."""
    folder = Path(tempfile.mkdtemp(dir=config.dump_folder))

    def serve(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        trainer, op = config.build(), INNER_OPS["_experts"]
        with (
            mock.patch.object(trainer.metrics_processor, "log") as log,
            mock.patch.object(op, "in_pytorch", wraps=op.in_pytorch) as layer,
        ):
            trainer.train()
        trainer.close()
        steps = [(float(call.args[1]), float(call.args[3])) for call in log.call_args_list]
        state = {weight: each for part in trainer.engine.optim.optimizers for weight, each in part.state.items()}
        weights = [each for name, each in trainer.engine.model_parts[0].named_parameters() if "routed_experts" in name]
        means = torch.cat([state[each]["exp_avg"].to_local().flatten() for each in weights])
        torch.save((torch.tensor(steps), means, layer.call_count), folder / str(rank))

    waits = dict(collective_timeout=datetime.timedelta(seconds=100), seconds=150)
    assert run_ranks(serve, 2, folder / "store", **waits) == [0, 0]
    return torch.load(folder / "0")


def compare(directory):
    recomputed = config_of(directory, 2, [(OVERRIDE, dict(chunks=2))])
    recomputed.activation_remat = FullActivationRematConfig()
    for ranks, others in [(2, [(recomputed, 4)]), (1, [])]:
        stock, stock_means, calls = history(config_of(directory, ranks, []))
        assert calls == 0 and len(stock) == STEPS and stock[-1, 0] < stock[0, 0]
        for config, passes in [(config_of(directory, ranks, [OVERRIDE]), 1), *others]:
            ours, means, calls = history(config)
            assert calls == 2 * STEPS * passes
            torch.testing.assert_close(ours, stock, rtol=1e-2, atol=0)
            assert_near(means, stock_means, 2e-2)

    _, experts, _, _ = next(iter(recomputed.model.traverse(RoutedExperts.Config)))
    with pytest.raises(ValueError, match=r"the module must be RoutedExperts\.Config, got FusedRoutedExperts\.Config"):
        routed_experts(routed_experts(experts))


def main(directory):
    words = ["<s>", "</s>", *"abcdefg"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps(dict(bos_token="<s>", eos_token="</s>")))
    lines = (json.dumps(dict(text=" ".join(words[2 + start :] * 3))) + "\n" for start in range(6))
    (directory / "text.jsonl").write_text("".join(lines))
    torch.set_num_threads(1)
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    library.impl(
        "addmm.dtype_out",
        lambda to, left, right, dtype, *, out: torch.add(to, torch.mm(left, right, dtype), out=out),
        "CPU",
    )
    with (
        mock.patch.object(VarlenInnerAttention, "forward", attention),
        mock.patch.object(distributed, "set_pg_timeouts"),
        mock.patch.object(dist, "all_to_all", uneven_all_to_all),
        mock.patch.object(FSDPModule, "set_gradient_divide_factor", divide_without_the_backend),
    ):
        compare(directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
