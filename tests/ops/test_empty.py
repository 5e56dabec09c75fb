"""Empty is ordinary: no tokens, an empty expert, no routed slot, no counted label."""

import pytest
import torch

import moe_ops

from ..support import reference, samples
from ..support.compare import TOLERANCE, assert_matches, trained
from ..support.samples import E, R, T, every_layer, every_loss, is_zero, k


@pytest.mark.parametrize("ends", [[16, 16, R], [0, 16, R], [16, R, R], [0, R, R], [0, 0, 0]], ids=str)
def test_an_empty_group_has_a_zero_gradient(way, ends):
    arguments = samples.product_arguments(way.maker(), ends)
    tolerance = TOLERANCE[torch.bfloat16]
    _, (_, dw, d_bias) = assert_matches(way(moe_ops.grouped_mm), reference.grouped_mm, arguments, tolerance=tolerance)
    empty = [expert for expert in range(E) if ends[expert] == [0, *ends][expert]]
    assert is_zero(dw[empty], d_bias[empty])
    way.assert_ran("grouped_mm", "wgrad", "group_sum")


@every_layer
@pytest.mark.parametrize("expert", [1, -1], ids=["one_expert", "no_expert"])
def test_a_layer_with_empty_experts(way, layer, expert):
    arguments = samples.layer_arguments(way.maker(torch.float16), torch.full((T, k), expert))
    _, gradients = assert_matches(way(layer), samples.expert_loop, arguments, tolerance=TOLERANCE[torch.float16])
    assert is_zero(*(gradient[[0, 2]] for gradient in gradients[2:]))
    way.assert_ran("route", "grouped_mm", "wgrad")


@every_loss
def test_every_label_ignored(way, loss):
    arguments = samples.head_arguments(way.maker(), torch.full((T,), -100))
    result = way(loss)(*arguments)
    assert is_zero(result, *torch.autograd.grad(result, trained(arguments), torch.ones_like(result)))
    way.assert_ran("logit_stats")


def without_tokens(product, layer, head, chunks):
    return [
        *(moe_ops.grouped_mm(*product, fp8=recipe) for recipe in (None, "tensor", "row", "block")),
        *(spelling(*layer) for spelling in samples.LAYERS),
        samples.fused(*layer, fp8="block"),
        *(loss(*head) for loss in samples.LOSSES),
        moe_ops.sort_chunks(*chunks),
    ]


def test_no_tokens(way):
    make = way.maker()
    arguments = (
        samples.product_arguments(make, [0] * E, rows=0),
        samples.layer_arguments(make, torch.zeros(0, k, dtype=torch.int64)),
        samples.head_arguments(make, torch.zeros(0, dtype=torch.int64)),
        (make.data(0, 3), make.ints([0, 0]), make.ints([1, 0])),
    )
    results = way(without_tokens)(*arguments)
    assert [list(result.shape) for result in results] == [[0, 16]] * 9 + [[], [], [0], [0], [0, 3]]
    assert all(result.grad_fn is not None and is_zero(result) for result in results)
    sum(result.sum() for result in results).backward()
    assert all(leaf.grad.shape == leaf.shape and is_zero(leaf.grad) for leaf in trained(arguments))
    # Routing still writes its offsets and counts, so the path shows although no product has anything to do.
    way.assert_ran("route")
