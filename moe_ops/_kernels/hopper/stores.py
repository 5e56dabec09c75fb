"""The products whose consumers store their own sums: the grouped GEMM and the weight gradient."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from . import cluster
from .decoder import run_decoding
from .fp8 import run_fp8
from .pieces import open_gradient, open_sink, pieces_of, store_piece
from .pipeline import Pipeline, Place, as_loaded, first_sums, open_pipeline, steps_of, sum_steps, take
from .producer import Sources, open_groups
from .rows import zero_rows
from .schedulers import load_groups, load_ranges, load_rows


@gluon.jit
def _store(
    sink: gl.tuple, total: gl.tensor, place: Place, count: gl.tensor, ROW: gl.constexpr, S: gl.constexpr
) -> None:
    pieces = pieces_of(total, sink[0].dtype, S)
    for piece in gl.static_range(256 // S.PIECE):
        store_piece(sink, pieces[piece], place, piece, ROW, S)


@gluon.jit
def _consume_and_store(
    pipe: Pipeline,
    bias: gl.tensor,
    sink: gl.tuple,
    extra: gl.tuple,
    PREPARE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    ROW: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """As `consume`. A tile's last piece stays in registers until the middle of the next, when the buffer is free.

    `EPILOGUE` changes the sums, given `extra` and what `PREPARE` has loaded half a tile earlier.
    """
    LAST: gl.constexpr = 256 // S.PIECE - 1
    if S.CLUSTER:
        cluster.sync()
    cursor, count = 0, 0
    place = take(pipe, count)
    # Triton would not carry `before` through the loop if it began as `place`.
    before = Place(0, 0, 0, 0)
    held = pieces_of(first_sums(None, place, pipe.lefts.dtype, S), sink[0].dtype, S)[LAST]
    while place.expert >= 0:
        steps = steps_of(place, S)
        middle = cursor + steps // 2
        total = sum_steps(pipe, first_sums(bias, place, pipe.lefts.dtype, S), (cursor, middle), ROW, S)
        if count > 0:
            store_piece(sink, held, before, LAST, ROW, S)
        if EPILOGUE is not None:
            loaded = PREPARE(extra, total, place, ROW)
        total = sum_steps(pipe, total, (middle, cursor + steps), ROW, S)
        if EPILOGUE is not None:
            total = EPILOGUE(extra, loaded, total, place, ROW, S)
        pieces = pieces_of(total, sink[0].dtype, S)
        for piece in gl.static_range(LAST):
            store_piece(sink, pieces[piece], place, piece, ROW, S)
        before, held = place, pieces[LAST]
        cursor, count = (cursor + steps) % (2 * S.STAGES), count + 1
        place = take(pipe, count)
    if count > 0:
        store_piece(sink, held, before, LAST, ROW, S)
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def run_storing(
    sources: Sources,
    left_rows: gl.tensor,
    bias: gl.tensor,
    target: tma.tensor_descriptor,
    S: gl.constexpr,
    Q: gl.constexpr = None,
    extra: gl.tuple = None,
    PREPARE: gl.constexpr = None,
    EPILOGUE: gl.constexpr = None,
) -> None:
    sink = open_sink(target, S)
    pipe = open_pipeline(as_loaded(S))
    if S.DECODES:
        run_decoding(pipe, sources, left_rows, bias, sink, _store, Q, S)
    elif S.FP8:
        run_fp8(pipe, sources, left_rows, bias, sink, _store, S)
    else:
        gl.warp_specialize(
            [
                (_consume_and_store, (pipe, bias, sink, extra, PREPARE, EPILOGUE, gl.constexpr(0), S)),
                (_consume_and_store, (pipe, bias, sink, extra, PREPARE, EPILOGUE, gl.constexpr(64), S)),
                (load_groups if S.WGRAD else load_ranges if S.PARTIAL else load_rows, (pipe, sources, left_rows, S)),
            ],
            [4, 4],  # warps, and then registers per thread, of all but the first
            [200, 104] if S.TOP_K else [216, 72],
        )


@gluon.jit(do_not_specialize=["left_rows", "num_rows"])
def hopper_product_kernel(
    sources: Sources,
    left_rows: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    num_rows: gl.tensor,
    Q: gl.constexpr,
    S: gl.constexpr,
) -> None:
    zero_rows(out, gl.load(sources.work + 1), num_rows, S.N)
    run_storing(sources, left_rows, bias, open_groups(out, S.N, S.N, S.PIECE), S, Q)


@gluon.jit(do_not_specialize=["left_rows"])
def hopper_split_product_kernel(sources: Sources, left_rows: gl.tensor, parts: gl.tensor, S: gl.constexpr) -> None:
    run_storing(sources, left_rows, None, open_groups(parts, S.N, S.N, S.PIECE), S)


@gluon.jit(do_not_specialize=["left_rows"])
def hopper_wgrad_kernel(sources: Sources, left_rows: gl.tensor, out: gl.tensor, S: gl.constexpr) -> None:
    run_storing(sources, left_rows, None, open_gradient(out, S), S)
