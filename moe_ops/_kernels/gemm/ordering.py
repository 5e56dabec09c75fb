"""Keeps the order of K in a product that decodes its weight, so that it gives the bits of a dense one.

For a warp's own product of narrow data, Triton deals two runs of `P.DEALT` columns to each of four threads, and
instruction `j` takes pair `j` of every run. `in_order` undoes that, and a thread then holds four neighbours of every
16. `tests/kernels/dealing.py` checks `DEALT` against the compiler.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._formats.encoded import Encoded
from ..._runtime.devices import triton_release
from ..._runtime.runner import Runner
from ..architectures import architecture_of
from ..common.codes import halved, side_by_side
from ..common.tiles import HAS_PTX, as_fp32, below
from ..problem import Tiles
from .loading import Operands, Tile

# These transpose the bytes of four 16-bit and of four 32-bit integers.
_OF_HALVES = tl.constexpr("{ .reg .b32 a; prmt.b32 a, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531; mov.b32 $0, a; }")
_OF_WORDS = tl.constexpr(
    "{ .reg .b32 a, b, c, d; prmt.b32 a, $4, $5, 0x5140; prmt.b32 b, $6, $7, 0x5140; prmt.b32 c, $4, $5, 0x7362;"
    " prmt.b32 d, $6, $7, 0x7362; prmt.b32 $0, a, b, 0x5410; prmt.b32 $1, a, b, 0x7632; prmt.b32 $2, c, d, 0x5410;"
    " prmt.b32 $3, c, d, 0x7632; }"
)
# The next two hide a positive constant from ptxas, which otherwise rebuilds an operand for each weight. A lane's mask
# has its top bit set, so the minimum is the constant.
_LIFT = tl.constexpr(
    "{ .reg .b32 hidden; mov.u32 hidden, %lanemask_ge; min.u32 hidden, hidden, 0x4B000000;"
    " prmt.b32 $0, $1, hidden, $2; }"
)
_RAISE = tl.constexpr(
    "{ .reg .b32 hidden; mov.u32 hidden, %lanemask_ge; min.u32 hidden, hidden, $3; .reg .b16 low, high;"
    " .reg .b32 both, lows, zeros; mov.b32 both, $2; mov.b32 {low, high}, both; mov.b32 lows, {low, low};"
    " mov.b32 zeros, 0; fma.rn.bf16x2 $0, lows, hidden, zeros; fma.rn.bf16x2 $1, both, hidden, zeros; }"
)


@triton.jit
def in_order(tile: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Reorders the columns so that each instruction takes the next 16 of `tile`."""
    if HAS_PTX and P.DEALT:
        pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // (8 * P.DEALT), P.DEALT // 2, 4, 2, 2))
        tile = tl.reshape(tl.permute(pairs, (0, 1, 4, 3, 2, 5)), tile.shape)
    return tile


@triton.jit
def _bytes_of(fours: tl.tensor) -> tl.tuple:
    """A tile for each byte of the integers. LLVM would take several instructions for each."""
    if HAS_PTX and fours.dtype == tl.uint16:
        return tl.inline_asm_elementwise(_OF_HALVES, "=r,=r,r,r", [fours], (tl.uint8, tl.uint8), True, 4)
    elif HAS_PTX:
        return tl.inline_asm_elementwise(
            _OF_WORDS, "=r,=r,=r,=r,r,r,r,r", [fours], (tl.uint8, tl.uint8, tl.uint8, tl.uint8), True, 4
        )
    else:
        wide = fours.to(tl.uint32)
        return wide.to(tl.uint8), (wide >> 8).to(tl.uint8), (wide >> 16).to(tl.uint8), (wide >> 24).to(tl.uint8)


