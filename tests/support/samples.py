"""The shared shapes, and the expert layer and the loss in each of their spellings."""

import pytest
import torch
import torch.nn.functional as F

import moe_ops

from . import reference

T, k, E, H, I, V = 16, 2, 3, 16, 16, 5
R = T * k
# e4m3 rounds to 3 bits and e5m2 to 2, and a gradient goes through two such roundings.
FP8_TOLERANCE = 0.08


def product_arguments(make, ends, rows=R):
    """`x`, `w`, `offsets` and `bias`."""
    return make.data(rows, H), make.data(E, H, I, scale=H**-0.5), make.ints(ends), make.data(E, I)


def layer_arguments(make, ids):
    """`x`, `expert_ids`, `probs`, `w_up`, `w_down`, `up_bias` and `down_bias`."""
    weights = make.data(E, 2 * I, H, scale=H**-0.5), make.data(E, H, I, scale=I**-0.5)
    tokens = make.data(len(ids), H), ids.to(make.device), make.probs(*ids.shape)
    return *tokens, *weights, make.data(E, 2 * I), make.data(E, H)


def head_arguments(make, labels):
    """`input`, `linear_weight`, `target` and `linear_bias`."""
    return make.data(*labels.shape, H), make.data(V, H, scale=H**-0.5), labels.to(make.device), make.data(V)


def swiglu(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


def _mlps(x, routing, w_up, w_down, up_bias, down_bias):
    hidden = moe_ops.grouped_mm(moe_ops.permute(x, routing), w_up.mT, routing.offsets, up_bias)
    return moe_ops.grouped_mm(swiglu(hidden), w_down.mT, routing.offsets, down_bias)


def fused(x, ids, probs, w_up, w_down, up_bias, down_bias, **options):
    return moe_ops.experts(x, ids, probs, w_up, w_down, up_bias=up_bias, down_bias=down_bias, **options)


def with_a_callable(*arguments):
    return fused(*arguments, activation=swiglu)


def padded(x, ids, probs, *parameters):
    routing = moe_ops.route(ids, len(parameters[0]), align=4)
    rows = _mlps(x, routing, *parameters)
    return moe_ops.unpermute((rows * moe_ops.permute_probs(probs, routing)[:, None]).to(rows.dtype), routing)


def by_mask(x, ids, probs, *parameters):
    chosen = ids[:, :, None] == torch.arange(len(parameters[0]), device=ids.device)
    routing = moe_ops.route_mask(chosen.any(1), ids.numel())
    return moe_ops.unpermute(_mlps(x, routing, *parameters), routing, torch.where(chosen, probs[:, :, None], 0).sum(1))


def expert_loop(x, ids, probs, w_up, w_down, up_bias, down_bias):
    return reference.experts(x, ids, probs, w_up, w_down, up_bias=up_bias, down_bias=down_bias)


LAYERS = (fused, with_a_callable, padded, by_mask)
every_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)


def mean_loss(x, w, labels, bias, api=moe_ops):
    return api.linear_cross_entropy(x, w, labels, linear_bias=bias)


def low_memory_loss(x, w, labels, bias, api=moe_ops):
    return api.linear_cross_entropy(x, w, labels, linear_bias=bias, low_memory=True)


def token_losses(x, w, labels, bias, api=moe_ops):
    return api.linear_cross_entropy(x, w, labels, linear_bias=bias, reduction="none")


def negated_logprobs(x, w, labels, bias, api=moe_ops):
    return -api.token_logprobs(x, w, labels, linear_bias=bias)[0]


def unfused(loss):
    return lambda *arguments: loss(*arguments, api=reference)


LOSSES = (mean_loss, low_memory_loss, token_losses, negated_logprobs)
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)


def is_zero(*tensors):
    """A NaN is not."""
    return not any(bool((tensor != 0).any()) for tensor in tensors)
