"""Per-token statistics of a linear head's logits, and their backward pass, which recomputes slices of the logits."""

from typing import Any

import torch
from torch import Tensor

from .._plain import loss as plain
from .._runtime.dtypes import sum_dtype
from .dense import add_product, write_product
from .library import backward_of, inner, ops, pin

HEAD = "Tensor x, Tensor w, Tensor? bias, Tensor labels, float softcap, float scale"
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
    program="head.logits.logit_stats",
)
def _logit_stats(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, ...]:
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
    program="head.logit_grad.logit_grad",
)
def _logit_grad(x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    """`p * (d_lse - d_entropy * log p) + d_picked * onehot + d_total * class_weight`, back through the softcap."""
    return x.new_empty(x.shape[0], w.shape[0])


def _part(tensor: Tensor | None, part: slice) -> Tensor | None:
    return None if tensor is None else tensor[part]


def _fp16_gain(upstream: list[Tensor | None], class_weight: Tensor | None) -> Tensor:
    """A power of two that lifts the logits' gradient into fp16's range, however small the upstream one is."""
    _, _, d_total, _ = upstream
    peaks = [grad.abs().amax() for grad in upstream if grad is not None]
    if d_total is not None and class_weight is not None:
        peaks.append(d_total.abs().amax() * class_weight.abs().amax())
    return torch.exp2((10 - torch.stack(peaks).amax().log2().ceil()).clamp(max=100))


def _stats_backward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softcap: float,
    scale: float,
    class_weight: Tensor | None,
    lse: Tensor,
    d_lse: Tensor,
    d_picked: Tensor,
    d_total: Tensor | None,
    d_entropy: Tensor | None,
    w_dtype: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Walks the vocabulary, so that each slice of the weight's gradient is written once and only `dx` is summed."""
    tokens, vocabulary = x.shape[0], w.shape[0]
    want_x, want_w, want_bias = wanted
    wide = sum_dtype(x.dtype)
    dx = x.new_zeros(tokens if want_x else 0, x.shape[1], dtype=wide)
    dw = x.new_empty(vocabulary if want_w else 0, x.shape[1], dtype=w_dtype)
    d_bias = x.new_zeros(vocabulary if want_bias else 0, dtype=wide)
    if tokens == 0:
        return dx.to(x.dtype), dw.zero_(), d_bias

    upstream = [d_lse, d_picked, d_total, d_entropy]
    factor: Tensor | None = None
    if x.dtype == torch.float16:
        gain = _fp16_gain(upstream, class_weight)
        factor = scale / gain
    upstream = [None if grad is None else grad * (scale if factor is None else gain) for grad in upstream]

    chunks = [slice(start, start + _SLICE_TOKENS) for start in range(0, tokens, _SLICE_TOKENS)]
    width = max(256, _SLICE_BYTES // (min(tokens, _SLICE_TOKENS) * x.element_size()) // 256 * 256)
    direct = len(chunks) == 1 and factor is None
    for start in range(0, vocabulary, width):
        classes = slice(start, start + width)
        total = None if direct or not want_w else torch.zeros_like(dw[classes], dtype=wide)
        for chunk in chunks:
            grad = ops._logit_grad(
                x[chunk], w[classes], _part(bias, classes), labels[chunk] - start, softcap, scale,
                _part(class_weight, classes), lse[chunk], *(_part(each, chunk) for each in upstream),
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


def fake_head_gradients(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For ops whose last arguments are the weight gradient's dtype and which gradients are wanted."""
    w_dtype, (want_x, want_w, want_bias) = rest[-2:]
    return (
        x.new_empty(x.shape[0] if want_x else 0, x.shape[1]),
        x.new_empty(w.shape[0] if want_w else 0, x.shape[1], dtype=w_dtype),
        x.new_empty(w.shape[0] if want_bias else 0, dtype=sum_dtype(x.dtype)),
    )


inner(
    f"_logit_stats_backward({HEAD}, Tensor? class_weight, Tensor lse, Tensor d_lse, Tensor d_picked, Tensor? d_total,"
    " Tensor? d_entropy, ScalarType w_dtype, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    plain=_stats_backward,
)(fake_head_gradients)


def note_weight(ctx: Any, inputs: tuple[Any, ...]) -> None:
    """Record where the weight's gradient goes, for an op that starts with `HEAD` and ends with the master weight."""
    ctx.weight_position = 1 if inputs[-1] is None else len(inputs) - 1
    ctx.w_dtype = inputs[ctx.weight_position].dtype


def wanted_gradients(ctx: Any) -> list[bool]:
    return [ctx.needs_input_grad[position] for position in (0, ctx.weight_position, 2)]


def by_position(ctx: Any, gradients: tuple[Tensor, Tensor, Tensor], bias: Tensor | None) -> dict[int, Tensor]:
    dx, dw, d_bias = gradients
    found = {0: dx, ctx.weight_position: dw, 2: d_bias if bias is None else d_bias.to(bias.dtype)}
    return {position: gradient for position, gradient in found.items() if ctx.needs_input_grad[position]}


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w, bias, labels, ctx.softcap, ctx.scale, class_weight, ctx.has_total, ctx.has_entropy, _ = inputs
    lse, _, _, entropy, _ = output
    note_weight(ctx, inputs)
    ctx.save_for_backward(x, w, bias, labels, class_weight, lse, entropy)


@backward_of("_logit_stats", setup=_save)
def _gradient(
    ctx: Any, d_lse: Tensor | None, d_picked: Tensor | None, d_total: Tensor | None, d_entropy: Tensor | None, _: None
) -> dict[int, Tensor]:
    x, w, bias, labels, class_weight, lse, entropy = ctx.saved_tensors
    d_lse, d_picked = (torch.zeros_like(lse) if grad is None else grad for grad in (d_lse, d_picked))
    d_total, d_entropy = d_total if ctx.has_total else None, d_entropy if ctx.has_entropy else None
    if d_entropy is not None:
        d_lse = d_lse - d_entropy * entropy
    gradients = ops._logit_stats_backward(
        x, w, bias, labels, ctx.softcap, ctx.scale, class_weight, lse, d_lse, d_picked, d_total, d_entropy,
        ctx.w_dtype, wanted_gradients(ctx),
    )  # fmt: skip
    return by_position(ctx, gradients, bias)
