"""What the ops that take low-rank adapters share: their arguments, their checks, and their gradients' layouts."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._values.operands import Adapted, FactorTarget, LoRA, Packed, padded_rank
from .checks import FLOATS, Checks
from .library import composite, pin

FACTORS = ("up_a", "up_b", "down_a", "down_b")


class Folding(NamedTuple):
    """How PEFT keeps an adapter's factors as matrices: `[E * r, m]`, and `[n, r * E]` with the expert innermost.

    These are `a` and `b`, or if `flipped` they are `b.mT` and `a.mT`.
    """

    rank: int
    flipped: bool

    def unfolded(self, matrix: Tensor, name: str) -> Tensor:
        rows, cols = matrix.shape
        if name.endswith("a") != self.flipped:
            stack = matrix.reshape((rows // self.rank, self.rank, cols))
        else:
            stack = matrix.reshape((rows, self.rank, cols // self.rank)).permute((2, 0, 1))
        return stack.mT if self.flipped else stack

    def folded(self, factor: Tensor, name: str) -> Tensor:
        stack = factor.mT if self.flipped else factor
        experts, rows, cols = stack.shape
        if name.endswith("a") != self.flipped:
            return stack.reshape((experts * rows, cols))
        return stack.permute((1, 2, 0)).reshape((rows, cols * experts))


# Those of the up projection's adapter and of the down projection's.
Foldings = tuple[Folding | None, Folding | None]


class FlatLoRA(NamedTuple):
    """An adapter whose factors are contiguous matrices. A plan reads them without a view for autograd to undo."""

    a: Tensor
    b: Tensor
    scale: float
    folding: Folding

    def unfolded(self) -> LoRA:
        return LoRA(self.folding.unfolded(self.a, "a"), self.folding.unfolded(self.b, "b"), self.scale)


def _folding_of(name: str, foldings: Foldings | None) -> Folding | None:
    return foldings and foldings[name.startswith("down")]


def unfolded(named: dict[str, Any], foldings: Foldings | None) -> dict[str, Any]:
    """The layer's arguments, with stacks in the place of flat factors."""
    return named | {name: each.unfolded(named[name], name) for name in FACTORS if (each := _folding_of(name, foldings))}


def folded(gradient: Tensor, name: str, foldings: Foldings | None) -> Tensor:
    folding = _folding_of(name, foldings)
    return gradient if folding is None else folding.folded(gradient, name)


def adapter_of(a: Tensor | None, b: Tensor | None, scale: float) -> LoRA | None:
    return None if a is None or b is None else LoRA(a, b, scale)


class Adapters(NamedTuple):
    """The layer's two adapters, as a schema spells them."""

    up_a: Tensor | None = None
    up_b: Tensor | None = None
    up_scale: float = 1.0
    down_a: Tensor | None = None
    down_b: Tensor | None = None
    down_scale: float = 1.0

    def pair(self) -> tuple[LoRA | None, LoRA | None]:
        return adapter_of(self.up_a, self.up_b, self.up_scale), adapter_of(self.down_a, self.down_b, self.down_scale)


def spelled(op: str, name: str, lora: LoRA | None) -> tuple[Tensor | None, Tensor | None, float]:
    """An adapter as an op's three arguments. The op would misname these errors, or read a tensor as the scale."""
    if lora is None:
        return None, None, 1.0
    if isinstance(lora, FlatLoRA):
        lora = lora.unfolded()
    if not isinstance(lora, LoRA):
        raise TypeError(f"moe_ops.{op}: {name} must be a moe_ops.LoRA, got {type(lora).__name__}")
    if not (isinstance(lora.a, Tensor) and isinstance(lora.b, Tensor)):
        got = f"{type(lora.a).__name__} and {type(lora.b).__name__}"
        raise TypeError(f"moe_ops.{op}: {name}.a and {name}.b must be tensors, got {got}")
    if not isinstance(lora.scale, (int, float, torch.SymFloat)):
        got = type(lora.scale).__name__
        raise TypeError(f"moe_ops.{op}: {name}.scale must be a Python number, got {got}; to learn it, multiply b by it")
    return lora.a, lora.b, lora.scale


