"""The producer's tile schedulers: for a table of groups, for a dense product, and for a weight gradient.

Loads return in order, so waiting for an index also waits for every copy that was issued before it, and drains the
pipeline. Each index is therefore loaded at least as many steps before its use as there are stages.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.tiles import banded
from ..head.operands import counted_rows, k_splits
from ..routing.schedule import dealt_tiles, largest_group, place_in_band
from . import cluster
from .packed import fetch, open_bytes
from .pipeline import Pipeline, Place, post, steps_of, unpacked
from .producer import Job, Sources, fill, load_slots, open_adapter, open_operands, open_stack

_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# The steps of a weight gradient whose slots are loaded together.
_CHUNK = gl.constexpr(4)


@gluon.jit
def _entry(work: gl.tensor, index: gl.tensor, exists: gl.tensor) -> gl.tensor:
    """Four numbers of the work list. Those past its end describe a tile without rows.

    Each thread loads one: ptxas moves a number that all load into a uniform register at once, and waits for it.
    """
    fields = gl.arange(0, 4, _ONE_EACH)
    return gl.load(work + 4 * (1 + index) + fields, exists, other=gl.where(fields == 3, 256, 0))


@gluon.jit
def _listed(entry: gl.tensor, tile: gl.tensor, S: gl.constexpr) -> Job:
    numbers = unpacked(entry)
    expert, first, end, col_tile = place_in_band(numbers, tile, (S.N + 255) // 256, 128)
    return Job(Place(expert, first, end, col_tile), cluster.share_a_band(numbers, first) if S.CLUSTER else False)


@gluon.jit
def _close(pipe: Pipeline, cursor: gl.tensor, count: gl.tensor, S: gl.constexpr) -> None:
    post(pipe, count, Place(-1, 0, 0, 0))
    if S.CLUSTER:
        cluster.drain(pipe.empty, cursor)


@gluon.jit
def load_rows(
    pipe: Pipeline,
    sources: Sources,
    left_rows: gl.tensor,
    S: gl.constexpr,
    packed: gl.tuple = None,
    Q: gl.constexpr = None,
) -> None:
    """The tiles of a table are dealt out in turn. If their number is odd, the last cluster takes one without rows."""
    COL_TILES: gl.constexpr = (S.N + 255) // 256
    STEPS: gl.constexpr = (S.K + 63) // 64
    tile, ctas, tiles = gl.program_id(0), gl.num_programs(0), gl.load(sources.work) * COL_TILES
    job = _listed(_entry(sources.work, tile // COL_TILES, tile < tiles), tile, S)
    entry = _entry(sources.work, (tile + ctas) // COL_TILES, tile + ctas < tiles)
    slots = load_slots(sources, job.place.first, job.place.end, S)
    opened = open_operands(pipe, sources, left_rows, S)
    if S.SPLIT:
        opened = opened[0], opened[1], open_stack(sources.gate, (sources.expert_stride, sources.right_stride), S.K, S)
    if S.RANK:
        adapter = open_adapter(pipe, sources, S)
    if S.DECODES:
        # Bytes are fetched so many steps ahead of the rows, into the stage that the decoder is just leaving.
        LEAD: gl.constexpr = min(packed.stages.shape[0] - 2, STEPS)
        weight, fetched = open_bytes(sources.right, Q, S), LEAD
        for step in range(LEAD):
            fetch(packed, weight, job.place, step, step, S)
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    while (tile & ~1 if S.CLUSTER else tile) < tiles:
        post(pipe, count, job.place)
        tile += ctas
        following = _listed(entry, tile, S)
        next_slots = load_slots(sources, following.place.first, following.place.end, S)
        entry = _entry(sources.work, (tile + ctas) // COL_TILES, tile + ctas < tiles)
        for step in range(STEPS):
            fill(pipe, sources, opened, job, slots, (cursor, step), S)
            if S.DECODES:
                if step + LEAD < STEPS:
                    fetch(packed, weight, job.place, step + LEAD, fetched, S)
                else:
                    fetch(packed, weight, following.place, step + LEAD - STEPS, fetched, S)
                fetched = (fetched + 1) % (2 * packed.stages.shape[0])
        if S.RANK:
            for step in range((S.RANK + 63) // 64):
                fill(pipe, sources, adapter, job, None, (cursor + STEPS, step), S)
        cursor = (cursor + steps_of(job.place, S)) % (2 * S.STAGES)
        job, slots, count = following, next_slots, count + 1
    _close(pipe, cursor, count, S)


@gluon.jit
def _banded_tile(index: gl.tensor, row_tiles: gl.tensor, COL_TILES: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Its row and column, and whether the peer's has that column. The tile after the last lies past the columns."""
    row_tile, col_tile = banded(index, row_tiles, COL_TILES, 16)
    shares = cluster.can_share() & (banded(index ^ 1, row_tiles, COL_TILES, 16)[1] == col_tile) if S.CLUSTER else False
    return row_tile, col_tile, shares


