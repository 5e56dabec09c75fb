"""The rotary embedding of queries and keys, in one launch."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for


@triton.jit
def _turn(
    x: tl.tensor, out: tl.tensor, cos: tl.tuple, sin: tl.tuple, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HALF: tl.constexpr, BH: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """One token's heads. `cos` and `sin` hold the factors for each half of the result."""
    cols = tl.arange(0, BN)[None, :]
    for first in tl.static_range(0, HEADS, BH):
        heads = first + tl.arange(0, BH)[:, None]
        places, mask = heads * WIDTH + cols, (heads < HEADS) & (cols < HALF)
        low, high = tl.load(x + places, mask).to(tl.float32), tl.load(x + places + HALF, mask).to(tl.float32)
        tl.store(out + places, low * cos[0] + high * sin[0], mask)
        tl.store(out + places + HALF, high * cos[1] + low * sin[1], mask)
        for col in tl.static_range(2 * HALF, WIDTH, BN):
            rest = (heads < HEADS) & (col + cols < WIDTH)
            tl.store(out + places + col, tl.load(x + places + col, rest), rest)


@triton.jit(do_not_specialize=["num_positions"])
def rotary_kernel(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    num_positions: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BH: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BN)[None, :]
    places, mask = token % num_positions * (2 * HALF) + cols, cols < HALF
    cosines = tl.load(cos + places, mask).to(tl.float32), tl.load(cos + places + HALF, mask).to(tl.float32)
    low, high = -tl.load(sin + places, mask).to(tl.float32), tl.load(sin + places + HALF, mask).to(tl.float32)
    if TRANSPOSED:
        low, high = high, low
    start = token * (QUERIES * WIDTH)
    _turn(query + start, query_out + start, cosines, (low, high), QUERIES, WIDTH, HALF, BH, BN)
    start = token * (KEYS * WIDTH)
    _turn(key + start, key_out + start, cosines, (low, high), KEYS, WIDTH, HALF, BH, BN)


def rotary(run: Runner, arguments: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Contiguous `[tokens * heads, width]` and `[positions, turned width]`. The positions repeat along the tokens.

    The transposed map gives the gradient.
    """
    query, key, cos, sin, queries, keys, transposed = arguments
    outs = run.empty_like(query), run.empty_like(key)
    sizes = dict(QUERIES=queries, KEYS=keys, WIDTH=query.shape[1], HALF=cos.shape[1] // 2)
    tensors = dict(query=query, key=key, cos=cos, sin=sin, query_out=outs[0], key_out=outs[1])
    config = Config(query.shape[0] // queries, dict(BH=16, BN=block_for(sizes["HALF"], 512)))
    run.launch(rotary_kernel, dict(**tensors, num_positions=cos.shape[0], **sizes, TRANSPOSED=transposed), [config])
    return outs
