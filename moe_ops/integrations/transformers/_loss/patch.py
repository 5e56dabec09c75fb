"""`fuse_loss`, as a part of `optimize`."""

import functools
from typing import Any

from ..._patching import Undo
from .._patches.base import Patch
from .model import check_model, fused_loss_of, install, unfuse_loss


def _find(model: Any) -> dict[str, Any]:
    head = model.get_output_embeddings()
    return {next((name for name, module in model.named_modules() if module is head), type(model).__name__): model}


def _check(model: Any, _: Any) -> str:
    check_model(model)
    return "moe_ops.linear_cross_entropy, in calls with labels"


def _is_on(model: Any) -> bool:
    return fused_loss_of(model) is not None


def _is_users(model: Any) -> bool:
    return (fused := fused_loss_of(model)) is not None and fused.is_users


def _undo(model: Any) -> None:
    if not _is_users(model):
        unfuse_loss(model)


def _apply(model: Any, passed: list[Any]) -> Undo | None:
    if not passed:
        return None
    install(model)
    return functools.partial(_undo, model)


PATCH = Patch("loss", _find, _check, _apply, _is_on, _is_users)
