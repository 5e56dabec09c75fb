"""A checkpoint's repeat of the layer ends before the down product, unless something after the layer is saved."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import moe_ops

from ...support.graphs import layer_inputs
from ...support.kernel_names import passes_in


def layer_of(path, form="dense"):
    """The layer as a function of its tokens, the tokens, and all that has a gradient."""
    make, options = path.maker(), {}
    x, ids, probs, w_up, w_down = layer_inputs(path.device, width=64, inner=64)
    others = []
    if "adapters" in form:
        others = [make.data(*shape, scale=0.1) for shape in ((4, 8, 64), (4, 128, 8), (4, 8, 64), (4, 64, 8))]
        options = dict(up_lora=moe_ops.LoRA(*others[:2], 2.0), down_lora=moe_ops.LoRA(*others[2:], 0.5))
    if "biases" in form:
        others = [make.data(4, 128), make.data(4, 64)]
        options = dict(up_bias=others[0], down_bias=others[1])
    if "packed" in form:
        w_up, w_down = (moe_ops.quantize_weight(w.detach(), "nf4") for w in (w_up, w_down))
    else:
        others += [w_up, w_down]
    leaves = [each.requires_grad_() for each in (x, probs, *others)]
    return lambda tokens: moe_ops.experts(tokens, ids, probs, w_up, w_down, **options), x, leaves


def passes_of(path, function, x, leaves, **options):
    """Those of backward under a checkpoint, whose gradients must have the bits that they have without one."""
    seed = torch.randn_like(x)
    expected = torch.autograd.grad(function(x), leaves, seed)
    out = checkpoint(function, x, **{"use_reentrant": False} | options)
    path.launched.clear()
    out.backward(seed)
    for leaf, grad in zip(leaves, expected, strict=True):
        assert torch.equal(leaf.grad, grad)
    return passes_in(path.launched)


@pytest.mark.parametrize("form", ["dense", "biases", "adapters", "packed", "packed with adapters"])
def test_a_repeat_skips_the_down_product_and_the_combine(kernels, form):
    layer, x, leaves = layer_of(kernels, form)
    assert passes_of(kernels, lambda x: x + 0.5 * layer(x), x, leaves) == (1, 0)


@pytest.mark.parametrize("form", ["dense", "adapters"])
def test_an_output_that_backward_reads_is_made(kernels, form):
    layer, x, leaves = layer_of(kernels, form)
    assert passes_of(kernels, lambda x: F.rms_norm(layer(x), (64,)), x, leaves) == (1, 1)


def test_only_the_last_layer_of_a_checkpoint_is_cut_short(kernels):
    layer, x, leaves = layer_of(kernels)
    assert passes_of(kernels, lambda x: layer(layer(x)), x, leaves) == (2, 1)


def test_a_repeat_that_does_not_stop_early_runs_whole(kernels):
    layer, x, leaves = layer_of(kernels)
    with set_checkpoint_early_stop(False):
        assert passes_of(kernels, layer, x, leaves) == (1, 1)


@pytest.mark.parametrize("copies", [False, True])
def test_a_reentrant_repeat_runs_whole(kernels, copies):
    """A hook may copy what is saved at once, so all of that is written by then."""
    layer, x, leaves = layer_of(kernels, "adapters")
    hooks = functools.partial(torch.autograd.graph.saved_tensors_hooks, torch.clone, lambda saved: saved)

    def function(x):
        with hooks() if copies else contextlib.nullcontext():
            return layer(x).tanh()

    assert passes_of(kernels, function, x, leaves, use_reentrant=True) == (1, 1)


def test_a_repeat_without_tokens(kernels):
    x, ids, probs, *weights = layer_inputs(kernels.device, tokens=0)
    checkpoint(moe_ops.experts, x, ids, probs, *weights, use_reentrant=False).sum().backward()
    assert not any(each.grad.any() for each in weights)
    kernels.allow_no_kernel()
