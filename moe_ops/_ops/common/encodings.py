"""What the ops that take quantised weights share."""

import torch
from torch import Tensor

from ..._formats.encoded import Encoded, check_encoded
from .checks import Checks
from .library import needs_grad, pin


def pin_weights(*weights: Tensor | Encoded) -> None:
    """The strides of a quantised weight's tensors are constants of its kernels too."""
    for w in weights:
        pin(*w.shape)
        for part in (w.data, w.scale, w._extra) if isinstance(w, Encoded) else ():
            pin(*(() if part is None else (*part.shape, *part.stride())))


def stand_in(w: Tensor | Encoded) -> Tensor:
    """A tensor with the weight's shape and device, for the checks of dense weights. Nothing reads it."""
    if not isinstance(w, Encoded):
        return w
    return torch.empty((), dtype=torch.bfloat16, device=w.data.device).expand(w.shape)


def check_frozen(check: Checks, name: str, w: Encoded) -> None:
    for part, tensor in (
        ("data", w.data),
        ("scale", w.scale),
        ("global_scale", w.global_scale),
        ("zero_point", w.zero_point),
    ):
        check.tensor(f"{name}.{part}", tensor, None)
        if needs_grad(tensor):
            raise ValueError(
                f"moe_ops.{check.op}: a quantised weight is frozen, but {name}.{part} requires a gradient; detach it"
            )
    check_encoded(check.op, w)
