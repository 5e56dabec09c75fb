"""The summed loss in three products: forward makes the gradients, and backward scales them.

Logits are never stored as such. Their GEMM writes exponentials, which differ from the softmax's gradient by one
factor per row and one element per row. The factor moves onto the small operand of the next product.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import loss as plain
from ..._runtime.dtypes import sum_dtype
from ..._values.head import Head, Weighting
from ..common.library import backward_of, call, inner, pin
from .dense import add_weight_gradient, input_gradient, joined, weight_gradient
from .operands import HEAD, HEAD_BUNDLES, fake_head_gradients, head_flags, head_gradients, padded_width, taken

_WEIGHTING = "Tensor token_weight, Tensor? share, Tensor? z_loss"


@inner(
    f"_loss_exps({HEAD}, {_WEIGHTING}, int width) -> (Tensor, Tensor, Tensor)",
    plain=plain.loss_exps,
    program=lambda: _kernels.head.rows.loss_exps,
    varying=("x", "labels", "token_weight"),
    bundles=HEAD_BUNDLES,
)
def _loss_exps(x: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, then a `[T, width]` matrix and row factors whose product is the raw logits' gradient."""
    losses, factors = (x.new_empty(x.shape[0], dtype=sum_dtype(x.dtype)) for _ in range(2))
    return losses, x.new_empty(x.shape[0], width), factors


def kept_rows(width: int, dtype: torch.dtype) -> int:
    """How many rows of exponentials take the memory of the weight gradient's fp32 sum."""
    return width * sum_dtype(dtype).itemsize // dtype.itemsize


def _kept_rows(x: Tensor) -> int:
    return kept_rows(x.shape[1], x.dtype)


