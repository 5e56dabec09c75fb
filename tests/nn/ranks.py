"""`python -m tests.nn.ranks DIRECTORY` runs the modules and the integrations under DDP and FSDP, on two gloo ranks."""

import copy
import datetime
import functools
import gc
import importlib.util
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_ops

from ..support.compare import assert_near
from ..support.gloo import run_ranks
from .test_state import BIAS, H, K, Stateful, assert_intact

RANKS, TIMEOUT = 2, 240
HAS_PEFT = importlib.util.find_spec("peft") is not None


def fsdp1(module, **options):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


def ddp_keeps_each_ranks_counts():
    model = Stateful()
    wrapped = DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
    tokens, own = 3 + 4 * dist.get_rank(), 0
    for _ in range(2):
        loss, counts = wrapped(torch.randn(tokens, H))
        loss.backward()
        own = own + counts.long()
    assert torch.equal(model.moe.total_counts, own) and own.sum() == 2 * tokens * K
    model.moe.total_counts.zero_()
    assert_intact(model, wrapped)


def fsdp1_does_not_round_the_buffers():
    precision = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
    model = Stateful()
    assert_intact(model, fsdp1(model, mixed_precision=precision))

    saved = fsdp1(Stateful(), mixed_precision=precision).state_dict()
    assert torch.equal(saved["moe.router.selection_bias"], BIAS)
    model = Stateful(trained=False)
    wrapped = fsdp1(model, mixed_precision=precision)
    wrapped.load_state_dict(saved)
    assert_intact(model, wrapped)


def fsdp1_materialises_the_state():
    with torch.device("meta"):
        model = Stateful(trained=False)
    wrapped = fsdp1(model)
    model.moe.router.selection_bias.add_(BIAS)
    assert_intact(model, wrapped)


def fsdp2_from_the_meta_device():
    with torch.device("meta"):
        model = Stateful(trained=False)
    for module in (model.moe, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.to_empty(device="cpu")
    model.moe.reset_parameters(), model.head.reset_parameters()
    model.moe.router.selection_bias.add_(BIAS)
    assert_intact(model)


def prequantised_under_fsdp2():
    """The copies are of the gathered weights in bf16, and outlive each micro-batch's gathering but not a step."""
    model, batches = moe_ops.nn.MoE(H, 24, 4, 2, num_shared_experts=1, fp8="block"), torch.randn(2, 9, H)
    twin, options = (
        copy.deepcopy(model),
        dict(mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=True),
    )
    for module in (model.experts, model, twin.experts, twin):
        fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)), **options)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for _ in range(2):
        with moe_ops.nn.prequantized(model):
            for x in batches:
                model(x).output.square().sum().backward()
        for x in batches:
            twin(x).output.square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.to_local(), theirs.to_local())
    with pytest.raises(RuntimeError, match="has changed since prequantize"), moe_ops.nn.prequantized(model):
        optimizers[0].step()
        model(batches[0])


def _fused_under_fsdp1(**lora):
    """PEFT's policy makes a unit of every trained leaf. The ranks have the same batch, so one SGD step is stock's."""
    import peft

    from moe_ops.integrations.transformers import fuse_loss

    from ..support.hf_models import batch, stock_model

    stock = peft.get_peft_model(stock_model("llama"), peft.LoraConfig(init_lora_weights=False, **lora))
    inputs, initial = batch(), copy.deepcopy(stock)
    expected = stock(**inputs).loss
    expected.backward()
    for fuse_first in (True, False):
        model = fuse_loss(copy.deepcopy(initial), low_memory=True) if fuse_first else copy.deepcopy(initial)
        wrapped = fsdp1(model, auto_wrap_policy=peft.utils.other.fsdp_auto_wrap_policy(model))
        output = (wrapped if fuse_first else fuse_loss(wrapped))(**inputs)
        assert output.logits.shape[-1] == 0
        assert_near(output.loss, expected, 1e-5)
        output.loss.backward()
        torch.optim.SGD(wrapped.parameters(), lr=1).step()
        stepped = wrapped.state_dict()
        for name, parameter in stock.named_parameters():
            if parameter.grad is not None:
                assert_near(parameter - stepped[name], parameter.grad, 2e-4, name)


def fuse_loss_with_fsdp1_and_a_saved_head():
    _fused_under_fsdp1(target_modules=["q_proj"], modules_to_save=["lm_head"])


def fuse_loss_with_fsdp1_and_lora_on_the_head():
    _fused_under_fsdp1(target_modules=["q_proj", "lm_head"])


def fuse_loss_with_fsdp2_around_a_nested_head():
    from moe_ops.integrations.transformers import fuse_loss

    from ..support.hf_models import batch, llama4, step

    stock, inputs = llama4(), batch()
    model = fuse_loss(copy.deepcopy(stock), low_memory=True)  # which reads the weight again in backward
    for module in (model.get_input_embeddings(), model.language_model, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)), reshard_after_forward=True)
    output, gradients = step(model, inputs)
    assert output.logits.shape[-1] == 0
    for ours, theirs in zip(gradients, step(stock, inputs)[1], strict=True):
        if theirs is not None:
            assert_near(ours.to_local(), theirs.chunk(RANKS)[dist.get_rank()], 2e-4)


def adapters_on_linear_layers_under_fsdp2_and_checkpointing():
    import peft

    from moe_ops.integrations.transformers import optimize

    from ..support.hf_models import batch, step, stock_model

    lora = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "o_proj"])
    stock, inputs, nodes = peft.get_peft_model(stock_model(), lora), batch(), []
    optimize(model := copy.deepcopy(stock))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layer = model.get_decoder().layers[0]
    layer.self_attn.o_proj.register_forward_hook(lambda module, args, y: nodes.append(y.grad_fn.name()))
    for module in (layer, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)), reshard_after_forward=True)
    for ours, theirs in zip(step(model, inputs)[1], step(stock, inputs)[1], strict=True):
        if theirs is not None:
            assert_near(ours.to_local(), theirs.chunk(RANKS)[dist.get_rank()], 2e-4)
    assert set(nodes) == {"moe_adapted_linearBackward"}


SCENARIOS = [
    ddp_keeps_each_ranks_counts,
    fsdp1_does_not_round_the_buffers,
    fsdp1_materialises_the_state,
    fsdp2_from_the_meta_device,
    prequantised_under_fsdp2,
]
if HAS_PEFT:
    SCENARIOS += [
        fuse_loss_with_fsdp1_and_a_saved_head,
        fuse_loss_with_fsdp1_and_lora_on_the_head,
        fuse_loss_with_fsdp2_around_a_nested_head,
        adapters_on_linear_layers_under_fsdp2_and_checkpointing,
    ]


def _serve(directory, rank):
    """Leaves a file for each scenario that ends: empty, or with what went wrong."""
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        try:
            scenario()
            outcome = ""
        except Exception:
            outcome = traceback.format_exc()
        (directory / f"{scenario.__name__}-{rank}").write_text(outcome)


def main(directory):
    if HAS_PEFT:  # once, rather than in every rank
        importlib.import_module("peft"), importlib.import_module("tests.support.hf_models")
    gc.freeze()
    serve, patience = functools.partial(_serve, directory), datetime.timedelta(seconds=60)
    run_ranks(serve, RANKS, directory / "store", collective_timeout=patience, seconds=TIMEOUT)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
