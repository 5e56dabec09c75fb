"""All that the loss needs of its labels, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config, Runner
from ..._values.head import Marks


@triton.jit(do_not_specialize=["tokens"])
def mark_tokens_kernel(
    target: tl.tensor,
    class_weight: tl.tensor,
    marks: tl.tuple,
    tokens: tl.tensor,
    N: tl.constexpr,
    IGNORE: tl.constexpr,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One CTA. With the maps, counted tokens fill the rows from the first, and the others from the last."""
    total = tl.zeros((BLOCK,), marks.weights.dtype.element_ty)
    count = tl.full((), 0, tl.int32)
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        inside = token < tokens
        label = tl.load(target + token, inside, other=0)
        counted = inside & (label != IGNORE)
        valid = counted & (label >= 0) & (label < N)
        if class_weight is None:
            weight = valid.to(total.dtype)
        else:
            weight = tl.load(class_weight + label, valid, other=0.0)
        weight = tl.where(counted != valid, float("nan"), weight)
        total += weight
        row = token
        if marks.row_of_token is not None:
            so_far = count + tl.cumsum(counted.to(tl.int32), 0)
            row = tl.where(counted, so_far - 1, tokens - 1 - token + so_far)
            tl.store(marks.row_of_token + token, row, inside)
            tl.store(marks.token_of_row + row, token, inside)
        count += tl.sum(counted.to(tl.int32))
        tl.store(marks.labels + row, tl.where(valid, label, tl.where(counted, -2, -1)), inside)
        tl.store(marks.weights + row, weight, inside)
    summed = tl.sum(total)
    tl.store(marks.share, 1 / tl.where(summed == 0, 1.0, summed) if MEAN else 1.0)
    tl.store(marks.count, count)


def mark_tokens(
    run: Runner,
    target: Tensor,
    class_weight: Tensor | None,
    vocabulary: int,
    ignore_index: int,
    mean: bool,
    compact: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    tokens = target.shape[0]
    labels, weights = run.empty((tokens,), torch.int64), run.empty((tokens,), dtype)
    maps = [run.empty((tokens if compact else 0,), torch.int64) for _ in range(2)]
    if run.is_empty(target):
        return labels, weights, run.full((1,), 1, dtype), *maps, run.zeros((1,), torch.int32)
    marks = Marks(labels, weights, run.empty((1,), dtype), maps[0], maps[1], run.empty((1,), torch.int32))
    arguments = dict(
        target=run.contiguous(target),
        class_weight=run.dense(class_weight),
        marks=marks if compact else marks._replace(token_of_row=None, row_of_token=None),  # type: ignore[arg-type]
        tokens=tokens,
    )
    constants = dict(N=vocabulary, IGNORE=ignore_index, MEAN=mean, BLOCK=2048)
    run.launch(mark_tokens_kernel, arguments, [Config(1, constants, warps=8)])
    return tuple(marks)
