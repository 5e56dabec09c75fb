"""The operands of the products."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._formats.dense import DENSE, Format
from .._formats.encoded import Encoded
from .._formats.fp8 import Fp8
from .._runtime.dtypes import term_dtype
from .activations import Activation

_Side = TypeVar("_Side")


class LoRA(NamedTuple):
    """A low-rank adapter: expert `e` acts as if its weight `[out, in]` were `w[e] + scale * b[e] @ a[e]`.

    `a` is `[E, r, in]` and `b` is `[E, out, r]`, with any strides and any floating-point dtype.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


def padded_rank(adapter: LoRA) -> int:
    """The tensor cores sum in steps of 16."""
    return -(-int(adapter.a.shape[1]) // 16) * 16


class Packed(NamedTuple):
    """An adapter as the products read it: contiguous, in their dtype, with the rank padded and the scale in `a`.

    Each factor lies as the weight does, `[E, out, in]` or transposed, so that one loop can read both.
    """

    a: Tensor
    b: Tensor

    @staticmethod
    def shapes(adapter: LoRA, transposed: bool) -> list[tuple[int, int, int]]:
        (experts, _, K), cols, rank = adapter.a.shape, adapter.b.shape[1], padded_rank(adapter)
        return [(experts, n, m) if transposed else (experts, m, n) for m, n in ((rank, K), (cols, rank))]

    def adapter(self, transposed: bool) -> LoRA:
        return LoRA(self.a.mT, self.b.mT) if transposed else LoRA(self.a, self.b)


class Rows(NamedTuple):
    """An operand in expert order: `data` itself, or the tokens in `data` seen through a row map."""

    data: Tensor
    slot_of_row: Tensor | None = None
    top_k: int = 1
    scales: Tensor | None = None
    # `rows @ a.mT`, contiguous and in expert order, for a weight that has an adapter.
    projected: Tensor | None = None
    # What fp8 rows were made of, which an adapter and a weight gradient read.
    unquantized: "Rows | None" = None

    @property
    def exact(self) -> "Rows":
        return self.unquantized or self

    @property
    def num_rows(self) -> int:
        return (self.data if self.slot_of_row is None else self.slot_of_row).shape[0]


class Fp8Copies(NamedTuple):
    """A stack `[E, out, in]` in fp8 with its scales, and the same of its transpose. Either pair may be missing."""

    data: Any = None
    scale: Any = None
    back: Any = None
    back_scale: Any = None
    # Without copies: the bits of each expert's largest magnitude, which serve both passes if it has a single scale.
    peaks: Any = None


class Weight(NamedTuple):
    """Each expert's `[K, N]` matrix, and what belongs to it. An `Encoded` weight stands in for `data`."""

    data: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    format: Format = DENSE
    # Adds `(rows @ a.mT) @ b.mT` to a product, which takes it packed.
    adapter: LoRA | None = None
    # The first half of the columns, if it is a tensor of its own. `data` is then the second half.
    gate: Tensor | None = None
    # The recipe under which its products run in fp8, and the copies of `data.mT` that need not be made for them.
    recipe: Fp8 | None = None
    copies: Fp8Copies = Fp8Copies()

    @property
    def cols(self) -> int:
        return self.data.shape[-1] * (1 if self.gate is None else 2)

    def transposed(self) -> "Weight":
        """What a gradient goes back through."""
        scales = None if self.scales is None else self.scales.mT
        adapter = self.adapter and LoRA(self.adapter.b.mT, self.adapter.a.mT, self.adapter.scale)
        copies = Fp8Copies(*self.copies[2:4], *self.copies[:2], self.copies.peaks)
        return Weight(self.data.mT, None, scales, self.format, adapter, None, self.recipe, copies)

    def in_fp8(self, quantize: Callable[..., tuple[Tensor, Tensor]], transpose: Callable[[Tensor], Tensor]) -> "Weight":
        """As its recipe's product reads it, with `K` dense. `quantize` is a `quantize_stack`.

        Backward through a frozen weight's row scales stays in 16 bits: they vary along its reduction.
        """
        recipe, w = self.recipe, self.data
        if recipe is None:
            return self
        if self.copies.data is not None:
            data, scales = self.copies.data.mT, self.copies.scale.mT
        elif not isinstance(w, Encoded):
            data, scales = quantize(w, recipe.weight_block)
        elif w.transposed:
            data, scales = w.data.mT, w.scale.mT
        elif recipe.transposes:
            data, scales = transpose(w.data).mT, w.scale
        else:
            return self._replace(recipe=None)
        return Weight(data, self.bias, scales, recipe, self.adapter)


class Target(NamedTuple):
    """What a weight's gradient must look like. Matching the weight's layout spares autograd a copy."""

    dtype: torch.dtype
    transposed: bool

    def ordered(self, left: _Side, right: _Side) -> tuple[_Side, _Side]:
        """The operands whose product is `left.T @ right` as it lies in memory."""
        return (right, left) if self.transposed else (left, right)

    def viewed(self, gradient: Tensor) -> Tensor:
        return gradient.mT if self.transposed else gradient


class FactorTarget(NamedTuple):
    """What the gradient of `b` or of `a.mT` must look like, and the scale that it still lacks."""

    shape: tuple[int, ...]  # [E, out or in, r]
    dtype: torch.dtype
    order: tuple[int, ...]  # of those dimensions in memory, the outermost first
    scale: float

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in self.order)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.stored_shape[self.order.index(dim) + 1 :]) for dim in range(3))


class Adapted(NamedTuple):
    """What forward kept of an adapter's input, and the factors whose gradients are wanted."""

    projected: Tensor | None = None
    a: FactorTarget | None = None
    b: FactorTarget | None = None


class Maps(NamedTuple):
    """Where each slot's row lies, and where each group ends. Tokens that are the rows already have `None` for maps."""

    row_of_slot: Any
    slot_of_row: Any
    offsets: Tensor

    @property
    def are_sorted(self) -> bool:
        return self.slot_of_row is None

    def num_rows(self, tokens: Tensor) -> int:
        return (tokens if self.are_sorted else self.slot_of_row).shape[0]

    def num_slots(self, tokens: Tensor) -> int:
        return tokens.shape[0] * (1 if self.are_sorted else self.row_of_slot.shape[1])

    def rows_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """That of the rows from which a result of `dtype` is made."""
        return dtype if self.are_sorted else term_dtype(dtype)

    def tokens(self, data: Tensor) -> Rows:
        return Rows(data) if self.are_sorted else Rows(data, self.slot_of_row, max(int(self.row_of_slot.shape[1]), 1))


class Mlps(NamedTuple):
    """The experts."""

    up: Weight
    activation: Activation
    down: Weight


class LayerTargets(NamedTuple):
    """What each of the expert layer's gradients must look like. `None` if it is not wanted."""

    x: torch.dtype | None
    probs: torch.dtype | None
    up: Target | None
    down: Target | None
    up_bias: torch.dtype | None
    gate: Target | None
