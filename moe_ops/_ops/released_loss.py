"""The head's inner ops of release 0.1, which exported programs may hold, written on today's."""

from typing import Any

import torch
from torch import Tensor

from .._values.head import Head, Pulls, Stats, Wants, Weighting
from .head import Rule, on_device
from .library import composite, ops, parameters_of

_HEAD = "Tensor x, Tensor w, Tensor? bias, Tensor labels, float softcap, float scale"
_UPSTREAM = "Tensor? class_weight, Tensor lse, Tensor d_lse, Tensor d_picked, Tensor? d_total, Tensor? d_entropy"


def _with_head(schema: str) -> Any:
    """Defines an op that starts with `_HEAD` by a function that takes a `Head`. A `softcap` of 0 means none."""

    def register(function: Any) -> Any:
        def call(
            x: Tensor, w: Tensor, bias: Tensor | None, labels: Tensor, softcap: float, scale: float, **named: Any
        ) -> Any:
            return function(Rule(softcap or None, scale).head(x, w, bias)._replace(labels=labels), **named)

        names = [each.name for each in parameters_of(schema)]
        return composite(schema)(lambda *arguments: call(**dict(zip(names, arguments, strict=True))))

    return register


def _picked(head: Head, stats: Stats) -> Tensor:
    assert head.labels is not None
    return torch.where((head.labels >= 0) & (head.labels < head.w.shape[0]), stats.logprob + stats.lse, 0)


@_with_head(
    f"_logit_stats({_HEAD}, Tensor? class_weight, bool want_total, bool want_entropy, Tensor? master)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def _logit_stats(
    head: Head, class_weight: Tensor | None, want_total: bool, want_entropy: bool, master: Tensor | None
) -> tuple[Tensor, ...]:
    stats = Stats(*ops._token_stats(*head, class_weight, *Wants(want_total, want_entropy), master))
    return stats.lse, _picked(head, stats), stats.total, stats.entropy, stats.argmax


def _pulls(
    head: Head, lse: Tensor, d_lse: Tensor, d_picked: Tensor, d_total: Tensor | None, d_entropy: Tensor | None
) -> Pulls:
    log_p = (_picked(head, Stats(*ops._token_stats(*head, None, *Wants(), None))) - lse).clamp(min=-1e4)
    at_label = log_p.exp() * (d_lse if d_entropy is None else d_lse - d_entropy * log_p) + d_picked
    return Pulls(lse=lse, spread=d_lse, at_label=at_label, d_entropy=d_entropy, d_total=d_total, top=None, at_top=None)


@_with_head(f"_logit_grad({_HEAD}, {_UPSTREAM}) -> Tensor")
def _logit_grad(head: Head, class_weight: Tensor | None, **upstream: Any) -> Tensor:
    return ops._stats_grad(*head, class_weight, *_pulls(head, **upstream))


@_with_head(
    f"_logit_stats_backward({_HEAD}, {_UPSTREAM}, ScalarType w_dtype, bool[] wanted) -> (Tensor, Tensor, Tensor)"
)
def _logit_stats_backward(
    head: Head, class_weight: Tensor | None, w_dtype: torch.dtype, wanted: list[bool], **upstream: Any
) -> tuple[Tensor, ...]:
    return ops._token_stats_backward(*head, class_weight, *_pulls(head, **upstream), w_dtype, wanted)


def _weighting(head: Head, token_weight: Tensor, z_loss: float) -> Weighting:
    return Weighting(token_weight, None, on_device(z_loss, head.x) if z_loss else None)


@_with_head(f"_logit_exps({_HEAD}, Tensor token_weight, float z_loss, int width) -> (Tensor, Tensor, Tensor)")
def _logit_exps(head: Head, token_weight: Tensor, z_loss: float, width: int) -> tuple[Tensor, ...]:
    return ops._loss_exps(*head, *_weighting(head, token_weight, z_loss), width)


@_with_head(
    f"_summed_loss({_HEAD}, Tensor token_weight, float z_loss, bool[] wanted, Tensor? master)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def _summed_loss(
    head: Head, token_weight: Tensor, z_loss: float, wanted: list[bool], master: Tensor | None
) -> tuple[Tensor, ...]:
    return ops._reduced_loss(*head, *_weighting(head, token_weight, z_loss), wanted, master)


@composite(
    "_summed_loss_backward(Tensor x, Tensor w, Tensor upstream, Tensor dx, Tensor d_bias, Tensor factors, Tensor stash,"
    " ScalarType w_dtype, bool[] wanted) -> (Tensor, Tensor, Tensor)"
)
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
) -> tuple[Tensor, ...]:
    return ops._reduced_loss_backward(x, w, None, upstream, dx, d_bias, factors, stash, w_dtype, wanted)
