"""Dropped slots: ids out of range, and masks with more entries than rows."""

import math

import pytest
import torch

import moe_ops

from ...support import samples
from ...support.compare import TOLERANCE, assert_matches, trained
from ...support.samples import E, T, every_layer, is_zero, k


def test_routing_drops_the_excess(way):
    ids = torch.tensor([[0, -1], [-1, 1], [-1, E]], device=way.device)
    mask = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 0, 1]], dtype=torch.bool, device=way.device)
    by_ids, by_mask = way(lambda: (moe_ops.route(ids, E), moe_ops.route_mask(mask, 5)))()
    assert [each.tolist() for each in by_ids[1:]] == [[0, 3, -1, -1, -1, -1], [1, 2, 2], [1, 1, 0]]
    assert by_ids.row_of_slot.tolist() == [[0, -1], [-1, 1], [-1, -1]]
    assert [each.tolist() for each in by_mask[1:]] == [[0, 3, 6, 1, 4], [3, 5, 5], [3, 2, 3]]
    assert by_mask.row_of_slot.tolist() == [[0, 3, -1], [1, 4, -1], [2, -1, -1]]
    way.assert_ran("route")


def half_dropped():
    """Token 2 has no expert at all."""
    ids = torch.randint(E, (T, k))
    ids[0::2, 0], ids[1::2, 1], ids[2] = E, -1, -1
    return ids


@every_layer
def test_dropped_slots_add_nothing(way, layer):
    ids = half_dropped()
    dropped = ((ids < 0) | (ids >= E)).to(way.device)
    x, ids, probs, *parameters = samples.layer_arguments(way.maker(torch.float16), ids)
    with torch.no_grad():
        x[2], probs[dropped] = math.nan, math.nan
    for _ in range(2):
        (y,), (dx, d_probs, *_) = assert_matches(
            way(layer), samples.expert_loop, (x, ids, probs, *parameters), tolerance=TOLERANCE[torch.float16]
        )
        assert is_zero(y[2], dx[2], d_probs[dropped])
    way.assert_ran("route", "grouped_mm", "wgrad", "unpermute")


@pytest.mark.parametrize("fp8", ["tensor", "row", "block"])
def test_a_nan_in_a_dropped_token_reaches_no_fp8_scale(eager, fp8):
    x, *rest = samples.layer_arguments(eager.maker(), half_dropped())
    upstream = torch.randn_like(x)

    def results():
        y = samples.fused(x, *rest, fp8=fp8)
        return y, *torch.autograd.grad(y, trained((x, rest)), upstream)

    clean = results()
    x.detach()[2] = upstream[2] = math.nan
    assert all(map(torch.equal, results(), clean))
    eager.assert_ran("route")
