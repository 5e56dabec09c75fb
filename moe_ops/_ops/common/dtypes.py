"""The dtype rule: activations decide, and a weight is cast by one visible node that its gradient bypasses."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._values.operands import Target
from .library import backward_of, call, inner, needs_grad


def operand_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a product's operands: autocast's if it is on (it leaves fp64 alone), else the activations'."""
    kind = x.device.type
    if x.dtype != torch.float64 and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def is_transposed(w: Tensor) -> bool:
    """Whether the second-to-last dimension is the dense one."""
    return w.stride(-1) != 1 and w.stride(-2) == 1


def target_of(w: Tensor, master: Tensor | None) -> Target:
    return Target((w if master is None else master).dtype, is_transposed(w))


@inner(
    "_cast(Tensor w, ScalarType dtype) -> Tensor",
    everywhere=lambda w, dtype: w.new_empty(w.shape, dtype=dtype).copy_(w),
)
def _cast(w: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike `Tensor.to`, Inductor neither repeats this in each consumer nor recomputes it in backward."""
    return w.new_empty(w.shape, dtype=dtype)


@backward_of("_cast", setup=lambda ctx, output: None)
def _gradient(ctx: Any, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    """A decomposed program has lost the `detach` and the master weight, so its gradient comes this way."""
    return {"w": grad}


@functools.cache
def _warn_of_widening() -> None:
    warnings.warn(
        "moe_ops: 16-bit weights are being widened to fp32 because the activations are fp32, which is slow. "
        "If rows were multiplied by fp32 probabilities, cast the result back.",
        stacklevel=2,
    )


def cast_weight(w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weight as an operand, and the tensor that receives its gradient if that is another one.

    Inner ops take both, so that an fp32 weight's gradient comes from the accumulator without passing through `dtype`.
    """
    if w.dtype == dtype:
        return w, None
    if w.element_size() == 2 and dtype == torch.float32:
        _warn_of_widening()
    data = w.detach()
    operand = call("_cast", data.mT, dtype).mT if is_transposed(w) else call("_cast", data, dtype)
    return operand, w if needs_grad(w) else None
