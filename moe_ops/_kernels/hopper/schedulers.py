"""The producer's tile schedulers: for a table of groups, for a dense product, and for a weight gradient.

Loads return in order, so waiting for an index also waits for every copy that was issued before it, and drains the
pipeline. Each index is therefore loaded at least as many steps before its use as there are stages.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.tiles import banded
from ..head.operands import counted_rows, k_splits
from ..routing.schedule import largest_group, place_in_band
from . import cluster
from .packed import fetch, open_bytes
from .pipeline import ONE_EACH, Pipeline, Place, as_loaded, of_adapter, post, steps_of, unpacked
from .producer import (
    Job,
    Sources,
    fill,
    load_slots,
    open_adapter,
    open_operands,
    open_stack,
    own_slots,
    spread_slots,
)
from .tickets import collect, draw, first_tile, pass_on, tile_of

# The steps of a weight gradient whose slots are loaded together.
_CHUNK = gl.constexpr(4)


@gluon.jit
def _entry(work: gl.tensor, index: gl.tensor, exists: gl.tensor) -> gl.tensor:
    """Four numbers of the work list. Those past its end describe a tile without rows.

    Each thread loads one: ptxas moves a number that all load into a uniform register at once, and waits for it.
    """
    fields = gl.arange(0, 4, ONE_EACH)
    return gl.load(work + 4 * (1 + index) + fields, exists, other=gl.where(fields == 3, 256, 0))


@gluon.jit
def _listed(entry: gl.tensor, tile: gl.tensor, S: gl.constexpr) -> Job:
    numbers = unpacked(entry)
    expert, first, end, col_tile = place_in_band(numbers, tile, (S.N + 255) // 256, 128)
    return Job(Place(expert, first, end, col_tile), cluster.share_a_band(numbers, first) if S.CLUSTER else False)


@gluon.jit
def _close(pipe: Pipeline, sources: Sources, held: gl.tuple, clock: gl.tuple, S: gl.constexpr) -> None:
    cursor, count = clock
    post(pipe, count, Place(-1, 0, 0, 0))
    tile_of(pipe, sources.tickets, held, count + 1, S)
    if S.CLUSTER:
        cluster.drain(pipe.empty, cursor)


@gluon.jit
def load_rows(
    pipe: Pipeline,
    sources: Sources,
    left_rows: gl.tensor,
    S: gl.constexpr,
    stages: gl.tuple = None,
    Q: gl.constexpr = None,
) -> None:
    """The tiles of a table. If their number is odd, a cluster takes one without rows.

    `stages` are those of a decoder's bytes, or of block scales.
    """
    COL_TILES: gl.constexpr = (S.N + 255) // 256
    STEPS: gl.constexpr = (S.K + 63) // 64
    # A decoder's bytes are fetched so many steps ahead of the rows, into the stage that it is just leaving.
    LEAD: gl.constexpr = min(stages.stages.shape[0] - 2, STEPS) if S.DECODES else 0
    BOUNDS: gl.constexpr = (0, min(STEPS // 3, STEPS - LEAD), 2 * STEPS // 3, STEPS)
    drawn, listed = draw(sources.tickets, None, S), gl.load(sources.work) * COL_TILES
    opened = open_operands(pipe, sources, left_rows, S)
    if S.SPLIT:
        opened = opened[0], opened[1], open_stack(sources.gate, (sources.expert_stride, sources.right_stride), S.K, S)
    if S.RANK:
        adapter = open_adapter(pipe, sources, S)
    tiles = (listed + 1) & ~1 if S.CLUSTER else listed
    tile, held = first_tile(pipe, sources.tickets, drawn, tiles, S)
    job = _listed(_entry(sources.work, tile // COL_TILES, tile < listed), tile, S)
    own = own_slots(sources, job.place, S)
    if S.DECODES:
        weight, fetched = open_bytes(sources.right, Q, S), LEAD
        for step in range(LEAD):
            fetch(stages, weight, job.place, step, step, S)
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    while tile < tiles:
        post(pipe, count, job.place)
        tile = tile_of(pipe, sources.tickets, held, count + 1, S)
        entry, ticket = _entry(sources.work, tile // COL_TILES, tile < listed), draw(sources.tickets, tiles, S)
        scaling = (stages, own, left_rows * max(S.TOP_K, 1)) if S.BLOCKWISE else None
        for third in gl.static_range(3):
            if third == 1:
                following = _listed(entry, tile, S)
                next_own = own_slots(sources, following.place, S)
                pass_on(sources.tickets, ticket, count + 2, S)
            if third == 2:
                held = ticket, collect(sources.tickets, count + 2, S)
            if BOUNDS[third] < BOUNDS[third + 1]:
                slots = spread_slots(own) if S.TOP_K else None
                for step in range(BOUNDS[third], BOUNDS[third + 1]):
                    fill(pipe, sources, opened, job, slots, (cursor, step), S, scaling)
                    if S.DECODES:
                        if third == 0 or step + LEAD < STEPS:
                            fetch(stages, weight, job.place, step + LEAD, fetched, S)
                        else:
                            fetch(stages, weight, following.place, step + LEAD - STEPS, fetched, S)
                        fetched = (fetched + 1) % (2 * stages.stages.shape[0])
        if S.RANK:
            for step in range((S.RANK + 63) // 64):
                fill(pipe, sources, adapter, job, None, (cursor + STEPS, step), of_adapter(S))
        cursor = (cursor + steps_of(job.place, S)) % (2 * S.STAGES)
        job, own, count = following, next_own, count + 1
    _close(pipe, sources, held, (cursor, count), S)


@gluon.jit
def _banded_tile(index: gl.tensor, row_tiles: gl.tensor, COL_TILES: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Its row and column, and whether the peer's has that column. The tile after the last lies past the columns."""
    row_tile, col_tile = banded(index, row_tiles, COL_TILES, 16)
    shares = cluster.can_share() & (banded(index ^ 1, row_tiles, COL_TILES, 16)[1] == col_tile) if S.CLUSTER else False
    return row_tile, col_tile, shares


