"""The Python functions: keyword arguments and named results over `torch.ops.moe`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _ops  # noqa: F401  (defines torch.ops.moe)
from ._ops.arguments import activated, refuse_tensors


class Routing(NamedTuple):
    """Where each slot's row lies. All four are int32, and -1 means none."""

    row_of_slot: Tensor  # [T, k]
    slot_of_row: Tensor  # [R]
    offsets: Tensor  # [E]: each group's end, padding included
    counts: Tensor  # [E]: the slots that asked for each expert, before any drop


class TokenStats(NamedTuple):
    """Statistics of each token's distribution, shaped like the target."""

    logprob: Tensor  # of the target; 0 where it is ignored
    lse: Tensor
    entropy: Tensor
    argmax: Tensor  # the lowest on a tie


def _maps(op: str, routing: Routing) -> tuple[Tensor, Tensor]:
    if not isinstance(routing, (tuple, list)) or len(routing) < 2:
        got = "a tensor" if isinstance(routing, Tensor) else type(routing).__name__
        raise TypeError(f"moe_ops.{op}: routing must be the Routing that route() returns, got {got}")
    return routing[0], routing[1]


def route(expert_ids: Tensor, num_experts: int, *, align: int = 1, capacity: int | None = None) -> Routing:
    """Order the slots of `expert_ids` `[T, k]` by expert, then by slot.

    An id outside `[0, num_experts)` drops its slot, and so does an expert that already has `capacity` slots.
    Each group is padded to a multiple of `align` rows.
    """
    return Routing(*torch.ops.moe.route(expert_ids, num_experts, align, capacity))


def route_mask(mask: Tensor, num_rows: int, *, align: int = 1) -> Routing:
    """Route by a mask `[T, E]` that has at most `num_rows` set entries; the last in sorted order lose if it has more.

    Slots and probabilities are then `[T, E]`.
    """
    return Routing(*torch.ops.moe.route_mask(mask, num_rows, align))


def permute(x: Tensor, routing: Routing) -> Tensor:
    """Copy tokens `[T, H]` to their rows `[R, H]`. Rows without a slot are zeros."""
    return torch.ops.moe.permute(x, *_maps("permute", routing))


def permute_probs(probs: Tensor, routing: Routing) -> Tensor:
    """Move probabilities `[T, k]` to their rows `[R]`. Rows without a slot get 0."""
    return torch.ops.moe.permute_probs(probs, *_maps("permute_probs", routing))


def unpermute(rows: Tensor, routing: Routing, probs: Tensor | None = None) -> Tensor:
    """Sum each token's rows, `[R, H]` to `[T, H]`, weighted by `probs` `[T, k]` if given."""
    return torch.ops.moe.unpermute(rows, *_maps("unpermute", routing), probs)


def sort_chunks(rows: Tensor, sizes: Tensor, order: Tensor) -> Tensor:
    """Cut the first dimension into chunks of `sizes` and put chunk `order[i]` i-th. Rows past the last are zeros."""
    return torch.ops.moe.sort_chunks(rows, sizes, order)


def grouped_mm(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    fp8: str | None = None,
) -> Tensor:
    """Multiply each group of rows of `x` `[R, K]` by its matrix in `w` `[E, K, N]`, and add its `bias` `[E, N]`.

    `offsets` `[E]` holds each group's end. Rows past the last come out as zeros. With `fp8` set to `"tensor"`, `"row"`
    or `"block"`, the product and both gradient products run in fp8 under that scaling recipe.
    """
    return torch.ops.moe.grouped_mm(x, w, offsets, bias, out_dtype, fp8)


def grouped_mm_wgrad_(out: Tensor, x: Tensor, dy: Tensor, offsets: Tensor) -> None:
    """Add the weight gradient of `grouped_mm`, `x.T @ dy` for each group, into the fp32 buffer `out` `[E, K, N]`."""
    torch.ops.moe.grouped_mm_wgrad_(out, x, dy, offsets)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str | Callable[[Tensor], Tensor] = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    fp8: str | None = None,
    capacity: int | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """The expert layer: each token `[T, H]` goes through the MLPs in `expert_ids` `[T, k]`, summed by `probs`.

    `w_up` is `[E, 2I, H]` with the gate half first, or `[E, I, H]` for an ungated activation; `w_down` is `[E, H, I]`.
    `activation` is `"swiglu"`, `"geglu"`, `"geglu_tanh"`, `"reglu"`, `"swiglu_oss"` (interleaved, with `alpha` and
    `limit`), the ungated `"relu2"`, `"gelu"`, `"silu"`, `"relu"`, or a function from the up projection to `[R, I]`.
    """
    refuse_tensors("experts", alpha=alpha, limit=limit)
    if not callable(activation):
        return torch.ops.moe.experts(
            x, expert_ids, probs, w_up, w_down, activation, up_bias, down_bias, fp8, capacity, alpha, limit
        )
    routing = Routing(
        *torch.ops.moe._route_layer(x, expert_ids, probs, w_up, w_down, up_bias, down_bias, fp8, capacity)
    )
    hidden = grouped_mm(permute(x, routing), w_up.mT, routing.offsets, up_bias, fp8=fp8)
    hidden = activated("experts", activation, hidden, w_down.shape[2])
    rows = grouped_mm(hidden, w_down.mT, routing.offsets, down_bias, fp8=fp8)
    return unpermute(rows, routing, probs)


def quantize(x: Tensor, block: Sequence[int], *, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """fp8 data `q` and fp32 scales of the rank of `x`, with `x ~ q * scale`. Neither has a gradient.

    One scale covers a `block` of the last two dimensions, where -1 means the whole of one. `q` keeps the layout of `x`.
    """
    return torch.ops.moe.quantize(x, block, dtype)


def scaled_grouped_mm(
    xq: Tensor,
    wq: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = True,
) -> Tensor:
    """`grouped_mm` of fp8 operands, with scales per tensor, per row or per block. The result has no gradient.

    With tensor or row scales, Hopper sums in about 14 bits unless `use_fast_accum` is false. That is slower, and is
    needed where the terms of a sum mostly share their sign.
    """
    return torch.ops.moe.scaled_grouped_mm(xq, wq, x_scale, w_scale, offsets, bias, out_dtype, use_fast_accum)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    low_memory: bool = False,
) -> Tensor:
    """The cross-entropy of a linear head over `input` `[..., H]`, without holding all of its logits.

    Logits are `(input @ linear_weight.T + linear_bias) * logit_scale`, then `softcap * tanh(logits / softcap)`.
    `weight` `[V]` weights the classes, and `z_loss * lse**2` is added to each counted token's loss. The mean over no
    counted token is 0. `low_memory` spends a fourth product to keep next to nothing for backward.
    """
    refuse_tensors(
        "linear_cross_entropy", label_smoothing=label_smoothing, softcap=softcap, logit_scale=logit_scale, z_loss=z_loss
    )
    return torch.ops.moe.linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        reduction,
        ignore_index,
        label_smoothing,
        softcap,
        logit_scale,
        z_loss,
        low_memory,
    )


def token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> TokenStats:
    """Each token's log-probability, log-sum-exp and entropy, all differentiable, and its argmax. No logits are kept."""
    refuse_tensors("token_logprobs", softcap=softcap, logit_scale=logit_scale)
    return TokenStats(
        *torch.ops.moe.token_logprobs(input, linear_weight, target, linear_bias, ignore_index, softcap, logit_scale)
    )
