"""Different spellings of one computation agree."""

import pytest
import torch
import torch.nn.functional as F

import moe_ops

from ..support import reference, samples
from ..support.compare import TOLERANCE, assert_matches, assert_near
from ..support.samples import E, H, I, R, T, k

FP16 = TOLERANCE[torch.float16]


@pytest.mark.parametrize("transposed", [False, True])
def test_wgrad_adds_what_backward_returns(way, transposed):
    make = way.maker()
    x, w, offsets, _ = samples.product_arguments(make, [5, 5, 30])
    dy, out = make.data(R, I).detach(), make.data(E, H, I, dtype=torch.float32, transposed=transposed).detach()
    before, wide = out.clone(), w.double()
    (expected,) = torch.autograd.grad(reference.grouped_mm(x.double(), wide, offsets), wide, dy.double())
    x.detach()[30:] = dy[30:] = torch.nan
    add = way(moe_ops.grouped_mm_wgrad_)
    for _ in range(2):
        assert add(out, x, dy, offsets) is None
    assert_near(out, before + 2 * expected, TOLERANCE[torch.float32])
    assert torch.equal(out[1], before[1]) and not out.requires_grad
    way.assert_ran("wgrad")


def test_autograd_notices_a_write_by_wgrad(eager):
    x, w, offsets, _ = samples.product_arguments(eager.maker(), [5, 5, 30])
    out = torch.zeros_like(w, dtype=torch.float32)
    total = (w * out).sum()
    moe_ops.grouped_mm_wgrad_(out, x, x, offsets)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
    eager.assert_ran("wgrad")


def test_weighting_before_or_after_the_down_projection(eager):
    def weighted_first(x, ids, probs, w_up, w_down):
        routing = moe_ops.route(ids, E, align=4)
        hidden = samples.swiglu(moe_ops.grouped_mm(moe_ops.permute(x, routing), w_up.mT, routing.offsets))
        weighted = (hidden * moe_ops.permute_probs(probs, routing)[:, None]).to(x.dtype)
        return moe_ops.unpermute(moe_ops.grouped_mm(weighted, w_down.mT, routing.offsets), routing)

    def weighted_last(*arguments):
        return samples.with_a_callable(*arguments, None, None)

    make = eager.maker(torch.float16)
    arguments = samples.layer_arguments(make, make.ids(T, k, E))[:5]
    for layer in (weighted_first, weighted_last):
        assert_matches(layer, reference.experts, arguments, tolerance=FP16)
    eager.assert_ran("permute", "grouped_mm", "unpermute")


def test_a_callable_with_a_parameter_and_a_capacity(way):
    """It returns fp32, and NaN for the zero rows that dropped slots leave. Neither may show."""

    def layer(function):
        def call(x, ids, probs, w_up, w_down, up_bias, down_bias, gain):
            def activation(hidden):
                gate, up = hidden.to(gain.dtype).chunk(2, 1)
                return F.elu(gate) * gain + up / up.norm(dim=1, keepdim=True)

            options = dict(activation=activation, up_bias=up_bias, down_bias=down_bias, capacity=6)
            return function(x, ids, probs, w_up, w_down, **options)

        return call

    make = way.maker(torch.float16)
    arguments = *samples.layer_arguments(make, make.ids(T, k, E)), make.data(I, dtype=torch.float32)
    (y,), _ = assert_matches(way(layer(moe_ops.experts)), layer(reference.experts), arguments, tolerance=FP16)
    assert y.dtype == torch.float16
    way.assert_ran("permute", "grouped_mm", "unpermute")
