"""Modules under `ExpertParallel` and FSDP2, DTensor arguments, and checkpoints."""

import copy
import functools
import operator
import re
import runpy
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moe_ops
from moe_ops import nn, parallel
from moe_ops.parallel import ExpertParallel

from ...support.compare import TOLERANCE, assert_near
from .registry import Collectives, scenario

E, H, I = 8, 16, 24
OLD_FSDP = torch.__version__ < "2.12.0a0"
EXAMPLE = Path(__file__).parents[3] / "examples" / "train_expert_parallel.py"


def everyone(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


def layer(**options):
    return nn.MoE(H, I, E, 2, num_shared_experts=1, bias=True, renormalize=True, balance_loss=0.1, **options)


def loss_of(module, x):
    y, aux_loss, _ = module(x)
    return y.to(aux_loss.dtype).square().sum() / 10 + aux_loss


def check_step(sharded, single, tokens, *, dtype=torch.float32, device="cpu", only=""):
    """The loss, and the gradients of the mean of the ranks' losses, against `single`, which is in float64."""
    rank = dist.get_rank()
    xs = [torch.randn(1, count, H).to(dtype) for count in tokens[: dist.get_world_size()]]
    x, wide = xs[rank].to(device, copy=True).requires_grad_(), [each.double().requires_grad_() for each in xs]
    sharded.zero_grad(), single.zero_grad()
    loss, losses = loss_of(sharded, x), torch.stack([loss_of(single, each) for each in wide])
    loss.backward(), losses.mean().backward()
    tolerance = 2 * TOLERANCE[dtype]
    assert_near(loss, losses[rank], tolerance)
    assert_near(x.grad, wide[rank].grad * len(xs), tolerance, "x")
    for (name, ours), theirs in zip(sharded.named_parameters(), single.parameters(), strict=True):
        if only in name:
            assert ours.grad.dtype == torch.float32
            assert_near(ours.grad.full_tensor(), theirs.grad, tolerance, name)


def fully_sharded(expert_ranks, dtype, *, device="cpu", compiler=None, **style):
    """A layer on a two-dimensional mesh, and its twin in one process. The weights are exact in `dtype`."""
    module = layer().to(dtype).float()
    single = copy.deepcopy(module).double()
    mesh = init_device_mesh(device, (dist.get_world_size() // expert_ranks, expert_ranks), mesh_dim_names=("dp", "ep"))
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    parallelize_module(module.to(device), mesh["ep"], ExpertParallel(**style))
    if compiler is not None:  # FSDP's own function serves too
        module.experts.forward = compiler(module.experts.forward)
        fully_shard(module.experts, mesh=mesh["dp"], mp_policy=policy)
        return fully_shard(module, mesh=everyone(device), mp_policy=policy), single
    parallel.fully_shard(module, mesh=everyone(device), expert_mesh=mesh["dp"], mp_policy=policy)
    return module, single


@scenario()
def style_shards_the_experts(_):
    module, ranks = layer(capacity_factor=1.0, drop_policy="probability"), dist.get_world_size()
    single = copy.deepcopy(module).double()
    parallelize_module(torch.nn.ModuleDict({"moe": module}), everyone(), {"moe": ExpertParallel()})
    assert module.experts.w_up.placements == (Shard(0),)
    assert module.experts.w_up.to_local().shape == (E // ranks, 2 * I, H)
    assert module.state_dict().keys() == single.state_dict().keys()
    assert "ExpertParallel(" in repr(module)
    with Collectives() as seen:
        check_step(copy.deepcopy(module), single, [7, 12, 5, 9], only="experts.")
    assert seen.names.count("all_to_all_single") == 7


@scenario(2)
def style_can_sum_gradients_and_keeps_frozen_weights(_):
    x, ids, probs = torch.randn(5, H), torch.randint(E, (5, 2)), torch.rand(5, 2)
    single = nn.Experts(E, H, I)
    single.w_down.requires_grad_(False)
    module = parallelize_module(copy.deepcopy(single), everyone(), ExpertParallel(average_gradients=False))
    for each in (single, module):
        each(x, ids, probs).sum().backward()
    assert not module.w_down.requires_grad
    assert_near(module.w_up.grad.full_tensor(), 2 * single.w_up.grad, 1e-5)


@scenario(2)
def style_applies_on_the_meta_device(_):
    module = parallelize_module(layer(device="meta"), everyone(), ExpertParallel())
    module.to_empty(device="cpu").reset_parameters()
    assert 0.9 * H**-0.5 < module.experts.w_up.to_local().abs().max() <= H**-0.5
    single = layer()
    single.load_state_dict(
        {name: each.full_tensor() if "experts." in name else each for name, each in module.state_dict().items()}
    )
    check_step(module, single.double(), [3, 8], only="experts.")


@scenario(2)
def sharded_layer_compiles_whole(_):
    torch.compiler.reset()
    module = layer()
    single = copy.deepcopy(module).double()
    parallelize_module(module, everyone(), ExpertParallel())
    check_step(torch.compile(module, backend="aot_eager", fullgraph=True), single, [7, 0], only="experts.")


@scenario()
def bad_modules_are_refused_before_any_collective(_):
    mesh = everyone()
    for module, error, words in [
        (nn.MoE(H, I, 7, 2), ValueError, r"num_experts must be a multiple of the \d ranks.*got 7"),
        (torch.nn.Linear(2, 2), TypeError, "module must be a moe_ops.nn.Experts or moe_ops.nn.MoE, got Linear"),
        (parallelize_module(layer(), mesh, ExpertParallel()), ValueError, "the experts are sharded already"),
    ]:
        with Collectives() as seen, pytest.raises(error, match=f"moe_ops.parallel.ExpertParallel: {words}"):
            parallelize_module(module, mesh, ExpertParallel())
        assert not seen.names


@scenario(2)
def a_failed_style_or_load_changes_nothing(_):
    module, x = layer(), torch.randn(5, H)
    parameters, expected, outcomes = list(module.parameters()), module(x).output, [mock.DEFAULT, MemoryError]
    failing = mock.patch("moe_ops.parallel._style.distribute_tensor", wraps=distribute_tensor, side_effect=outcomes)
    with failing, pytest.raises(MemoryError):
        parallelize_module(module, everyone(), ExpertParallel())
    assert all(map(operator.is_, module.parameters(), parameters)) and torch.equal(module(x).output, expected)

    parallelize_module(module, everyone(), ExpertParallel())
    with pytest.raises(RuntimeError, match="DTensor"):
        module.load_state_dict(layer().state_dict())
    assert_near(module(x).output, expected, 1e-5)

    derived = parametrize.register_parametrization(nn.Experts(E, H, I), "w_down", torch.nn.Tanh())
    with pytest.raises(ValueError, match="w_down must be a parameter"):
        parallelize_module(derived, everyone(), ExpertParallel())
    assert not isinstance(derived.w_up, DTensor)


@scenario(2)
def fsdp_on_the_heads_linear_alone(_):
    single, xs, labels = nn.LinearCrossEntropyLoss(H, 11), torch.randn(2, 6, H), torch.arange(6)
    head = copy.deepcopy(single)
    for part in (head.linear, head):
        fully_shard(part, mesh=everyone())
    head(xs[dist.get_rank()], labels).backward()
    single(xs, labels.expand(2, 6)).backward()
    assert_near(head.linear.weight.grad.full_tensor(), single.linear.weight.grad, 1e-5)


@scenario()
def fsdp_scales_gradients_as_one_process(_):
    for dtype, style in [(torch.float32, {}), (torch.bfloat16, {}), (torch.float32, {"rows_per_pair": 24})]:
        module, single = fully_sharded(2, dtype, **style)
        for tokens in ([7, 12, 5, 9], [4, 0, 0, 0], [4, 0, 0, 0]):
            check_step(module, single, tokens, dtype=dtype)


@scenario(4)
def fsdp_with_compiled_experts(_):
    torch.compiler.reset()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    module, single = fully_sharded(2, torch.bfloat16, compiler=compiler)
    for _ in range(2):
        check_step(module, single, [7, 0, 5, 9], dtype=torch.bfloat16)


class Checkpointed(torch.nn.Module):
    def __init__(self, moe, **options):
        super().__init__()
        self.moe, self.options = moe, options

    def forward(self, x):
        return checkpoint(self.moe, x, use_reentrant=False, **self.options)


@scenario()
def fsdp_around_a_checkpointed_block(_):
    """Two ranks compile it too, but not on torch 2.11, where FSDP's hooks on the experts lie inside the block."""
    ranks, module, counter = dist.get_world_size(), layer(), CompileCounterWithBackend("aot_eager")
    mesh, compiles = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("dp", "ep")), ranks == 2 and not OLD_FSDP
    kept = [*moe_ops.expert_ops(), torch.ops._c10d_functional.all_to_all_single.default]
    single = copy.deepcopy(module).double()
    block = Checkpointed(module, context_fn=functools.partial(create_selective_checkpoint_contexts, kept))
    parallelize_module(module, mesh["ep"], ExpertParallel())
    if compiles:
        torch.compiler.reset()
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    parallel.fully_shard(block, mesh=everyone(), expert_mesh=mesh["dp"], reshard_after_forward=True)
    for _ in range(2):
        check_step(block, single, [7, 3, 5, 9])
    assert counter.frame_count == compiles


@scenario(4)
def the_manuals_muon_steps_each_matrix_alone(_):
    (block,) = re.findall(r"```python\n([^`]*Muon[^`]*)```", (EXAMPLE.parents[1] / "docs/parallelism.md").read_text())
    module, single = fully_sharded(2, torch.float32)
    exec(block, names := dict(torch=torch, model=module, moe_ops=moe_ops))
    check_step(module, single, [7, 12, 5, 9])
    weights = [module.experts.w_up, module.experts.w_down]
    before, gradients = (
        [each.detach().full_tensor() for each in kind] for kind in (weights, [w.grad for w in weights])
    )
    names["muon"].step()
    for weight, old, gradient, rows in zip(weights, before, gradients, (I, H), strict=True):
        matrices = [each.clone() for each in old.view(-1, rows, old.shape[2])]
        for matrix, each in zip(matrices, gradient.view(-1, rows, old.shape[2]), strict=True):
            matrix.grad = each
        torch.optim.Muon(matrices, lr=0.02).step()
        assert_near(weight.full_tensor() - old, torch.stack(matrices).view_as(old) - old, 1e-5)


@scenario(2)
def each_rank_prequantises_its_own_experts(_):
    module, x = parallelize_module(layer(fp8="block"), everyone(), ExpertParallel()), torch.randn(9, H)
    weights = list(module.experts.parameters())
    expected = torch.autograd.grad(loss_of(module, x), weights)
    with moe_ops.nn.prequantized(module):
        found = torch.autograd.grad(loss_of(module, x), weights)
        assert all(torch.equal(a.to_local(), b.to_local()) for a, b in zip(found, expected, strict=True))
        module.experts.w_down.data.to_local().mul_(2)
        with pytest.raises(RuntimeError, match="w_down has changed since prequantize"):
            module(x)


@scenario(2)
def style_counts_dropped_slots(_):
    module = parallelize_module(nn.Experts(E, H, I, device="meta"), everyone(), ExpertParallel(rows_per_pair=4))
    module = copy.deepcopy(module).to_empty(device="cpu")
    module.reset_parameters()
    module(torch.randn(5, H), torch.tensor([[0, 1]] * 5), torch.rand(5, 2))
    assert module.dropped == 6


@scenario(2)
def a_rank_without_tokens_fires_the_same_hooks(_):
    module, fired = parallelize_module(layer(), everyone(), ExpertParallel()), []
    for name, parameter in module.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: fired.append(name))
    for _ in range(2):
        loss_of(module, torch.randn([4, 0][dist.get_rank()], H)).backward()
    both = [None, None]
    dist.all_gather_object(both, fired)
    assert both[0] == both[1]
    assert sorted(fired) == sorted(2 * [name for name, _ in module.named_parameters()])


def _distributed(module, placement):
    module = copy.deepcopy(module)
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(distribute_tensor(weight.detach(), everyone(), [placement])))
    return module


@scenario(2)
def modules_accept_dtensor_weights(_):
    module = layer()
    for placement in (Shard(0), Replicate()):
        check_step(_distributed(module, placement), copy.deepcopy(module).double(), [7, 12])
    torch.compiler.reset()
    compiled = torch.compile(_distributed(module, Shard(0)), backend="aot_eager", fullgraph=True)
    check_step(compiled, copy.deepcopy(module).double(), [7, 12])

    x = torch.randn(6, H)
    linear, offsets = nn.GroupedLinear(4, H, I, bias=True), torch.tensor([1, 3, 3, 6])
    for single, argument in [(linear, offsets), (nn.LinearCrossEntropyLoss(H, 11, bias=True), torch.arange(6))]:
        sharded = _distributed(single, Shard(0))
        ours, theirs = sharded(x, argument), single(x, argument)
        ours.sum().backward(), theirs.sum().backward()
        assert_near(ours, theirs, 1e-6)
        for mine, other in zip(sharded.parameters(), single.parameters(), strict=True):
            assert_near(mine.grad.full_tensor(), other.grad, 1e-6)

    own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    expected = moe_ops.grouped_mm(x, linear.weight[own].mT, offsets[:2], linear.bias[own])
    assert_near(_distributed(linear, Shard(0))(x, offsets[:2]), expected, 1e-6)


@scenario(2)
def ops_refuse_dtensors(_):
    x, ids, probs, labels = torch.ones(4, H), torch.ones(4, 2).long(), torch.ones(4, 2), torch.ones(4).long()
    routing, up, down = moe_ops.route(ids, E), torch.ones(E, 2 * I, H), torch.ones(E, H, I)
    rows, head, mesh = torch.ones(8, H), torch.ones(10, H), everyone()

    def split(tensor):
        return DTensor.from_local(tensor.chunk(2)[dist.get_rank()], mesh, [Shard(0)])

    for op, name, call in [
        ("route", "expert_ids", lambda: moe_ops.route(split(ids), E)),
        ("permute", "x", lambda: moe_ops.permute(split(x), routing)),
        ("unpermute", "rows", lambda: moe_ops.unpermute(split(rows), routing)),
        ("grouped_mm", "w", lambda: moe_ops.grouped_mm(rows, split(down), routing.offsets)),
        ("experts", "w_down", lambda: moe_ops.experts(x, ids, probs, up, split(down))),
        ("linear_cross_entropy", "linear_weight", lambda: moe_ops.linear_cross_entropy(x, split(head), labels)),
        ("token_logprobs", "linear_weight", lambda: moe_ops.token_logprobs(x, split(head), labels)),
        ("parallel.experts", "w_down", lambda: parallel.experts(x, ids, probs, up, split(down), num_experts=E)),
        (
            "parallel.linear_cross_entropy",
            "weight_shard",
            lambda: parallel.linear_cross_entropy(x, split(head), labels, vocab_start=0, vocab_size=10),
        ),
        ("nn.MoE", "x", lambda: layer()(split(x))),
    ]:
        with pytest.raises(TypeError, match=rf"moe_ops\.{op}: {name} .*DTensor.*{name}\.to_local\(\)"):
            call()


def train(*arguments):
    """The example, set up so that the number of ranks changes nothing: the balancing loss is each rank's own."""
    example = runpy.run_path(str(EXAMPLE))
    small = "--device cpu --dtype float32 --balance-loss 0 --batch 4 --length 8 --layers 1 --hidden 16"
    return example["train"](example["parse"]([*small.split(), *map(str, arguments)]))


def _check_resumed(directory, steps, *arguments):
    """A group starts from a copy of the last one's checkpoint, and is held to a run that was never interrupted."""
    ranks = dist.get_world_size()
    own, before = directory / f"saved-on-{ranks}", directory / f"saved-on-{ {4: 2, 1: 4}.get(ranks) }"
    if dist.get_rank() == 0 and before.exists():
        shutil.copytree(before, own)
    dist.barrier()
    history = train("--steps", steps[-1], "--checkpoint", own, *arguments)
    assert list(history) == steps
    straight = train("--steps", steps[-1], "--expert-ranks", 1)
    for step in steps:
        assert history[step] == pytest.approx(straight[step], rel=1e-4)


@scenario(2)
def checkpoint_is_saved_on_2(directory):
    _check_resumed(directory, [1, 2])


@scenario(4)
def checkpoint_resumes_on_4(directory):
    _check_resumed(directory, [3, 4], "--expert-ranks", 2)


@scenario(1)
def checkpoint_resumes_on_1(directory):
    _check_resumed(directory, [5, 6])
