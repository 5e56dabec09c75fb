"""CTAs draw their tiles from a counter, so one that starts late, as beside a collective, holds up no other.

No tile's value depends on the CTA that makes it. In a cluster the first CTA draws for both, and leaves the ticket in a
mailbox for the second. Each ticket takes four calls, in the order of this file, and a producer issues some stages
between them, so that it never waits for memory. `count` numbers a CTA's tickets.

`tickets` holds the counter and then the mailboxes. It is zeros before a launch, and again after it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..routing.schedule import MAILBOXES
from . import cluster
from .pipeline import EVERY_THREAD, Pipeline, unpacked

_WARPS = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))


@gluon.jit
def _follows(S: gl.constexpr) -> gl.tensor:
    return cluster.can_share() & (cluster.rank() == 1) if S.CLUSTER else False


@gluon.jit
def _mailbox(tickets: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Every tile has a step, so the stages keep the first CTA fewer tiles ahead than there are mailboxes."""
    return tickets + (1 + gl.program_id(0) // 2) * MAILBOXES + count % MAILBOXES


@gluon.jit
def _atomic(OPERATION: gl.constexpr, pointer: gl.tensor, value: gl.tensor, takes_part: gl.tensor) -> gl.tensor:
    """By the first thread, and 0 in the others. Triton's own would wait for a scalar's result."""
    START: gl.constexpr = "{ .reg .pred p; mov.u32 $0, %laneid; or.b32 $0, $0, $3; setp.eq.u32 p, $0, 0; mov.u32 $0, 0;"
    TEXT: gl.constexpr = START + " @p atom.relaxed.gpu.global." + OPERATION + " $0, [$1], $2; }"
    warps = gl.where(takes_part, gl.arange(0, 4, _WARPS), 1)
    return gl.inline_asm_elementwise(TEXT, "=&r,l,r,r", [pointer, value, warps], gl.int32, False, 1)


@gluon.jit
def _of_first_thread(pipe: Pipeline, values: gl.tensor) -> gl.tensor:
    """Each of Triton's sums across warps would hold a register in every warpgroup but the first, for good."""
    SPREAD: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    pipe.ticket.store(gl.inline_asm_elementwise(SPREAD, "=r,r", [values], gl.int32, False, 1))
    return unpacked(pipe.ticket.load(EVERY_THREAD))[0]


@gluon.jit
def _size(S: gl.constexpr) -> gl.tensor:
    """The tiles for a ticket."""
    return 1 + cluster.can_share().to(gl.int32) if S.CLUSTER else 1


@gluon.jit
def draw(tickets: gl.tensor, tiles: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """`tiles` is their number, which with clusters is even, or `None` in a CTA's first draw.

    Each CTA ends with two tickets past the tiles, and after the last of all those the counter wraps round.
    """
    last = -1 if tiles is None else (tiles + 2 * gl.num_programs(0)) // _size(S) - 1
    return _atomic("inc.u32", tickets, last, ~_follows(S) if S.CLUSTER else True)


@gluon.jit
def pass_on(tickets: gl.tensor, drawn: gl.tensor, count: gl.tensor, S: gl.constexpr) -> None:
    if S.CLUSTER:
        _atomic("exch.b32", _mailbox(tickets, count), drawn + 1, cluster.can_share() & (cluster.rank() == 0))


@gluon.jit
def collect(tickets: gl.tensor, count: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Empties the mailbox, which holds 0 if the ticket has not come."""
    return _atomic("exch.b32", _mailbox(tickets, count), 0, _follows(S)) if S.CLUSTER else count


@gluon.jit
def tile_of(pipe: Pipeline, tickets: gl.tensor, held: gl.tuple, count: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """`held` is what `draw` and `collect` returned."""
    if S.CLUSTER:
        ticket = _of_first_thread(pipe, held[0] + held[1]) - _follows(S).to(gl.int32)
        while ticket < 0:
            ticket = _of_first_thread(pipe, collect(tickets, count, S)) - 1
        return ticket * _size(S) + _follows(S).to(gl.int32)
    else:
        return _of_first_thread(pipe, held[0])


@gluon.jit
def first_tile(pipe: Pipeline, tickets: gl.tensor, drawn: gl.tensor, tiles: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """The tile of a CTA's first draw, and its second ticket."""
    pass_on(tickets, drawn, 0, S)
    tile = tile_of(pipe, tickets, (drawn, collect(tickets, 0, S)), 0, S)
    second = draw(tickets, tiles, S)
    pass_on(tickets, second, 1, S)
    return tile, (second, collect(tickets, 1, S))
