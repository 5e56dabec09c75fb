"""A copy that stays one. Inductor removes a `clone`, or saves its source for backward and clones that again."""

import torch
from torch import Tensor
from torch._inductor import ir, lowering

from moe_ops._runtime.guard import guarded


@torch.library.custom_op("moe_compiled::snapshot", mutates_args=())
def _snapshot(x: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(x)


_snapshot.register_fake(lambda x: torch.empty_like(x))
_snapshot.register_autograd(lambda ctx, grad: grad)
snapshot = torch.ops.moe_compiled.snapshot.default


def install() -> None:
    @lowering.register_lowering(snapshot, type_promotion_kind=None)
    @guarded("its lowerings", lowering.fallback_handler(snapshot, add_to_fallback_set=False))
    def lower(x: ir.TensorBox) -> ir.TensorBox:
        copy = lowering.clone(x)
        copy.realize()
        return copy