@gluon.constexpr_function
def tiles_each(K: int, N: int, CLUSTER: bool) -> int:
    """Of one expert's gradient. A cluster's CTAs must share their expert, whose group sets their steps."""
    tiles = -(-K // 128) * -(-N // 256)
    return tiles + tiles % 2 if CLUSTER else tiles


@gluon.jit
def _gradient_tile(entry: gl.tensor, tile: gl.tensor, S: gl.constexpr) -> Job:
    index = tile % tiles_each(S.K, S.N, S.CLUSTER)
    row_tile, col_tile, shares = _banded_tile(index, (S.K + 127) // 128, (S.N + 255) // 256, S)
    expert, start, end, _ = unpacked(entry)
    return Job(Place(expert, start, end, (row_tile << 16) + col_tile), shares)


@gluon.jit
def _parts(end: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Of a dense product of `end` rows: the tiles in each part of the reduction, the parts, and the steps of each."""
    row_tiles = (end + 127) // 128
    splits, steps = k_splits(row_tiles, S.PARTIAL, (S.K + 63) // 64)
    each = row_tiles * ((S.N + 255) // 256)
    return (each + 1) & ~1 if S.CLUSTER else each, splits, steps


@gluon.jit
def _range(sources: Sources, end: gl.tensor, tile: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """A tile as it is posted, as it is loaded, and its first step."""
    if S.WGRAD:
        place, shares = _gradient_tile(_entry(sources.work, tile // tiles_each(S.K, S.N, S.CLUSTER), True), tile, S)
        loaded = Place(0, (place.corner >> 16) * 128, S.K, place.corner & 0xFFFF)
        # An empty group's one step reads zeros, past the operands' end.
        start = gl.where(place.first < place.end, place.first, end // 64)
        return Place(place.expert, 0, 64 * (place.end - place.first), place.corner), Job(loaded, shares), start
    else:
        each, _, steps = _parts(end, S)
        row_tiles = (end + 127) // 128
        row_tile, col_tile, shares = _banded_tile(tile % each, row_tiles, (S.N + 255) // 256, S)
        start, top = tile // each * steps, tile // each * row_tiles * 128
        posted = Place(gl.minimum(steps, (S.K + 63) // 64 - start), top + row_tile * 128, top + end, col_tile)
        return posted, Job(Place(0, row_tile * 128, end, col_tile), shares), start


@gluon.jit
def load_ranges(
    pipe: Pipeline, sources: Sources, left_rows: gl.tensor, S: gl.constexpr, stages: gl.tuple = None
) -> None:
    """Tiles that each sum a range of a dense product's steps.

    They are cut as `split_product_kernel` cuts them, and `sources.work` may hold a count of the rows. Or they are an
    fp8 weight gradient's, whose queue lists ranges of steps, and `left_rows` is the operands' length.
    """
    drawn, opened = draw(sources.tickets, None, S), open_operands(pipe, sources, left_rows, S)
    if S.WGRAD:
        end, tiles = left_rows, S.E * tiles_each(S.K, S.N, S.CLUSTER)
    else:
        end = counted_rows(sources.work, left_rows)
        tiles = _parts(end, S)[0] * _parts(end, S)[1]
    tile, held = first_tile(pipe, sources.tickets, drawn, tiles, S)
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    while tile < tiles:
        place, job, start = _range(sources, end, tile, S)
        post(pipe, count, place)
        tile, steps = tile_of(pipe, sources.tickets, held, count + 1, S), steps_of(place, S)
        ticket = draw(sources.tickets, tiles, S)
        for third in gl.static_range(3):
            if third == 1:
                pass_on(sources.tickets, ticket, count + 2, S)
            if third == 2:
                held = ticket, collect(sources.tickets, count + 2, S)
            for step in range(start + steps * third // 3, start + steps * (third + 1) // 3):
                fill(pipe, sources, opened, job, None, (cursor - start, step), as_loaded(S))
        cursor, count = (cursor + steps) % (2 * S.STAGES), count + 1
    _close(pipe, sources, held, (cursor, count), S)


@gluon.jit
def _chunk_slots(sources: Sources, first: gl.tensor, end: gl.tensor, S: gl.constexpr) -> gl.tuple:
    return (
        load_slots(sources, first, end, S),
        load_slots(sources, first + 64, end, S),
        load_slots(sources, first + 128, end, S),
        load_slots(sources, first + 192, end, S),
    )


@gluon.jit
def load_groups(pipe: Pipeline, sources: Sources, left_rows: gl.tensor, S: gl.constexpr) -> None:
    """A weight gradient's tiles cost as their groups do, so the queue has the largest first."""
    EACH: gl.constexpr = tiles_each(S.K, S.N, S.CLUSTER)
    drawn, opened = draw(sources.tickets, None, S), open_operands(pipe, sources, left_rows, S)
    tiles = gl.where(largest_group(sources.work) > 0, S.E * EACH, 0) if S.ADDS else S.E * EACH
    tile, held = first_tile(pipe, sources.tickets, drawn, tiles, S)
    job = _gradient_tile(_entry(sources.work, tile // EACH, tile < tiles), tile, S)
    slots = _chunk_slots(sources, job.place.first, job.place.end, S)
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    while tile < tiles:
        place = job.place
        post(pipe, count, place)
        tile, steps = tile_of(pipe, sources.tickets, held, count + 1, S), steps_of(place, S)
        entry, ticket = _entry(sources.work, tile // EACH, tile < tiles), draw(sources.tickets, tiles, S)
        last = gl.maximum(steps - 1, 0) // _CHUNK * _CHUNK
        for chunk in range(0, last, _CHUNK):
            ahead = _chunk_slots(sources, place.first + (chunk + _CHUNK) * 64, place.end, S)
            if S.CLUSTER and chunk + _CHUNK == last:
                pass_on(sources.tickets, ticket, count + 2, S)
            for step in gl.static_range(_CHUNK):
                fill(pipe, sources, opened, job, slots[step], (cursor, chunk + step), S)
            slots = ahead
        if S.CLUSTER and last == 0:
            pass_on(sources.tickets, ticket, count + 2, S)
        following = _gradient_tile(entry, tile, S)
        next_slots = _chunk_slots(sources, following.place.first, following.place.end, S)
        held = ticket, collect(sources.tickets, count + 2, S)
        for step in gl.static_range(_CHUNK):
            if last + step < steps:
                fill(pipe, sources, opened, job, slots[step], (cursor, last + step), S)
        cursor = (cursor + steps) % (2 * S.STAGES)
        job, slots, count = following, next_slots, count + 1
    _close(pipe, sources, held, (cursor, count), S)
