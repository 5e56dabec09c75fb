"""fp8 products and weight gradients whose sums are added in fp32 after every 128 terms. `S` is a `Schedule`.

Each step's product must finish before it is added. In Triton all warps take those steps together, so the tensor cores
stand idle half of the time. Here a producer warpgroup loads, and two consumers that never wait for each other take half
of a tile each, so that one multiplies while the other adds. DeepGEMM divides the work in the same way.

A weight gradient's operands lie as `quant/by_columns.py` leaves them, so its groups are ranges of steps.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..gemm.loading import Left, Right
from ..routing.schedule import place_in_band, table_entry
from . import cluster
from .pieces import open_gradient, open_sink, store_piece
from .pipeline import Place, barriers, release
from .producer import Job, open_groups
from .releases import tma_load
from .rows import store_block, zero_rows
from .schedulers import gradient_tile, tiles_each

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


class Scales(NamedTuple):
    """The strides of the scales that no row count changes. As constants they cost the consumers no registers."""

    # Whether they change with every step. If not, they multiply the finished sums.
    BLOCKWISE: bool
    X_EXPERT: int
    W_EXPERT: int
    W_STEP: int
    W_COL: int


@gluon.jit
def _tile_count(work: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """If a table's is odd, the last CTA of the last cluster takes a tile without rows."""
    if S.WGRAD:
        return S.E * tiles_each(S.K, S.N, S.CLUSTER)
    else:
        tiles = gl.load(work) * ((S.N + 255) // 256)
        return (tiles + 1) & ~1 if S.CLUSTER else tiles


@gluon.jit
def _locate(work: gl.tensor, tile: gl.tensor, S: gl.constexpr) -> Job:
    if S.WGRAD:
        return gradient_tile(table_entry(work, tile // tiles_each(S.K, S.N, S.CLUSTER)), tile, True, S)
    else:
        COL_TILES: gl.constexpr = (S.N + 255) // 256
        exists = tile < gl.load(work) * COL_TILES
        listed = gl.where(exists, tile, 0)
        entry = table_entry(work, listed // COL_TILES)
        expert, first, end, col_tile = place_in_band(entry, listed, COL_TILES, 128)
        shares = exists & cluster.share_a_band(entry, first) if S.CLUSTER else False
        return Job(Place(expert, gl.where(exists, first, end), end, col_tile), shares)


@gluon.jit
def _produce(x: Left, w: Right, work: gl.tensor, x_rows: gl.tensor, pipe: gl.tuple, S: gl.constexpr) -> None:
    lefts, rights, full, empty = pipe
    of_x, of_w = [S.K, x_rows] if S.WGRAD else [x_rows, S.K], [1, S.N, x_rows] if S.WGRAD else [S.E, S.N, S.K]
    left = tma.make_tensor_descriptor(x.data, of_x, [x.strides[0], 1], [128, 128], lefts.layout)
    right = tma.make_tensor_descriptor(w.data, of_w, [w.strides[0], w.strides[2], 1], [1, 128, 128], rights.layout)
    if S.CLUSTER:
        cluster.sync()
    cursor = 0
    for tile in range(gl.program_id(0), _tile_count(work, S), gl.num_programs(0)):
        place, shares = _locate(work, tile, S)
        row, col = (place.corner >> 16) * 128 if S.WGRAD else place.first, (place.corner & 0xFFFF) * 256
        for step in range(place.first if S.WGRAD else 0, place.end if S.WGRAD else (S.K + 127) // 128):
            gl.assume(cursor >= 0)
            stage = cursor % S.STAGES
            mbarrier.wait(empty.index(stage), (cursor // S.STAGES + 1) % 2)
            mbarrier.expect(full.index(stage), (128 + 256) * 128)
            tma_load(left, [row, step * 128], full.index(stage), lefts.index(stage))
            for half in gl.static_range(2):
                corner = 0 if S.WGRAD else place.expert, col + half * 128, step * 128
                cluster.load_half(right, corner, full.index(stage), rights.index(2 * stage + half), shares, half, S)
            cursor += 1
    if S.CLUSTER:
        cluster.drain(empty, cursor)


@gluon.jit
def _start(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, like: gl.tensor) -> Any:
    transposed = right.reshape((128, 128)).permute((1, 0))
    return hopper.warpgroup_mma(left, transposed, gl.zeros_like(like), use_acc=False, is_async=True)


@gluon.jit
def _finished(
    total: gl.tensor, w: Right, place: Place, of_rows: gl.tensor, HALF: gl.constexpr, F: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """Half a tile with the scales that wait for the sums, and with the bias."""
    cols = (place.corner & 0xFFFF) * 256 + HALF * 128 + gl.arange(0, 128, gl.SliceLayout(0, _SUMS))
    expert, inside = place.expert.to(gl.int64), (cols < S.N) | (S.N % 256 == 0)
    if not F.BLOCKWISE:
        total *= of_rows[:, None]
        if F.W_COL:
            total *= gl.load(w.scales + expert * F.W_EXPERT + cols * F.W_COL, inside, other=0.0)[None, :]
        else:
            total *= gl.load(w.scales + expert * F.W_EXPERT)
    if w.bias is not None:
        total += gl.load(w.bias + expert * S.N + cols, inside, other=0.0).to(gl.float32)[None, :]
    return total


@gluon.jit
def _consume(
    x: Left,
    w: Right,
    work: gl.tensor,
    sink: gl.tuple,
    pipe: gl.tuple,
    ROW: gl.constexpr,
    F: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Makes 64 rows of each tile, from `ROW` on, as two halves of 128 columns.

    Whatever is not adding happens while a product runs: releasing the last stage, and awaiting the next and its scales.
    """
    lefts, rights, full, empty = pipe
    if S.CLUSTER:
        cluster.sync()
    cursor = 0
    for tile in range(gl.program_id(0), _tile_count(work, S), gl.num_programs(0)):
        place = _locate(work, tile, S).place
        steps = place.end - place.first if S.WGRAD else (S.K + 127) // 128
        first, end = ((place.corner >> 16) * 128, S.K) if S.WGRAD else (place.first, place.end)
        # Masked, a thread's two rows share one address. Clamped, they would need two, and the loop would spill.
        rows = first + ROW + gl.arange(0, 64, gl.SliceLayout(1, _SUMS))
        x_scales = x.scales + place.expert.to(gl.int64) * F.X_EXPERT + rows.to(gl.int64) * x.scale_strides[0]
        of_rows = gl.load(x_scales, rows < end)
        if F.BLOCKWISE:
            w_scales = w.scales + place.expert.to(gl.int64) * F.W_EXPERT + 2 * place.corner * F.W_COL
            beside = F.W_COL if S.N % 256 == 0 else gl.where(place.corner * 256 + 128 < S.N, F.W_COL, 0)
            low_factor, high_factor = of_rows * gl.load(w_scales), of_rows * gl.load(w_scales + beside)
        low = gl.zeros((64, 128), gl.float32, _SUMS)
        high = gl.zeros((64, 128), gl.float32, _SUMS)
        mbarrier.wait(full.index(cursor % S.STAGES), cursor // S.STAGES % 2, steps > 0)
        for step in range(steps):
            gl.assume(cursor >= 0)
            stage, goes_on = cursor % S.STAGES, step + 1 < steps
            left = lefts.index(stage).slice(ROW, 64)
            pending = _start(left, rights.index(2 * stage), low)
            if S.WGRAD or S.K > 128:  # Triton would drop an arrival that never happens, and leave its mark for `ptx.py`
                release(empty.index((cursor + (S.STAGES - 1)) % S.STAGES), S, exists=step > 0)
            if F.BLOCKWISE:
                x_scales, w_scales = x_scales + x.scale_strides[1], w_scales + F.W_STEP
                x_next = gl.load(x_scales, goes_on & (rows < end))
                low_next, high_next = gl.load(w_scales, goes_on), gl.load(w_scales + beside, goes_on)
            product = hopper.warpgroup_mma_wait(0, (pending,))
            low += product * low_factor[:, None] if F.BLOCKWISE else product
            # Starting the second product before those additions would spill registers. The first of these two lines
            # keeps LLVM from it, and the second, which returns at once, ptxas.
            low = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [low], gl.float32, False, 1)
            mbarrier.wait(full.index(stage), cursor // S.STAGES % 2)
            pending = _start(left, rights.index(2 * stage + 1), high)
            cursor += 1
            mbarrier.wait(full.index(cursor % S.STAGES), cursor // S.STAGES % 2, goes_on)
            product = hopper.warpgroup_mma_wait(0, (pending,))
            high += product * high_factor[:, None] if F.BLOCKWISE else product
            if F.BLOCKWISE:
                low_factor, high_factor = x_next * low_next, x_next * high_next
        release(empty.index((cursor + (S.STAGES - 1)) % S.STAGES), S, exists=steps > 0)
        for half in gl.static_range(2):
            total = _finished(high if half else low, w, place, of_rows, half, F, S)
            if isinstance(sink, gl.tensor):
                out = sink + place.expert.to(gl.int64) * (S.K * S.N) if S.WGRAD else sink
                store_block(out, total, first + ROW, end, (place.corner & 0xFFFF) * 256 + half * 128, S.N)
            else:
                store_piece(sink, total.to(sink[0].dtype), place, half, ROW, S)
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def _run(
    x: Left, w: Right, work: gl.tensor, out: gl.tensor, x_rows: gl.tensor, F: gl.constexpr, S: gl.constexpr
) -> None:
    lefts = gl.allocate_shared_memory(x.data.dtype.element_ty, (S.STAGES, 128, 128), gl.NVMMASharedLayout(128, 8, 2))
    rights = gl.allocate_shared_memory(
        w.data.dtype.element_ty, (2 * S.STAGES, 1, 128, 128), gl.NVMMASharedLayout(128, 8, 3)
    )
    pipe = lefts, rights, barriers(S.STAGES, 1), barriers(S.STAGES, 4 if S.CLUSTER else 2)
    hopper.fence_async_shared()
    # The addresses of narrower pieces would spill registers.
    if S.PIECE == 128 and S.N % 8 == 0:
        sink = open_sink(open_gradient(out, S) if S.WGRAD else open_groups(out, S.N, S.N, 128), S)
    else:
        sink = out
    # Triton 3.6 loses a constant in a nested tuple on the way to a partition. Assigning makes it a value.
    left, right = x, w
    gl.warp_specialize(
        [
            (_consume, (left, right, work, sink, pipe, gl.constexpr(0), F, S)),
            (_consume, (left, right, work, sink, pipe, gl.constexpr(64), F, S)),
            (_produce, (left, right, work, x_rows, pipe, S)),
        ],
        [4, 4],  # warps, and then registers per thread, of all but the first
        [232, 40],
    )


@gluon.jit(do_not_specialize=["x_rows", "num_rows"])
def hopper_fp8_product_kernel(
    x: Left,
    w: Right,
    table: gl.tensor,
    out: gl.tensor,
    x_rows: gl.tensor,
    num_rows: gl.tensor,
    F: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """It takes the arguments of `grouped_mm_kernel`, and gives the same bits."""
    zero_rows(out, gl.load(table + 1), num_rows, S.N)
    _run(x, w, table, out, x_rows, F, S)


@gluon.jit(do_not_specialize=["length"])
def hopper_fp8_wgrad_kernel(
    x: Left, w: Right, queue: gl.tensor, out: gl.tensor, length: gl.tensor, F: gl.constexpr, S: gl.constexpr
) -> None:
    """Tiles are dealt out in turn, from the largest group down."""
    _run(x, w, queue, out, length, F, S)
