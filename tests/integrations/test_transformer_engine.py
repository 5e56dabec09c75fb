"""TransformerEngine's permutation functions against indexing."""

import pytest
import torch

from moe_ops.integrations import transformer_engine as te

from ..support.compare import assert_matches, assert_near

T, E, H = 6, 4, 5
# Tokens with three, one and no experts; expert 2 is empty.
MASK = torch.tensor([[1, 1, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1], [0, 1, 0, 1], [1, 1, 0, 0]]).bool()
IDS = torch.tensor([[3, 0], [1, 1], [-1, 0], [700, 3], [0, 1], [3, -1]], dtype=torch.int32)


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def by_mask(x, probs, mask, kept):
    """Rows, their probabilities, and the tokens' weighted sums."""
    expert, token = mask.T.nonzero()[:kept].T
    rows, row_probs = x[token], probs[token, expert]
    return rows, row_probs, torch.zeros_like(x).index_add(0, token, rows.sin() * row_probs[:, None])


@pytest.mark.parametrize(("count", "kept"), [(10, 10), (torch.tensor(10), 10), (-1, 10), (7, 7)])
def test_mask_with_probabilities_moved_or_merged(path, count, kept):
    mask = MASK.to(path.device)

    def ours(x, probs):
        rows, row_probs, row_id_map = te.moe_permute_with_probs(x, probs, mask, count)
        moved = te.moe_unpermute(rows.sin() * row_probs[:, None], row_id_map, restore_shape=x.shape)
        same_rows, row_id_map = te.moe_permute(x, mask.int(), count)
        return rows, row_probs, moved, te.moe_unpermute(same_rows.sin(), row_id_map, probs, x.shape)

    def reference(x, probs):
        *results, y = by_mask(x, probs, mask, kept)
        return *results, y, y

    assert_matches(ours, reference, leaves(path.device, (T, H), (T, E)), tolerance=1e-5)
    path.assert_ran("permute", "unpermute")


@pytest.mark.parametrize(("count", "kept"), [(0, 12), (-1, 12), (7, 7)])
def test_index(path, count, kept):
    ids = IDS.to(path.device)
    slots = sorted((slot for slot in range(12) if IDS.flatten()[slot] >= 0), key=lambda slot: IDS.flatten()[slot])
    slots = torch.tensor(slots[:kept], device=path.device)

    def ours(x, probs):
        rows, row_id_map = te.moe_permute(x, ids, count, map_type="index")
        summed = te.moe_unpermute(rows.cos(), row_id_map, probs=probs, map_type="index")
        return rows, summed, te.moe_unpermute(rows.cos(), row_id_map, map_type="index")

    def reference(x, probs):
        rows = x[slots // 2]
        each = x.new_zeros(T * 2, H).index_copy(0, slots, rows.cos()).view(T, 2, H)
        padded = torch.cat([rows, x.new_zeros(kept - len(rows), H)])
        return padded, (each * probs[..., None]).sum(1), each.transpose(0, 1).flatten(0, 1)

    assert_matches(ours, reference, leaves(path.device, (T, H), (T, 2)), tolerance=1e-5)


@pytest.mark.parametrize(("align", "offsets", "counts"), [(4, [0, 1, 1, 1], [4, 4, 0, 4]), (1, None, [3, 4, 0, 3])])
def test_padding(path, align, offsets, counts):
    mask = MASK.to(path.device)

    def ours(x, probs):
        rows, row_probs, row_id_map, pad_offsets, padded = te.moe_permute_and_pad_with_probs(
            x, probs, mask, MASK.sum(0), align
        )
        assert (None if pad_offsets is None else pad_offsets.tolist(), padded.tolist()) == (offsets, counts)
        weighted = rows.sin() * row_probs[:, None]
        return rows, row_probs, te.moe_unpermute(weighted, row_id_map, restore_shape=x.shape, pad_offsets=pad_offsets)

    def reference(x, probs):
        rows, row_probs, y = by_mask(x, probs, mask, 10)
        places = torch.tensor([0, 1, 2, 4, 5, 6, 7, 8, 9, 10] if offsets else range(10), device=x.device)
        return *(t.new_zeros(sum(counts), *t.shape[1:]).index_copy(0, places, t) for t in (rows, row_probs)), y

    assert_matches(ours, reference, leaves(path.device, (T, H), (T, E)), tolerance=1e-5)


def test_chunks(path):
    sizes, order = torch.tensor([2, 0, 3, 1]), torch.tensor([2, 3, 1, 0])

    def ours(x, probs):
        sorted_alone = te.moe_sort_chunks_by_index(x, sizes, order)
        return sorted_alone, *te.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order)

    def reference(x, probs):
        return [tensor[[2, 3, 4, 5, 0, 1]] for tensor in (x, x, probs)]

    assert_matches(ours, reference, leaves(path.device, (T, H), (T,)), tolerance=1e-6)


