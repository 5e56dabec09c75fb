"""From bytes of 4-bit codes to their values. A quantised format has these names in scope.

On a GPU each decoder is PTX that takes four bytes in one register. The interpreter gets the same step in Triton's own
operations.
"""

import triton
import triton.language as tl

from ..._formats.quantized.nf4 import LEVELS
from .fp8 import widen  # noqa: F401
from .tiles import HAS_PTX


def _word_for_each_byte(shift: str, selectors: tuple[int, ...], finish: str) -> tl.constexpr:
    """Each word takes its bytes from `$4` and from a copy moved by a nibble. Adding 8 to a selector takes the sign."""
    words = (f"prmt.b32 ${n}, moved, $4, {each:#x}; {finish.format(f'${n}')}" for n, each in enumerate(selectors))
    return tl.constexpr(f"{{ .reg .b32 moved; {shift}.b32 moved, $4, 4; {' '.join(words)} }}")


def _shuffles(levels: tuple[float, ...]) -> tl.constexpr:
    """Each lane holds a level, which a shuffle fetches. That reads five bits, so a warp holds the table twice."""
    lines = [".reg .b32 lane, level, code; .reg .pred own; mov.u32 lane, %laneid; and.b32 lane, lane, 15;"]
    for place, level in enumerate(levels):
        lines.append(f"setp.eq.u32 own, lane, {place}; selp.f32 level, {level}, {'level' if place else 0.0}, own;")
    for output, shift in enumerate((0, 8, 16, 24, 4, 12, 20, 28)):
        lines.append(f"shr.b32 code, $8, {shift}; shfl.sync.idx.b32 ${output}, level, code, 31, 0xffffffff;")
    return tl.constexpr(f"{{ {' '.join(lines)} }}")


_E2M1 = _word_for_each_byte(
    "shl", (0xC480, 0xD591, 0xE6A2, 0xF7B3), "shl.b32 {0}, {0}, 2; and.b32 {0}, {0}, 0x81C081C0;"
)
_WHOLE = _word_for_each_byte("shr", (0x44, 0x1155, 0x2266, 0x3377), "lop3.b32 {0}, {0}, 0x000F000F, 0x43004300, 0xEA;")
_NF4, _NF4_LEVELS = _shuffles(LEVELS), tl.constexpr(LEVELS)


@triton.jit
def side_by_side(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(first, second), (first.shape[0], 2 * first.shape[1]))


@triton.jit
def halved(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Twice as many integers of half the width, as they lie in memory."""
    return side_by_side(words.to(HALF), (words >> HALF.primitive_bitwidth).to(HALF))


@triton.jit
def _bf16_pairs(words: tl.tensor) -> tl.tensor:
    values = halved(words, tl.uint16).to(tl.bfloat16, bitcast=True)
    if HAS_PTX:  # shows LLVM that each word is a pair, which it would otherwise split, compute by halves and pack again
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.bfloat16, True, 2)
    return values


@triton.jit
def e2m1_tile(stored: tl.tensor) -> tl.tensor:
    """Over 2 ** 126, low nibble first. A code's sign becomes bf16's, and the rest the end of its exponent."""
    if HAS_PTX:
        words = tl.inline_asm_elementwise(_E2M1, "=r,=r,=r,=r,r", [stored], tl.uint32, True, 4)
    else:
        words = ((stored.to(tl.uint32) * 0x1001 & 0x000F000F) * 0x1040) & 0x81C081C0
    return _bf16_pairs(words)


@triton.jit
def whole_tile(stored: tl.tensor) -> tl.tensor:
    """128 more than each code, low nibble first: the last place of 128 in bf16 is 1."""
    if HAS_PTX:
        words = tl.inline_asm_elementwise(_WHOLE, "=r,=r,=r,=r,r", [stored], tl.uint32, True, 4)
    else:
        words = stored.to(tl.uint32) * 0x1001 & 0x000F000F | 0x43004300
    return _bf16_pairs(words)


@triton.jit
def nf4_tile(stored: tl.tensor) -> tl.tensor:
    """In fp32, high nibble first."""
    if HAS_PTX:
        OPERANDS: tl.constexpr = "=f,=f,=f,=f,=f,=f,=f,=f,r"
        low, high = tl.inline_asm_elementwise(_NF4, OPERANDS, [stored], (tl.float32, tl.float32), True, 4)
    else:
        low, high = tl.zeros(stored.shape, tl.float32), tl.zeros(stored.shape, tl.float32)
        for code in tl.static_range(16):
            low = tl.where(stored & 15 == code, _NF4_LEVELS[code], low)
            high = tl.where(stored >> 4 == code, _NF4_LEVELS[code], high)
    # Triton deals a thread eight neighbouring weights only if they are joined as 16-bit values. LLVM undoes the detour.
    first, second = high.to(tl.uint32, bitcast=True), low.to(tl.uint32, bitcast=True)
    tops = side_by_side((first >> 16).to(tl.uint16), (second >> 16).to(tl.uint16)).to(tl.uint32)
    bottoms = side_by_side(first.to(tl.uint16), second.to(tl.uint16)).to(tl.uint32)
    return (tops << 16 | bottoms).to(tl.float32, bitcast=True)
