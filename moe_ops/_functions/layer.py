"""The grouped products and the expert layer."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._formats.encoded import QuantizedWeight, quantize_weight
from .._ops.common.adapters import Adapters, adapters_of, spelled
from .._ops.common.arguments import clamp_of
from .._ops.common.encodings import stand_in
from .._ops.gemm.quantized import multiply_encoded
from .._ops.layer.arguments import stored_parts
from .._ops.layer.eager import experts_at_once
from .._ops.layer.routed import run_layer
from .._ops.layer.steps import Options, Parameters
from .._ops.quant.prequantized import prequantize
from .._runtime import invariance
from .._values.operands import LoRA, Maps
from .._values.prequantized import Prequantized

__all__ = [
    "LoRA",
    "QuantizedWeight",
    "expert_ops",
    "experts",
    "grouped_mlp",
    "grouped_mm",
    "grouped_mm_wgrad_",
    "prequantize",
    "quantize",
    "quantize_weight",
    "scaled_grouped_mm",
]

_Weight = Tensor | QuantizedWeight | Prequantized


def grouped_mm(
    x: Tensor,
    w: Tensor | QuantizedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    fp8: str | None = None,
    lora: LoRA | None = None,
) -> Tensor:
    """Multiply each group of rows of `x` `[R, K]` by its matrix in `w` `[E, K, N]`, and add its `bias` `[E, N]`.

    `offsets` `[E]` holds each group's end. Rows past the last come out as zeros. With `fp8` set to `"tensor"`, `"row"`
    or `"block"`, the product and both gradient products run in fp8 under that scaling recipe. `lora` adapts
    `w.mT`, so its `a` is `[E, r, K]` and its `b` is `[E, N, r]`. `w` may be the `mT` of a `QuantizedWeight`.
    """
    if fp8 is not None:
        invariance.is_on()  # for Dynamo's guard
    if isinstance(w, QuantizedWeight):
        adapter = spelled("grouped_mm", "lora", lora)
        return multiply_encoded(x, w, offsets, bias, out_dtype=out_dtype, fp8=fp8, lora=adapter)
    if lora is not None:
        return torch.ops.moe.lora_grouped_mm(x, w, offsets, *spelled("grouped_mm", "lora", lora), bias, out_dtype, fp8)
    return torch.ops.moe.grouped_mm(x, w, offsets, bias, out_dtype, fp8)


def grouped_mm_wgrad_(out: Tensor, x: Tensor, dy: Tensor, offsets: Tensor) -> None:
    """Add the weight gradient of `grouped_mm`, `x.T @ dy` for each group, into the fp32 buffer `out` `[E, K, N]`."""
    torch.ops.moe.grouped_mm_wgrad_(out, x, dy, offsets)


def _as_stored(w: _Weight) -> TypeGuard[QuantizedWeight]:
    return isinstance(w, QuantizedWeight) and not w.transposed


def _are_dense(*weights: Any) -> bool:
    return not any(isinstance(w, (QuantizedWeight, Prequantized)) for w in weights)


def _last_arguments(adapters: Adapters | None, clamp: Tensor | None, w_gate: Any = None) -> tuple[Any, ...]:
    """Those that end an op's schema, without the ones that are not needed."""
    last = (clamp, w_gate) if w_gate is not None else () if clamp is None else (clamp,)
    return () if adapters is None and not last else (*(Adapters() if adapters is None else adapters), *last)


def stand_ins(op: str, x: Tensor, w_gate: Any, w_up: Any, w_down: Any, name: str | None) -> tuple[Tensor, Tensor]:
    """What the checks take for the two projections' weights."""
    up, down = stand_in(w_up), stand_in(w_down)
    return up if w_gate is None else torch.ops.moe._stacked(x, stand_in(w_gate), up, down, name, op), down


