"""What LoRA adds to a dense linear layer: one launch forward, and two backward.

The factors are read as they are stored, so a step makes no copy of them in the operands' dtype.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.operands import FactorTarget, Rows
from ..common.tiles import below
from ..gemm.narrow_wgrad import Factor, OneGroup, factor_gradients


class Update(NamedTuple):
    K: int
    N: int
    PADDED: int
    RANK: int
    # Of `first` along K and the rank, and of `second` along the rank and N.
    FIRST: tuple[int, ...]
    SECOND: tuple[int, ...]
    BM: int
    BK: int
    BN: int


@triton.jit(do_not_specialize=["num_rows", "parts"])
def low_rank_kernel(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    projected: tl.tensor,
    num_rows: tl.tensor,
    parts: tl.tensor,
    scale: tl.tensor,
    U: tl.constexpr,
) -> None:
    """`parts` CTAs share the columns of a tile of rows, and each projects those rows for itself."""
    part, ranks = tl.program_id(0) % parts, tl.arange(0, U.PADDED)
    rows = (tl.program_id(0) // parts).to(tl.int64) * U.BM + tl.arange(0, U.BM)[:, None]
    live, total = rows < num_rows, tl.zeros((U.BM, U.PADDED), tl.float32)
    for start in tl.range(0, U.K, U.BK, num_stages=3):
        steps = start + tl.arange(0, U.BK)
        left = tl.load(x + rows * U.K + steps[None, :], live & below(steps[None, :], U.K, U.BK), 0.0)
        mask = below(steps[:, None], U.K, U.BK) & below(ranks[None, :], U.RANK, U.PADDED)
        right = tl.load(first + steps[:, None] * U.FIRST[0] + ranks[None, :] * U.FIRST[1], mask, 0.0)
        total = tl.dot(left, right.to(left.dtype), total)
    narrow = total.to(x.dtype.element_ty)
    tl.store(projected + rows * U.PADDED + ranks[None, :], narrow, live & (part == 0))
    if out is not None:
        for tile in tl.range(part, (U.N + U.BN - 1) // U.BN, parts, num_stages=3):
            cols = tile * U.BN + tl.arange(0, U.BN)[None, :]
            exist, places = below(cols, U.N, U.BN), out + rows * U.N + cols
            factors = second + ranks[:, None] * U.SECOND[0] + cols * U.SECOND[1]
            factor = tl.load(factors, exist & below(ranks[:, None], U.RANK, U.PADDED), 0.0)
            update = tl.dot(narrow, factor.to(narrow.dtype))
            tl.store(places, tl.load(places, live & exist).to(tl.float32) + scale * update, live & exist)


def _add(run: Runner, x: Tensor, first: Tensor, second: Tensor, out: Tensor | None, scale: float) -> Tensor:
    """Adds `scale * x @ first @ second` to `out`, and returns `x @ first` with a padded rank."""
    (num_rows, K), (rank, N) = x.shape, second.shape
    padded, typical = block_for(rank, 2 * rank, 16), run.hint(num_rows)
    height = 16 if typical <= 256 else 32
    blocks = height, block_for(K, 128, 16), block_for(N, 128, 16)
    update = Update(K, N, padded, rank, first.stride(), second.stride(), *blocks)
    parts = 1 if out is None else min(cdiv(run.card.sms, cdiv(typical, height)), cdiv(N, update.BN))
    projected = run.empty((num_rows, padded), x.dtype)
    tensors = dict(x=x, first=first, second=second, out=out, projected=projected)
    config = Config(cdiv(num_rows, height) * parts, dict(U=update))
    run.launch(low_rank_kernel, dict(tensors, num_rows=num_rows, parts=parts, scale=scale), [config], updates=["out"])
    return projected


def low_rank(run: Runner, arguments: Sequence[Any]) -> Tensor:
    """Adds `scale * x @ a.T @ b.T` to `out`, and returns the projection that backward reads."""
    x, out, a, b, scale = arguments
    return _add(run, x, a.mT, b.mT, out, scale)


def low_rank_backward(run: Runner, arguments: Sequence[Any]) -> dict[str, Tensor]:
    """Adds to `x_grad` if there is one, and returns the gradients of the wanted factors."""
    grad, x_grad, x, projected, a, b, scale, wants_a, wants_b = arguments
    back = _add(run, grad, b, a, x_grad, scale) if wants_a or x_grad is not None else None
    of_a = FactorTarget((1, *a.mT.shape), a.dtype, (0, 2, 1), scale) if wants_a else None
    of_b = FactorTarget((1, *b.shape), b.dtype, (0, 1, 2), scale) if wants_b else None
    factors = Factor(Rows(x), back, of_a), Factor(Rows(grad), projected, of_b)
    found = zip("ab", factor_gradients(OneGroup(run, grad.shape[0]), factors), (a, b), strict=True)
    return {name: each.reshape(like.shape) for name, each, like in found if each is not None}