def _chunk_rows(x: Tensor) -> int:
    """Equal chunks, long enough that traffic on the fp32 sum hides behind their product."""
    tokens = x.shape[0]
    count = -(-tokens // min(max(_kept_rows(x), 2048), 4096))
    return -(-tokens // (count * 128)) * 128


def fake_early_gradients(x: Tensor, w: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    """The gradients for `x` and the bias, the row factors, and a stash for the weight's gradient.

    The stash holds the exponentials if they fit, and backward then multiplies them. Otherwise it holds the finished
    sum. One shape serves both cases, so a graph with a dynamic token count needs no guard.
    """
    pin(x.shape[1], *w.shape)
    want_x, want_w, want_bias = wanted
    wide = sum_dtype(x.dtype)
    return (
        x.new_empty(x.shape[0] if want_x else 0, x.shape[1]),
        x.new_empty(w.shape[0] if want_bias else 0, dtype=wide),
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(torch.sym_min(x.shape[0], _kept_rows(x)) if want_w else 0, padded_width(w.shape[0])),
    )


class EarlyGradients:
    """Gathers what `fake_early_gradients` describes from the chunks of the logits' gradient, taken in order."""

    def __init__(self, head: Head, wanted: list[bool]) -> None:
        self.x, self.w, self.wanted = head.x, head.w, wanted
        self.want_x, self.want_w, self.want_bias = wanted
        self.keeps = self.want_w and head.x.shape[0] <= _kept_rows(head.x)
        self.dx: list[Tensor] = []
        self.factors: list[Tensor] = []
        self.d_bias: Tensor | None = None
        self.stash: Tensor | None = None

    def _summed(self, total: Tensor | None, grad: Tensor, right: Tensor, count: Tensor | None) -> Tensor:
        if total is None:
            return weight_gradient(grad, right, count, sum_dtype(grad.dtype))
        add_weight_gradient(total, grad, right, count)
        return total

    def add(self, rows: slice, part: Head, padded: Tensor, factors: Tensor) -> None:
        """The gradient of these rows' raw logits is `padded * factors[:, None]`. Its padding is zeros."""
        x, w, count = part.x, part.w, part.count
        grad = padded if padded.shape[1] == w.shape[0] else padded[:, : w.shape[0]]
        self.factors.append(factors)
        if self.want_x:
            self.dx.append(input_gradient(grad, w, factors, count))
        if self.want_bias:
            self.d_bias = self._summed(self.d_bias, grad, factors.to(x.dtype).unsqueeze(1), count)
        if self.keeps and x.shape[0] == self.x.shape[0]:
            self.stash = padded
        elif self.keeps:
            self.stash = x.new_empty(self.x.shape[0], padded.shape[1]) if self.stash is None else self.stash
            self.stash[rows] = padded
        elif self.want_w:
            self.stash = self._summed(self.stash, padded, call("_scale_rows", x, factors, x.dtype), count)

    def results(self) -> tuple[Tensor, ...]:
        x, stash = self.x, self.stash
        if not self.factors:
            return tuple(each.zero_() for each in fake_early_gradients(x, self.w, self.wanted))
        if stash is None:
            stash = x.new_empty(0, padded_width(self.w.shape[0]))
        elif not self.keeps:
            stash = stash.view(x.dtype).view(_kept_rows(x), -1)
        dx = joined(self.dx) if self.want_x else x.new_empty(0, x.shape[1])
        factors = joined(self.factors)
        return dx, factors.new_empty(0) if self.d_bias is None else self.d_bias.squeeze_(1), factors, stash


def _reduce_loss(head: Head, weighting: Weighting, wanted: list[bool]) -> tuple[Tensor, ...]:
    tokens, width = head.x.shape[0], padded_width(head.w.shape[0])
    gradients, losses = EarlyGradients(head, wanted), []
    step = max(tokens, 1) if gradients.keeps or tokens == 0 else _chunk_rows(head.x)
    for rows, part in head.chunks(step):
        weights = weighting if part is head else weighting._replace(token_weight=weighting.token_weight[rows])
        loss, exps, factors = call("_loss_exps", *part, *weights, width)
        losses.append(loss)
        gradients.add(rows, part, exps, factors)
        del exps
    return (joined(losses) if losses else weighting.token_weight).sum(), *gradients.results()


@inner(
    f"_reduced_loss({HEAD}, {_WEIGHTING}, bool[] wanted, Tensor? master) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    everywhere=_reduce_loss,
    bundles=HEAD_BUNDLES,
)
def _reduced_loss(x: Tensor, w: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    return x.new_empty((), dtype=sum_dtype(x.dtype)), *fake_early_gradients(x, w, wanted)


def _scale_gradients(
    x: Tensor,
    w: Tensor,
    count: Tensor | None,
    upstream: Tensor,
    dx: Tensor,
    d_bias: Tensor,
    factors: Tensor,
    stash: Tensor,
    w_dtype: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    want_x, want_w, want_bias = wanted
    if not want_w:
        dw = x.new_empty(0, x.shape[1], dtype=w_dtype)
    elif x.shape[0] <= _kept_rows(x):
        dw = weight_gradient(
            stash[:, : w.shape[0]], call("_amplify_rows", x, factors, upstream, x.dtype), count, w_dtype
        )
    else:
        summed = stash.flatten().view(factors.dtype)[: w.numel()].view(w.shape)
        dw = call("_amplify_rows", summed, None, upstream, w_dtype)
    return (
        call("_amplify_rows", dx, None, upstream, x.dtype) if want_x else x.new_empty(0, x.shape[1]),
        dw,
        d_bias * upstream if want_bias else d_bias.new_empty(0),
    )


inner(
    "_reduced_loss_backward(Tensor x, Tensor w, Tensor? count, Tensor upstream, Tensor dx, Tensor d_bias,"
    " Tensor factors, Tensor stash, ScalarType w_dtype, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    everywhere=_scale_gradients,
)(fake_head_gradients)


def lacks(wanted: list[bool], made: list[bool]) -> bool:
    """Whether backward needs a gradient that forward did not make, as in a program exported with other flags."""
    return any(want and not have for want, have in zip(wanted, made, strict=True))


def _save(
    ctx: Any, output: tuple[Tensor, ...], head: Head, weighting: Weighting, wanted: list[bool], master: Tensor | None
) -> None:
    _, *early = output
    ctx.made, ctx.w_dtype = wanted, (head.w if master is None else master).dtype
    ctx.mark_non_differentiable(*early)
    ctx.save_for_backward(*head, *weighting, *early)


@backward_of("_reduced_loss", setup=_save)
def _gradient(ctx: Any, names: set[str], upstream: Tensor, *unused: None) -> dict[str, Tensor]:
    saved = iter(ctx.saved_tensors)
    head, weighting, early = taken(Head, saved), taken(Weighting, saved), list(saved)
    wanted = head_flags(names)
    if lacks(wanted, ctx.made):
        _, *early = call("_reduced_loss", *head, *weighting, wanted, None)
    gradients = call("_reduced_loss_backward", head.x, head.w, head.count, upstream, *early, ctx.w_dtype, wanted)
    return head_gradients(gradients, head.bias)
