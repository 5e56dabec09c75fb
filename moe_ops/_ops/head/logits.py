"""Per-token statistics of a linear head's logits, and their backward pass, which recomputes slices of the logits.

With a frozen head, forward can instead keep each token's gradient of its log-probability, which backward only scales.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import loss as plain
from ..._runtime.dtypes import sum_dtype
from ..._values.head import FLOOR, Head, Pulls, Stats, Wants
from ..common.library import backward_of, call, inner, pin
from .dense import add_input_gradient, add_weight_gradient, input_gradient, joined, weight_gradient, write_product
from .operands import HEAD, HEAD_BUNDLES, fake_head_gradients, head_flags, head_gradients, padded_width, taken

_WANTS = "bool want_total, bool want_entropy, bool want_squares"
_STATS = ", ".join(["Tensor"] * len(Stats._fields))
_PULLS = "Tensor lse, Tensor spread, Tensor at_label, Tensor? d_entropy, Tensor? d_total, Tensor? top, Tensor? at_top"
# A slice of the logits' gradient covers at most this many bytes and tokens.
_SLICE_BYTES = 264 << 20
_SLICE_TOKENS = 1 << 16
# The rows of exponentials that a frozen head holds at once: enough tiles of the input's gradient to fill a card.
_FROZEN_ROWS = 2048


@inner(
    f"_token_stats({HEAD}, Tensor? class_weight, {_WANTS}, Tensor? master) -> ({_STATS})",
    plain=plain.token_stats,
    program=lambda: _kernels.head.rows.token_stats,
    varying=("x", "labels"),
    bundles=HEAD_BUNDLES,
)
def _token_stats(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    pin(x.shape[1], *w.shape)
    dtypes = (torch.int64 if name == "argmax" else sum_dtype(x.dtype) for name in Stats._fields)
    return tuple(x.new_empty(x.shape[0], dtype=dtype) for dtype in dtypes)


@inner(
    f"_stats_and_exps({HEAD}, {_WANTS}, int width) -> ({_STATS}, Tensor, Tensor)",
    plain=plain.stats_and_exps,
    program=lambda: _kernels.head.rows.stats_and_exps,
    varying=("x", "labels"),
    bundles=HEAD_BUNDLES,
)
def _stats_and_exps(x: Tensor, w: Tensor, width: int) -> tuple[Tensor, ...]:
    """The last two are a matrix and row factors, whose product is the gradient of `logprob` for the raw logits."""
    return *_token_stats(x, w), x.new_empty(x.shape[0], width), x.new_empty(x.shape[0], dtype=sum_dtype(x.dtype))


@inner(
    f"_counted_direction({HEAD}, {_WANTS}, int width) -> ({_STATS}, Tensor)",
    plain=plain.counted_direction,
    program=lambda: _kernels.head.rows.counted_direction,
    varying=("x", "labels"),
    bundles=HEAD_BUNDLES,
)
def _counted_direction(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    """A chunk of `_frozen_stats` with a `count`. A chunk without counted rows costs only the host, so it is one op."""
    return *_token_stats(x, w), x.new_empty(x.shape)


def _chunk_direction(head: Head, wants: Wants) -> tuple[Tensor, ...]:
    vocabulary = head.w.shape[0]
    if head.count is not None:
        return call("_counted_direction", *head, *wants, padded_width(vocabulary))
    *stats, exps, factors = call("_stats_and_exps", *head, *wants, padded_width(vocabulary))
    return *stats, input_gradient(exps[:, :vocabulary], head.w, factors, None)


def _stats_and_direction(head: Head, wants: Wants) -> tuple[Tensor, ...]:
    chunks = [_chunk_direction(part, wants) for _, part in head.chunks(_FROZEN_ROWS)]
    if not chunks:
        return _frozen_stats(head.x, head.w)
    return tuple(joined(list(parts)) for parts in zip(*chunks, strict=True))


@inner(f"_frozen_stats({HEAD}, {_WANTS}) -> ({_STATS}, Tensor)", everywhere=_stats_and_direction, bundles=HEAD_BUNDLES)
def _frozen_stats(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    """The statistics, and the gradient of each token's `logprob` for its input."""
    return *_token_stats(x, w), x.new_empty(x.shape)


