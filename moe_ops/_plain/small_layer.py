"""A small layer on a GPU without the kernels, as a few of PyTorch's ops under its own autograd.

The layer's inner ops serve any routing and keep little, for which they launch twice as much, and from Python. A small
step would wait for that.
"""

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


def experts(x: Tensor, expert_ids: Tensor, probs: Tensor, mlps: Mlps) -> Tensor:
    """Products leave the rows of dropped slots unwritten, in both directions. So masks stand on both sides of them."""
    (tokens, top_k), num_experts = expert_ids.shape, len(mlps.up.data)
    groups, slots, ends = sorted_slots(expert_ids, num_experts)
    dropped = (groups == num_experts).unsqueeze(1)

    def in_order(of_slots: Tensor) -> Tensor:
        rows = of_slots.reshape(tokens * top_k, -1).index_select(0, slots)
        return rows.masked_fill_(dropped, 0) if rows.requires_grad else rows

    # The gradient of an expansion is an fp32 sum in a fixed order, which that of a repeated index is not.
    hidden = F.grouped_mm(in_order(x.unsqueeze(1).expand(-1, top_k, -1)), mlps.up.data, offs=ends)
    weighted = (activate(hidden, mlps.activation).value * in_order(probs)).to(x.dtype)
    rows = F.grouped_mm(weighted, mlps.down.data, offs=ends).masked_fill_(dropped, 0)
    return torch.empty_like(rows).index_copy_(0, slots, rows).view(tokens, top_k, -1).sum(1, dtype=x.dtype)
