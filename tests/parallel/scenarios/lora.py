"""Adapters under expert parallelism and FSDP2, against one process in float64 with the weights merged."""

import copy
import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

from moe_ops import LoRA, nn, parallel

from ...support import reference
from ...support.compare import assert_near
from .modules import E, H, I, everyone
from .registry import Collectives, scenario

SHAPES = (E, 3, H), (E, 2 * I, 3), (E, 2, I), (E, H, 2)
SCALE, TOLERANCE = 0.5, 1e-4


def batches():
    """Each rank's tokens, ids and probabilities."""
    counts = [7, 0, 5, 9][: dist.get_world_size()]
    return [(torch.randn(count, H), torch.randint(E, (count, 2)), torch.rand(count, 2)) for count in counts]


def expected(module, factors, data):
    """This rank's output, and the factors' gradients for the mean of the ranks' losses."""
    up_a, up_b, down_a, down_b = wide = [each.detach().double().requires_grad_() for each in factors]
    weights = module.w_up + SCALE * up_b @ up_a, module.w_down + SCALE * down_b @ down_a
    ys = [reference.experts(x.double(), ids, probs.double(), *weights) for x, ids, probs in data]
    return ys[dist.get_rank()], torch.autograd.grad(sum(y.square().sum() for y in ys) / len(ys), wide)


def keywords(factors):
    return dict(up_lora=LoRA(*factors[:2], SCALE), down_lora=LoRA(*factors[2:], SCALE))


def mean_gradient(factor):
    """As data parallelism leaves it."""
    if isinstance(factor, DTensor):
        return factor.grad.full_tensor()
    dist.all_reduce(factor.grad)
    return factor.grad / dist.get_world_size()


@scenario(2)
def adapters_under_expert_parallelism(_):
    single, mesh, data = nn.Experts(E, H, I).requires_grad_(False), everyone(), batches()
    module = parallelize_module(copy.deepcopy(single), mesh, parallel.ExpertParallel())
    values = [torch.randn(shape) / 4 for shape in SHAPES]
    wanted, gradients = expected(single, values, data)
    torch.compiler.reset()
    for call in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        # One adapter is sharded, and every rank holds all of the other.
        factors = [*(distribute_tensor(each, mesh, [Shard(0)]) for each in values[:2]), *copy.deepcopy(values[2:])]
        y = call(*data[dist.get_rank()], **keywords([each.requires_grad_() for each in factors]))
        y.square().sum().backward()
        assert_near(y, wanted, TOLERANCE)
        for factor, gradient in zip(factors, gradients, strict=True):
            assert_near(mean_gradient(factor), gradient, TOLERANCE)


@scenario(2)
def bad_adapters_are_refused_before_any_collective(_):
    mesh, batch = everyone(), batches()[0]
    module = parallelize_module(nn.Experts(E, H, I), mesh, parallel.ExpertParallel())
    a, b = torch.randn(SHAPES[0]), torch.randn(SHAPES[1])
    for lora, words in [
        (LoRA(a[:4], b[:4]), "for all E = 8 experts, got"),
        (LoRA(a, b[:, :I]), r"up_lora.b must have shape \[E, out, r\] = \[4, 48, 3\]"),
        (LoRA(distribute_tensor(a, mesh, [Replicate()]), b), r"the placement Shard\(0\)"),
    ]:
        with Collectives() as seen, pytest.raises(ValueError, match=words):
            module(*batch, up_lora=lora)
        assert not seen.names


def peft_under_fsdp(_):
    """With the experts sharded by FSDP2 alone, and then spread over the ranks too."""
    import peft

    from moe_ops.integrations.transformers import register

    register()
    single, mesh, data = nn.Experts(E, H, I), everyone(), batches()
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules=[], target_parameters=["w_up", "w_down"], init_lora_weights=False
    )
    for spread in (False, True):
        base = copy.deepcopy(single)
        model = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"experts": base}))["experts"]
        wrappers = {each.parameter_name: each for each in (model, model.base_layer)}
        linears = [
            side["default"] for name in ("w_up", "w_down") for side in (wrappers[name].lora_A, wrappers[name].lora_B)
        ]

        def as_factors(tensors):
            return [
                each.view(-1, 2, E).permute(2, 0, 1) if place % 2 else each.view(E, 2, -1)
                for place, each in enumerate(tensors)
            ]

        wanted, gradients = expected(single, as_factors([each.weight for each in linears]), data)
        if spread:
            parallelize_module(base, mesh, parallel.ExpertParallel())
        fully_shard(
            model, mesh=mesh, reshard_after_forward=True, ignored_params=set(base.parameters()) if spread else None
        )
        with mock.patch.object(torch.nn.utils.parametrize, "register_parametrization") as merge:
            y = model(*data[dist.get_rank()])
        assert not merge.called
        y.square().sum().backward()
        assert_near(y, wanted, TOLERANCE)
        found = as_factors([each.weight.grad.full_tensor() for each in linears])
        for ours, theirs in zip(found, gradients, strict=True):
            assert_near(ours, theirs, TOLERANCE)


if importlib.util.find_spec("peft") is not None:
    scenario(2)(peft_under_fsdp)
