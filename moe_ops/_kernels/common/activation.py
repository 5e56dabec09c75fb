"""The activations as device functions, and the kernel for their backward pass."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._plain.activations import ACTIVATIONS
from ..._runtime.dtypes import sum_dtype
from ..._runtime.runner import Config, Runner, block_for, cdiv, sum_type
from .tiles import alternate_columns, row_probs


@triton.jit
def sigmoid(value: tl.tensor) -> tl.tensor:
    """`exp2` and `rsqrt` are one instruction each, where `exp` and a division add range checks."""
    root = tl.rsqrt(1 + tl.exp2(value * -1.4426950408889634))
    return root * root


@triton.jit
def _curve(value: tl.tensor, CURVE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tuple:
    """A curve and its slope. Comparisons stand in for `minimum` and `maximum`, which would hide a NaN."""
    if CURVE == "silu":
        gate = sigmoid(value)
        result = value * gate
        slope = gate + result * (1 - gate)
    elif CURVE == "gelu":
        gate = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
        result = value * gate
        slope = gate + value * 0.3989422804014327 * tl.exp(-0.5 * value * value)
    elif CURVE == "gelu_tanh":
        square = value * value
        gate = sigmoid(value * 1.5957691216057308 * (1 + 0.044715 * square))
        result = value * gate
        slope = gate + result * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * square)
    elif CURVE == "relu":
        result = tl.where(value < 0, 0.0, value)
        slope = (value > 0).to(value.dtype)
    elif CURVE == "relu2":
        positive = tl.where(value < 0, 0.0, value)
        result = positive * positive
        slope = 2 * positive
    else:
        tl.static_assert(CURVE == "clamped_silu")
        limit = tl.full((), LIMIT, value.dtype)
        capped = tl.where(value > limit, limit, value)
        gate = sigmoid(capped * ALPHA)
        result = capped * gate
        slope = tl.where(value > limit, 0.0, gate + result * ALPHA * (1 - gate))
    return result, slope


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, CURVE: tl.constexpr, LAYOUT: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tuple:
    """The activation and its derivatives by `gate` and by `up`. Ungated layouts ignore `up`."""
    curve, slope = _curve(gate, CURVE, ALPHA, LIMIT)
    if LAYOUT == "ungated":
        return curve, slope, slope
    elif CURVE == "clamped_silu":
        limit = tl.full((), LIMIT, up.dtype)
        factor = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        return curve * factor, slope * factor, tl.where(tl.abs(up) > limit, 0.0, curve)
    else:
        return curve * up, slope * up, curve


@triton.jit
def load_gate_and_up(
    hidden: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    col: tl.tensor,
    I: tl.constexpr,
    BN: tl.constexpr,
    LAYOUT: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tuple:
    """What `BN` activation columns from `col` on are made of, in a contiguous pre-activation. `rows` is `[BM, 1]`."""
    cols = (col + tl.arange(0, BN))[None, :]
    if LAYOUT == "interleaved":
        both = (2 * col + tl.arange(0, 2 * BN))[None, :]
        return alternate_columns(tl.load(hidden + rows * (2 * I) + both, live & (both < 2 * I), other=0.0).to(SUM))
    elif LAYOUT == "halves":
        pointers = hidden + rows * (2 * I) + cols
        mask = live & (cols < I)
        return tl.load(pointers, mask, other=0.0).to(SUM), tl.load(pointers + I, mask, other=0.0).to(SUM)
    else:
        gate = tl.load(hidden + rows * I + cols, live & (cols < I), other=0.0).to(SUM)
        return gate, gate


@triton.jit
def differentiate(
    upstream: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    weight: tl.tensor,
    d_hidden: tl.tensor,
    weighted: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    col: tl.tensor,
    I: tl.constexpr,
    CURVE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Stores a tile of the weighted activation and of its input's gradient, given its own gradient `upstream`.

    Returns the terms of the weight's gradient.
    """
    cols = (col + tl.arange(0, gate.shape[1]))[None, :]
    mask = live & (cols < I)
    value, by_gate, by_up = activate(gate, up, CURVE, LAYOUT, ALPHA, LIMIT)
    if weighted is not None:
        tl.store(weighted + rows * I + cols, value * weight, mask)
    scaled = upstream * weight
    if d_hidden is not None:
        if LAYOUT == "interleaved":
            both = (2 * col + tl.arange(0, 2 * gate.shape[1]))[None, :]
            tl.store(
                d_hidden + rows * (2 * I) + both, tl.interleave(scaled * by_gate, scaled * by_up), live & (both < 2 * I)
            )
        elif LAYOUT == "halves":
            tl.store(d_hidden + rows * (2 * I) + cols, scaled * by_gate, mask)
            tl.store(d_hidden + rows * (2 * I) + I + cols, scaled * by_up, mask)
        else:
            tl.store(d_hidden + rows * I + cols, scaled * by_gate, mask)
    return upstream * value


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def activation_backward_kernel(
    grad: tl.tensor,
    hidden: tl.tensor,
    slot_of_row: tl.tensor,
    probs: tl.tensor,
    d_hidden: tl.tensor,
    weighted: tl.tensor,
    d_probs: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    I: tl.constexpr,
    CURVE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SUM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    weight = row_probs(probs, slot_of_row, index, num_rows, num_slots, SUM)
    rows = index[:, None]
    live = rows < num_rows
    dots = tl.zeros((BM, BN), SUM)
    for col in range(0, I, BN):
        cols = (col + tl.arange(0, BN))[None, :]
        upstream = 0.0 if grad is None else tl.load(grad + rows * I + cols, live & (cols < I), other=0.0).to(SUM)
        gate, up = load_gate_and_up(hidden, rows, live, col, I, BN, LAYOUT, SUM)
        dots += differentiate(
            upstream, gate, up, weight, d_hidden, weighted, rows, live, col, I, CURVE, LAYOUT, ALPHA, LIMIT
        )
    if d_probs is not None:
        tl.store(d_probs + index, tl.sum(dots, 1), index < num_rows)


def activation_constants(activation: str | None, alpha: float, limit: float) -> dict[str, Any]:
    curve, layout = (None, None) if activation is None else ACTIVATIONS[activation]
    return dict(CURVE=curve, LAYOUT=layout, ALPHA=alpha, LIMIT=limit)


def gradient_outputs(run: Runner, hidden: Tensor, width: int, wanted: list[bool]) -> tuple[Tensor, ...]:
    """For the pre-activation's gradient, the weighted activation and the probabilities'. Unwanted ones have no rows."""
    make = run.zeros if run.is_empty(hidden) else run.empty
    kinds = (hidden.shape[1], hidden.dtype), (width, hidden.dtype), (1, sum_dtype(hidden.dtype))
    return tuple(
        make((hidden.shape[0] if want else 0, cols), dtype) for want, (cols, dtype) in zip(wanted, kinds, strict=True)
    )


def activation_backward(
    run: Runner,
    hidden: Tensor,
    grad: Tensor | None,
    slot_of_row: Tensor | None,
    probs: Tensor | None,
    num_slots: int,
    activation: str,
    alpha: float,
    limit: float,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    num_rows, width = hidden.shape[0], hidden.shape[1] // ACTIVATIONS[activation].inputs
    outputs = gradient_outputs(run, hidden, width, wanted)
    if run.is_empty(hidden):
        return outputs
    d_hidden, weighted, d_probs = (out if want else None for out, want in zip(outputs, wanted, strict=True))
    arguments = dict(
        grad=run.dense(grad),
        hidden=run.contiguous(hidden),
        slot_of_row=run.dense(slot_of_row),
        probs=run.dense(probs),
        d_hidden=d_hidden,
        weighted=weighted,
        d_probs=d_probs,
        num_rows=num_rows,
        num_slots=num_slots,
        I=width,
        SUM=sum_type(hidden.dtype),
        **activation_constants(activation, alpha, limit),
    )
    cols = block_for(width, 256 if width % 1024 else 1024)
    rows = 1024 // cols
    run.launch(activation_backward_kernel, arguments, [Config(cdiv(num_rows, rows), dict(BM=rows, BN=cols))])
    return outputs
