"""Work lists for the persistent GEMMs, made on the device from the offsets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.eager import Executor
from ..._runtime.runner import Config, Runner, block_for
from ..architectures import architecture_of
from ..common.tiles import group_bounds

# The most row tiles that walk across a weight together.
_BAND = 12
# For each cluster, in the tickets of the warp-specialised kernels.
MAILBOXES = tl.constexpr(8)


class Lists(NamedTuple):
    """What a launch writes. Each may be `None`."""

    table: Any
    tile_ends: Any
    queue: Any
    tickets: Any = None


class Listing(NamedTuple):
    E: int
    BM: int
    BAND: int
    BLOCK: int
    ZERO_TAIL: bool
    TICKETS: int


@triton.jit
def _list_row_tiles(offsets: tl.tensor, lists: Lists, num_rows: tl.tensor, L: tl.constexpr) -> None:
    """Lists one expert's row tiles.

    Row 0 of `table` holds the number of tiles and the first row to fill with zeros. Each later row describes a tile:
    its expert, the first row of its band, the end of its group, and 256 * (tiles in the band) + (its place there).
    """
    table, capacity = lists.table, num_rows // L.BM + L.E
    expert = tl.program_id(0)
    lanes = tl.arange(0, L.BLOCK)
    earlier = tl.zeros((L.BLOCK,), tl.int64)
    for base in range(0, expert, L.BLOCK):
        starts, ends = group_bounds(offsets, base + lanes, base + lanes < expert, num_rows)
        earlier += tl.cdiv(ends - starts, L.BM)
    # Only offsets that fall can ask for more tiles than the table holds.
    first_tile = tl.minimum(tl.sum(earlier), capacity).to(tl.int32)
    start, end = group_bounds(offsets, expert, expert < L.E, num_rows)
    count = tl.minimum(tl.cdiv(end - start, L.BM), capacity - first_tile).to(tl.int32)

    height = tl.maximum(tl.cdiv(count, tl.maximum(tl.cdiv(count, L.BAND), 1)), 1)
    for base in range(0, count, L.BLOCK):
        tile = base + lanes
        band = tile // height * height
        entry = table + 4 * (1 + first_tile + tile)
        tl.store(entry, expert, tile < count)
        tl.store(entry + 1, start + band * L.BM, tile < count)
        tl.store(entry + 2, end, tile < count)
        tl.store(entry + 3, 256 * tl.minimum(count - band, height) + tile - band, tile < count)
    if lists.tile_ends is not None:
        tl.store(lists.tile_ends + expert, first_tile + count)
    if expert == L.E - 1:
        tl.store(table, first_tile + count)
        tl.store(table + 1, end if L.ZERO_TAIL else num_rows)


@triton.jit
def place_in_band(entry: tl.tuple, tile: tl.tensor, COL_TILES: tl.constexpr, BM: tl.constexpr) -> tl.tuple:
    expert, band_start, end, place = entry
    height = place >> 8
    within = (place & 255) * COL_TILES + tile % COL_TILES
    return expert, band_start + within % height * BM, end, within // height


@triton.jit
def table_entry(table: tl.tensor, row_tile: tl.tensor) -> tl.tuple:
    entry = table + 4 * (1 + row_tile)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def locate(table: tl.tensor, tile: tl.tensor, COL_TILES: tl.constexpr, BM: tl.constexpr) -> tl.tuple:
    """The expert, first row, group end and column tile of the `tile`-th output tile."""
    return place_in_band(table_entry(table, tile // COL_TILES), tile, COL_TILES, BM)


@triton.jit
def _list_group(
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
def dealt_tiles(queue: tl.tensor, lanes: tl.tensor, E: tl.constexpr, TILES_EACH: tl.constexpr) -> tl.tensor:
    """How many tiles to deal out in turn, leaving enough to be drawn for the CTAs to finish together.

    Dealing in falling order of cost puts CTAs at most (first cost - last cost) apart.
    """
    largest = largest_group(queue).to(tl.float32)
    dealt = 0 * lanes
    for base in range(0, E, lanes.shape[0]):
        ranks = base + lanes
        entries = queue + 4 * (1 + ranks)
        cost = (tl.load(entries + 2, ranks < E, other=0) - tl.load(entries + 1, ranks < E, other=0)).to(tl.float32)
        later = tl.load(entries + 3, ranks < E, other=0).to(tl.float32)
        spare = (later + cost) * TILES_EACH - (largest - cost) * tl.num_programs(0)
        share = tl.minimum(tl.maximum(spare / tl.maximum(cost, 1.0), 0.0), TILES_EACH)
        dealt += tl.where(cost > 0, share.to(tl.int32), 0)
    return tl.sum(dealt) // tl.num_programs(0) * tl.num_programs(0)


@triton.jit
def draw_tile(queue: tl.tensor, dealt: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """The next tile that no CTA has. Call it after each tile not dealt: the last call resets the counter."""
    ticket = dealt + tl.atomic_add(queue, 1, sem="relaxed")
    tl.store(queue, 0, ticket == TILES - 1)
    return ticket + tl.num_programs(0)


@triton.jit(do_not_specialize=["num_rows"])
def schedule_kernel(offsets: tl.tensor, lists: Lists, num_rows: tl.tensor, L: tl.constexpr) -> None:
    """One CTA for each expert."""
    if lists.table is not None:
        _list_row_tiles(offsets, lists, num_rows, L)
    if lists.queue is not None:
        _list_group(offsets, lists.queue, num_rows, L.E, L.BLOCK)
    if lists.tickets is not None:
        for base in range(tl.program_id(0) * L.BLOCK, L.TICKETS, L.E * L.BLOCK):
            places = base + tl.arange(0, L.BLOCK)
            tl.store(lists.tickets + places, 0, places < L.TICKETS)


def _ticket_count(run: Runner) -> int:
    return (1 + run.card.sms // 2) * MAILBOXES.value


def new_tickets(run: Runner) -> Tensor:
    """From which a warp-specialised kernel draws its tiles. Launches in a row may share them."""
    return run.zeros((_ticket_count(run),), torch.int32)


class Groups:
    """The work lists of some groups of rows. Each is made when a product first needs it, and later ones share it."""

    def __init__(
        self, run: Runner, offsets: Tensor, num_rows: int, *, with_queue: bool = False, zero_tail: bool = True
    ) -> None:
        """`with_queue` has the launch that makes the first table make the queue too.

        Without `zero_tail`, products leave the rows past the last group unwritten.
        """
        self.run, self.offsets, self.num_rows = run, run.contiguous(offsets), num_rows
        self.experts = offsets.shape[0]
        self._with_queue, self._zero_tail = with_queue, zero_tail
        self._tables: dict[int, Tensor] = {}
        self._queue: Tensor | None = None
        self._tickets: Tensor | None = None

    def _launch(self, lists: Lists, height: int) -> None:
        card, count = self.run.card, _ticket_count(self.run)
        if self._tickets is None and architecture_of(card).rules is not None and not card.no_gluon:
            self._tickets = self.run.empty((count,), torch.int32)
            lists = lists._replace(tickets=self._tickets)
        listing = Listing(self.experts, height, _BAND, block_for(self.experts, 512, 32), self._zero_tail, count)
        arguments = dict(offsets=self.offsets, lists=lists, num_rows=self.num_rows)
        self.run.launch(schedule_kernel, arguments, [Config(self.experts, dict(L=listing), warps=1)])

    def _new_queue(self) -> Tensor:
        self._queue = self.run.empty((1 + self.experts, 4), torch.int32)
        return self._queue

    def table(self, height: int, tile_ends: Tensor | None = None) -> Tensor:
        """What `locate` reads, for tiles of this height. `tile_ends`, if given, receives each expert's end in it."""
        if height not in self._tables or tile_ends is not None:
            table = self._tables[height] = self.run.empty((1 + self.num_rows // height + self.experts, 4), torch.int32)
            queue = self._new_queue() if self._with_queue and self._queue is None else None
            self._launch(Lists(table, tile_ends, queue), height)
        return self._tables[height]

    def queue(self) -> Tensor:
        """The work list of a weight gradient, whose tiles cost in proportion to their group's rows."""
        if self._queue is None:
            self._launch(Lists(None, None, self._new_queue()), 0)
        return self._queue  # type: ignore[return-value]

    def tickets(self) -> Tensor:
        """As `new_tickets`, cleared by the launch that made the first list."""
        assert self._tickets is not None
        return self._tickets

    def samples(self, height: int = 0) -> dict[str, Callable[[], Tensor]]:
        """For autotuning: the lists of evenly filled groups, and a shuffled row map under each name that one has."""
        device = self.run.device

        def listed(make: Callable[[Groups], Tensor]) -> Tensor:
            rows = self.run.hint(self.num_rows)
            offsets = torch.arange(1, self.experts + 1, device=device) * rows // self.experts
            return Executor(lambda run, given: make(Groups(run, given[0], rows)), {})(device, [offsets])

        def shuffled() -> Tensor:
            return torch.randperm(self.run.hint(self.num_rows), dtype=torch.int32, device=device)

        maps = dict.fromkeys(("x_slot_of_row", "left_slot_of_row", "right_slot_of_row"), shuffled)
        return {
            "table": lambda: listed(lambda groups: groups.table(height)),
            "queue": lambda: listed(Groups.queue),
            **maps,
        }
