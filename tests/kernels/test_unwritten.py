"""Every output element is written, and rows that belong to no group or slot are never read."""

import math

import pytest
import torch

import moe_ops

from ..support import reference, samples
from ..support.compare import TOLERANCE, assert_near, in_float64, trained
from ..support.samples import FP8_TOLERANCE, E, H, T, is_zero, k

BF16 = TOLERANCE[torch.bfloat16]


def with_nan(tensor, rows):
    spoiled = tensor.detach().clone()
    spoiled[rows] = math.nan
    return spoiled.requires_grad_(tensor.requires_grad)


def results_of(function, arguments, upstream):
    result = function(*arguments)
    return [result, *torch.autograd.grad(result, trained(arguments), upstream)]


@pytest.mark.parametrize("fp8", [None, "tensor", "row", "block"])
def test_rows_past_the_last_group(way, fp8):
    make = way.maker()
    x, *rest = samples.product_arguments(make, [8, 8, 16])
    upstream, tail = make.data(*x.shape).detach(), slice(16, None)
    expected = results_of(reference.grouped_mm, *in_float64(((x, *rest), upstream)))
    product = way(lambda *arguments: moe_ops.grouped_mm(*arguments, fp8=fp8))
    for _ in range(2):
        results = results_of(product, (with_nan(x, tail), *rest), with_nan(upstream, tail))
        assert is_zero(results[0][tail], results[1][tail], results[2][1])
        for ours, theirs in zip(results, expected, strict=True):
            assert_near(ours, theirs, FP8_TOLERANCE if fp8 else BF16)
    way.assert_ran("group_sum")


def test_a_nan_stays_in_its_group(way):
    """TMA tiles reach into the next group."""
    make = way.maker()
    x, *rest = samples.product_arguments(make, [5, 19, 32])
    upstream, spoiled, others = make.data(*x.shape).detach(), slice(5, 19), [*range(5), *range(19, 32)]
    clean = results_of(way(moe_ops.grouped_mm), (x, *rest), upstream)
    results = results_of(way(moe_ops.grouped_mm), (with_nan(x, spoiled), *rest), with_nan(upstream, spoiled))
    for ours, theirs, kept in zip(results, clean, (others, others, [0, 2], [0, 2]), strict=True):
        assert torch.equal(ours[kept], theirs[kept])
        assert ours.isnan().any()
    way.assert_ran("grouped_mm", "wgrad")


def test_padding_rows_are_zeros_and_are_ignored(way):
    make = way.maker()
    maps = make.maps(T, k, E, align=4)
    padding, dropped = maps[1] < 0, maps[0] < 0
    x, rows, probs = make.data(T, H), make.data(len(padding), H), make.probs(T, k)
    upstream = [torch.randn_like(tensor) for tensor in (rows, x)]

    def results(function, rows, probs, d_rows):
        outputs = function(x, rows, probs)
        return [*outputs, *torch.autograd.grad(outputs, (x, rows, probs), (d_rows, upstream[1]))]

    moves = way(lambda x, rows, probs: (moe_ops.permute(x, maps), moe_ops.unpermute(rows, maps, probs)))
    clean = results(moves, rows, probs, upstream[0])
    spoiled = results(moves, with_nan(rows, padding), with_nan(probs, dropped), with_nan(upstream[0], padding))
    assert all(map(torch.equal, spoiled, clean))
    permuted, _, _, d_rows, d_probs = spoiled
    assert padding.any() and dropped.any()
    assert is_zero(permuted[padding], d_rows[padding], d_probs[dropped])
    way.assert_ran("permute", "unpermute")


def test_rows_past_the_last_chunk(eager):
    make = eager.maker()
    rows, sizes, order = make.data(23, 10), make.ints([4, 0, 9], torch.int64), make.ints([2, 1, 0])
    tail = slice(13, None)
    result, gradient = results_of(moe_ops.sort_chunks, (with_nan(rows, tail), sizes, order), with_nan(rows, tail))
    assert torch.equal(result, reference.sort_chunks(rows, sizes, order))
    assert is_zero(gradient[tail]) and gradient.isfinite().all()
    eager.assert_ran("chunk_maps", "permute", "unpermute")
