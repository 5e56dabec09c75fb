"""TransformerEngine's six permutation functions, under its names and signatures. It need not be installed.

A `row_id_map` here is a `Routing`'s `row_of_slot`: an int32 tensor with the shape of the routing map.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._functions import route_mask, sort_chunks
from .._ops.common.checks import FLOATS, INDICES, INTEGERS, Checks

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_MAP_TYPES = ("mask", "index")


def _is_quantized(inp: Tensor) -> bool:
    if type(inp) in (Tensor, torch.nn.Parameter):
        return False
    from ._declining import name_of  # which imports Dynamo

    return any([name_of(base).startswith("transformer_engine.") for base in type(inp).__mro__])


def _checks(function: str, inp: Tensor) -> Checks:
    check = Checks(f"integrations.transformer_engine.{function}")
    if _is_quantized(inp):
        raise TypeError(
            f"moe_ops.{check.op}: inp must be an ordinary tensor, got TransformerEngine's {type(inp).__name__}. "
            "Pass inp.dequantize(), or make fp8 data and scales with moe_ops.quantize and move both with "
            "moe_ops.permute"
        )
    return check


def _check_map(check: Checks, inp: Tensor, routing_map: Tensor, map_type: str, probs: Tensor | None = None) -> None:
    check.option("map_type", map_type, _MAP_TYPES)
    check.tensor("inp", inp, None, "T, H")
    dtypes, layout = ((torch.bool, *INTEGERS), "T, E") if map_type == "mask" else (INTEGERS, "T, k")
    check.tensor("routing_map", routing_map, dtypes, layout, inp.shape[0])
    check.tensor("probs", probs, FLOATS, layout, *routing_map.shape)


def _inverse(forth: Tensor, size: int) -> Tensor:
    """The map of `size` entries that undoes `forth`. In both, -1 means none."""
    places = torch.where((forth >= 0) & (forth < size), forth, size).long()
    sources = torch.arange(forth.shape[0], dtype=torch.int32, device=forth.device)
    return sources.new_full((size + 1,), -1).scatter(0, places, sources)[:size]


def _count(num_out_tokens: int | Tensor | None) -> int:
    if num_out_tokens is None:
        return -1
    return int(num_out_tokens) if isinstance(num_out_tokens, Tensor) else num_out_tokens


def _mask_maps(mask: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    routing = route_mask(mask, int(mask.count_nonzero()) if num_rows < 0 else num_rows)
    return routing.row_of_slot, routing.slot_of_row


def _index_maps(expert_ids: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """A sort stands in for `route`, which needs the number of experts: finding that would wait for the GPU."""
    ids = expert_ids.flatten()
    ids = ids if ids.dtype in INDICES else ids.long()
    dropped = torch.iinfo(ids.dtype).max
    keys, slots = torch.where(ids < 0, dropped, ids).sort(stable=True)
    slot_of_row = torch.where(keys == dropped, -1, slots).int()
    if num_rows > 0:
        slot_of_row = F.pad(slot_of_row, (0, num_rows - ids.shape[0]), value=-1)
    return _inverse(slot_of_row, ids.shape[0]).view(expert_ids.shape), slot_of_row


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int | Tensor = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """The rows of `inp` `[T, H]`, ordered by expert and then by token, and the `row_id_map` that brings them back.

    `routing_map` is a mask `[T, E]`, or for `map_type="index"` ids `[T, k]`. There are `num_out_tokens` rows; a
    negative number means all, and so does 0 for ids. `max_token_num` is ignored.
    """
    _check_map(_checks("moe_permute", inp), inp, routing_map, map_type)
    maps = (_mask_maps if map_type == "mask" else _index_maps)(routing_map, _count(num_out_tokens))
    return torch.ops.moe.permute(inp, *maps), maps[0]


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | Tensor = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask, moving `probs` `[T, E]` too: the rows, their probabilities and the `row_id_map`."""
    _check_map(_checks("moe_permute_with_probs", inp), inp, routing_map, "mask", probs)
    maps = _mask_maps(routing_map, _count(num_out_tokens))
    return torch.ops.moe.permute(inp, *maps), torch.ops.moe.permute_probs(probs, *maps), maps[0]


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with each expert's rows padded by zeros to a multiple of `align_size`.

    It also returns the padding that precedes each expert (`None` if nothing is padded) and the padded counts.
    The number of rows depends on the counts, so this waits for the GPU.
    """
    check = _checks("moe_permute_and_pad_with_probs", inp)
    _check_map(check, inp, routing_map, "mask", probs)
    check.at_least("align_size", align_size, 1)
    counts = torch.as_tensor(tokens_per_expert, device=inp.device)
    check.tensor("tokens_per_expert", counts, INTEGERS, "E", routing_map.shape[1])
    given, actual = torch.stack([counts.long(), routing_map.count_nonzero(dim=0)]).tolist()
    check.that(given == actual, lambda: f"tokens_per_expert must be routing_map's column sums, {actual}, got {given}")

    num_rows = sum(count + -count % align_size for count in given)
    routing = route_mask(routing_map, sum(given), align=align_size)
    maps = routing.row_of_slot, routing.slot_of_row[:num_rows]
    padding = -counts.long() % align_size
    pad_offsets = None if num_rows == sum(given) else padding.cumsum(0) - padding
    rows, row_probs = torch.ops.moe.permute(inp, *maps), torch.ops.moe.permute_probs(probs, *maps)
    return rows, row_probs, maps[0], pad_offsets, counts + padding


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Each token's sum of its rows in `inp`, weighted by `merging_probs` (formerly `probs`) if given.

    For `map_type="index"` without probabilities the rows are not summed: the result is `[k * T, H]`, with every
    token's first choice first. `pad_offsets` is ignored, because `row_id_map` already skips the padding.
    """
    check = _checks("moe_unpermute", inp)
    check.option("map_type", map_type, _MAP_TYPES)
    check.that(probs is None or merging_probs is None, lambda: "pass merging_probs or its old name probs, not both")
    merging_probs = probs if merging_probs is None else merging_probs
    layout = "T, E" if map_type == "mask" else "T, k"
    check.tensor("inp", inp, FLOATS, "R, H")
    check.tensor("row_id_map", row_id_map, INDICES, layout)
    check.tensor("merging_probs", merging_probs, FLOATS, layout, *row_id_map.shape)
    if map_type == "index" and merging_probs is None:
        row_id_map = row_id_map.T.flatten().unsqueeze(1)
    elif map_type == "mask" and restore_shape is not None:
        given, shape = list(restore_shape), [row_id_map.shape[0], inp.shape[1]]
        check.that(given == shape, lambda: f"restore_shape must be [T, H] = {shape}, got {given}")
    return torch.ops.moe.unpermute(inp, row_id_map, _inverse(row_id_map.flatten(), inp.shape[0]), merging_probs)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cut `inp` into chunks of `split_sizes` rows, and put chunk `sorted_index[i]` i-th."""
    _checks("moe_sort_chunks_by_index", inp)
    return sort_chunks(inp, split_sizes.to(inp.device), sorted_index.to(inp.device))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` for rows `[R, H]` and their probabilities `[R]`."""
    check = _checks("moe_sort_chunks_by_index_with_probs", inp)
    check.tensor("inp", inp, None, "R, H")
    check.tensor("probs", probs, FLOATS, "R", inp.shape[0])
    chunks = split_sizes.to(inp.device), sorted_index.to(inp.device)
    return sort_chunks(inp, *chunks), sort_chunks(probs, *chunks)
