"""A small layer on a GPU without the kernels, as a few of PyTorch's ops under its own autograd.

The layer's inner ops serve any routing and keep little, for which they launch twice as much, and from Python. A small
step would wait for that.

Tokens go to their rows and back by gathers in both directions, which need no atomics. Products leave the rows of
dropped slots unwritten. If there are any, the last row is one, so it is zeroed and stands for all.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.derivatives import refuse_second_derivatives
from .._values.activations import Activation
from . import grouped_mm
from .activations import activate
from .route import sorted_slots

# Elements of the gathered tokens. Beyond it the inner ops are as fast, and keep less for backward.
_MAX_SIZE = 2**26


def suits(x: Tensor, expert_ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor, curve: Activation) -> bool:
    """Also false for every call that the op would refuse, since nothing else checks these."""
    if not (grouped_mm.is_one_kernel(x.device) and x.ndim == expert_ids.ndim == 2 and w_down.ndim == 3):
        return False
    (tokens, width), (experts, out_width, inner_width) = x.shape, w_down.shape
    return (
        x.dtype == w_up.dtype == w_down.dtype == torch.bfloat16
        and expert_ids.dtype in (torch.int32, torch.int64)
        and probs.dtype in (torch.float32, torch.bfloat16)
        and probs.shape == expert_ids.shape == (tokens, expert_ids.shape[1])
        and w_up.shape == (experts, curve.inputs * inner_width, width)
        and 0 < expert_ids.numel() * width <= _MAX_SIZE
        and experts <= grouped_mm.MAX_GROUPS
        and width % 8 == out_width % 8 == inner_width % 8 == 0
        and grouped_mm.is_aligned(w_up)
        and grouped_mm.is_aligned(w_down)
    )


class _Order(NamedTuple):
    """Each row's slot and token, each slot's row, and whether any slot is dropped."""

    slots: Tensor
    tokens: Tensor
    rows: Tensor
    drops: Tensor

    def of_slots(self, rows: Tensor) -> Tensor:
        rows[-1].masked_fill_(self.drops, 0)
        return rows[self.rows]


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probs: Tensor, order: _Order) -> tuple[Tensor, Tensor]:
        made = x.index_select(0, order.tokens), probs.take(order.slots)
        ctx.save_for_backward(*order)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(made[place] for place in (0, 1) if not ctx.needs_input_grad[place]))
        return made

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor | None, of_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        order = _Order(*ctx.saved_tensors)
        dx = None if of_rows is None else order.of_slots(of_rows).sum(1, dtype=of_rows.dtype)
        return dx, None if of_weights is None else order.of_slots(of_weights), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: _Order) -> Tensor:
        ctx.save_for_backward(order.tokens)
        return order.of_slots(rows).sum(1, dtype=rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivatives()
        return grad.index_select(0, *ctx.saved_tensors), None


def experts(x: Tensor, expert_ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor, curve: Activation) -> Tensor:
    count, num_experts = expert_ids.numel(), w_up.shape[0]
    groups, slots, ends = sorted_slots(expert_ids, num_experts)
    dropped = groups == num_experts
    rows = torch.arange(count, device=x.device).masked_fill_(dropped, count - 1)
    rows = torch.empty_like(rows).scatter_(0, slots, rows).view(expert_ids.shape)
    order = _Order(slots, slots // expert_ids.shape[1], rows, dropped[-1])

    tokens, weights = _Dispatch.apply(x, probs, order)
    activated = activate(F.grouped_mm(tokens, w_up.mT, offs=ends), curve).value
    weighted = (activated * weights.unsqueeze(1)).to(x.dtype)
    return _Combine.apply(F.grouped_mm(weighted, w_down.mT, offs=ends), order)
