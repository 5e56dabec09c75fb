"""Epilogues of the layer's two fused products, as values that the Triton and the Gluon kernels both take.

A kernel finds the tiles and moves them, and an epilogue's function computes. The function receives tiles in the
kernel's own layout, so it must derive every tensor from its arguments: Gluon has no `tl.arange` or `tl.full`.

after the up projection       (gate, up, weight, patch, extras, A) -> the down projection's input
after the down's backward     (upstream, gate, up, weight, patch, extras, A) -> `Derivatives`

`weight` is a column of the rows' probabilities, and `patch` says where the tiles lie, for stores of the function's own.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime.runner import Runner
from ..._values.activations import Activation
from .activation import Clamp, Formula, activate, activation_arguments
from .tiles import Patch, store_patch


class Epilogue(NamedTuple):
    # The constants, with the function as `APPLY`.
    formula: Formula
    # A named tuple of the numbers and tensors that the function takes as `extras`, or `None`.
    extras: Any
    # That of the tiles which the kernel stores for it.
    dtype: torch.dtype

    @property
    def inputs(self) -> int:
        """Columns of the up projection for each column of the activation."""
        return 1 if self.formula.layout == "ungated" else 2

    def arguments(self) -> dict[str, Any]:
        return dict(A=self.formula, extras=self.extras)


class Derivatives(NamedTuple):
    weighted: Any  # the activation times its row's probability
    of_gate: Any
    of_up: Any
    terms: Any  # each row sums to its probability's gradient


class Gradients(NamedTuple):
    """What backward writes, each `None` if it is not wanted."""

    d_hidden: Any  # the pre-activation's gradient
    weighted: Any
    terms: Any  # [R, n]: the sums of `Derivatives.terms` over each tile of columns
    d_up: Any = None  # the second half of the pre-activation's gradient, if `d_hidden` is to hold only the first


@triton.jit
def weighted_activation(
    gate: tl.tensor, up: tl.tensor, weight: tl.tensor, patch: Patch, extras: Clamp, A: tl.constexpr
) -> tl.tensor:
    return activate(gate, up, extras, A)[0] * weight


@triton.jit
def activation_gradient(
    upstream: tl.tensor, gate: tl.tensor, up: tl.tensor, weight: tl.tensor, patch: Patch, extras: Clamp, A: tl.constexpr
) -> Derivatives:
    value, by_gate, by_up = activate(gate, up, extras, A)
    scaled = upstream * weight
    return Derivatives(value * weight, scaled * by_gate, scaled * by_up, upstream * value)


def _of_activation(function: Any, run: Runner, activation: Activation, dtype: torch.dtype) -> Epilogue:
    formula, clamp = activation_arguments(run, activation, dtype)
    return Epilogue(formula._replace(APPLY=function), clamp, dtype)


def activating(run: Runner, activation: Activation, dtype: torch.dtype) -> Epilogue:
    return _of_activation(weighted_activation, run, activation, dtype)


def differentiating(run: Runner, activation: Activation, dtype: torch.dtype) -> Epilogue:
    return _of_activation(activation_gradient, run, activation, dtype)


@triton.jit
def store_gradients(
    out: Gradients, found: Derivatives, patch: Patch, I: tl.constexpr, A: tl.constexpr, POLICY: tl.constexpr
) -> None:
    """All but the terms, and an interleaved gradient, for which each kernel has a layout of its own."""
    if out.weighted is not None:
        store_patch(out.weighted, found.weighted, patch, I, I, POLICY)
    if out.d_hidden is not None and A.layout != "interleaved":
        STRIDE: tl.constexpr = 2 * I if A.layout == "halves" and out.d_up is None else I
        store_patch(out.d_hidden, found.of_gate, patch, STRIDE, I, POLICY)
        if A.layout == "halves":
            store_patch(out.d_hidden + I if out.d_up is None else out.d_up, found.of_up, patch, STRIDE, I, POLICY)
