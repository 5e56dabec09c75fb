"""The activations as device functions. `A` is a `Formula`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime.runner import Runner
from ..._runtime.scoping import constants_key
from ..._values.activations import Activation
from .tiles import HAS_PTX, alternate_columns, load_patch, patch_at, read_number


class Formula(NamedTuple):
    """What is constant about an activation."""

    curve: str
    layout: str
    # The device function of an `Epilogue`.
    APPLY: Any = None
    # Whether the results are rounded to bf16, which hides the error of the card's own tanh.
    ROUGH: bool = False
    # The activation's columns, for a function with stores of its own.
    WIDTH: int = 0

    @property
    def cache_key(self) -> str:
        return constants_key(self)


class Clamp(NamedTuple):
    """What is not. Each is an fp32 number, or points to a pair whose first is `alpha` and whose second is `limit`."""

    alpha: Any
    limit: Any


def activation_arguments(run: Runner, activation: Activation, dtype: torch.dtype) -> tuple[Formula, Clamp | None]:
    """For a kernel whose operands have `dtype`."""
    numbers = activation.alpha, activation.limit
    if not activation.is_clamped:
        clamp = None
    elif activation.clamp is not None:
        clamp = Clamp._make([run.contiguous(activation.clamp)] * 2)
    else:
        clamp = Clamp._make(run.full((2,), each, dtype) if dtype == torch.float64 else each for each in numbers)
    return Formula(activation.curve, activation.layout, ROUGH=dtype == torch.bfloat16), clamp


@triton.jit
def sigmoid(value: tl.tensor) -> tl.tensor:
    """`exp2` and `rsqrt` are one instruction each, where `exp` and a division add range checks."""
    root = tl.rsqrt(1 + tl.exp2(value * -1.4426950408889634))
    return root * root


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
    alpha, limit = read_number(clamp.alpha, 0, gate.dtype), read_number(clamp.limit, 1, gate.dtype)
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
def _soft_cap(value: tl.tensor, cap: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """`cap * tanh(value / cap)` and its slope."""
    if HAS_PTX and A.ROUGH:
        unit = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [value * (1 / cap)], tl.float32, True, 1)
        return cap * unit, 1 - unit * unit
    else:
        ratio = value * (1 / cap)
        fading, square = tl.exp2(tl.abs(ratio) * -2.8853900817779268), ratio * ratio
        root = tl.rsqrt(1 + fading)
        share = root * root
        # `1 - fading` cancels near 0, where a series takes its place.
        series = value * (1 + square * (square * (2 / 15) - 1 / 3))
        is_small = square < (1e-5 if value.dtype == tl.float64 else 0.01)
        capped = tl.where(value < 0, -cap, cap) * (1 - fading) * share
        return tl.where(is_small, series, capped), 4 * fading * share * share


@triton.jit
def _soft_capped(gate: tl.tensor, up: tl.tensor, clamp: Clamp, A: tl.constexpr) -> tl.tuple:
    capped, cap_slope = _soft_cap(gate, read_number(clamp.alpha, 0, gate.dtype), A)
    factor, factor_slope = _soft_cap(up, read_number(clamp.limit, 1, gate.dtype), A)
    share = sigmoid(gate)
    curve = capped * share
    return curve * factor, (cap_slope * share + curve * (1 - share)) * factor, curve * factor_slope


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, clamp: Clamp, A: tl.constexpr) -> tl.tuple:
    """The activation and its derivatives by `gate` and by `up`. Ungated layouts ignore `up`."""
    if A.curve == "softcap":
        return _soft_capped(gate, up, clamp, A)
    elif clamp is not None:
        return _clamped(gate, up, clamp, A)
    else:
        curve, slope = _curve(gate, A)
        if A.layout == "ungated":
            return curve, slope, slope
        else:
            return curve * up, slope * up, curve


@triton.jit
def load_gate_and_up(
    hidden: tl.tensor, rows: tl.tuple, col: tl.tensor, I: tl.constexpr, BN: tl.constexpr, A: tl.constexpr
) -> tl.tuple:
    """What `BN` of the activation's `I` columns are made of. `rows` are those of `patch_at`."""
    if A.layout == "interleaved":
        return alternate_columns(load_patch(hidden, patch_at(rows, 2 * col, 2 * BN), 2 * I, 2 * I, ""))
    else:
        STRIDE: tl.constexpr = 2 * I if A.layout == "halves" else I
        patch = patch_at(rows, col, BN)
        gate = load_patch(hidden, patch, STRIDE, I, "")
        return gate, load_patch(hidden + I, patch, STRIDE, I, "") if A.layout == "halves" else gate