def experts(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    w_up: _Weight,
    w_down: _Weight,
    *,
    w_gate: _Weight | None = None,
    activation: str | Callable[[Tensor], Tensor] = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    fp8: str | None = None,
    capacity: int | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    """The expert layer: each token `[T, H]` goes through the MLPs in `expert_ids` `[T, k]`, summed by `probs`.

    `w_up` is `[E, 2I, H]` with the gate half first, or `[E, I, H]` for an ungated activation; `w_down` is `[E, H, I]`.
    With `w_gate` `[E, I, H]`, `w_up` is only the second half, while `up_bias` and `up_lora` stay those of the whole.
    `activation` is `"swiglu"`, `"geglu"`, `"geglu_tanh"`, `"reglu"`; `"swiglu_clamp_before"` or `"swiglu_clamp_after"`
    with `limit`; `"swiglu_oss"` (interleaved), `"swiglu_oss_halves"` or `"swiglu_softcap"` with `alpha` and `limit`;
    the ungated `"relu2"`, `"gelu"`, `"silu"`, `"relu"`; or a function from the up projection to `[R, I]`. `up_lora` and
    `down_lora` adapt the two projections, whose weights are never merged with them. Each weight may be a
    `QuantizedWeight`, or under `fp8` come from `prequantize`.
    """
    weights, curve, loras = (w_up, w_down, up_bias, down_bias), (activation, alpha, limit), (up_lora, down_lora)
    if (out := experts_at_once(x, expert_ids, probs, weights, curve, loras, w_gate, fp8, capacity)) is not None:
        return out
    if fp8 is not None:
        invariance.is_on()  # for Dynamo's guard
    alpha, limit, clamp = clamp_of("experts", x, activation, alpha, limit)
    adapters, name = adapters_of("experts", up_lora, down_lora), None if callable(activation) else activation
    if name is not None:
        settings = name, up_bias, down_bias, fp8, capacity, alpha, limit, *_last_arguments(adapters, clamp, w_gate)
        if _are_dense(w_gate, w_up, w_down):
            return torch.ops.moe.experts(x, expert_ids, probs, w_up, w_down, *settings)
        if w_gate is None and _as_stored(w_up) and _as_stored(w_down):
            (up, of_up), (down, of_down) = stored_parts(w_up), stored_parts(w_down)
            return torch.ops.moe.quantized_experts(x, expert_ids, probs, up, down, *of_up, *of_down, *settings)
    like = stand_ins("experts", x, w_gate, w_up, w_down, name)
    if name is not None:
        torch.ops.moe._check_layer(x, expert_ids, probs, *like, name, alpha, limit)
    *maps, _ = torch.ops.moe._route_layer(x, expert_ids, probs, *like, up_bias, down_bias, fp8, capacity)
    if adapters is not None:
        torch.ops.moe._check_adapters(*like, *adapters, "experts")
    options = Options(activation, alpha, limit, fp8, adapters=adapters, clamp=clamp)
    return run_layer("experts", x, Maps(*maps), probs, Parameters(*weights), options, w_gate)


def grouped_mlp(
    x: Tensor,
    w_up: _Weight,
    w_down: _Weight,
    offsets: Tensor,
    *,
    w_gate: _Weight | None = None,
    activation: str | Callable[[Tensor], Tensor] = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    fp8: str | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
) -> Tensor:
    """Each group of the rows `x` `[R, H]` goes through its expert's MLP: `experts` for rows that are sorted already.

    `offsets` `[E]` holds each group's end, and rows past the last come out as zeros. The rest is as in `experts`.
    """
    op = "grouped_mlp"
    if fp8 is not None:
        invariance.is_on()  # for Dynamo's guard
    alpha, limit, clamp = clamp_of(op, x, activation, alpha, limit)
    adapters, name = adapters_of(op, up_lora, down_lora), None if callable(activation) else activation
    if name is not None and _are_dense(w_gate, w_up, w_down):
        settings = name, up_bias, down_bias, fp8, alpha, limit, *_last_arguments(adapters, clamp, w_gate)
        return torch.ops.moe.grouped_mlp(x, w_up, w_down, offsets, *settings)
    like = stand_ins(op, x, w_gate, w_up, w_down, name)
    torch.ops.moe._check_sorted(x, offsets, *like, up_bias, down_bias, fp8, name, alpha, limit)
    if adapters is not None:
        torch.ops.moe._check_adapters(*like, *adapters, op)
    options = Options(activation, alpha, limit, fp8, adapters=adapters, clamp=clamp)
    return run_layer(
        op, x, Maps(None, None, offsets), None, Parameters(w_up, w_down, up_bias, down_bias), options, w_gate
    )


def expert_ops() -> list[Any]:
    """The ops that make the experts' products in any form of the layer, for a policy of selective checkpointing."""
    moe = torch.ops.moe
    separate = moe._grouped_mm, moe._adapted_mm, moe._quantized_mm, moe._quantized_fp8_mm, moe._fp8_mm
    return [op.default for op in (moe._experts, *separate)]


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
    use_fast_accum: bool = False,
) -> Tensor:
    """`grouped_mm` of fp8 operands, with scales per tensor, per row or per block. The result has no gradient.

    With tensor or row scales, `use_fast_accum` leaves the whole sum to the tensor cores, which keep about 14 bits. That
    is a little faster, and loses several percent where the terms of a long sum mostly share their sign.
    """
    return torch.ops.moe.scaled_grouped_mm(xq, wq, x_scale, w_scale, offsets, bias, out_dtype, use_fast_accum)
