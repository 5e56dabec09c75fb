"""`moe_ops.parallel.linear_cross_entropy` against one process's float64 logits."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

from moe_ops import parallel

from ...support import reference
from ...support.compare import TOLERANCE, assert_near
from ...support.paths import generated_code, op_calls_in
from .registry import Collectives, scenario

H = 16


def uneven():
    return {1: [37], 2: [26, 11], 4: [9, 1, 20, 7]}[dist.get_world_size()]


def check(
    sizes, loss=parallel.linear_cross_entropy, *, target=None, dtype=torch.float32, weight_dtype=None, bias=False,
    weighted=False, device="cpu", reverse=False, **options,
):  # fmt: skip
    """One step with `sizes[r]` classes on rank `r`, which are in rank order or the `reverse` of it."""
    rank, vocabulary = dist.get_rank(), sum(sizes)
    start = sum(sizes[rank + 1 :] if reverse else sizes[:rank])
    share = slice(start, start + sizes[rank])
    if target is None:
        target = torch.randint(vocabulary, (3, 7)).masked_fill(torch.rand(3, 7) < 0.25, -100)
    whole = [torch.randn(*target.shape, H).to(dtype), (torch.randn(vocabulary, H) / 2).to(weight_dtype or dtype)]
    whole += [torch.randn(vocabulary).to(dtype)] if bias else []
    weight = torch.rand(vocabulary) + 0.5 if weighted else None

    own = [part.to(device, copy=True).requires_grad_() for part in (whole[0], *(each[share] for each in whole[1:]))]
    actual = loss(
        own[0], own[1], target.to(device), vocab_start=start, vocab_size=vocabulary,
        linear_bias=own[2] if bias else None, weight=weight.to(device) if weighted else None, **options,
    )  # fmt: skip
    upstream = torch.rand(actual.shape) + 1
    actual.backward(upstream.to(actual))

    wide = [each.double().requires_grad_() for each in whole]
    expected = reference.linear_cross_entropy(
        *wide[:2], target, *wide[2:], weight=weight.double() if weighted else None, **options
    )
    expected.backward(upstream.double())
    assert actual.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert_near(actual, expected, TOLERANCE[dtype])
    for leaf, gradient in zip(own, [wide[0].grad, *(each.grad[share] for each in wide[1:])], strict=True):
        assert leaf.grad.dtype == leaf.dtype
        assert_near(leaf.grad, gradient, TOLERANCE[dtype], f"gradient of shape {leaf.shape}")
    return actual


OPTIONS = dict(bias=True, weighted=True, label_smoothing=0.1, softcap=4.0, logit_scale=0.7, z_loss=0.01)


@scenario()
def loss_matches_one_process(_):
    for reduction in ("mean", "sum", "none"):
        check(uneven(), reduction=reduction)
        check(uneven(), reduction=reduction, **OPTIONS)
    check(uneven(), reverse=True, label_smoothing=0.2)
    check(uneven(), dtype=torch.float64)
    check(uneven(), dtype=torch.bfloat16, weight_dtype=torch.float32)
    check(uneven(), target=torch.tensor([3, 30, 5, 30]), ignore_index=30)


@scenario(2)
def label_7_of_10_in_two_shards(_):
    check([5, 5], target=torch.tensor([7]))


@scenario()
def loss_with_nothing_to_do(_):
    assert check(uneven(), target=torch.full((5,), -100)) == 0
    assert check(uneven(), target=torch.zeros(0, dtype=torch.int64)) == 0
    check([0, *uneven()[1:]], **OPTIONS)
    check([*uneven()[:-1], 0], **OPTIONS)


@scenario()
def loss_is_the_same_everywhere_and_exchanges_no_logits(_):
    with Collectives() as seen:
        loss = check(uneven()).detach()
    assert seen.names == ["all_gather_into_tensor", "all_reduce"]
    assert seen.bytes == [12 * 21 + 8, 4 * 21 * H]
    losses = [torch.empty_like(loss) for _ in uneven()]
    dist.all_gather(losses, loss)
    assert all(torch.equal(each, loss) for each in losses)


@scenario()
def bad_shards_and_labels_are_refused(_):
    start, size = 5 * dist.get_rank(), 5 * dist.get_world_size()
    good = dict(input=torch.ones(2, H), weight_shard=torch.ones(5, H), target=torch.tensor([0, 1]))
    good |= dict(vocab_start=start, vocab_size=size)
    for change, words, collectives in [
        ({"vocab_start": size - 4}, "the shard must lie within vocab_size", 0),
        ({"target": torch.tensor([0, size])}, rf"target must hold labels in \[0, {size}\)", 0),
        ({"weight": torch.ones(5)}, "weight must have shape", 0),
        ({"vocab_start": 0}, rf"the ranks' shards must hold each of the {size} classes once, got \[0, 5\), \[0, 5", 1),
        ({"vocab_size": size + 1}, "the ranks' shards must hold each", 1),
    ]:
        with Collectives() as seen, pytest.raises(ValueError, match=f"moe_ops.parallel.linear_cross_entropy: {words}"):
            parallel.linear_cross_entropy(**good | change)
        assert len(seen.names) == collectives
    with pytest.raises(TypeError, match="logit_scale must be a Python number"):
        parallel.linear_cross_entropy(**good, logit_scale=torch.tensor(2.0, requires_grad=True))
    assert parallel.linear_cross_entropy(**good, z_loss=torch.tensor(0.5)) > parallel.linear_cross_entropy(**good)


@scenario(2)
def loss_under_inductor(_):
    torch.compiler.reset()
    with generated_code() as codes:
        check(uneven(), torch.compile(parallel.linear_cross_entropy, fullgraph=True), **OPTIONS)
    assert "_token_stats" in op_calls_in(codes[0])


@scenario(2)
def loss_compiles_with_dynamic_sizes(_):
    torch.compiler.reset()
    compiled = torch.compile(parallel.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    check(uneven(), compiled, target=torch.randint(37, (5,)))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(uneven(), compiled, target=torch.randint(37, (11,)))


@scenario(2)
def a_graph_of_the_loss_serves_every_later_float(_):
    torch.compiler.reset()
    counter, counts = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(parallel.linear_cross_entropy, backend=counter, fullgraph=True)
    for value in (0.3, 0.4, 0.6, 0.9):
        check(uneven(), compiled, label_smoothing=value, softcap=10 * value, logit_scale=value, z_loss=value / 10)
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]
