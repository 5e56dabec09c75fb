"""What the ops that take quantised weights share."""

import torch
from torch import Tensor

from ..._formats.encoded import Encoded, check_encoded
from ..._formats.fp8 import FP8_BLOCK, WHOLE, count_blocks
from ..._values.prequantized import Prequantized, unwrapped
from .checks import Checks
from .library import needs_grad, pin


def pin_weights(*weights: Tensor | Encoded) -> None:
    """The strides of a quantised weight's tensors are constants of its kernels too."""
    for w in weights:
        pin(*w.shape)
        for part in (w.data, w.scale, w._extra) if isinstance(w, Encoded) else ():
            pin(*(() if part is None else (*part.shape, *part.stride())))


def stand_in(w: Tensor | Encoded | Prequantized) -> Tensor:
    """A tensor with the weight's shape and device, for the checks of dense weights. Nothing reads it."""
    weight = unwrapped(w)
    if not isinstance(weight, Encoded):
        return weight
    return torch.empty((), dtype=torch.bfloat16, device=weight.data.device).expand(weight.shape)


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


def check_recipe(check: Checks, w: Encoded, fp8: str) -> None:
    check.that(w.format == "fp8", lambda: f"fp8={fp8!r} needs weights of the format 'fp8', got {w.format!r}")
    check.that(w.transposed, lambda: f"fp8={fp8!r} multiplies along the weight's last dimension, so pass w.mT")
    fits = {"block": [(FP8_BLOCK, FP8_BLOCK)], "row": [(1, WHOLE), (WHOLE, WHOLE)]}.get(fp8, [])
    check.that(
        any(tuple(w.scale.shape[1:]) == count_blocks(block, *w.data.shape[1:]) for block in fits),
        lambda: (
            "with quantised weights, fp8 must be 'block' for 128 x 128 scales and 'row' for the others, got "
            f"{fp8!r} and scales of shape {[*w.scale.shape]}"
        ),
    )
