"""From bytes of 4-bit codes to bf16, both codes of a byte at once. A quantised format has these names in scope."""

import triton
import triton.language as tl

from ..._runtime.devices import interpreting
from .fp8 import widen  # noqa: F401


@triton.jit
def nibble_pairs(stored: tl.tensor) -> tl.tensor:
    """Each byte's low nibble in the low half of a word, and its high one in the high half."""
    return (stored.to(tl.uint32) * 0x1001) & 0x000F000F


@triton.jit
def bf16_pairs(words: tl.tensor) -> tl.tensor:
    """The halves of each word side by side, the low one first."""
    pairs = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return tl.reshape(pairs, (words.shape[0], 2 * words.shape[1])).to(tl.bfloat16, bitcast=True)


@triton.jit
def e2m1_tile(stored: tl.tensor) -> tl.tensor:
    """One product moves the sign to bf16's, and the rest to the end of its exponent, whose bias is 126 more."""
    return bf16_pairs((nibble_pairs(stored) * 0x1040) & 0x81C081C0) * tl.full((), 2.0**126, tl.bfloat16)


# A table of 16 entries is computed at `table_places(codes)`, and read with `look_up`. On a GPU each lane of a warp
# computes one entry, and a shuffle fetches it. The interpreter has no lanes, so there each code computes its own.
if interpreting():

    @triton.jit
    def table_places(codes: tl.tensor) -> tl.tensor:
        return codes

    @triton.jit
    def look_up(entries: tl.tensor, codes: tl.tensor) -> tl.tensor:
        return entries

else:

    @triton.jit
    def table_places(codes: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)

    @triton.jit
    def look_up(entries: tl.tensor, codes: tl.tensor) -> tl.tensor:
        """Only a code's low four bits count: a shuffle reads five, and a warp holds the table twice."""
        SHUFFLE: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
        return tl.inline_asm_elementwise(SHUFFLE, "=f,f,r", [entries, codes], tl.float32, True, 1)
