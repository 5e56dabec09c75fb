"""Whatever its weights, gate or adapters, the layer is one op each way, which a checkpointing policy can name."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moe_ops

from ...support import reference
from ...support.compare import TOLERANCE, assert_near, trained
from ...support.samples import swiglu

E, H, I = 4, 32, 16
FUSED = ["dense", "gate", "lora", "quantised", "half quantised", "quantised lora", "sorted", "sorted quantised"]


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moe" and op is not torch.ops.moe._route.default:
            self.ops.append(op)
        return op(*args, **(kwargs or {}))


def layer(make, form, tokens=20):
    """A function of the tokens, the same in float64, and the tokens."""
    weights = [make.data(E, I * (2 - ("gate" in form)), H, scale=0.2).detach(), make.data(E, H, I, scale=0.2).detach()]
    options = {"gate": dict(w_gate=make.data(E, I, H, scale=0.2)), "fp8": dict(fp8="row")}.get(form, {})
    options |= dict(activation=swiglu) if "function" in form else {}
    exact = [w.double() for w in weights]
    for side in [1] if "half" in form else [0, 1] if "quantised" in form else []:
        weights[side] = moe_ops.quantize_weight(weights[side], "int8")
        exact[side] = weights[side].dequantize(torch.float64)
    exact_options = {name: each.double() if torch.is_tensor(each) else each for name, each in options.items()}
    if "lora" in form:
        lora = options["up_lora"] = moe_ops.LoRA(make.data(E, 2, H, scale=0.2), make.data(E, 2 * I, 2))
        exact[0] = exact[0] + lora.b.double() @ lora.a.double()
    routing, offsets = (make.ids(tokens, 2, E), make.probs(tokens, 2).detach()), make.ints([1, 1, 3, tokens])

    def call(module, weights, options, x):
        if "sorted" in form:
            return module.grouped_mlp(x, *weights, offsets, **options)
        return module.experts(x, *routing, *weights, **options)

    both = (moe_ops, weights, options), (reference, exact, exact_options)
    return *(functools.partial(call, *each) for each in both), make.data(tokens, H)


@pytest.mark.parametrize("form", FUSED)
def test_a_step_is_one_op_each_way(path, form):
    ours, exact, x = layer(path.maker(torch.float32), form)
    wide = x.detach().double().requires_grad_()
    with Seen() as seen:
        found = (y := ours(x)), *torch.autograd.grad(y, x, x)
    assert seen.ops == [torch.ops.moe._experts.default, torch.ops.moe._experts_backward.default]
    expected = (y := exact(wide)), *torch.autograd.grad(y, wide, wide)
    unwatched = (y := ours(x)), *torch.autograd.grad(y, x, x)
    for each, again, right in zip(found, unwatched, expected, strict=True):
        assert_near(each, right, TOLERANCE[torch.float32])
        assert torch.equal(each, again)


@pytest.mark.parametrize("form", ["dense", "gate", "lora", "quantised", "quantised lora"])
def test_few_tokens_are_one_op(plain, form):
    ours, exact, x = layer(plain.maker(torch.float32), form, tokens=3)
    with Seen() as seen, torch.no_grad():
        assert_near(ours(x), exact(x.double()), TOLERANCE[torch.float32])
    assert seen.ops == [torch.ops.moe._few_tokens.default]


@pytest.mark.parametrize("form", [*FUSED, "fp8", "function", "function lora", "function quantised"])
def test_a_policy_keeps_every_product(plain, form):
    ours, _, x = layer(plain.maker(torch.float32), form)

    def products_in_backward(function):
        y = function(x)
        with Seen() as seen:
            gradients = torch.autograd.grad(y, trained(x), x)
        return sum(op in moe_ops.expert_ops() for op in seen.ops), *gradients

    policy = functools.partial(create_selective_checkpoint_contexts, moe_ops.expert_ops())
    kept, gradient = products_in_backward(functools.partial(checkpoint, ours, use_reentrant=False, context_fn=policy))
    repeated, _ = products_in_backward(functools.partial(checkpoint, ours, use_reentrant=False))
    needed, expected = products_in_backward(ours)
    assert repeated > kept == needed
    assert torch.equal(gradient, expected)
