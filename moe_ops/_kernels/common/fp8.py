"""fp8 conversions. On a card without fp8 types the data arrives as its bits: uint8 for e4m3, and int8 for e5m2."""

import triton
import triton.language as tl

from .tiles import finished


@triton.jit
def promoted_dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """One step's product, for the caller to add in fp32. Unread, Triton would fold that addition into the product.

    The fp8 accumulator keeps about 14 bits and cuts towards zero. Where one large term leads, each further one of the
    same sign then loses 2**-14 of the sum on average, so 128 terms are the most that stay within 1%.
    """
    return finished(tl.dot(left, right))


@triton.jit
def widen(tile: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """If asked, fp8 values as fp16, which holds them exactly."""
    if not WIDEN:
        return tile
    elif tile.dtype == tl.int8:
        return (tile.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif tile.dtype == tl.uint8:
        bits = tile.to(tl.uint16)
        size = bits & 0x7F
        # The exponent's bias is 8 less than fp16's, and the largest code is NaN.
        moved = tl.where(size == 0x7F, 0x7E00, (size << 7) | ((bits & 0x80) << 8)).to(tl.uint16)
        return moved.to(tl.float16, bitcast=True) * tl.full((), 256.0, tl.float16)
    else:
        return tile.to(tl.float16)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 values as fp8, rounded to the nearest even and saturating."""
    if tl.uint8 == DTYPE or tl.int8 == DTYPE:
        MANTISSA: tl.constexpr = 3 if tl.uint8 == DTYPE else 2
        BIAS: tl.constexpr = 7 if tl.uint8 == DTYPE else 15
        CUT: tl.constexpr = 23 - MANTISSA
        size = tl.minimum(tl.abs(values), 448.0 if tl.uint8 == DTYPE else 57344.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + ((1 << (CUT - 1)) - 1) + ((bits >> CUT) & 1)) >> CUT) - ((127 - BIAS) << MANTISSA)
        # The last place of this power of two is the least subnormal, so adding it does the rounding.
        POWER: tl.constexpr = 24 - BIAS - MANTISSA
        subnormal = (size + (1 << POWER)).to(tl.int32, bitcast=True) - ((127 + POWER) << 23)
        code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal) | (
            (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        )
        return tl.where(values == values, code, 0x7F).to(DTYPE)
    else:
        return values.to(DTYPE)
