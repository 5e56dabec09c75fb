"""Kernels from the Hub, which transformers puts in the place of some modules' `forward`.

Recent releases do so by default in `from_pretrained`, and again in every `train()` or `eval()` that changes the mode.
Such a kernel computes what its class does, so a norm or an activation that has one still counts as stock.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

# Their names in the package `kernels`. Each treats a token by itself, and only launches kernels.
_SIMPLE = ("RMSNorm", "SiLU", "GeLU", "GeluTanh", "NewGELU", "FastGELU", "QuickGELU", "SoftmaxTopKRouter")


@torch.compiler.assume_constant_result
def _is_forward_of(function: Callable[..., Any], layer: str) -> bool:
    """Some releases of Dynamo find a function's name unequal to any string."""
    return function.__qualname__ == layer + ".forward"


def is_hub_kernel(module: Any, forward: Any) -> bool:
    """The repository stays on record if other code replaces `forward` afterwards. Dynamo can trace this."""
    repository = module.__dict__.get("_kernel_repo")
    if repository is None or not isinstance(forward, MethodType) or type(module).kernel_layer_name not in _SIMPLE:
        return False
    return _is_forward_of(forward.__func__, getattr(repository, "layer_name", ""))


def sparing(kind: type, is_spared: Callable[[Any], bool]) -> Any:
    """A `kernel_condition` for the class, under which those modules' `forward` is neither replaced nor removed."""
    stock = getattr(kind, "kernel_condition", None)
    return staticmethod(lambda module: not is_spared(module) and (stock is None or stock(module)))
