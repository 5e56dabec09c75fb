"""What the kernels of a linear head share: its operands, its tiles, and the step from a product to logits."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Runner
from .. import select
from ..common.activation import sigmoid
from ..gemm.product import load_bias, operands


@triton.jit
def to_logits(
    total: tl.tensor,
    bias: tl.tensor,
    cols: tl.tensor,
    N: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    ROUND: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        total += load_bias(bias, 0, cols, cols < N, N, ROUND).to(total.dtype)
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
    run: Runner,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softcap: float,
    scale: float,
    class_weight: Tensor | None,
) -> tuple[dict[str, Any], select.Tiles]:
    """The arguments that every head kernel takes, and its tiles. `w` is `[V, H]`."""
    arguments = operands(run, x, w.mT)
    del arguments["E"]
    arguments.update(
        bias=run.dense(bias),
        labels=run.contiguous(labels),
        SOFTCAP=softcap,
        SCALE=scale,
        class_weight=run.dense(class_weight),
    )
    tma = arguments["X_LOAD"] == "tma" and arguments["W_LOAD"] != "pointers"
    tiles = select.product_tiles(run, run.hint(x.shape[0]), w.shape[1], w.shape[0], x.element_size(), tma=tma)[0]
    if bias is not None or class_weight is not None:
        # A vector with an element per thread keeps its own layout, and Triton then moves the whole tile into it.
        tiles = tiles._replace(cols=min(tiles.cols, 128))
    return arguments, tiles
