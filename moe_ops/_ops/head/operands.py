"""What the ops of a linear head share: its place in their schemas, its checks, and its gradients."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.dtypes import sum_dtype
from ..._values.head import Head, Marks, Pulls, Wants, Weighting
from ..common.arguments import is_finite
from ..common.checks import FLOATS, Checks
from ..common.dtypes import cast_weight, operand_dtype
from ..common.library import needs_grad
from .labels import as_rows

HEAD = "Tensor x, Tensor w, Tensor? bias, Tensor? labels, Tensor? scale, Tensor? cap, Tensor? count"
HEAD_BUNDLES: dict[str, Any] = dict(
    head=Head,
    pulls=Pulls,
    weighting=Weighting,
    wants=lambda want_total, want_entropy, want_squares: Wants(want_total, want_entropy, want_squares),
)


def padded_width(vocabulary: int) -> int:
    """The row length of a matrix of logits. Aligned rows allow wide loads and TMA."""
    return -(-vocabulary // 64) * 64


def on_device(value: float, x: Tensor, divisor: float = 1.0) -> Tensor:
    """A float option as one element, in the dtype of the sums over `x`."""
    if isinstance(value, torch.SymFloat) or isinstance(divisor, torch.SymFloat):
        # A graph keeps a float symbolic only where it meets a tensor in arithmetic.
        return x.new_ones(1, dtype=sum_dtype(x.dtype)) * value / divisor
    return x.new_full((1,), value / divisor, dtype=sum_dtype(x.dtype))


class Rule(NamedTuple):
    """How a product becomes logits."""

    softcap: float | None
    logit_scale: float
    temperature: float = 1.0

    def check(self, check: Checks, prefix: str = "") -> None:
        softcap, scale, temperature = self
        if softcap is not None and not (softcap > 0 and is_finite(softcap)):
            check.that(False, lambda: f"{prefix}softcap must be positive or None, got {float(softcap)}")
        if not is_finite(scale):
            check.that(False, lambda: f"{prefix}logit_scale must be finite, got {float(scale)}")
        if not (temperature > 0 and is_finite(temperature)):
            check.that(False, lambda: f"temperature must be positive and finite, got {float(temperature)}")

    def head(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Head:
        """Dividing capped logits by the temperature is dividing both the scale and the cap by it."""
        softcap, scale, temperature = self
        unscaled = scale == 1 and temperature == 1
        return Head(
            x=x,
            w=w,
            bias=bias,
            labels=None,
            scale=None if unscaled else on_device(scale, x, temperature),
            cap=None if softcap is None else on_device(softcap, x, temperature),
            count=None,
        )


class Linear(NamedTuple):
    """A head's arguments as the caller gave them. `prefix` starts their names."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    prefix: str = ""

    def check(self, check: Checks, vocabulary: int | None = None) -> None:
        input, weight, bias, prefix = self
        name, owner = f"{prefix}input", prefix or "linear_"
        check.tensor(name, input, FLOATS)
        check.at_least(f"the rank of {name} [..., H]", input.ndim, 1)
        check.tensor(f"{owner}weight", weight, FLOATS, "V, H", vocabulary, input.shape[-1])
        check.at_least("V, the vocabulary,", weight.shape[0], 1)
        check.at_least(f"H, the width of {name},", input.shape[-1], 1)
        check.tensor(f"{owner}bias", bias, FLOATS, "V", weight.shape[0])
        check.row_limit("the number of tokens", math.prod(input.shape[:-1]))

    def wanted(self) -> list[bool]:
        return [needs_grad(tensor) for tensor in (self.input, self.weight, self.bias)]

    def head(self, rule: Rule, dtype: torch.dtype | None = None) -> tuple[Head, Tensor | None]:
        """The operands, and the tensor that receives the weight's gradient if that is another one."""
        dtype, x = dtype or operand_dtype(self.input), self.input
        w, master = cast_weight(self.weight, dtype)
        x = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return rule.head(x.to(dtype), w, self.bias), master


# What the public ops share.
LINEAR_BUNDLES: dict[str, Any] = dict(
    linear=lambda input, linear_weight, linear_bias: Linear(input, linear_weight, linear_bias), rule=Rule
)


def with_marks(head: Head, marks: Marks, compact: bool) -> Head:
    if compact:
        return head._replace(x=as_rows(head.x, marks), labels=marks.labels, count=marks.count)
    return head._replace(labels=marks.labels)


def fake_head_gradients(
    x: Tensor, w: Tensor, w_dtype: torch.dtype, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    want_x, want_w, want_bias = wanted
    return (
        x.new_empty(x.shape[0] if want_x else 0, x.shape[1]),
        x.new_empty(w.shape[0] if want_w else 0, x.shape[1], dtype=w_dtype),
        x.new_empty(w.shape[0] if want_bias else 0, dtype=sum_dtype(x.dtype)),
    )


def head_flags(wanted: set[str]) -> list[bool]:
    """Whether the input, the weight and the bias want a gradient, as the head's ops take it."""
    return ["x" in wanted, bool(wanted & {"w", "master"}), "bias" in wanted]


def head_gradients(gradients: tuple[Tensor, Tensor, Tensor], bias: Tensor | None) -> dict[str, Tensor]:
    dx, dw, d_bias = gradients
    return {"x": dx, "w": dw, "master": dw, "bias": d_bias if bias is None else d_bias.to(bias.dtype)}


def taken(kind: Any, saved: Iterator[Tensor | None]) -> Any:
    """The named tuple `kind`, from the next of some saved tensors."""
    return kind._make(next(saved) for _ in kind._fields)