@inner(
    f"_stats_grad({HEAD}, Tensor? class_weight, {_PULLS}) -> Tensor",
    plain=plain.stats_grad,
    program=lambda: _kernels.head.logit_grad.stats_grad,
    varying=("x", "labels", *Pulls._fields),
    bundles=HEAD_BUNDLES,
)
def _stats_grad(x: Tensor, w: Tensor) -> Tensor:
    """What `Pulls` describes, back through the cap but not through the scale."""
    return x.new_empty(x.shape[0], w.shape[0])


def _part(tensor: Tensor | None, part: slice) -> Tensor | None:
    return None if tensor is None else tensor[part]


def _gradients_in(pulls: Pulls) -> dict[str, Tensor]:
    return {name: each for name, each in pulls._asdict().items() if each is not None and name not in ("lse", "top")}


def _fp16_gain(pulls: Pulls, class_weight: Tensor | None) -> Tensor:
    """A power of two that lifts the logits' gradient into fp16's range, however small the upstream one is."""
    peaks = [grad.abs().amax() for grad in _gradients_in(pulls).values()]
    if pulls.d_total is not None and class_weight is not None:
        peaks.append(pulls.d_total.abs().amax() * class_weight.abs().amax())
    return torch.exp2((10 - torch.stack(peaks).amax().log2().ceil()).clamp(max=100))


