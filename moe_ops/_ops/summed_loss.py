"""The summed loss in three products: forward makes the gradients, and backward scales them.

Logits are never stored as such. Their GEMM writes exponentials, which differ from the softmax's gradient by one
factor per row and one element per row. The factor moves onto the small operand of the next product.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._formats.operands import Head
from .._plain import loss as plain
from .._runtime.dtypes import sum_dtype
from .dense import add_product, write_product
from .library import backward_of, inner, ops, pin
from .logits import HEAD, HEAD_BUNDLES, fake_head_gradients, head_flags, head_gradients, padded_width


@inner(
    f"_logit_exps({HEAD}, Tensor token_weight, float z_loss, int width) -> (Tensor, Tensor, Tensor)",
    plain=plain.logit_exps,
    program=lambda: _kernels.head.logits.logit_exps,
    varying=("x", "labels", "token_weight"),
    bundles=HEAD_BUNDLES,
)
def _logit_exps(x: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, then a `[T, width]` matrix and row factors whose product is the raw logits' gradient."""
    losses, factors = (x.new_empty(x.shape[0], dtype=sum_dtype(x.dtype)) for _ in range(2))
    return losses, x.new_empty(x.shape[0], width), factors


def _kept_rows(x: Tensor) -> int:
    """How many rows of exponentials take the memory of the weight gradient's fp32 sum."""
    return x.shape[1] * sum_dtype(x.dtype).itemsize // x.element_size()


def _weight_sum(stash: Tensor, w: Tensor) -> Tensor:
    return stash.flatten().view(sum_dtype(stash.dtype))[: w.numel()].view(w.shape)


def _chunk_rows(x: Tensor) -> int:
    """Equal chunks, long enough that traffic on the fp32 sum hides behind their product."""
    tokens = x.shape[0]
    count = -(-tokens // min(max(_kept_rows(x), 2048), 4096))
    return -(-tokens // (count * 128)) * 128


def _fake_summed_loss(x: Tensor, w: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
    """The loss, its gradients for `x` and the bias, the row factors, and a stash for the weight's gradient.

    The stash holds the exponentials if they fit, and backward then multiplies them. Otherwise it holds the finished
    sum. One shape serves both cases, so a graph with a dynamic token count needs no guard.
    """
    pin(x.shape[1], *w.shape)
    want_x, want_w, want_bias = wanted
    wide = sum_dtype(x.dtype)
    return (
        x.new_empty((), dtype=wide),
        x.new_empty(x.shape[0] if want_x else 0, x.shape[1]),
        x.new_empty(w.shape[0] if want_bias else 0, dtype=wide),
        x.new_empty(x.shape[0], dtype=wide),
        x.new_empty(torch.sym_min(x.shape[0], _kept_rows(x)) if want_w else 0, padded_width(w.shape[0])),
    )


def _summed_loss(head: Head, token_weight: Tensor, z_loss: float, wanted: list[bool]) -> tuple[Tensor, ...]:
    x, w, bias, labels, softcap, scale = head
    tokens, vocabulary = x.shape[0], w.shape[0]
    want_x, want_w, want_bias = wanted
    wide, width = sum_dtype(x.dtype), padded_width(vocabulary)
    keeps = want_w and tokens <= _kept_rows(x)
    sums = want_w and not keeps
    losses, factors = (x.new_empty(tokens, dtype=wide) for _ in range(2))
    dx = x.new_empty(tokens if want_x else 0, x.shape[1])
    d_bias = x.new_zeros(vocabulary if want_bias else 0, dtype=wide)
    stash = x.new_empty(_kept_rows(x) if sums else 0, width)
    if sums:
        stash.flatten()[_kept_rows(x) * vocabulary :].zero_()

    step = max(tokens, 1) if keeps or tokens == 0 else _chunk_rows(x)
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        losses[chunk], exps, factors[chunk] = ops._logit_exps(
            x[chunk], w, bias, labels[chunk], softcap, scale, token_weight[chunk], z_loss, width
        )
        grad = exps[:, :vocabulary]
        if want_x:
            unscaled = torch.empty_like(dx[chunk], dtype=wide)
            write_product(unscaled, grad, w)
            dx[chunk] = ops._scale_rows(unscaled, factors[chunk], x.dtype)
            del unscaled
        if want_bias:
            add_product(d_bias.unsqueeze(0), factors[chunk].to(x.dtype).unsqueeze(0), grad)
        if sums:
            scaled = ops._scale_rows(x[chunk], factors[chunk], x.dtype)
            add_product(_weight_sum(stash, w), grad.T, scaled, first=start == 0)
        if keeps:
            stash = exps
        del exps, grad
    return losses.sum(), dx, d_bias, factors, stash


def _summed_loss_backward(
    x: Tensor,
    w: Tensor,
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
        dw = x.new_empty(w.shape, dtype=w_dtype)
        write_product(dw, stash[:, : w.shape[0]].T, ops._scale_rows(x, factors * upstream, x.dtype))
    else:
        dw = ops._scale_rows(_weight_sum(stash, w), upstream.expand(w.shape[0]), w_dtype)
    dx = dx if want_x else dx[:0]
    return (
        ops._scale_rows(dx, upstream.expand(dx.shape[0]), x.dtype),
        dw,
        (d_bias if want_bias else d_bias[:0]) * upstream,
    )


inner(
    f"_summed_loss({HEAD}, Tensor token_weight, float z_loss, bool[] wanted, Tensor? master)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    everywhere=_summed_loss,
    bundles=HEAD_BUNDLES,
)(_fake_summed_loss)
inner(
    "_summed_loss_backward(Tensor x, Tensor w, Tensor upstream, Tensor dx, Tensor d_bias, Tensor factors, Tensor stash,"
    " ScalarType w_dtype, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    everywhere=_summed_loss_backward,
)(fake_head_gradients)


def _save(
    ctx: Any,
    output: tuple[Tensor, ...],
    head: Head,
    token_weight: Tensor,
    z_loss: float,
    wanted: list[bool],
    master: Tensor | None,
) -> None:
    x, w, bias, labels, ctx.softcap, ctx.scale = head
    ctx.z_loss, ctx.made, ctx.w_dtype = z_loss, wanted, (w if master is None else master).dtype
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, w, bias, labels, token_weight, *output[1:])


@backward_of("_summed_loss", setup=_save)
def _gradient(ctx: Any, names: set[str], upstream: Tensor, *unused: None) -> dict[str, Tensor]:
    x, w, bias, labels, token_weight, *made = ctx.saved_tensors
    wanted = head_flags(names)
    if any(want and not have for want, have in zip(wanted, ctx.made, strict=True)):  # exported with other flags
        made = ops._summed_loss(x, w, bias, labels, ctx.softcap, ctx.scale, token_weight, ctx.z_loss, wanted, None)[1:]
    return head_gradients(ops._summed_loss_backward(x, w, upstream, *made, ctx.w_dtype, wanted), bias)
