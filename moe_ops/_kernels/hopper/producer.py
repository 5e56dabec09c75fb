"""What the producer does for one stage: TMA for weights and for rows in order, and copies for gathered tokens."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ..common.tiles import group_corner
from . import cluster
from .pipeline import ONE_EACH, Pipeline, Place, as_loaded, of_adapter, weight_columns
from .releases import async_load, reinterpret, tma_load


class Sources(NamedTuple):
    left: Any
    left_stride: Any
    slot_of_row: Any
    right: Any
    # From one expert to the next, and along the dimension that is not the dense one.
    expert_stride: Any
    right_stride: Any
    work: Any  # the tile table, a weight gradient's queue, or a dense product's count of rows
    tickets: Any
    # An adapter's operands: `[rows, RANK]` in expert order, and a dense stack in the order of `right`.
    projected: Any = None
    factor: Any = None
    # The first half of a split weight, with the strides of `right`, which is the second.
    gate: Any = None
    # A quantised weight's scales, of its blocks and of its rows.
    scales: Any = None
    row_scales: Any = None
    zero_points: Any = None
    # Those of fp8 rows, with their strides along the rows and along the steps. `scales` are then the right operand's.
    left_scales: Any = None
    left_scale_stride: Any = None
    left_scale_step: Any = None


class Opened(NamedTuple):
    """An operand's descriptor, and its stages as the blocks that it delivers."""

    source: Any
    blocks: Any


class Job(NamedTuple):
    place: Any
    # Whether the peer's tile has the same right operand.
    shares: Any


# A thread copies 16 bytes, and eight neighbours a line of the cache.
_LANES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def open_groups(
    matrix: gl.tensor, stride: gl.tensor, WIDTH: gl.constexpr, BLOCK: gl.constexpr
) -> tma.tensor_descriptor:
    """As `common.tiles.open_groups`, for 64 rows."""
    step = gl.cast(stride, gl.int64)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, matrix.dtype.element_ty.primitive_bitwidth, 4)
    shape = [2**30 + 1, 2**30 + 1, 2**30, WIDTH]
    return tma.make_tensor_descriptor(matrix, shape, [2**34 - step, step, step, 1], [1, 1, 64, BLOCK], LAYOUT)