@triton.jit
def _int8_at(words: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """In fp32, where the last place of 2 ** 23 is 1. By way of bf16 it takes thrice the integer instructions."""
    if HAS_PTX:
        lifted = tl.inline_asm_elementwise(_LIFT, "=r,r,r", [words ^ 0x80808080, 0x7440 + PLACE], tl.uint32, True, 1)
    else:
        lifted = (words >> 8 * PLACE) & 255 ^ 0x4B000080
    return lifted.to(tl.float32, bitcast=True) - (2.0**23 + 128)


@triton.jit
def raised_in_fp32(values: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """Finite bf16 values times `2 ** EXPONENT`. A pair whose low half is multiplied by 0 is its high half in fp32."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(_RAISE, "=r,=r,r,r,r", [values, (127 + EXPONENT) << 23], tl.float32, True, 2)
    else:
        return values.to(tl.float32) * 2.0**EXPONENT


@triton.jit
def open_fours(data: tl.tensor, rows: tl.tensor, P: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    """An expert's weights, four to an element: a descriptor, or a pointer to the first of each of the `rows`."""
    FOUR: tl.constexpr = tl.uint32 if Q.PER_BYTE == 1 else tl.uint16
    if P.FOURS_BY_TMA:
        ROW: tl.constexpr = Q.DATA_ROW * data.dtype.element_ty.primitive_bitwidth // FOUR.primitive_bitwidth
        first = data.to(tl.pointer_type(FOUR))
        if P.PAIRED:
            return tl.make_tensor_descriptor(
                first, [2, P.N // 2, P.K // 4], [P.N // 2 * ROW, ROW, 1], [2, P.BN // 2, P.BK // 4]
            )
        else:
            return tl.make_tensor_descriptor(first, [P.N, P.K // 4], [ROW, 1], [P.BN, P.BK // 4])
    else:
        return (data + rows.to(tl.int64) * Q.DATA_ROW).to(tl.pointer_type(FOUR))


@triton.jit
def load_fours(source: tl.tensor, tile: Tile, live: tl.tensor, step: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """A `[BN, BK // 4]` tile from what `open_fours` gives, with zeros outside the weight."""
    COUNT: tl.constexpr = P.BK // 4
    if not P.FOURS_BY_TMA:
        places = (step * COUNT + tl.arange(0, COUNT))[None, :]
        return tl.load(source + places, live & below(places, P.K // 4, COUNT), other=0)
    elif P.PAIRED:
        return tl.reshape(source.load([0, tile.col * (P.BN // 2), step * COUNT]), (P.BN, COUNT))
    else:
        return source.load([tile.col * P.BN, step * COUNT])


@triton.jit
def values_of_fours(words: tl.tensor, STORED: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    """`Q.VALUES` of what `load_fours` gives."""
    HEIGHT: tl.constexpr = words.shape[0]
    COUNT: tl.constexpr = words.shape[1]
    stored = _bytes_of(words)
    if Q.PER_BYTE == 1:
        values: tl.tuple = ()
        for place in tl.static_range(4):
            if tl.int8 == STORED:
                values += (_int8_at(words, place),)
            else:
                values += (as_fp32(Q.VALUES(stored[place].to(STORED, bitcast=True))),)
        fours = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    else:
        first = tl.reshape(Q.VALUES(stored[0]), (HEIGHT, COUNT, 2))
        second = tl.reshape(Q.VALUES(stored[1]), (HEIGHT, COUNT, 2))
        fours = tl.permute(tl.join(first, second), (0, 1, 3, 2))
    return tl.reshape(fours, (HEIGHT, 4 * COUNT))


@triton.jit
def rows_by_fours(operands: Operands, tile: Tile, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """What `load_rows` gives."""
    places = (k // 4 + tl.arange(0, P.BK // 4))[None, :]
    rows = (operands.left + tile.sources.to(tl.int64)[:, None] * operands.x.strides[0]).to(tl.pointer_type(tl.uint64))
    fours = tl.load(rows + places, tile.live[:, None] & below(places, P.K // 4, P.BK // 4), other=0)
    if HAS_PTX:  # LLVM would shift all 64 bits for each value
        low, high = tl.inline_asm_elementwise(
            "mov.b64 {$0, $1}, $2;", "=r,=r,l", [fours], (tl.uint32, tl.uint32), True, 1
        )
        pairs = side_by_side(low, high)
    else:
        pairs = halved(fours, tl.uint32)
    return halved(pairs, tl.uint16).to(operands.left.dtype.element_ty, bitcast=True)


def dealing(run: Runner, x: Tensor, w: Encoded, tiles: Tiles) -> tuple[int, bool]:
    """`Product.DEALT` and `Product.BY_FOURS`.

    Triton spreads a tile over the banks of shared memory only if a thread's four values are one element, which halves
    the time. It deals a thread 32 bits of the narrowest load, and twice as many values if any tiles are joined.
    From 3.8 on, it deals four of an 8-bit weight whatever its scales are.
    """
    has_warpgroups = architecture_of(run.card).warpgroup_products and tiles.warps % 4 == 0
    if x.element_size() != 2 or (has_warpgroups and tiles.cols % 64 == tiles.rows % 16 == 0):
        return 0, False
    outer = [step * each.element_size() for each in (x, w.data) for step in each.stride()[:-1]]
    is_dense = all(run.known(each.stride(-1) == 1) and run.aligned(each) for each in (x, w.data))
    if is_dense and x.shape[1] % 4 == 0 and all(run.known(step % 8 == 0) for step in outer):
        loads_bytes = w.scale.element_size() == 1 or w.zero_point is not None
        return 8 if loads_bytes and (w._coding.packing > 1 or triton_release() < (3, 8)) else 4, True
    return 8 if w._coding.packing > 1 else 4, False
