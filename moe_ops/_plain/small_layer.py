"""A small layer on a GPU without the kernels, as a few of PyTorch's ops under its own autograd.

The layer's inner ops serve any routing and keep little, for which they launch twice as much, and from Python. A small
step would wait for that.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._values.operands import Mlps
from . import grouped_mm
from .activations import activate
from .route import sorted_slots

# Elements of the gathered tokens. Beyond it the inner ops are as fast, and keep less for backward.
_MAX_SIZE = 2**26


def suits(x: Tensor, expert_ids: Tensor, mlps: Mlps) -> bool:
    if not (grouped_mm.is_one_kernel(x.device) and 0 < expert_ids.numel() * x.shape[1] <= _MAX_SIZE):
        return False
    return all(
        w.bias is None
        and w.adapter is None
        and w.gate is None
        and grouped_mm.is_aligned(w.data)
        and w.data.dtype == x.dtype == torch.bfloat16
        and len(w.data) <= grouped_mm.MAX_GROUPS
        and w.data.shape[1] % 8 == w.data.shape[2] % 8 == 0
        for w in (mlps.up, mlps.down)
    )


class _Move(torch.autograd.Function):
    """Copies tokens into their rows, or sums each token's rows. Either is the other's gradient, without atomics.

    Products leave the rows of dropped slots unwritten. If there are any, the last row is one, so it stands for all.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, sums: bool, tokens: Tensor, rows: Tensor, drops: Tensor) -> Tensor:
        ctx.sums = sums
        ctx.save_for_backward(tokens, rows, drops)
        if not sums:
            return source.index_select(0, tokens)
        source[-1].masked_fill_(drops, 0)
        return source[rows].sum(1, dtype=source.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(grad, not ctx.sums, *ctx.saved_tensors), None, None, None, None


def experts(x: Tensor, expert_ids: Tensor, probs: Tensor, mlps: Mlps) -> Tensor:
    count, num_experts = expert_ids.numel(), len(mlps.up.data)
    groups, slots, ends = sorted_slots(expert_ids, num_experts)
    dropped = groups == num_experts
    rows = torch.arange(count, device=x.device).masked_fill_(dropped, count - 1)
    rows = torch.empty_like(rows).scatter_(0, slots, rows).view(expert_ids.shape)
    maps = slots // expert_ids.shape[1], rows, dropped[-1]

    hidden = F.grouped_mm(_Move.apply(x, False, *maps), mlps.up.data, offs=ends)
    # The mask is for the gradient, which comes from unwritten rows too.
    weights = probs.reshape(-1).gather(0, slots).masked_fill_(dropped, 0).unsqueeze(1)
    weighted = (activate(hidden, mlps.activation).value * weights).to(x.dtype)
    return _Move.apply(F.grouped_mm(weighted, mlps.down.data, offs=ends), True, *maps)
