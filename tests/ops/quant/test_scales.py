"""Scales that leak between rows or experts, or that were never written."""

import pytest
import torch

import moe_ops

from ...support import reference, samples
from ...support.compare import assert_near, in_float64
from ...support.samples import FP8_TOLERANCE, E, is_zero


def dequantized(q, scale):
    return q.float() * scale.repeat_interleave(128, 1)


def test_padding_has_zero_data_and_a_finite_scale(way):
    def quantized_rows(x, ids):
        return moe_ops.quantize(moe_ops.permute(x, moe_ops.route(ids, E, align=128)), (1, 128))

    make = way.maker()
    x = make.data(1, 256).detach()
    q, scale = way(quantized_rows)(x, make.ints([[1]]))
    assert len(q) == 1 + E * 127
    assert is_zero(q[1:].float()) and scale.isfinite().all()
    assert_near(dequantized(q, scale)[:1], x, 2**-4)
    way.assert_ran("permute")


def test_permuting_and_dequantising_commute(way):
    def moved(x, *maps):
        q, scale = moe_ops.quantize(x, (1, 128))
        return q, scale, moe_ops.permute(q, maps), moe_ops.permute(scale, maps)

    make = way.maker()
    sizes = torch.exp2(torch.linspace(-8, 8, 34).round()[torch.randperm(34)]).view(17, 2).repeat_interleave(128, 1)
    x, maps = make.data(17, 256).detach() * sizes.to(way.device, torch.bfloat16), make.maps(17, 2, E, align=4)
    q, scale, moved_q, moved_scale = way(moved)(x, *maps)
    assert torch.equal(dequantized(moved_q, moved_scale), reference.permute(dequantized(q, scale), *maps))
    way.assert_ran("permute")


@pytest.mark.parametrize("fp8", ["row", "block"])
def test_no_scale_spans_two_experts(eager, fp8):
    """Under a scale shared with its huge neighbour, the small expert's rows would round to zero."""
    make = eager.maker()
    x, w, offsets, bias = samples.product_arguments(make, [1, 34, 34], rows=34)
    upstream = make.data(*x.shape).detach()
    x.detach()[0] *= 2.0**20
    upstream[0] *= 2.0**20
    (dw,) = torch.autograd.grad(moe_ops.grouped_mm(x, w, offsets, bias, fp8=fp8), w, upstream)
    wide_x, wide_upstream = in_float64((x, upstream))
    for expert, rows in enumerate((slice(0, 1), slice(1, 34), slice(0, 0))):
        assert_near(dw[expert], wide_x[rows].T @ wide_upstream[rows], FP8_TOLERANCE, f"dw[{expert}]")
    eager.assert_ran("schedule")
