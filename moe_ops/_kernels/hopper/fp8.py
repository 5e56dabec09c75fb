"""The consumers of fp8 products, which add their sums in fp32 after every 128 terms. `S` is a `Schedule`.

Each step's product must finish before it is added. In Triton all warps take those steps together, so the tensor cores
stand idle half of the time. Here two consumers that never wait for each other take half of a tile each, so that one
multiplies while the other adds. DeepGEMM divides the work in the same way. That leaves no registers for an epilogue
warpgroup, so the consumers do its work.

The producer is that of the 16-bit products: to it, two neighbouring fp8 values are one 16-bit word.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import cluster
from .pipeline import Pipeline, Place, release, steps_of, take, weight_columns
from .producer import Sources
from .releases import reinterpret
from .schedulers import load_ranges, load_rows

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_ROWS = gl.constexpr(gl.SliceLayout(1, _SUMS.value))
_WIDE_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WHOLE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))


@gluon.jit
def _never() -> gl.tensor:
    """A product that seems to add to the last one takes its registers. Otherwise ptxas starts it early, and spills."""
    return gl.inline_asm_elementwise("mov.u32 $0, %nctaid.y;", "=r", [], gl.int32, True, 1) == 0


@gluon.jit
def _added_now(sums: gl.tensor) -> gl.tensor:
    """Keeps LLVM from leaving the additions until after the next product has started."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], gl.float32, False, 1)


@gluon.jit
def _product(
    left: gl.shared_memory_descriptor,
    rights: gl.shared_memory_descriptor,
    scales: gl.tuple,
    stage: gl.tensor,
    last: gl.tensor,
    HALF: gl.constexpr,
    ROW: gl.constexpr,
) -> gl.tuple:
    """One step of half a tile, and its scales, which are read while it runs."""
    right = rights.index(2 * stage + HALF).permute((1, 0))
    pending, factor = hopper.warpgroup_mma(left, right, last, use_acc=_never(), is_async=True), 1.0
    if scales is not None:
        of_rows, of_weight = scales[0].index(stage).slice(ROW, 64), scales[1].index(2 * stage + HALF)
        factor = (of_rows.load(_ROWS) * of_weight.load(_ROWS))[:, None]
    return hopper.warpgroup_mma_wait(0, (pending,)), factor


@gluon.jit
def _sum_halves(
    pipe: Pipeline, sources: Sources, scales: gl.tuple, cursors: gl.tuple, ROW: gl.constexpr, S: gl.constexpr
) -> gl.tuple:
    BYTES: gl.constexpr = gl.NVMMASharedLayout(128, 8, 2)
    lefts = reinterpret(pipe.lefts, sources.left.dtype.element_ty, (S.STAGES, 128, 128), BYTES)
    rights = reinterpret(pipe.rights, sources.right.dtype.element_ty, (2 * S.STAGES, 128, 128), BYTES)
    low = gl.zeros((64, 128), gl.float32, _SUMS)
    high = gl.zeros((64, 128), gl.float32, _SUMS)
    product = gl.zeros((64, 128), gl.float32, _SUMS)
    # Given a counter to divide, LLVM would carry every address through the loop, for which there are no registers.
    stage, phase = cursors[0] % S.STAGES, cursors[0] // S.STAGES
    for _ in range(cursors[0], cursors[1]):
        mbarrier.wait(pipe.full.index(stage), phase)
        if S.TOP_K:  # the tensor cores do not see ordinary copies by themselves
            hopper.fence_async_shared()
        left = lefts.index(stage).slice(ROW, 64)
        product, factor = _product(left, rights, scales, stage, product, 0, ROW)
        low = _added_now(low + product * factor)
        product, factor = _product(left, rights, scales, stage, product, 1, ROW)
        release(pipe.empty.index(stage), S)
        high += product * factor
        wraps = stage == S.STAGES - 1
        stage, phase = gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
    return low, high


