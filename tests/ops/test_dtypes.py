"""The dtype rule: activations or autocast decide, weights stay untouched, and gradients keep their input's dtype."""

import warnings

import pytest
import torch

import moe_ops
from moe_ops._ops.common import dtypes

from ..support import reference, samples
from ..support.compare import TOLERANCE, assert_matches, assert_near, trained
from ..support.samples import E, R, T, V, k

BF16 = TOLERANCE[torch.bfloat16]


def mixed_arguments(way, activations, weights):
    """For a product, a layer, and a head with and without a bias. bf16 holds every value exactly."""
    make = way.maker()
    calls = (
        samples.product_arguments(make, [5, 19, R]),
        samples.layer_arguments(make, torch.randint(E, (T, k))),
        samples.head_arguments(make, torch.randint(V, (T,))),
        samples.head_arguments(make, torch.randint(V, (T,)))[:3],
    )

    def cast(tensor, dtype):
        return tensor.detach().to(dtype).requires_grad_() if tensor.dtype == torch.bfloat16 else tensor

    return [[cast(x, activations), *(cast(tensor, weights) for tensor in rest)] for x, *rest in calls]


def every_product(product, layer, head, bare_head):
    losses = samples.mean_loss(*head), samples.token_losses(*bare_head, None)
    return moe_ops.grouped_mm(*product), samples.fused(*layer), *losses


def every_reference(product, layer, head, bare_head):
    losses = samples.mean_loss(*head, reference), samples.token_losses(*bare_head, None, reference)
    return reference.grouped_mm(*product), samples.expert_loop(*layer), *losses


@pytest.mark.parametrize(
    ("activations", "weights", "autocast"),
    [
        (torch.bfloat16, torch.float32, False),
        (torch.float32, torch.bfloat16, True),
        (torch.float32, torch.float32, True),
    ],
    ids=str,
)
def test_mixed_dtypes(way, activations, weights, autocast):
    arguments = mixed_arguments(way, activations, weights)
    before = [leaf.detach().clone() for leaf in trained(arguments)]

    def function(*arguments):
        with torch.autocast(way.device, torch.bfloat16, enabled=autocast):
            return way(every_product)(*arguments)

    results, gradients = assert_matches(function, every_reference, arguments, tolerance=BF16)
    assert [result.dtype for result in results] == [torch.bfloat16] * 2 + [torch.float32] * 2
    for leaf, copy in zip(trained(arguments), before, strict=True):
        assert leaf.dtype == copy.dtype and torch.equal(leaf, copy)
    for leaf, gradient in zip(trained(arguments), gradients, strict=True):
        if leaf.dtype == torch.float32 and leaf.ndim > 1 and len(leaf) in (E, V):
            assert not torch.equal(gradient, gradient.bfloat16().float()), "a weight's gradient went through bf16"
    way.assert_ran("grouped_mm", "up_projection", "wgrad", "finish_exps", "logit_grad")


def test_an_fp32_weight_gradient_has_fp32_precision(eager):
    x, w, offsets, bias = mixed_arguments(eager, torch.bfloat16, torch.float32)[0]
    upstream = torch.randn_like(x)
    (dw,) = torch.autograd.grad(moe_ops.grouped_mm(x, w, offsets, bias), w, upstream)
    assert_near(dw[1], x[5:19].double().T @ upstream[5:19].double(), TOLERANCE[torch.float32])
    eager.assert_ran("wgrad")


def test_probabilities_keep_their_precision(eager):
    """In bf16 both probabilities are 1, and the sum is 0."""
    rows = torch.tensor([[1.0], [-1.0]], dtype=torch.bfloat16, device=eager.device).repeat(1, samples.H)
    probs = torch.tensor([[1 + 2**-12, 1]], device=eager.device)
    routing = moe_ops.route(torch.tensor([[0, 1]], device=eager.device), E)
    with torch.autocast(eager.device, torch.bfloat16):
        y, row_probs = moe_ops.unpermute(rows, routing, probs), moe_ops.permute_probs(probs, routing)
    assert y.dtype == torch.bfloat16 and (y == 2**-12).all()
    assert torch.equal(row_probs, probs[0])
    eager.assert_ran("unpermute")


def test_widening_warns_once():
    dtypes._warn_of_widening.cache_clear()
    x, offsets, w = torch.ones(4, 8), torch.tensor([4]), torch.ones(1, 8, 2, dtype=torch.bfloat16, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [moe_ops.grouped_mm(x, w, offsets) for _ in range(2)]
        moe_ops.linear_cross_entropy(x, w[0].T, torch.zeros(4, dtype=torch.int64))
    assert sum("widened to fp32" in str(warning.message) for warning in caught) == 1
    assert results[0].dtype == torch.float32
    assert torch.autograd.grad(results[0].sum(), w)[0].dtype == torch.bfloat16
