"""Work lists for the persistent GEMMs, made on the device from the offsets."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.plan import execute
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..common.tiles import group_bounds

# The most row tiles that walk across a weight together.
_BAND = 12


@triton.jit(do_not_specialize=["num_rows", "capacity"])
def row_tiles_kernel(
    offsets: tl.tensor,
    table: tl.tensor,
    tile_ends: tl.tensor,
    num_rows: tl.tensor,
    capacity: tl.tensor,
    E: tl.constexpr,
    BM: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per expert lists its row tiles.

    Row 0 of `table` holds the number of tiles and the end of the last group. Each later row describes a tile:
    its expert, the first row of its band, the end of its group, and 256 * (tiles in the band) + (its place there).
    """
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int64)
    for base in range(0, expert, BLOCK):
        starts, ends = group_bounds(offsets, base + lanes, base + lanes < expert, num_rows)
        earlier += tl.cdiv(ends - starts, BM)
    # Only offsets that fall can ask for more tiles than the table holds.
    first_tile = tl.minimum(tl.sum(earlier), capacity).to(tl.int32)
    start, end = group_bounds(offsets, expert, expert < E, num_rows)
    count = tl.minimum(tl.cdiv(end - start, BM), capacity - first_tile).to(tl.int32)

    height = tl.maximum(tl.cdiv(count, tl.maximum(tl.cdiv(count, BAND), 1)), 1)
    for base in range(0, count, BLOCK):
        tile = base + lanes
        band = tile // height * height
        entry = table + 4 * (1 + first_tile + tile)
        tl.store(entry, expert, tile < count)
        tl.store(entry + 1, start + band * BM, tile < count)
        tl.store(entry + 2, end, tile < count)
        tl.store(entry + 3, 256 * tl.minimum(count - band, height) + tile - band, tile < count)
    if tile_ends is not None:
        tl.store(tile_ends + expert, first_tile + count)
    if expert == E - 1:
        tl.store(table, first_tile + count)
        tl.store(table + 1, end)


@triton.jit
def locate(table: tl.tensor, tile: tl.tensor, COL_TILES: tl.constexpr, BM: tl.constexpr) -> tl.tuple:
    """The expert, first row, group end and column tile of the `tile`-th output tile."""
    entry = table + 4 * (1 + tile // COL_TILES)
    place = tl.load(entry + 3)
    height = place >> 8
    within = (place & 255) * COL_TILES + tile % COL_TILES
    return tl.load(entry), tl.load(entry + 1) + within % height * BM, tl.load(entry + 2), within // height


def max_row_tiles(num_rows: int, num_experts: int, block: int) -> int:
    return num_rows // block + num_experts


def row_tiles(run: Runner, offsets: Tensor, num_rows: int, block: int, tile_ends: Tensor | None = None) -> Tensor:
    """The table that `locate` reads. `tile_ends`, if given, receives each expert's end in it."""
    experts = offsets.shape[0]
    capacity = max_row_tiles(num_rows, experts, block)
    table = run.empty((1 + capacity, 4), torch.int32)
    arguments = dict(
        offsets=run.contiguous(offsets), table=table, tile_ends=tile_ends, num_rows=num_rows, capacity=capacity
    )
    constants = dict(E=experts, BM=block, BAND=_BAND, BLOCK=block_for(experts, 512, 32))
    run.launch(row_tiles_kernel, arguments, [Config(experts, constants, warps=1)])
    return table


@triton.jit(do_not_specialize=["num_rows"])
def queue_kernel(
    offsets: tl.tensor, queue: tl.tensor, num_rows: tl.tensor, E: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Lists the groups, largest first, as (expert, start, end, rows of later groups), below a row with a counter."""
    expert = tl.program_id(0)
    start, end = group_bounds(offsets, expert, expert < E, num_rows)
    ahead = tl.zeros((BLOCK,), tl.int32)
    behind = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, E, BLOCK):
        others = base + tl.arange(0, BLOCK)
        starts, ends = group_bounds(offsets, others, others < E, num_rows)
        excess = (ends - starts) - (end - start)
        earlier = (excess > 0) | ((excess == 0) & (others < expert))
        ahead += earlier.to(tl.int32)
        behind += tl.where(earlier | (others == expert), 0, ends - starts)
    entry = queue + 4 * (1 + tl.sum(ahead))
    tl.store(entry, expert)
    tl.store(entry + 1, start)
    tl.store(entry + 2, end)
    tl.store(entry + 3, tl.sum(behind))
    if expert == 0:
        tl.store(queue, 0)


@triton.jit
def largest_group(queue: tl.tensor) -> tl.tensor:
    return tl.load(queue + 6) - tl.load(queue + 5)


@triton.jit
def dealt_tiles(queue: tl.tensor, E: tl.constexpr, TILES_EACH: tl.constexpr) -> tl.tensor:
    """How many tiles to deal out in turn, leaving enough to be drawn for the programs to finish together.

    Dealing in falling order of cost puts programs at most (first cost - last cost) apart.
    """
    largest = largest_group(queue).to(tl.float32)
    dealt = tl.zeros((128,), tl.int32)
    for base in range(0, E, 128):
        ranks = base + tl.arange(0, 128)
        entries = queue + 4 * (1 + ranks)
        cost = (tl.load(entries + 2, ranks < E, other=0) - tl.load(entries + 1, ranks < E, other=0)).to(tl.float32)
        later = tl.load(entries + 3, ranks < E, other=0).to(tl.float32)
        spare = (later + cost) * TILES_EACH - (largest - cost) * tl.num_programs(0)
        share = tl.minimum(tl.maximum(spare / tl.maximum(cost, 1.0), 0.0), TILES_EACH)
        dealt += tl.where(cost > 0, share.to(tl.int32), 0)
    return tl.sum(dealt) // tl.num_programs(0) * tl.num_programs(0)


@triton.jit
def draw_tile(queue: tl.tensor, dealt: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """The next tile that no program has. Call it after each tile not dealt: the last call resets the counter."""
    ticket = dealt + tl.atomic_add(queue, 1, sem="relaxed")
    tl.store(queue, 0, ticket == TILES - 1)
    return ticket + tl.num_programs(0)


def group_queue(run: Runner, offsets: Tensor, num_rows: int) -> Tensor:
    """The work list of a weight gradient, whose tiles cost in proportion to their group's rows."""
    experts = offsets.shape[0]
    queue = run.empty((1 + experts, 4), torch.int32)
    arguments = dict(offsets=run.contiguous(offsets), queue=queue, num_rows=num_rows)
    run.launch(queue_kernel, arguments, [Config(experts, dict(E=experts, BLOCK=block_for(experts, 512, 32)), warps=1)])
    return queue


def _even_offsets(run: Runner, num_rows: int, experts: int) -> Tensor:
    return torch.arange(1, experts + 1, device=run.device) * num_rows // experts


def sample_row_tiles(run: Runner, num_rows: int, experts: int, block: int) -> Tensor:
    rows = run.hint(num_rows)
    return execute(row_tiles, run.device, (_even_offsets(run, rows, experts), rows, block))


def sample_queue(run: Runner, num_rows: int, experts: int) -> Tensor:
    rows = run.hint(num_rows)
    return execute(group_queue, run.device, (_even_offsets(run, rows, experts), rows))


def sample_slots(run: Runner, num_rows: int) -> Tensor:
    return torch.randperm(run.hint(num_rows), dtype=torch.int32, device=run.device)


def rows_per_group(run: Runner, num_rows: int, experts: int) -> int:
    return cdiv(run.hint(num_rows), experts)