def adapters_of(op: str, up_lora: LoRA | None, down_lora: LoRA | None) -> Adapters | None:
    if up_lora is None and down_lora is None:
        return None
    return Adapters(*spelled(op, "up_lora", up_lora), *spelled(op, "down_lora", down_lora))


def with_factors(lora: LoRA | None, function: Callable[[Tensor], Tensor]) -> LoRA | None:
    """The adapter with `function` of each factor. Anything else is left for the op to refuse."""
    return LoRA(function(lora.a), function(lora.b), lora.scale) if isinstance(lora, LoRA) else lora


def check_adapter(check: Checks, name: str, a: Tensor | None, b: Tensor | None, scale: float, w: Tensor) -> None:
    """`w` is `[E, out, in]`."""
    check.that((a is None) == (b is None), lambda: f"{name} needs both of its factors, a and b, got one")
    if a is not None:
        experts, cols, K = w.shape
        check.tensor(f"{name}.a", a, FLOATS, "E, r, in", experts, None, K)
        check.at_least(f"r, the rank of {name},", a.shape[1], 1)
        check.tensor(f"{name}.b", b, FLOATS, "E, out, r", experts, cols, a.shape[1])
        check.that(math.isfinite(scale), lambda: f"{name}.scale must be finite, got {scale}")


@composite(
    "_check_adapters(Tensor w_up, Tensor w_down, Tensor? up_a, Tensor? up_b, float up_scale, Tensor? down_a,"
    " Tensor? down_b, float down_scale, str op) -> ()",
    bundles=dict(adapters=Adapters),
)
def check_adapters(w_up: Tensor, w_down: Tensor, adapters: Adapters, op: str) -> None:
    """On checked weights. As an op it serves Python code too, where Dynamo could not trace the checks."""
    check = Checks(op)
    check.tensor("w_up", w_up, None)
    check_adapter(check, "up_lora", adapters.up_a, adapters.up_b, adapters.up_scale, w_up)
    check_adapter(check, "down_lora", adapters.down_a, adapters.down_b, adapters.down_scale, w_down)


def kept_like(x: Tensor, adapter: LoRA | None, num_rows: int, transposed: bool) -> list[Tensor]:
    """Fakes of what forward keeps of an adapter: its packed factors and its projected rows."""
    if adapter is None:
        return [x.new_empty(0) for _ in range(3)]
    pin(*adapter.a.shape, *adapter.b.shape)
    return [x.new_empty(shape) for shape in (*Packed.shapes(adapter, transposed), (num_rows, padded_rank(adapter)))]


def gradient_order(factor: Tensor | None, name: str, wanted: set[str]) -> list[int]:
    """The order in memory of the dimensions of `b` or of `a.mT`, or none if its gradient is not wanted.

    A gradient that lies as its parameter does is not copied by autograd, nor by the views that lead to it.
    """
    if factor is None or name not in wanted:
        return []
    experts, rows, cols = map(int, factor.stride())
    strides = (experts, cols, rows) if name.endswith("a") else (experts, rows, cols)
    return sorted(range(3), key=lambda dim: -(strides[dim] or math.inf))


def as_factor(stored: Tensor, name: str, order: list[int]) -> Tensor:
    """A gradient that was made in `gradient_order`, in its factor's shape."""
    return stored.permute([order.index(dim) for dim in ((0, 2, 1) if name.endswith("a") else (0, 1, 2))])


def adapted_of(adapter: LoRA | None, projected: Tensor, a_order: list[int], b_order: list[int]) -> Adapted:
    if adapter is None:
        return Adapted()
    a, b, scale = adapter
    experts, rank, K = map(int, a.shape)
    return Adapted(
        projected,
        FactorTarget((experts, K, rank), a.dtype, tuple(a_order), scale) if a_order else None,
        FactorTarget((experts, int(b.shape[1]), rank), b.dtype, tuple(b_order), 1.0) if b_order else None,
    )


def factor_gradients_like(x: Tensor, adapted: Adapted) -> list[Any]:
    targets = adapted.a, adapted.b
    return [x.new_empty(0) if each is None else x.new_empty(each.stored_shape, dtype=each.dtype) for each in targets]
