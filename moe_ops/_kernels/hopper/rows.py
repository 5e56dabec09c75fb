"""Plain stores of rows, by one warpgroup."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Each thread stores eight neighbouring columns.
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def store_block(
    out: gl.tensor, value: gl.tensor, first: gl.tensor, end: gl.tensor, col: gl.tensor, N: gl.constexpr
) -> None:
    rows = (first + gl.arange(0, value.shape[0], gl.SliceLayout(1, _STORED)))[:, None]
    cols = (col + gl.arange(0, value.shape[1], gl.SliceLayout(0, _STORED)))[None, :]
    narrow = gl.convert_layout(value.to(out.dtype.element_ty), _STORED)
    gl.store(out + rows.to(gl.int64) * N + cols, narrow, (rows < end) & (cols < N))


@gluon.jit
def zero_rows(out: gl.tensor, first: gl.tensor, end: gl.tensor, N: gl.constexpr) -> None:
    """In one loop: given two nested ones here, ptxas copies registers in every step of the products."""
    ACROSS: gl.constexpr = (N + 127) // 128
    zeros = gl.zeros((8, 128), gl.float32, _STORED)
    blocks = ((end - first + 7) // 8).to(gl.int64) * ACROSS
    for block in range(gl.program_id(0).to(gl.int64), blocks, gl.num_programs(0)):
        store_block(out, zeros, first + block // ACROSS * 8, end, block % ACROSS * 128, N)