@gluon.jit
def load_parts(pipe: Pipeline, sources: Sources, left_rows: gl.tensor, S: gl.constexpr) -> None:
    """A dense product's tiles, cut as `split_product_kernel` cuts them. `sources.work` may hold a count of its rows."""
    COL_TILES: gl.constexpr = (S.N + 255) // 256
    STEPS: gl.constexpr = (S.K + 63) // 64
    end = counted_rows(sources.work, left_rows)
    row_tiles = (end + 127) // 128
    splits, steps = k_splits(row_tiles, S.PARTIAL, STEPS)
    each = (row_tiles * COL_TILES + 1) & ~1 if S.CLUSTER else row_tiles * COL_TILES
    opened = open_operands(pipe, sources, left_rows, S)
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    for tile in range(gl.program_id(0), splits * each, gl.num_programs(0)):
        row_tile, col_tile, shares = _banded_tile(tile % each, row_tiles, COL_TILES, S)
        start, top = tile // each * steps, tile // each * row_tiles * 128
        own_steps = gl.minimum(steps, STEPS - start)
        post(pipe, count, Place(own_steps, top + row_tile * 128, top + end, col_tile))
        job = Job(Place(0, row_tile * 128, end, col_tile), shares)
        for step in range(start, start + own_steps):
            fill(pipe, sources, opened, job, None, (cursor - start, step), S)
        cursor, count = (cursor + own_steps) % (2 * S.STAGES), count + 1
    _close(pipe, cursor, count, S)


@gluon.constexpr_function
def tiles_each(K: int, N: int, CLUSTER: bool) -> int:
    """Of one expert's gradient. A cluster's CTAs must share their expert, whose group sets their steps."""
    tiles = -(-K // 128) * -(-N // 256)
    return tiles + tiles % 2 if CLUSTER else tiles


@gluon.jit
def dealt_rounds(queue: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """How many of a weight gradient's tiles each CTA is dealt. A cluster's CTAs part when they begin to draw."""
    if S.CLUSTER:
        dealt = dealt_tiles(queue, gl.arange(0, 128, _ONE_EACH), S.E, tiles_each(S.K, S.N, S.CLUSTER))
        return gl.maximum(dealt // gl.num_programs(0), 2)
    else:
        return 2


@gluon.jit
def gradient_tile(entry: gl.tuple, tile: gl.tensor, together: gl.tensor, S: gl.constexpr) -> Job:
    index = tile % tiles_each(S.K, S.N, S.CLUSTER)
    row_tile, col_tile, shares = _banded_tile(index, (S.K + 127) // 128, (S.N + 255) // 256, S)
    expert, start, end, _ = entry
    return Job(Place(expert, start, end, (row_tile << 16) + col_tile), shares & together)


@gluon.jit
def _chunk_slots(sources: Sources, first: gl.tensor, end: gl.tensor, S: gl.constexpr) -> gl.tuple:
    return (
        load_slots(sources, first, end, S),
        load_slots(sources, first + 64, end, S),
        load_slots(sources, first + 128, end, S),
        load_slots(sources, first + 192, end, S),
    )


@gluon.jit
def _next_tile(
    pipe: Pipeline, counter: gl.tensor, drawn: gl.tensor, count: gl.tensor, TILES: gl.constexpr
) -> gl.tensor:
    """A CTA's `count`-th tile, for which the tile before the last drew. The last ticket resets the counter."""
    ctas = gl.num_programs(0)
    ticket = gl.sum(gl.where(gl.arange(0, 128, _ONE_EACH) == 0, drawn, 0))
    tile = gl.where(count < pipe.rounds, count * ctas + gl.program_id(0), pipe.rounds * ctas + ticket)
    gl.store(counter, 0, (count >= pipe.rounds) & (tile == TILES - 1 + 2 * ctas))
    return tile


@gluon.jit
def load_groups(pipe: Pipeline, sources: Sources, left_rows: gl.tensor, S: gl.constexpr) -> None:
    """A weight gradient's tiles cost as their groups do. Some are dealt to each CTA, and the rest drawn."""
    EACH: gl.constexpr = tiles_each(S.K, S.N, S.CLUSTER)
    TILES: gl.constexpr = S.E * EACH
    threads = gl.arange(0, 128, _ONE_EACH)
    tile = gl.program_id(0)
    job = gradient_tile(unpacked(_entry(sources.work, tile // EACH, tile < TILES)), tile, True, S)
    slots = _chunk_slots(sources, job.place.first, job.place.end, S)
    opened = open_operands(pipe, sources, left_rows, S)
    if S.ADDS:
        tile = gl.where(largest_group(sources.work) > 0, tile, TILES)
    if S.CLUSTER:
        cluster.sync()
    drawn = threads
    cursor, count = 0, 0
    while tile < TILES:
        place = job.place
        post(pipe, count, place)
        tile = _next_tile(pipe, sources.work, drawn, count + 1, TILES)
        entry = _entry(sources.work, tile // EACH, tile < TILES)
        draws = (threads == 0) & (count + 2 >= pipe.rounds)
        drawn = gl.atomic_add(sources.work + threads, gl.full_like(threads, 1), draws, sem="relaxed")
        steps = steps_of(place, S)
        last = gl.maximum(steps - 1, 0) // _CHUNK * _CHUNK
        for chunk in range(0, last, _CHUNK):
            ahead = _chunk_slots(sources, place.first + (chunk + _CHUNK) * 64, place.end, S)
            for step in gl.static_range(_CHUNK):
                fill(pipe, sources, opened, job, slots[step], (cursor, chunk + step), S)
            slots = ahead
        following = gradient_tile(unpacked(entry), tile, count + 1 < pipe.rounds, S)
        next_slots = _chunk_slots(sources, following.place.first, following.place.end, S)
        for step in gl.static_range(_CHUNK):
            if last + step < steps:
                fill(pipe, sources, opened, job, slots[step], (cursor, last + step), S)
        cursor = (cursor + steps) % (2 * S.STAGES)
        job, slots, count = following, next_slots, count + 1
    _next_tile(pipe, sources.work, drawn, count + 1, TILES)
    _close(pipe, cursor, count, S)
