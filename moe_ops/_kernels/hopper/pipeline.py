"""The main loop of the warp-specialised products, in Gluon, Triton's lower-level language. `S` is a `Schedule`.

A CTA has a warpgroup for each role. The producer draws 128 x 256 tiles of a work list, posts each one's `Place`, and
fills a pipeline of stages. Two consumers sum 64 rows each. They either store their sums through TMA, or hand them to an
epilogue warpgroup, which works while they go on to the next tile. For a quantised weight a decoder takes that
warpgroup's registers, and the consumers its work.

A `cursor` counts a role's steps: its stage is `cursor % STAGES`, and its phase `cursor // STAGES % 2`.

Every buffer has two barriers, one for "full" and one for "empty". A new barrier counts as having ended an odd phase, so
the first round's wait for an empty buffer returns at once.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import cluster
from .releases import arrive

# The producer may be so many tiles ahead of the epilogue.
PLACES = gl.constexpr(4)
EVERY_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Schedule(NamedTuple):
    """`[rows, K] @ [E, K, N]` by groups, or if `WGRAD`, the `[E, K, N]` sums of `[rows, K].T @ [rows, N]`."""

    E: int
    K: int
    N: int
    STAGES: int
    # The 16-bit dtype of the stages, and of what an epilogue reads.
    WORD: Any
    WGRAD: bool = False
    # The choices of each token if the left operand is gathered, else 0.
    TOP_K: int = 0
    # Whether the right operand's reduction is its dense dimension.
    K_MAJOR: bool = False
    PAIRED: bool = False
    # Whether there is an epilogue warpgroup.
    EPILOGUE_GROUP: bool = False
    # If not, the consumers store so many columns at a time, transposed if asked.
    PIECE: int = 0
    TRANSPOSED: bool = False
    # An adapter's padded rank. Its product is further steps of the same loop.
    RANK: int = 0
    # Whether the two halves of a paired weight are two tensors.
    SPLIT: bool = False
    CLUSTER: bool = False
    DECODES: bool = False
    # Whether the sums are added to what the result holds.
    ADDS: bool = False
    # If each tile takes only a part of the reduction, the row tiles that the parts have room for.
    PARTIAL: int = 0
    # Whether the operands are fp8. A product's `K` and strides then count pairs of values.
    FP8: bool = False
    # Whether their scales change with every step. If not, they multiply the finished sums.
    BLOCKWISE: bool = False
    # The left scales' for each expert, and the right ones' for each expert, step and column.
    SCALE_STRIDES: tuple[int, ...] = ()
    # `K_MAJOR` of an adapter beside fp8, which need not lie as the weight does.
    FACTOR_K_MAJOR: bool = False


@gluon.constexpr_function
def of_adapter(S: Schedule) -> Schedule:
    """That of an adapter's steps. From Triton 3.8 on, `S` comes as Triton's own tuple, which has no `_replace`."""
    return Schedule(*S)._replace(K_MAJOR=S.FACTOR_K_MAJOR) if S.FP8 else S


@gluon.constexpr_function
def as_loaded(S: Schedule) -> Schedule:
    """The operands of an fp8 weight gradient lie as those of a dense product do: see `quant/by_columns.py`."""
    return Schedule(*S)._replace(WGRAD=False, E=1, K_MAJOR=True) if S.WGRAD and S.FP8 else S


class Place(NamedTuple):
    """A tile. An expert of -1 ends the list."""

    expert: Any  # or with `Schedule.PARTIAL`, the number of steps
    first: Any  # the tile's first row, or for a weight gradient the group's
    end: Any  # of the group
    corner: Any  # the column tile, plus 2**16 times a weight gradient's row tile


class Pipeline(NamedTuple):
    lefts: Any
    rights: Any
    full: Any
    empty: Any
    places: Any
    posted: Any
    taken: Any
    ticket: Any  # where the producer's warps share it


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, (COUNT, 1), mbarrier.MBarrierLayout())
    for each in gl.static_range(COUNT):
        mbarrier.init(made.index(each), count=ARRIVALS)
    return made


@gluon.jit
def open_pipeline(S: gl.constexpr) -> Pipeline:
    RIGHTS: gl.constexpr = 2 if S.DECODES else S.STAGES
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    lefts = gl.allocate_shared_memory(S.WORD, (S.STAGES, 64, 128) if S.WGRAD else (S.STAGES, 128, 64), SWIZZLED)
    rights = gl.allocate_shared_memory(S.WORD, (RIGHTS, 256, 64) if S.K_MAJOR else (RIGHTS, 64, 256), SWIZZLED)
    places = gl.allocate_shared_memory(gl.int32, (PLACES, 4), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ticket = gl.allocate_shared_memory(gl.int32, (4,), places.layout)
    # Each of the producer's threads arrives when its gathered rows and its scales are in.
    full = barriers(S.STAGES, (129 if S.TOP_K or S.BLOCKWISE else 1) + (1 if S.DECODES else 0))
    empty = barriers(S.STAGES, 4 if S.CLUSTER else 2)
    posted, taken = barriers(PLACES, 1), barriers(PLACES, 3 if S.EPILOGUE_GROUP or S.DECODES else 2)
    hopper.fence_async_shared()
    return Pipeline(lefts, rights, full, empty, places, posted, taken, ticket)


@gluon.jit
def post(pipe: Pipeline, count: gl.tensor, place: Place) -> None:
    slot, fields = count % PLACES, gl.arange(0, 4, EVERY_THREAD)
    low, high = gl.where(fields == 0, place.expert, place.first), gl.where(fields == 2, place.end, place.corner)
    mbarrier.wait(pipe.taken.index(slot), (count // PLACES + 1) % 2)
    pipe.places.index(slot).store(gl.where(fields < 2, low, high))
    arrive(pipe.posted.index(slot))


@gluon.jit
def unpacked(values: gl.tensor) -> gl.tuple:
    """Four numbers as scalars."""
    fields = gl.arange(0, 4, values.type.layout)
    return (
        gl.sum(gl.where(fields == 0, values, 0)),
        gl.sum(gl.where(fields == 1, values, 0)),
        gl.sum(gl.where(fields == 2, values, 0)),
        gl.sum(gl.where(fields == 3, values, 0)),
    )


@gluon.jit
def take(pipe: Pipeline, count: gl.tensor) -> Place:
    slot = count % PLACES
    mbarrier.wait(pipe.posted.index(slot), count // PLACES % 2)
    expert, first, end, corner = unpacked(pipe.places.index(slot).load(EVERY_THREAD))
    arrive(pipe.taken.index(slot))
    return Place(expert, first, end, corner)


@gluon.jit
def steps_of(place: Place, S: gl.constexpr) -> gl.tensor:
    if S.WGRAD:
        # An empty group sums zeros where `tickets.py` or `fp8.py` needs a step.
        return gl.maximum((place.end - place.first + 63) // 64, 1 if S.CLUSTER or S.FP8 else 0)
    elif S.PARTIAL:
        return place.expert
    else:
        return (S.K + 63) // 64 + (S.RANK + 63) // 64


@gluon.jit
def weight_columns(place: Place, lanes: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """The weight's columns at some of a tile's 256. A paired tile takes 128 from each half of the weight."""
    col_tile = place.corner & 0xFFFF
    if S.PAIRED:
        return col_tile * 128 + lanes % 128 + lanes // 128 * (S.N // 2)
    else:
        return col_tile * 256 + lanes


@gluon.jit
def first_sums(bias: gl.tensor, place: Place, DTYPE: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Starting from the bias needs no registers beside the sums'."""
    # An instruction 256 wide needs 154 registers in every thread at launch, which allows three warpgroups at most.
    WIDTH: gl.constexpr = 128 if S.EPILOGUE_GROUP or S.DECODES else 256
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    total = gl.zeros((64, 256), gl.float32, SUMS)
    if bias is not None:
        cols = weight_columns(place, gl.arange(0, 256, gl.SliceLayout(0, SUMS)), S)
        values = gl.load(bias + place.expert.to(gl.int64) * S.N + cols, cols < S.N, other=0.0)
        total += values.to(DTYPE).to(gl.float32)[None, :]
    return total


