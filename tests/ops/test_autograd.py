"""Inputs never change, backward may run twice, and only what is wanted is computed or kept."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_ops

from ..support import reference, samples
from ..support.cases import Maker
from ..support.compare import TOLERANCE, assert_matches, trained
from ..support.samples import E, H, R, T, V, k


def product_call(make):
    return samples.product_arguments(make, [5, 19, 30])


def layer_call(make):
    return samples.layer_arguments(make, make.ids(T, k, E))


def head_call(make):
    return samples.head_arguments(make, make.labels((T,), V))


def long_head_call(make):
    """With over `2 * H` tokens, forward finishes the weight's gradient and backward only scales it."""
    return samples.head_arguments(make, make.labels((2 * H + 1,), V))


def weighted_sum_call(make):
    maps = make.maps(T, k, E, align=4)
    return make.data(len(maps[1]), H), *maps, make.probs(T, k)


# The function, its reference, its arguments, and their dtype.
CALLS = {
    "unpermute": (torch.ops.moe.unpermute, reference.unpermute, weighted_sum_call, torch.bfloat16),
    "grouped_mm": (moe_ops.grouped_mm, reference.grouped_mm, product_call, torch.bfloat16),
    "experts": (samples.fused, samples.expert_loop, layer_call, torch.float16),
    "loss": (samples.mean_loss, samples.unfused(samples.mean_loss), head_call, torch.bfloat16),
    "long_loss": (samples.mean_loss, samples.unfused(samples.mean_loss), long_head_call, torch.bfloat16),
    "token_losses": (samples.token_losses, samples.unfused(samples.token_losses), head_call, torch.bfloat16),
}


@pytest.mark.parametrize("name", CALLS)
def test_inputs_are_unchanged_and_backward_runs_twice(eager, name):
    function, _, make, dtype = CALLS[name]
    arguments = make(eager.maker(dtype))
    before = [argument.detach().clone() for argument in arguments]
    result = function(*arguments)
    upstream = torch.randn_like(result)
    watched, before = [*arguments, result, upstream], [*before, result.detach().clone(), upstream.clone()]
    first = torch.autograd.grad(result, trained(arguments), upstream, retain_graph=True)
    copies = [gradient.clone() for gradient in first]
    for gradient in first:  # as an optimizer's clipping would
        gradient.zero_()
    assert all(map(torch.equal, torch.autograd.grad(result, trained(arguments), upstream), copies))
    assert all(map(torch.equal, watched, before))


def test_compiled_backward_runs_twice(kernels):
    def function(layer, head):
        return samples.mean_loss(samples.fused(*layer), *head)

    make = Maker(torch.bfloat16, kernels.device)
    arguments = layer_call(make), head_call(make)[1:]
    before = [leaf.detach().clone() for leaf in tree_leaves(arguments)]
    # Otherwise PyTorch itself refuses a second pass, having reused the saved tensors' memory.
    with torch._functorch.config.patch(donated_buffer=False):
        loss = torch.compile(function, fullgraph=True)(*arguments)
        first, second = (torch.autograd.grad(loss, trained(arguments), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, tree_leaves(arguments), before))
    assert "up_projection" in kernels.templates() and "up_projection" not in kernels.launched


def mixes(count, way):
    """Which arguments train. The plain path takes every mix, and the kernels none or each alone."""
    return [mix for mix in itertools.product([False, True], repeat=count) if way.name == "plain" or sum(mix) <= 1]


@pytest.mark.parametrize("name", CALLS)
def test_frozen_arguments(eager, name):
    function, expected, make, dtype = CALLS[name]
    arguments = make(eager.maker(dtype))
    leaves = trained(arguments)
    with torch.no_grad():
        frozen = function(*arguments)
    assert frozen.grad_fn is None
    for mix in mixes(len(leaves), eager):
        for leaf, trains in zip(leaves, mix, strict=True):
            leaf.requires_grad_(trains)
        (result,), _ = assert_matches(function, expected, arguments, tolerance=TOLERANCE[dtype])
        assert result.requires_grad == any(mix)
        torch.testing.assert_close(result, frozen)


def test_frozen_weights_in_compiled_code(fast):
    make = fast.maker(torch.float16)
    x, *layer = layer_call(make)
    layer, head = [tensor.detach() for tensor in layer], [tensor.detach() for tensor in head_call(make)[1:]]
    assert_matches(
        fast(lambda x: samples.token_losses(samples.fused(x, *layer), *head)),
        lambda x: samples.token_losses(samples.expert_loop(x, *widened(layer)), *widened(head), reference),
        (x,),
        tolerance=TOLERANCE[torch.float16],
    )
    fast.assert_ran("grouped_mm", "logit_grad")
    assert not fast.ran("wgrad") and not fast.ran("group_sum")


def widened(tensors):
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


class Results(TorchDispatchMode):
    """Records the shapes that our inner ops return."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op.namespace == "moe":
            self.shapes += [result.shape for result in tree_leaves(results)]
        return results


@pytest.mark.parametrize("name", ["grouped_mm", "experts", "loss", "long_loss", "token_losses"])
def test_no_op_returns_a_gradient_that_nobody_wants(plain, name):
    function, _, make, dtype = CALLS[name]
    arguments = make(Maker(dtype, "cpu"))
    for wanted in (leaves := trained(arguments)):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        result = function(*arguments)
        with Results() as results:
            result.sum().backward()
        parameters = {leaf.shape for leaf in leaves if len(leaf) in (E, V)}
        assert parameters & set(results.shapes) <= {wanted.shape}
        assert results.shapes


def saved_shapes(function):
    """The floating-point tensors that autograd keeps during `function`."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function()
    return sorted(tuple(tensor.shape) for tensor in saved if tensor.is_floating_point())


def test_only_what_backward_needs_is_kept(plain):
    make = Maker(torch.float32, "cpu")
    routing = moe_ops.route(make.ids(T, k, E), E)
    x, rows, probs, w = make.data(T, H), make.data(R, H), make.probs(T, k), make.data(E, H, 7)
    assert saved_shapes(lambda: (moe_ops.permute(x, routing), moe_ops.unpermute(rows, routing))) == []
    assert saved_shapes(lambda: moe_ops.unpermute(rows, routing, probs.detach())) == [(T, k)]
    assert saved_shapes(lambda: moe_ops.unpermute(rows, routing, probs)) == [(T, k), (R, H)]
    assert saved_shapes(lambda: moe_ops.grouped_mm(rows, w.detach(), routing.offsets)) == [(E, H, 7)]
    assert saved_shapes(lambda: moe_ops.grouped_mm(rows.detach(), w, routing.offsets)) == [(R, H)]
    w_up, w_down, ids = make.data(E, 14, H), make.data(E, H, 7), make.ids(T, k, E)
    kept = saved_shapes(lambda: moe_ops.experts(x, ids, probs, w_up, w_down))
    assert kept == sorted([(T, H), (T, k), (R, 14), (E, 14, H), (E, H, 7)])