@gluon.jit
def _row_scales(sources: Sources, place: Place, left_rows: gl.tensor, ROW: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """Those that wait for the sums."""
    first, end = ((place.corner >> 16) * 128, S.K) if S.WGRAD else (place.first, place.end)
    rows = first + ROW + gl.arange(0, 64, _ROWS)
    live = rows < end
    if S.TOP_K:
        slots = gl.load(sources.slot_of_row + rows, live, other=-1)
        rows, live = slots // S.TOP_K, (slots >= 0) & (slots < left_rows * S.TOP_K)
    scales = sources.left_scales + place.expert.to(gl.int64) * S.SCALE_STRIDES[0]
    return gl.load(scales + rows.to(gl.int64) * sources.left_scale_stride, live, other=0.0)


@gluon.jit
def _of_columns(
    vector: gl.tensor, STRIDE: gl.constexpr, place: Place, HALF: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    cols = weight_columns(place, HALF * 128 + gl.arange(0, 128, gl.SliceLayout(0, _SUMS)), S)
    inside = (cols < S.N) | (S.N % 256 == 0 and not (S.WGRAD or S.CLUSTER))
    return gl.load(vector + cols * STRIDE, inside, other=0.0).to(gl.float32)[None, :]


@gluon.jit
def _scaled(
    total: gl.tensor, sources: Sources, place: Place, of_rows: gl.tensor, HALF: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    scales = sources.scales + place.expert.to(gl.int64) * S.SCALE_STRIDES[1]
    of_weight = _of_columns(scales, S.SCALE_STRIDES[3], place, HALF, S) if S.SCALE_STRIDES[3] else gl.load(scales)
    return total * of_rows[:, None] * of_weight


@gluon.jit
def _add_adapter(pipe: Pipeline, sums: gl.tuple, cursor: gl.tensor, ROW: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """Its steps are in 16 bits. Were the sums their accumulators, the main loop could not use the lowest registers."""
    SHAPE: gl.constexpr = (2 * S.STAGES, 128, 64) if S.FACTOR_K_MAJOR else (2 * S.STAGES, 64, 128)
    rights = reinterpret(pipe.rights, S.WORD, SHAPE, pipe.rights.layout)
    DEPTH: gl.constexpr = S.RANK if S.RANK <= 32 else 64
    low, high = sums
    for step in gl.static_range((S.RANK + 63) // 64):
        stage = (cursor + step) % S.STAGES
        mbarrier.wait(pipe.full.index(stage), (cursor + step) // S.STAGES % 2)
        product = gl.zeros((64, 128), gl.float32, _WIDE_SUMS)
        for half in gl.static_range(2):
            right = rights.index(2 * stage + half)
            right = right.slice(0, DEPTH, dim=1).permute((1, 0)) if S.FACTOR_K_MAJOR else right.slice(0, DEPTH)
            product = hopper.warpgroup_mma(
                pipe.lefts.index(stage).slice(ROW, 64).slice(0, DEPTH, dim=1), right, product, use_acc=_never()
            )
            if half:
                high += gl.convert_layout(product, _SUMS, assert_trivial=True)
            else:
                low = _added_now(low + gl.convert_layout(product, _SUMS, assert_trivial=True))
        release(pipe.empty.index(stage), S)
    return low, high


@gluon.jit
def _consume(
    pipe: Pipeline,
    sources: Sources,
    left_rows: gl.tensor,
    scales: gl.tuple,
    bias: gl.tensor,
    sink: gl.tuple,
    SINK: gl.constexpr,
    ROW: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """As `pipeline.consume`. An adapter's steps follow in 16 bits, once the sums have their scales."""
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    place = take(pipe, count)
    while place.expert >= 0:
        end = cursor + steps_of(place, S)
        middle = end - (S.RANK + 63) // 64
        if scales is None:
            of_rows = _row_scales(sources, place, left_rows, ROW, S)
        low, high = _sum_halves(pipe, sources, scales, (cursor, middle), ROW, S)
        if scales is None:
            low, high = _scaled(low, sources, place, of_rows, 0, S), _scaled(high, sources, place, of_rows, 1, S)
        if S.RANK:
            low, high = _add_adapter(pipe, (low, high), middle, ROW, S)
        if bias is not None:
            own = bias + place.expert.to(gl.int64) * S.N
            low, high = low + _of_columns(own, 1, place, 0, S), high + _of_columns(own, 1, place, 1, S)
        total = gl.reshape(gl.permute(gl.join(low, high), (0, 2, 1)), (64, 256))
        total = gl.convert_layout(total, _WHOLE, assert_trivial=True)
        SINK(sink, total, place, count, ROW, S)
        cursor, count = end % (2 * S.STAGES), count + 1
        place = take(pipe, count)
    if S.PIECE:  # shared memory must outlive the stores that read it
        hopper.tma.store_wait(0)


@gluon.jit
def run_fp8(
    pipe: Pipeline,
    sources: Sources,
    left_rows: gl.tensor,
    bias: gl.tensor,
    sink: gl.tuple,
    SINK: gl.constexpr,
    S: gl.constexpr,
) -> None:
    if S.BLOCKWISE:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scales = (
            gl.allocate_shared_memory(gl.float32, (S.STAGES, 128), PLAIN),
            gl.allocate_shared_memory(gl.float32, (2 * S.STAGES, 1), PLAIN),
        )
    else:
        scales: gl.constexpr = None  # type: ignore[no-redef]
    gl.warp_specialize(
        [
            (_consume, (pipe, sources, left_rows, scales, bias, sink, SINK, gl.constexpr(0), S)),
            (_consume, (pipe, sources, left_rows, scales, bias, sink, SINK, gl.constexpr(64), S)),
            (load_ranges if S.WGRAD else load_rows, (pipe, sources, left_rows, S, scales)),
        ],
        [4, 4],  # warps, and then registers per thread, of all but the first
        [216, 72] if S.TOP_K else [232, 40],
    )
