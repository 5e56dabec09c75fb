"""What the parts of `fuse_loss` and `optimize` share: a call's request, replaced methods, and ways to say no."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

NAME = "moe_ops.integrations.transformers.fuse_loss"
_told: set[tuple[str, str]] = set()


class NotUnderstood(Exception):
    """Its message says what the model does that our ops cannot."""


@dataclass
class Request:
    """One call's question to the head, and its answer."""

    model_key: str
    # The labels, `shift_labels` and `ignore_index` that the model was given, and the target that they make.
    given: tuple[Tensor, Tensor | None, int]
    target: Tensor
    options: dict[str, Any]
    vocabulary: int | None
    grad_enabled: bool
    # Each adapter adds `columns @ rows` to the logits.
    low_rank: tuple[tuple[Tensor, Tensor], ...] = ()
    total: Tensor | None = None


def target_of(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels


class Method(functools.partial):
    """A bound method that survives pickling.

    accelerate binds a method's `__func__` anew when it wraps it. Anything else it keeps in a closure, through which a
    copy of the model would call the original.
    """

    __name__ = "forward"

    @property
    def __func__(self) -> Any:
        return self.func

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def __eq__(self, other: object) -> bool:
        """To unwrap a method, accelerate compares its function with it, and restores it if they are equal."""
        return other is self or other is self.func

    __hash__ = functools.partial.__hash__


def layers_of(forward: Any) -> list[Any]:
    """A function, and each one inside it that its wrappers declare."""
    inner = getattr(forward, "__func__", None) or getattr(forward, "__wrapped__", None)
    return [forward] if inner is None else [forward, *layers_of(inner)]


def forward_slot(module: Any) -> str:
    """accelerate's device hooks keep the forward that they wrap as `_old_forward`."""
    wrapper = getattr(vars(module).get("forward"), "func", None)
    return "_old_forward" if getattr(wrapper, "__module__", None) == "accelerate.hooks" else "forward"


def model_inside(function: str, model: nn.Module) -> Any:
    """The transformers model inside any wrappers: PEFT's, `torch.compile`'s, DDP's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"moe_ops.integrations.transformers.{function}: model must be a transformers model or a wrapper around one, "
        f"got {type(model).__name__}"
    )


def without_fsdp(module: Any) -> Any:
    return without_fsdp(module.module) if type(module).__name__ == "FullyShardedDataParallel" else module


@torch.compiler.assume_constant_result
def tell(model_key: str, message: str) -> None:
    """Warns once for each model and message. Compiled code does so while it is traced."""
    _tell(model_key, message)


@torch.compiler.disable
def _tell(model_key: str, message: str) -> None:
    if (model_key, message) not in _told:
        _told.add((model_key, message))
        warnings.warn(f"{NAME}: {message}", stacklevel=2)


def tell_unfused(model_key: str, reason: str) -> None:
    tell(model_key, "the model computes its own loss from whole logits, because " + reason)