def round_trip(x, probs, routing_map, count, map_type):
    rows, row_id_map = te.moe_permute(x, routing_map, count, map_type=map_type)
    return te.moe_unpermute(rows.sin(), row_id_map, probs, x.shape, map_type)


@pytest.mark.parametrize(("tokens", "map_type"), [(0, "mask"), (0, "index"), (3, "mask")])
def test_no_rows(path, tokens, map_type):
    path.allow_no_kernel()
    x, probs = leaves(path.device, (tokens, H), (tokens, E))
    y = round_trip(x, probs, torch.zeros(tokens, E, dtype=torch.int32, device=path.device), 0, map_type)
    assert torch.equal(y, torch.zeros_like(x))
    for leaf, gradient in zip((x, probs), torch.autograd.grad(y.sum(), (x, probs)), strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.parametrize(("routing_map", "map_type"), [(MASK, "mask"), (IDS, "index")])
def test_compiles_whole(plain, routing_map, map_type):
    arguments = (*leaves("cpu", (T, H), routing_map.shape), routing_map, 10, map_type)
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    assert_matches(compiled, round_trip, arguments, tolerance=1e-5)


def test_errors(plain):
    x, probs = torch.randn(T, H), torch.rand(T, E)
    rows, row_id_map = te.moe_permute(x, MASK, 10)
    quantised = x.as_subclass(type("Float8Tensor", (torch.Tensor,), {"__module__": "transformer_engine.pytorch"}))
    with pytest.raises(TypeError, match=r"Float8Tensor.*moe_ops.quantize.*moe_ops.permute"):
        te.moe_permute(quantised, MASK, 10)
    for call, message in [
        (lambda: te.moe_permute(x, MASK, 10, map_type="ids"), "map_type must be one of 'mask', 'index'"),
        (lambda: te.moe_permute(x, MASK[1:], 10), r"routing_map must have shape \[T, E\] = \[6, E\]"),
        (lambda: te.moe_permute_with_probs(x, probs[:, :2], MASK, 10), "probs must have shape"),
        (lambda: te.moe_permute_and_pad_with_probs(x, probs, MASK, MASK.sum(0) + 1, 4), "column sums"),
        (lambda: te.moe_permute_and_pad_with_probs(x, probs, MASK, MASK.sum(0), 0), "align_size must be at least 1"),
        (lambda: te.moe_unpermute(rows, row_id_map, probs, probs=probs), "not both"),
        (lambda: te.moe_unpermute(rows, row_id_map, restore_shape=(5, H)), "restore_shape must be"),
        (lambda: te.moe_unpermute(rows[:8], row_id_map), "values below 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_rows_work_does_not_grow_with_the_experts(plain):
    def elements_of_rows(experts):
        """How many elements of tensors as wide as a row the operators take, inside our ops too."""
        x, probs = leaves("cpu", (32, 19), (32, experts))
        mask = torch.zeros(32, experts, dtype=torch.bool).scatter(1, probs.topk(2).indices, True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            y = round_trip(x, probs, mask, 64, "mask")
            y.sum().backward()
        assert_near(y, x.double().sin() * (probs.double() * mask).sum(1, keepdim=True), 1e-6)
        shapes = [shape for event in profile.events() for shape in event.input_shapes]
        return sum(shape[0] * 19 for shape in shapes if len(shape) == 2 and shape[1] == 19)

    assert elements_of_rows(64) == elements_of_rows(8) > 0


def test_the_calls_that_megatron_makes(plain):
    """Its `moe_utils` passes these arguments by these names, and `pad_offsets` even when nothing is padded."""
    x, probs = torch.randn(T, H), torch.rand(T, E)
    expected = x.double() * (probs.double() * MASK).sum(1, keepdim=True)
    rows, row_id_map = te.moe_permute(x, MASK, num_out_tokens=10)
    assert_near(te.moe_unpermute(rows, row_id_map, merging_probs=probs, restore_shape=x.shape), expected, 1e-6)
    for rows, row_probs, row_id_map, pad_offsets, _ in [
        (*te.moe_permute_with_probs(x, probs, MASK, num_out_tokens=10), None, None),
        te.moe_permute_and_pad_with_probs(x, probs, MASK, MASK.sum(0), 4),
    ]:
        options = {"merging_probs": None, "restore_shape": x.shape, "pad_offsets": pad_offsets}
        assert_near(te.moe_unpermute(rows * row_probs[:, None], row_id_map, **options), expected, 1e-6)


def test_a_parameter_is_ordinary_input_to_compiled_code(plain):
    x, ids = torch.nn.Parameter(torch.randn(4, 8)), torch.tensor([[1], [0], [1], [0]])
    rows, _ = torch.compile(te.moe_permute, backend="eager", fullgraph=True)(x, ids, map_type="index")
    assert torch.equal(rows, x[[1, 3, 0, 2]])