@gluon.jit
def _words(pointer: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return pointer.to(gl.pointer_type(S.WORD)) if S.FP8 else pointer


@gluon.jit
def _open_rows(matrix: gl.tensor, rows: gl.tensor, stride: gl.tensor, K: gl.tensor) -> tma.tensor_descriptor:
    return tma.make_tensor_descriptor(matrix, [rows, K], [stride, 1], [128, 64], gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def open_stack(stack: gl.tensor, strides: gl.tuple, K: gl.tensor, S: gl.constexpr) -> tma.tensor_descriptor:
    return tma.make_tensor_descriptor(
        stack,
        [S.E, S.N // 2 if S.SPLIT else S.N, K] if S.K_MAJOR else [S.E, K, S.N],
        [strides[0], strides[1], 1],
        [1, 128, 64] if S.K_MAJOR else [1, 64, 128],
        gl.NVMMASharedLayout(128, 16, 3),
    )


@gluon.jit
def _open_left(sources: Sources, left_rows: gl.tensor, S: gl.constexpr) -> tma.tensor_descriptor:
    if S.WGRAD and S.FP8:
        return _open_rows(_words(sources.left, S), S.K, sources.left_stride, left_rows)
    elif S.WGRAD:
        return open_groups(sources.left, sources.left_stride, S.K, 128)
    else:
        return _open_rows(_words(sources.left, S), left_rows, sources.left_stride, S.K)


@gluon.jit
def _open_right(sources: Sources, left_rows: gl.tensor, S: gl.constexpr) -> tma.tensor_descriptor:
    """For half a tile's columns at a time."""
    if S.WGRAD and S.FP8:
        return open_stack(_words(sources.right, S), (8, sources.right_stride), left_rows, as_loaded(S))
    elif S.WGRAD:
        return open_groups(sources.right, sources.right_stride, S.N, 128)
    else:
        return open_stack(_words(sources.right, S), (sources.expert_stride, sources.right_stride), S.K, S)


@gluon.jit
def _opened(source: tma.tensor_descriptor, stages: gl.shared_memory_descriptor) -> Opened:
    COUNT: gl.constexpr = stages.shape[0] * stages.shape[1] * stages.shape[2] // (128 * 64)
    return Opened(source, reinterpret(stages, stages.dtype, [COUNT] + source.block_type.shape, source.layout))  # noqa: RUF005


@gluon.jit
def open_operands(pipe: Pipeline, sources: Sources, left_rows: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """The left operand, or if it is gathered the number of its slots, and the right operand."""
    left = left_rows * S.TOP_K if S.TOP_K else _opened(_open_left(sources, left_rows, S), pipe.lefts)
    if S.DECODES:
        return (left,)
    else:
        return left, _opened(_open_right(sources, left_rows, S), pipe.rights)


@gluon.jit
def open_factor(pipe: Pipeline, sources: Sources, S: gl.constexpr) -> Opened:
    strides = S.RANK * S.N, S.RANK if S.K_MAJOR else S.N
    return _opened(open_stack(sources.factor, strides, S.RANK, S), pipe.rights)


@gluon.jit
def open_adapter(pipe: Pipeline, sources: Sources, S: gl.constexpr) -> gl.tuple:
    used_rows = gl.maximum(gl.load(sources.work + 1), 1)
    left = _opened(_open_rows(sources.projected, used_rows, S.RANK, S.RANK), pipe.lefts)
    if S.DECODES:
        return (left,)
    else:
        return left, open_factor(pipe, sources, of_adapter(S))


@gluon.jit
def load_slots(sources: Sources, first: gl.tensor, end: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Those of one stage's rows in a weight gradient."""
    rows = gl.arange(0, 64, gl.SliceLayout(1, _LANES))
    return gl.load(sources.slot_of_row + first + rows, rows < end - first, other=-1) if S.TOP_K else rows


@gluon.jit
def own_slots(sources: Sources, place: Place, S: gl.constexpr) -> gl.tensor:
    """One of a tile's rows for each thread: its slot if the rows are gathered, or else itself. -1 if there is none."""
    rows = place.first + gl.arange(0, 128, ONE_EACH)
    return (
        gl.load(sources.slot_of_row + rows, rows < place.end, other=-1)
        if S.TOP_K
        else gl.where(rows < place.end, rows, -1)
    )


@gluon.jit
def spread_slots(own: gl.tensor) -> gl.tensor:
    """As the threads copy the rows. Each call makes them anew, so that they take no registers in between."""
    fresh = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [own], gl.int32, False, 1)
    return gl.convert_layout(fresh, gl.SliceLayout(1, _LANES))


@gluon.jit
def _copy_scales(
    sources: Sources, scaling: gl.tuple, place: Place, stage: gl.tensor, step: gl.tensor, S: gl.constexpr
) -> None:
    stages, rows, limit = scaling
    owners = (rows.to(gl.uint32) // max(S.TOP_K, 1)).to(gl.int64)
    of_rows = sources.left_scales + step.to(gl.int64) * sources.left_scale_step + owners * sources.left_scale_stride
    async_load(stages[0].index(stage), of_rows, rows.to(gl.uint32) < limit.to(gl.uint32))
    of_step = sources.scales + place.expert.to(gl.int64) * S.SCALE_STRIDES[1] + step * S.SCALE_STRIDES[2]
    for half in gl.static_range(2):
        block = gl.minimum(weight_columns(place, half * 128, S) // 128, (S.N - 1) // 128)
        async_load(stages[1].index(2 * stage + half), of_step + block * S.SCALE_STRIDES[3] + gl.arange(0, 1, ONE_EACH))


@gluon.jit
def load_right(
    opened: gl.tuple, job: Job, k: gl.tensor, stage: gl.tensor, full: gl.shared_memory_descriptor, S: gl.constexpr
) -> None:
    """`opened` holds the operand, and then the descriptor of its first half if that is a tensor of its own."""
    place = job.place
    for half in gl.static_range(2):
        col = weight_columns(place, 0 if S.SPLIT else half * 128, S)
        if S.WGRAD:
            corner = group_corner(place.first + k, place.end, col)
        else:
            corner = (place.expert, col, k) if S.K_MAJOR else (place.expert, k, col)
        source = opened[1] if S.SPLIT and half == 0 else opened[0].source
        cluster.load_half(source, corner, full, opened[0].blocks.index(2 * stage + half), job.shares, half, S)


@gluon.jit
def fill(
    pipe: Pipeline,
    sources: Sources,
    opened: gl.tuple,
    job: Job,
    slots: gl.tensor,
    clock: gl.tuple,
    S: gl.constexpr,
    scaling: gl.tuple = None,
) -> None:
    """One stage. `clock` holds the cursor at which these operands began, and the step within them.

    `scaling` holds the stages of block scales, and the tile's `own_slots`.
    """
    left, place = opened[0], job.place
    GATHERS: gl.constexpr = S.TOP_K and slots is not None
    cursor, k = clock[0] + clock[1], clock[1] * 64
    gl.assume(cursor >= 0)
    stage = cursor % S.STAGES
    full = pipe.full.index(stage)
    mbarrier.wait(pipe.empty.index(stage), (cursor // S.STAGES + 1) % 2)
    mbarrier.expect(full, ((0 if GATHERS else 128) + (0 if S.DECODES else 256)) * 128)
    if not S.DECODES:
        load_right(opened[1:], job, k, stage, full, S)

    left_col = (place.corner >> 16) * 128 if S.WGRAD else k
    if GATHERS:
        WIDTH: gl.constexpr = pipe.lefts.shape[2]
        lanes = gl.arange(0, WIDTH, gl.SliceLayout(0, _LANES))[None, :]
        # Rows without a slot, and columns past the last, become zeros.
        present = (slots.to(gl.uint32) < left.to(gl.uint32))[:, None]
        # The compiler must see that the stride is a multiple of 8. Two unsigned factors take one instruction.
        tokens, stride = slots.to(gl.uint32) // S.TOP_K, (sources.left_stride // 8).to(gl.uint32)
        pointers = _words(sources.left, S) + left_col + (tokens.to(gl.int64) * stride.to(gl.int64) * 8)[:, None] + lanes
        mask = present if S.K % WIDTH == 0 else present & (left_col + lanes < S.K)
        async_load(pipe.lefts.index(stage), pointers, mask, ".cg")
    else:
        start = group_corner(place.first + k, place.end, left_col) if S.WGRAD else (place.first, left_col)
        tma_load(left.source, start, full, left.blocks.index(stage))
    if scaling is not None:
        _copy_scales(sources, scaling, place, stage, clock[1], S)
    if S.TOP_K or S.BLOCKWISE:
        async_copy.mbarrier_arrive(full, increment_count=False)
