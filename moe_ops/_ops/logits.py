"""Per-token statistics of a linear head's logits, and their backward pass, which recomputes slices of the logits."""

from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._formats.operands import Head, Upstream
from .._plain import loss as plain
from .._runtime.dtypes import sum_dtype
from .dense import add_product, write_product
from .library import backward_of, inner, ops, pin

HEAD = "Tensor x, Tensor w, Tensor? bias, Tensor labels, float softcap, float scale"
HEAD_BUNDLES: dict[str, Any] = dict(head=Head, upstream=Upstream)
# A slice of the logits' gradient covers at most this many bytes and tokens.
_SLICE_BYTES = 192 << 20
_SLICE_TOKENS = 1 << 16


def padded_width(vocabulary: int) -> int:
    """The row length of a matrix of logits. Aligned rows allow wide loads and TMA."""
    return -(-vocabulary // 64) * 64


@inner(
    f"_logit_stats({HEAD}, Tensor? class_weight, bool want_total, bool want_entropy, Tensor? master)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    plain=plain.logit_stats,
    program=lambda: _kernels.head.logits.logit_stats,
    varying=("x", "labels"),
    bundles=HEAD_BUNDLES,
)
def _logit_stats(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    """The log-sum-exp, the label's logit, the class-weighted total of the logits, the entropy and the argmax.

    A label outside the vocabulary picks 0, and so is whatever is not wanted. A `softcap` of 0 means none.
    """
    pin(x.shape[1], *w.shape)
    floats = (x.new_empty(x.shape[0], dtype=sum_dtype(x.dtype)) for _ in range(4))
    return *floats, x.new_empty(x.shape[0], dtype=torch.int64)


@inner(
    f"_logit_grad({HEAD}, Tensor? class_weight, Tensor lse, Tensor d_lse, Tensor d_picked, Tensor? d_total,"
    " Tensor? d_entropy) -> Tensor",
    plain=plain.logit_grad,
    program=lambda: _kernels.head.logit_grad.logit_grad,
    varying=("x", "labels", *Upstream._fields),
    bundles=HEAD_BUNDLES,
)
def _logit_grad(x: Tensor, w: Tensor) -> Tensor:
    """`p * (d_lse - d_entropy * log p) + d_picked * onehot + d_total * class_weight`, back through the softcap."""
    return x.new_empty(x.shape[0], w.shape[0])


def _part(tensor: Tensor | None, part: slice) -> Tensor | None:
    return None if tensor is None else tensor[part]


def _fp16_gain(upstream: Upstream, class_weight: Tensor | None) -> Tensor:
    """A power of two that lifts the logits' gradient into fp16's range, however small the upstream one is."""
    _, *grads = upstream
    d_total = upstream.d_total
    peaks = [grad.abs().amax() for grad in grads if grad is not None]
    if d_total is not None and class_weight is not None:
        peaks.append(d_total.abs().amax() * class_weight.abs().amax())
    return torch.exp2((10 - torch.stack(peaks).amax().log2().ceil()).clamp(max=100))


def _stats_backward(
    head: Head, class_weight: Tensor | None, upstream: Upstream, w_dtype: torch.dtype, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Walks the vocabulary, so that each slice of the weight's gradient is written once and only `dx` is summed."""
    x, w, bias, labels, softcap, scale = head
    lse, *grads = upstream
    tokens, vocabulary = x.shape[0], w.shape[0]
    want_x, want_w, want_bias = wanted
    wide = sum_dtype(x.dtype)
    dx = x.new_zeros(tokens if want_x else 0, x.shape[1], dtype=wide)
    dw = x.new_empty(vocabulary if want_w else 0, x.shape[1], dtype=w_dtype)
    d_bias = x.new_zeros(vocabulary if want_bias else 0, dtype=wide)
    if tokens == 0:
        return dx.to(x.dtype), dw.zero_(), d_bias

    factor: Tensor | None = None
    if x.dtype == torch.float16:
        gain = _fp16_gain(upstream, class_weight)
        factor = scale / gain
    grads = [None if grad is None else grad * (scale if factor is None else gain) for grad in grads]

    chunks = [slice(start, start + _SLICE_TOKENS) for start in range(0, tokens, _SLICE_TOKENS)]
    width = max(256, _SLICE_BYTES // (min(tokens, _SLICE_TOKENS) * x.element_size()) // 256 * 256)
    direct = len(chunks) == 1 and factor is None
    for start in range(0, vocabulary, width):
        classes = slice(start, start + width)
        total = None if direct or not want_w else torch.zeros_like(dw[classes], dtype=wide)
        for chunk in chunks:
            grad = ops._logit_grad(
                x[chunk], w[classes], _part(bias, classes), labels[chunk] - start, softcap, scale,
                _part(class_weight, classes), lse[chunk], *(_part(each, chunk) for each in grads),
            )  # fmt: skip
            if want_x:
                add_product(dx[chunk], grad, w[classes])
            if total is not None:
                add_product(total, grad.T, x[chunk])
            elif want_w:
                write_product(dw[classes], grad.T, x)
            if want_bias:
                d_bias[classes] += grad.sum(0, dtype=wide)
            del grad
        if total is not None:
            dw[classes] = total if factor is None else total.mul_(factor)
    if factor is not None:
        dx *= factor
        d_bias *= factor
    return dx.to(x.dtype), dw, d_bias


def fake_head_gradients(
    x: Tensor, w: Tensor, w_dtype: torch.dtype, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    want_x, want_w, want_bias = wanted
    return (
        x.new_empty(x.shape[0] if want_x else 0, x.shape[1]),
        x.new_empty(w.shape[0] if want_w else 0, x.shape[1], dtype=w_dtype),
        x.new_empty(w.shape[0] if want_bias else 0, dtype=sum_dtype(x.dtype)),
    )


inner(
    f"_logit_stats_backward({HEAD}, Tensor? class_weight, Tensor lse, Tensor d_lse, Tensor d_picked, Tensor? d_total,"
    " Tensor? d_entropy, ScalarType w_dtype, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    everywhere=_stats_backward,
    bundles=HEAD_BUNDLES,
)(fake_head_gradients)


def head_flags(wanted: set[str]) -> list[bool]:
    """Whether the input, the weight and the bias want a gradient, as the head's ops take it."""
    return ["x" in wanted, bool(wanted & {"w", "master"}), "bias" in wanted]


def head_gradients(gradients: tuple[Tensor, Tensor, Tensor], bias: Tensor | None) -> dict[str, Tensor]:
    dx, dw, d_bias = gradients
    return {"x": dx, "w": dw, "master": dw, "bias": d_bias if bias is None else d_bias.to(bias.dtype)}


def _save(
    ctx: Any,
    output: tuple[Tensor, ...],
    head: Head,
    class_weight: Tensor | None,
    want_total: bool,
    want_entropy: bool,
    master: Tensor | None,
) -> None:
    x, w, bias, labels, ctx.softcap, ctx.scale = head
    lse, _, _, entropy, _ = output
    ctx.has_total, ctx.has_entropy, ctx.w_dtype = want_total, want_entropy, (w if master is None else master).dtype
    ctx.save_for_backward(x, w, bias, labels, class_weight, lse, entropy)


@backward_of("_logit_stats", setup=_save)
def _gradient(
    ctx: Any,
    wanted: set[str],
    d_lse: Tensor | None,
    d_picked: Tensor | None,
    d_total: Tensor | None,
    d_entropy: Tensor | None,
    _: None,
) -> dict[str, Tensor]:
    x, w, bias, labels, class_weight, lse, entropy = ctx.saved_tensors
    d_lse, d_picked = (torch.zeros_like(lse) if grad is None else grad for grad in (d_lse, d_picked))
    d_total, d_entropy = d_total if ctx.has_total else None, d_entropy if ctx.has_entropy else None
    if d_entropy is not None:
        d_lse = d_lse - d_entropy * entropy
    gradients = ops._logit_stats_backward(
        x, w, bias, labels, ctx.softcap, ctx.scale, class_weight, lse, d_lse, d_picked, d_total, d_entropy,
        ctx.w_dtype, head_flags(wanted),
    )  # fmt: skip
    return head_gradients(gradients, bias)
