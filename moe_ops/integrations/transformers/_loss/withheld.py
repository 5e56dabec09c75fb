"""The logits of a fused call: a tensor of width 0 that says why when it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .request import NAME

_MESSAGE = (
    f"{NAME}: this call's logits are being read, but the fused loss never computes them. Call unfuse_loss(model), "
    "or turn off what reads them, such as a trainer's entropy or accuracy metric. A call without labels has logits."
)
# These take only a dtype and a device from the logits.
_BORROWERS = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "to", "type_as")


class WithheldLogits(Tensor):
    """Can be moved, cast, sliced and joined. What fails on it, or makes values out of none, raises `_MESSAGE`."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = super().__torch_function__(func, types, args, kwargs or {})
        except (RuntimeError, IndexError, ValueError) as error:
            raise RuntimeError(_MESSAGE) from error
        if isinstance(result, WithheldLogits) and result.numel():
            if func.__name__ not in _BORROWERS:
                raise RuntimeError(_MESSAGE)
            return result.as_subclass(Tensor)
        return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def no_logits(total: Tensor, input: Tensor) -> Tensor:
    """Logits of width 0 that depend on the summed loss.

    Wrappers such as FSDP gather a weight for backward when the gradient reaches their module's output. Because the
    loss takes `zero_from` these, that happens before the fused op's backward.
    """
    return total.expand(*input.shape[:-1], 0).to(input.dtype, copy=True)


def zero_from(logits: Tensor) -> Tensor:
    return (logits.as_subclass(Tensor) if isinstance(logits, WithheldLogits) else logits).sum()


def withheld(value: Any) -> Any:
    """`value`, as `WithheldLogits` if it is logits of width 0."""
    is_empty = type(value) is Tensor and value.ndim > 1 and value.shape[-1] == 0
    return value.as_subclass(WithheldLogits) if is_empty else value


def withheld_in_eager(logits: Tensor) -> Tensor:
    """Compiled code is spared the subclass until the model returns."""
    return logits if torch.compiler.is_compiling() else withheld(logits)