@gluon.jit
def release(empty: gl.shared_memory_descriptor, S: gl.constexpr, exists: gl.tensor = True) -> None:
    """A consumer is done with a stage, if it `exists`."""
    arrive(empty, exists)
    if S.CLUSTER:
        cluster.arrive_at_peer(empty, exists)


@gluon.jit
def sum_steps(pipe: Pipeline, total: gl.tensor, cursors: gl.tuple, ROW: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    pending = hopper.warpgroup_mma_init(total)
    for step in range(cursors[0], cursors[1]):
        gl.assume(step >= 0)
        stage = step % S.STAGES
        mbarrier.wait(pipe.full.index(stage), step // S.STAGES % 2)
        if S.WGRAD:
            left = pipe.lefts.index(stage).slice(ROW, 64, dim=1).permute((1, 0))
        else:
            left = pipe.lefts.index(stage).slice(ROW, 64)
        stored = pipe.rights.index(step % pipe.rights.shape[0])
        right = stored.permute((1, 0)) if S.K_MAJOR else stored
        if S.TOP_K or S.DECODES:  # the tensor cores do not see ordinary copies and stores by themselves
            hopper.fence_async_shared()
        pending = hopper.warpgroup_mma(left, right, pending, is_async=True)
        # Waiting at once releases the stage a step sooner, and the other consumer keeps the tensor cores busy.
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(0, (pending,)))
        release(pipe.empty.index(stage), S)
    return hopper.warpgroup_mma_wait(0, (pending,))


@gluon.jit
def consume(
    pipe: Pipeline, bias: gl.tensor, sink: gl.tuple, SINK: gl.constexpr, ROW: gl.constexpr, S: gl.constexpr
) -> None:
    """The consumer of each tile's 64 rows from `ROW` on. `SINK` takes its sums.

    Where a group has no such rows, it rests only beside a decoder. Elsewhere the CTAs would drift apart, and no
    longer find each other's tiles in L2.
    """
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    place = take(pipe, count)
    while place.expert >= 0:
        steps = steps_of(place, S)
        busy = gl.where(place.first + ROW < place.end, steps, 0) if S.DECODES and ROW else steps
        total = sum_steps(pipe, first_sums(bias, place, pipe.lefts.dtype, S), (cursor, cursor + busy), ROW, S)
        if S.DECODES and ROW:
            for step in range(cursor + busy, cursor + steps):
                mbarrier.wait(pipe.full.index(step % S.STAGES), step // S.STAGES % 2)
                release(pipe.empty.index(step % S.STAGES), S)
        SINK(sink, total, place, count, ROW, S)
        cursor = (cursor + steps) % (2 * S.STAGES)
        count += 1
        place = take(pipe, count)
    if S.PIECE:  # shared memory must outlive the stores that read it
        hopper.tma.store_wait(0)
