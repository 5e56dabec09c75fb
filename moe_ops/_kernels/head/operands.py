"""What the kernels of a linear head share: its operands, its tiles, and the step from a product to logits."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._formats.operands import Head, Rows, Weight
from ..._runtime.runner import Runner
from ..common.activation import sigmoid
from ..gemm.loading import Tile
from ..gemm.product import Multiplication
from ..problem import Choice
from ..select import choose


@triton.jit
def dense_tile(row_tile: tl.tensor, col_tile: tl.tensor, end: tl.tensor, P: tl.constexpr) -> Tile:
    first = row_tile * P.BM
    rows = first + tl.arange(0, P.BM)
    return Tile(0, first, end, col_tile, rows, rows < end)


@triton.jit
def to_logits(total: tl.tensor, SOFTCAP: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        ratio = total * (SCALE / SOFTCAP)
        total = (2 * SOFTCAP) * sigmoid(2 * ratio) - SOFTCAP
        if SOFTCAP > 64 and total.dtype == tl.float32:
            # The subtraction above errs in proportion to the cap, so under a high one small logits take a series.
            square = ratio * ratio
            total = tl.where(square < 0.01, SOFTCAP * ratio * (1 - square * (1 / 3 - square * (2 / 15))), total)
    elif SCALE != 1:
        total *= SCALE
    return total


@triton.jit
def through_softcap(grad: tl.tensor, logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        grad *= 1 - logits * logits * (1 / (SOFTCAP * SOFTCAP))
    return grad


@triton.jit
def load_labels(labels: tl.tensor, rows: tl.tensor, live: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """int32 labels, with -1 for any outside the vocabulary."""
    wide = tl.load(labels + rows, live, other=-1)
    return tl.where((wide >= 0) & (wide < N), wide, -1).to(tl.int32)


def plan_head(
    run: Runner, kind: str, head: Head, class_weight: Tensor | None
) -> tuple[Multiplication, Choice, dict[str, Any]]:
    """The product, the choice of tiles, and the arguments that every head kernel takes."""
    product = Multiplication(run, Rows(head.x), Weight(head.w.mT, head.bias))
    choice = choose(run, product.problem(kind)._replace(vectors=head.bias is not None or class_weight is not None))
    arguments = dict(
        product.arguments(),
        labels=run.contiguous(head.labels),
        class_weight=run.dense(class_weight),
        SOFTCAP=head.softcap,
        SCALE=head.scale,
    )
    return product, choice, arguments