def _stats_backward(
    head: Head, class_weight: Tensor | None, pulls: Pulls, w_dtype: torch.dtype, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Walks the vocabulary, so that each slice of the weight's gradient is written once and only `dx` is summed."""
    x, w = head.x, head.w
    tokens, vocabulary = x.shape[0], w.shape[0]
    want_x, want_w, want_bias = wanted
    wide = sum_dtype(x.dtype)
    if tokens == 0:
        dx, dw, d_bias = fake_head_gradients(x, w, w_dtype, wanted)
        return dx, dw.zero_(), d_bias.zero_()
    dx = x.new_empty(tokens if want_x else 0, x.shape[1], dtype=wide)
    dw = x.new_empty(vocabulary if want_w else 0, x.shape[1], dtype=w_dtype)
    d_bias = x.new_zeros(vocabulary if want_bias else 0, dtype=wide)

    gain, factor = head.scale, None
    if x.dtype == torch.float16:
        gain = _fp16_gain(pulls, class_weight)
        factor = (1 if head.scale is None else head.scale) / gain
    if gain is not None:
        pulls = pulls._replace(**{name: grad * gain for name, grad in _gradients_in(pulls).items()})

    chunks = [(rows, part, [_part(each, rows) for each in pulls]) for rows, part in head.chunks(_SLICE_TOKENS)]
    width = max(256, _SLICE_BYTES // (min(tokens, _SLICE_TOKENS) * x.element_size()) // 256 * 256)
    direct = len(chunks) == 1 and factor is None
    for start in range(0, vocabulary, width):
        classes = slice(start, start + width)
        total = None if direct or not want_w else torch.zeros_like(dw[classes], dtype=wide)
        for rows, part, own_pulls in chunks:
            assert part.labels is not None
            part = part._replace(w=w[classes], bias=_part(head.bias, classes), labels=part.labels - start)
            shifted = Pulls._make(own_pulls)
            shifted = shifted if shifted.top is None else shifted._replace(top=shifted.top - start)
            grad = call("_stats_grad", *part, _part(class_weight, classes), *shifted)
            if want_x:
                add_input_gradient(dx[rows], grad, part.w, part.count, first=start == 0)
            if total is not None:
                add_weight_gradient(total, grad, part.x, part.count)
            elif want_w and part.count is None:
                write_product(dw[classes], grad.T, x)
            elif want_w:
                dw[classes] = weight_gradient(grad, x, part.count, w_dtype)
            if want_bias and part.count is None:
                d_bias[classes] += grad.sum(0, dtype=wide)
            elif want_bias:
                d_bias[classes] += call("_group_sum", grad, part.count, wide, None, None, 1).squeeze(0)
            del grad
        if total is not None:
            dw[classes] = total if factor is None else total.mul_(factor)
    if factor is not None:
        dx *= factor
        d_bias *= factor
    return dx.to(x.dtype), dw, d_bias


inner(
    f"_token_stats_backward({HEAD}, Tensor? class_weight, {_PULLS}, ScalarType w_dtype, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor)",
    everywhere=_stats_backward,
    bundles=HEAD_BUNDLES,
)(fake_head_gradients)


def _pulls(labels: Tensor, stats: Stats, grads: dict[str, Tensor]) -> Pulls:
    """`grads` holds the gradients that exist, by the statistic's name."""
    zero = torch.zeros_like(stats.lse)
    d_lse, d_entropy = grads.get("lse", zero), grads.get("entropy")
    d_logprob, d_top = grads.get("logprob", zero), grads.get("top_logprob", zero)
    if "top_logprob" in grads:
        same = labels == stats.argmax
        d_logprob, d_top = d_logprob + torch.where(same, d_top, 0), torch.where(same, 0, d_top)

    def at(log_p: Tensor, own: Tensor, other: Tensor) -> Tensor:
        """The gradient of a class whose log-probability has the gradient `own`."""
        pull = d_lse - other
        if d_entropy is not None:
            pull = pull - d_entropy * (log_p.clamp(min=-1e4) + stats.entropy)
        return log_p.exp() * pull - own * log_p.expm1()

    spread = d_lse - d_logprob - d_top
    has_top = d_entropy is not None or "top_logprob" in grads
    return Pulls(
        lse=stats.lse.clamp(min=FLOOR),
        spread=spread if d_entropy is None else spread - d_entropy * stats.entropy,
        at_label=at(stats.logprob, d_logprob, d_top),
        d_entropy=d_entropy,
        d_total=grads.get("total"),
        top=stats.argmax if has_top else None,
        at_top=at(stats.top_logprob, d_top, d_logprob) if has_top else None,
    )


def _save(
    ctx: Any,
    output: tuple[Tensor, ...],
    head: Head,
    wants: Wants,
    class_weight: Tensor | None = None,
    master: Tensor | None = None,
) -> None:
    results = iter(output)
    stats, direction = taken(Stats, results), next(results, None)
    ctx.w_dtype = (head.w if master is None else master).dtype
    ctx.made = dict(logprob=True, lse=True, entropy=wants.entropy, top_logprob=wants.entropy, total=wants.total)
    ctx.mark_non_differentiable(stats.squares, *([] if direction is None else [direction]))
    ctx.save_for_backward(*head, *stats._replace(total=None, squares=None), class_weight, direction)


@backward_of("_token_stats", setup=_save)
@backward_of("_frozen_stats", setup=_save)
def _gradient(ctx: Any, wanted: set[str], *upstream: Tensor | None) -> dict[str, Tensor]:
    saved = iter(ctx.saved_tensors)
    head, stats = taken(Head, saved), taken(Stats, saved)
    class_weight, direction = saved
    named = zip(Stats._fields, upstream, strict=False)
    grads = {name: grad for name, grad in named if grad is not None and ctx.made.get(name)}
    if "logprob" in grads:
        # A product, so that the NaN that a stray label brings reaches the gradients.
        grads["logprob"] = grads["logprob"] * ((head.labels >= 0) & (head.labels < head.w.shape[0]))
    if direction is not None and wanted == {"x"} and set(grads) == {"logprob"}:
        return {"x": call("_scale_rows", direction, grads["logprob"], direction.dtype)}
    pulls = _pulls(head.labels, stats, grads)
    gradients = call("_token_stats_backward", *head, class_weight, *pulls, ctx.w_dtype, head_flags(wanted))
    return head_gradients(gradients, head.bias)
