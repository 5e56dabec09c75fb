"""The activations as device functions. `A` is a `Formula`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._plain.activations import Activation
from ..._runtime.runner import Runner
from .tiles import alternate_columns, read_number


class Formula(NamedTuple):
    """What is constant about an activation."""

    curve: str
    layout: str


class Clamp(NamedTuple):
    """What is not. Each is an fp32 number, or points to a pair whose first is `alpha` and whose second is `limit`."""

    alpha: Any
    limit: Any


class Patch(NamedTuple):
    """Where a tile of the activation lies."""

    rows: Any  # [BM, 1], int64
    live: Any  # [BM, 1]
    col: Any


class Gradients(NamedTuple):
    """What backward writes, each `None` if it is not wanted."""

    d_hidden: Any  # the pre-activation's gradient
    weighted: Any  # the activation times its row's probability
    terms: Any  # [R, n]: each row sums to its probability's gradient
    d_up: Any = None  # the second half of the pre-activation's gradient, if `d_hidden` is to hold only the first


def activation_arguments(run: Runner, activation: Activation, dtype: torch.dtype) -> dict[str, Any]:
    """For a kernel whose operands have `dtype`."""
    numbers = activation.alpha, activation.limit
    if not activation.is_clamped:
        clamp = None
    elif activation.clamp is not None:
        clamp = Clamp._make([run.contiguous(activation.clamp)] * 2)
    else:
        clamp = Clamp._make(run.full((2,), each, dtype) if dtype == torch.float64 else each for each in numbers)
    return dict(A=Formula(activation.curve, activation.layout), clamp=clamp)


@triton.jit
def sigmoid(value: tl.tensor) -> tl.tensor:
    """`exp2` and `rsqrt` are one instruction each, where `exp` and a division add range checks."""
    root = tl.rsqrt(1 + tl.exp2(value * -1.4426950408889634))
    return root * root


@triton.jit
def read_clamp(clamp: Clamp, DTYPE: tl.constexpr) -> Clamp:
    return Clamp(read_number(clamp.alpha, 0, DTYPE), read_number(clamp.limit, 1, DTYPE))


@triton.jit
def _curve(value: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """A curve and its slope. Comparisons stand in for `minimum` and `maximum`, which would hide a NaN."""
    if A.curve == "silu":
        gate = sigmoid(value)
        result = value * gate
        slope = gate + result * (1 - gate)
    elif A.curve == "gelu":
        gate = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
        result = value * gate
        slope = gate + value * 0.3989422804014327 * tl.exp(-0.5 * value * value)
    elif A.curve == "gelu_tanh":
        square = value * value
        gate = sigmoid(value * 1.5957691216057308 * (1 + 0.044715 * square))
        result = value * gate
        slope = gate + result * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * square)
    elif A.curve == "relu":
        result = tl.where(value < 0, 0.0, value)
        slope = (value > 0).to(value.dtype)
    else:
        tl.static_assert(A.curve == "relu2")
        positive = tl.where(value < 0, 0.0, value)
        result = positive * positive
        slope = 2 * positive
    return result, slope


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor, clamp: Clamp, A: tl.constexpr) -> tl.tuple:
    alpha, limit = read_clamp(clamp, gate.dtype)
    capped = gate if A.curve == "silu_then_clamp" else tl.where(gate > limit, limit, gate)
    scaled = capped * alpha if A.curve == "oss" else capped
    share = sigmoid(scaled)
    curve = capped * share
    is_flat = (curve if A.curve == "silu_then_clamp" else gate) > limit
    slope = tl.where(is_flat, 0.0, share + scaled * share * (1 - share))
    if A.curve == "silu_then_clamp":
        curve = tl.where(is_flat, limit, curve)
    factor = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if A.curve == "oss":
        factor += 1
    return curve * factor, slope * factor, tl.where(tl.abs(up) > limit, 0.0, curve)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, clamp: Clamp, A: tl.constexpr) -> tl.tuple:
    """The activation and its derivatives by `gate` and by `up`. Ungated layouts ignore `up`."""
    if clamp is not None:
        return _clamped(gate, up, clamp, A)
    else:
        curve, slope = _curve(gate, A)
        if A.layout == "ungated":
            return curve, slope, slope
        else:
            return curve * up, slope * up, curve


@triton.jit
def load_gate_and_up(hidden: tl.tensor, patch: Patch, I: tl.constexpr, BN: tl.constexpr, A: tl.constexpr) -> tl.tuple:
    """What `BN` of the activation's `I` columns are made of, in a contiguous pre-activation."""
    rows, live, col = patch
    cols = (col + tl.arange(0, BN))[None, :]
    if A.layout == "interleaved":
        both = (2 * col + tl.arange(0, 2 * BN))[None, :]
        return alternate_columns(tl.load(hidden + rows * (2 * I) + both, live & (both < 2 * I), other=0.0))
    elif A.layout == "halves":
        pointers = hidden + rows * (2 * I) + cols
        mask = live & (cols < I)
        return tl.load(pointers, mask, other=0.0), tl.load(pointers + I, mask, other=0.0)
    else:
        gate = tl.load(hidden + rows * I + cols, live & (cols < I), other=0.0)
        return gate, gate


@triton.jit
def differentiate(
    upstream: tl.tensor,
    inputs: tl.tuple,
    weight: tl.tensor,
    out: Gradients,
    patch: Patch,
    clamp: Clamp,
    I: tl.constexpr,
    A: tl.constexpr,
) -> tl.tensor:
    """Stores a tile of the weighted activation and of its input's gradient, given its own gradient `upstream`.

    `inputs` come from `load_gate_and_up`. Returns the terms of the weight's gradient.
    """
    rows, live, col = patch
    BN: tl.constexpr = upstream.shape[1]
    cols = (col + tl.arange(0, BN))[None, :]
    mask = live & (cols < I)
    value, by_gate, by_up = activate(inputs[0].to(upstream.dtype), inputs[1].to(upstream.dtype), clamp, A)
    if out.weighted is not None:
        tl.store(out.weighted + rows * I + cols, value * weight, mask)
    scaled = upstream * weight
    if out.d_hidden is not None:
        if A.layout == "interleaved":
            both = (2 * col + tl.arange(0, 2 * BN))[None, :]
            pairs = tl.interleave(scaled * by_gate, scaled * by_up)
            tl.store(out.d_hidden + rows * (2 * I) + both, pairs, live & (both < 2 * I))
        elif out.d_up is not None:
            tl.store(out.d_hidden + rows * I + cols, scaled * by_gate, mask)
            tl.store(out.d_up + rows * I + cols, scaled * by_up, mask)
        elif A.layout == "halves":
            tl.store(out.d_hidden + rows * (2 * I) + cols, scaled * by_gate, mask)
            tl.store(out.d_hidden + rows * (2 * I) + I + cols, scaled * by_up, mask)
        else:
            tl.store(out.d_hidden + rows * I + cols, scaled * by_gate, mask)
    return upstream * value
