import pytest
import torch

import moe_ops

from ...support import reference
from ...support.kernel_names import ROUTE_TEMPLATES
from ...support.paths import generated_code, op_calls_in, templates_in


def assert_routing(routing, expected, num_rows):
    row_of_slot, slot_of_row, offsets, counts = expected
    assert {tensor.dtype for tensor in routing} == {torch.int32}
    assert routing.row_of_slot.flatten().tolist() == row_of_slot
    assert routing.slot_of_row.tolist() == slot_of_row + [-1] * (num_rows - len(slot_of_row))
    assert (routing.offsets.tolist(), routing.counts.tolist()) == (offsets, counts)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "align", "capacity"),
    [
        (100, 4, 7, 1, None),
        (64, 2, 5, 16, None),
        (90, 3, 6, 5, 20),
        (10, 2, 3, 4, 0),
        (10, 2, 3, 1, 1000),
        (0, 2, 3, 4, None),
        (3, 0, 3, 1, None),
        (70, 2, 600, 2, None),
    ],
)
def test_route(path, tokens, top_k, experts, align, capacity):
    ids = torch.randint(-2, experts + 2, (tokens, top_k), device=path.device)
    routing = moe_ops.route(ids, experts, align=align, capacity=capacity)
    kept = tokens * top_k if capacity is None else min(tokens * top_k, experts * capacity)
    assert_routing(routing, reference.route(ids, experts, align, capacity), kept + experts * (align - 1))
    path.assert_ran("route")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_narrow_and_strided_ids(path, dtype):
    ids = torch.randint(-128, 256, (3, 50), device=path.device).to(dtype).T
    assert_routing(moe_ops.route(ids, 260), reference.route(ids, 260), 150)


def test_ids_beyond_32_bits_are_dropped(path):
    ids = torch.tensor([[2**32, 1], [-(2**32) + 1, 0]], device=path.device)
    assert_routing(moe_ops.route(ids, 2), reference.route(ids, 2), 4)


@pytest.mark.parametrize(
    ("tokens", "experts", "num_rows", "align"), [(70, 5, 200, 1), (70, 5, 60, 8), (9, 150, 300, 2), (0, 3, 4, 2)]
)
def test_route_mask(path, tokens, experts, num_rows, align):
    mask = torch.rand(tokens, experts, device=path.device) < 0.4
    ids = torch.where(mask.cpu(), torch.arange(experts), -1)
    expected = reference.route(ids, experts, align, limit=num_rows)
    assert_routing(moe_ops.route_mask(mask, num_rows, align=align), expected, num_rows + experts * (align - 1))
    path.assert_ran("route")


def test_compiled_with_a_dynamic_capacity(kernels):
    @torch.compile(fullgraph=True, dynamic=True)
    def both(ids, mask):
        return moe_ops.route(ids, 5, align=4, capacity=len(ids) // 3), moe_ops.route_mask(mask, 2 * len(mask))

    with generated_code() as codes:
        for tokens in (30, 77):
            ids, mask = torch.randint(5, (tokens, 2)), torch.rand(tokens, 6) < 0.3
            by_ids, by_mask = both(ids.to(kernels.device), mask.to(kernels.device))
            assert_routing(by_ids, reference.route(ids, 5, 4, tokens // 3), 5 * (tokens // 3) + 15)
            expected = reference.route(torch.where(mask, torch.arange(6), -1), 6, limit=2 * tokens)
            assert_routing(by_mask, expected, 2 * tokens)
    (code,) = codes
    assert sorted(templates_in(code)) == sorted(2 * ROUTE_TEMPLATES)
    assert not op_calls_in(code)


def test_opcheck(path):
    ids = torch.randint(-1, 4, (9, 2), device=path.device)
    for op, args in ((torch.ops.moe.route, (ids, 4, 2, 3)), (torch.ops.moe.route_mask, (ids > 0, 12, 2))):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}
