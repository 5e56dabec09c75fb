"""What one call of a fused model asks of its head, and the head's answer."""

import threading
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._declining import warn_once

NAME = "moe_ops.integrations.transformers.fuse_loss"


@dataclass
class Request:
    model_key: str
    # The modules that may still take it: the head's copies, and then the layer under the head's adapter.
    receivers: list[Any]
    # The labels, `shift_labels` and `ignore_index` that the model was given, and the target that they make.
    given: tuple[Tensor, Tensor | None, int]
    target: Tensor
    options: dict[str, Any]
    vocabulary: int | None
    grad_enabled: bool
    # Each adapter adds `columns @ rows` to the logits.
    low_rank: tuple[tuple[Tensor, Tensor], ...] = ()
    # The summed loss.
    total: Tensor | None = None
    # Why `total` turned out not to be the loss that the model asks for.
    mismatch: str | None = None


class _Current(threading.local):
    """The request of the call that this thread is in. Models and modules hold nothing of a call."""

    def __init__(self) -> None:
        self.request: Request | None = None


current = _Current()


def target_of(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels


def tell_unfused(model_key: str, reason: str) -> None:
    warn_once(NAME + ": the model computes its own loss from whole logits, because " + reason, model_key)
