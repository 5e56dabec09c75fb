"""The products whose multipliers store their own sums: the grouped GEMM and the weight gradient."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language import debug_barrier

from ..common.tiles import group_corner, halves, quarters
from .decoder import run_decoding
from .loader import Sources, dealt_rounds, load_groups, load_parts, load_rows, open_groups
from .pipeline import Place, multiply, open_ring
from .rows import zero_rows


@builtin
def _add_by_tma(target: Any, corner: Any, block: Any, _semantic: Any = None) -> None:
    """Gluon has the operation, but no function for it."""
    places = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, places, block.handle)


@gluon.jit
def _store(
    sink: gl.tuple, total: gl.tensor, place: Place, count: gl.tensor, ROW: gl.constexpr, S: gl.constexpr
) -> None:
    target, staging = sink
    buffer, narrow = staging.index(ROW // 64), total.to(target.dtype)
    pieces = (narrow,) if S.PIECE == 256 else halves(narrow) if S.PIECE == 128 else quarters(narrow)
    for piece in gl.static_range(256 // S.PIECE):
        row, col = (place.corner >> 16) * 128 + ROW, (place.corner & 0xFFFF) * 256 + piece * S.PIECE
        if not S.WGRAD:
            corner = group_corner(place.first + ROW, place.end, col)
        else:
            corner = (place.expert, col, row) if S.TRANSPOSED else (place.expert, row, col)
        value = gl.permute(pieces[piece], (1, 0)) if S.TRANSPOSED else pieces[piece]
        tma.store_wait(0)
        debug_barrier()
        buffer.store(value)
        hopper.fence_async_shared()
        debug_barrier()
        block = buffer._reinterpret(target.dtype, target.block_type.shape, target.layout)
        if not S.ADDS:
            tma.async_copy_shared_to_global(target, corner, block)
        elif place.first < place.end:
            _add_by_tma(target, corner, block)


@gluon.jit
def _run(
    sources: Sources,
    left_rows: gl.tensor,
    bias: gl.tensor,
    target: tma.tensor_descriptor,
    Q: gl.constexpr,
    S: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, target.dtype.primitive_bitwidth, 2)
    staging = gl.allocate_shared_memory(target.dtype, (2, S.PIECE, 64) if S.TRANSPOSED else (2, 64, S.PIECE), LAYOUT)
    ring = open_ring(dealt_rounds(sources.work, S) if S.WGRAD else 0, sources.left.dtype.element_ty, S)
    sink = (target, staging)
    if S.DECODES:
        run_decoding(ring, sources, left_rows, bias, sink, _store, Q, S)
    else:
        gl.warp_specialize(
            [
                (multiply, (ring, bias, sink, gl.constexpr(_store), gl.constexpr(0), S)),
                (multiply, (ring, bias, sink, gl.constexpr(_store), gl.constexpr(64), S)),
                (load_groups if S.WGRAD else load_parts if S.PARTIAL else load_rows, (ring, sources, left_rows, S)),
            ],
            [4, 4],  # warps, and then registers per thread, of all but the first
            [200, 104],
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
    _run(sources, left_rows, bias, open_groups(out, S.N, S.N, S.PIECE), Q, S)


@gluon.jit(do_not_specialize=["left_rows"])
def hopper_split_product_kernel(sources: Sources, left_rows: gl.tensor, parts: gl.tensor, S: gl.constexpr) -> None:
    _run(sources, left_rows, None, open_groups(parts, S.N, S.N, S.PIECE), None, S)


@gluon.jit(do_not_specialize=["left_rows"])
def hopper_wgrad_kernel(sources: Sources, left_rows: gl.tensor, out: gl.tensor, S: gl.constexpr) -> None:
    HEIGHT: gl.constexpr = S.N if S.TRANSPOSED else S.K
    WIDTH: gl.constexpr = S.K if S.TRANSPOSED else S.N
    target = tma.make_tensor_descriptor(
        out,
        [S.E, HEIGHT, WIDTH],
        [HEIGHT * WIDTH, WIDTH, 1],
        [1, S.PIECE, 64] if S.TRANSPOSED else [1, 64, S.PIECE],
        gl.NVMMASharedLayout(128, out.dtype.element_ty.primitive_bitwidth, 3),
    )
    _run(sources, left_rows, None, target, None, S)
