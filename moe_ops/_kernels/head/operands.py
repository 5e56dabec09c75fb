"""What the kernels of a linear head share: its operands, its tiles, and the step from a product to logits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import invariance
from ..._runtime.runner import Runner
from ..._values.head import Head
from ..._values.operands import Rows, Weight
from ..gemm.loading import Tile
from ..gemm.product import Multiplication
from ..problem import Choice
from ..select import choose


class Settings(NamedTuple):
    """The parts of a `Head` beside its product. Each is a pointer or `None`."""

    labels: Any
    scale: Any
    cap: Any
    live: Any


@triton.jit
def counted_rows(live: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    end = tl.cast(num_rows, tl.int32)
    if live is not None:
        end = tl.minimum(tl.maximum(tl.load(live), 0), end)
    return end


@triton.jit
def k_splits(row_tiles: tl.tensor, room: tl.tensor, STEPS: tl.constexpr) -> tl.tuple:
    """How many parts K is cut into, and the steps in each. Few rows take many, to keep every CTA busy."""
    wished = tl.maximum(tl.minimum(room // tl.maximum(row_tiles, 1), STEPS // 8), 1)
    steps = (STEPS + wished - 1) // wished
    return (STEPS + steps - 1) // steps, steps


@triton.jit
def dense_tile(row_tile: tl.tensor, col_tile: tl.tensor, end: tl.tensor, P: tl.constexpr) -> Tile:
    first = row_tile * P.BM
    rows = first + tl.arange(0, P.BM)
    return Tile(0, first, end, col_tile, rows, rows < end)


@triton.jit
def is_column(lanes: tl.tensor, place: tl.tensor) -> tl.tensor:
    """`lanes == place` by rows. In an accumulator only two bits of a column vary by thread; the rest is constant."""
    return (lanes & ~6) == place[:, None] - (lanes & 6)


@triton.jit
def times(value: tl.tensor, factor: tl.tensor) -> tl.tensor:
    if factor is not None:
        value *= tl.load(factor)
    return value


@triton.jit
def floored(logits: tl.tensor) -> tl.tensor:
    """A finite stand-in for -inf, which can be subtracted. `maximum` would hide a NaN."""
    return tl.where(logits < -1e30, -1e30, logits)


@triton.jit
def power(value: tl.tensor) -> tl.tensor:
    return tl.exp2(value * 1.4426950408889634)


@triton.jit
def log_one_plus(value: tl.tensor) -> tl.tensor:
    """The quotient takes back the rounding of `1 + value`."""
    rounded = 1 + value
    return tl.where(rounded == 1, value, tl.log(rounded) * (value / (rounded - 1)))


@triton.jit
def _at_most(value: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """Keeps a NaN. Only fp32 has one instruction for that."""
    if value.dtype == tl.float64:
        return tl.where(value > BOUND, BOUND, value)
    else:
        return tl.minimum(value, BOUND, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _tanh_parts(uncapped: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """`u = exp(-2 * uncapped / cap)`, kept finite, and `1 / (1 + u)`. `rsqrt` is one instruction, unlike a division."""
    exponent = uncapped * (-2.8853900817779268 / tl.load(cap))
    fading = tl.exp2(_at_most(exponent, 120.0))
    root = tl.rsqrt(1 + fading)
    return fading, root * root


@triton.jit
def capped(uncapped: tl.tensor, cap: tl.tensor) -> tl.tensor:
    logits = uncapped
    if cap is not None:
        _, sigmoid = _tanh_parts(uncapped, cap)
        # The subtraction below errs in proportion to the cap, so logits far below it take a series.
        ratio = uncapped * (1 / tl.load(cap))
        square = ratio * ratio
        if uncapped.dtype == tl.float64:
            small = square < 1e-5
        else:
            small = square < 0.01
        series = uncapped * (1 + square * (square * (2 / 15) - 1 / 3))
        logits = tl.where(small, series, (2 * tl.load(cap)) * sigmoid - tl.load(cap))
    return logits


@triton.jit
def through_cap(grad: tl.tensor, uncapped: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`1 - tanh**2` would cancel where the cap bites."""
    if cap is not None:
        fading, sigmoid = _tanh_parts(uncapped, cap)
        grad *= 4 * (fading * sigmoid * sigmoid)
    return grad


@triton.jit
def valid_labels(wide: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """In int32, with -1 for any outside the vocabulary."""
    return tl.where((wide >= 0) & (wide < N), wide, -1).to(tl.int32)


@triton.jit
def load_labels(labels: tl.tensor, rows: tl.tensor, live: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return valid_labels(tl.load(labels + rows, live, other=-1), N)


def settings_of(run: Runner, head: Head) -> Settings:
    return Settings(labels=run.dense(head.labels), scale=head.scale, cap=head.cap, live=head.count)


def product_of(run: Runner, head: Head) -> Multiplication:
    return Multiplication(run, Rows(head.x), Weight(head.w.mT, head.bias))


def plan_head(
    run: Runner, kind: str, head: Head, narrow: bool, *, only_exps: bool = False, sums_rows: bool = False
) -> tuple[Multiplication, Choice, dict[str, Any]]:
    """The product, the choice of tiles, and the arguments that every head kernel takes.

    `narrow` is for an epilogue that reads a vector along the columns, or has no registers for a wide tile.
    `only_exps` is for the one that a warp-specialised kernel has too.
    """
    product = product_of(run, head)
    vectors = narrow or head.bias is not None
    problem = product.problem(kind)._replace(vectors=vectors, fused=vectors or not only_exps)
    choice = choose(run, problem._replace(sums_rows=sums_rows, invariant=invariance.is_on()))
    return product, choice, dict(product.arguments(), head=settings_of(run, head))
