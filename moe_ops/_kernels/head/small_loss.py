"""The summed loss of tokens that fit one chunk, as one program each way. The products that cuBLAS makes lie outside."""

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Runner
from ..._values.head import Head, Marks, Weighting
from .dense import add_counted_product, scale_rows
from .marks import mark_tokens
from .rows import loss_exps


def forward(
    run: Runner,
    x: Tensor,
    w: Tensor,
    target: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    cap: Tensor | None,
    z_loss: Tensor | None,
    ignore_index: int,
    mean: bool,
    compact: bool,
    want_x: bool,
    width: int,
) -> tuple[Tensor, ...]:
    """What `loss_exps` returns, and room for the exponentials' product with the weight.

    With `compact` that product is made too. The rows of `x`, their count and the row of each token follow it.
    """
    (tokens, K), vocabulary, wide = x.shape, w.shape[0], sum_dtype(x.dtype)
    marks = Marks._make(mark_tokens(run, target, None, vocabulary, ignore_index, mean, compact, wide))
    if compact:
        x = scale_rows(run, x, None, x.dtype, order=marks.token_of_row)
    head = Head(x, w, bias, marks.labels, scale, cap, marks.count if compact else None)
    losses, exps, factors = loss_exps(run, head, Weighting(marks.weights, marks.share, z_loss), width)
    unscaled = run.empty((tokens if want_x else 0, K), wide)
    if not compact:
        return losses, exps, factors, unscaled
    if want_x:
        add_counted_product(run, unscaled, exps, w, marks.count, first=True)
    return losses, exps, factors, unscaled, x, marks.count, marks.row_of_token


def backward(
    run: Runner,
    factors: Tensor,
    upstream: Tensor,
    unscaled: Tensor | None,
    x: Tensor | None,
    row_of_token: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The input's gradient, and the small operand of the weight's. Either is empty if its matrix is `None`."""
    return tuple(
        run.empty((0,), dtype) if matrix is None else scale_rows(run, matrix, factors, dtype, upstream, order)
        for matrix, order in ((unscaled, row_of_token), (x, None))
    )
