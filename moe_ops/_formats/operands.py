"""The operands of the products as values, for ops, programs and the plain path alike."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._plain.activations import Activation
from .dense import DENSE, Format

_Side = TypeVar("_Side")


class Rows(NamedTuple):
    """An operand in expert order: `data` itself, or the tokens in `data` seen through a row map."""

    data: Tensor
    slot_of_row: Tensor | None = None
    top_k: int = 1
    scales: Tensor | None = None

    @property
    def num_rows(self) -> int:
        return (self.data if self.slot_of_row is None else self.slot_of_row).shape[0]


class Weight(NamedTuple):
    """Each expert's `[K, N]` matrix, and what belongs to it."""

    data: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    format: Format = DENSE

    def transposed(self) -> "Weight":
        """What a gradient goes back through."""
        return Weight(self.data.mT, None, None if self.scales is None else self.scales.mT, self.format)


class Target(NamedTuple):
    """What a weight's gradient must look like. Matching the weight's layout spares autograd a copy."""

    dtype: torch.dtype
    transposed: bool

    def ordered(self, left: _Side, right: _Side) -> tuple[_Side, _Side]:
        """The operands whose product is `left.T @ right` as it lies in memory."""
        return (right, left) if self.transposed else (left, right)

    def viewed(self, gradient: Tensor) -> Tensor:
        return gradient.mT if self.transposed else gradient


class Maps(NamedTuple):
    """Where each slot's row lies, and where each group ends."""

    row_of_slot: Tensor
    slot_of_row: Tensor
    offsets: Tensor

    def tokens(self, data: Tensor) -> Rows:
        return Rows(data, self.slot_of_row, max(int(self.row_of_slot.shape[1]), 1))


class Mlps(NamedTuple):
    """The experts."""

    up: Weight
    activation: Activation
    down: Weight


class Head(NamedTuple):
    """A linear head's inputs `[T, H]`, its weight `[V, H]`, and the labels. A `softcap` of 0 means none."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    labels: Tensor
    softcap: float
    scale: float


class Upstream(NamedTuple):
    """For each token: its log-sum-exp, and the gradients of its statistics."""

    lse: Tensor
    d_lse: Tensor
    d_picked: Tensor
    d_total: Tensor | None
    d_entropy: Tensor | None


class LayerTargets(NamedTuple):
    """What each of the expert layer's gradients must look like. `None` if it is not wanted."""

    x: torch.dtype | None
    probs: torch.dtype | None
    up: Target | None
    down: Target | None
    up_bias: torch.dtype | None
