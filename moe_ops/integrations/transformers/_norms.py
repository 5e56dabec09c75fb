"""transformers' RMS norms on PyTorch's own op.

Once the experts are fast, a step mostly waits for the host, and a third of a layer's launches are those of its norms.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._calls import NotUnderstood
from ._swap import check_stock, swap


def _at_once(norm: Any, hidden_states: Tensor) -> Tensor:
    weight, dtype = norm.weight, hidden_states.dtype
    if weight.dtype != dtype or weight.shape != hidden_states.shape[-1:]:  # the families promote and broadcast
        return type(norm).forward(norm, hidden_states)
    return F.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon).to(dtype)  # autocast may widen it


@functools.cache
def _is_plain(forward: Callable[..., Tensor]) -> bool:
    """The stand-in has no attribute that ours does not read, so a forward with further options fails on it."""
    if list(inspect.signature(forward).parameters)[1:] != ["hidden_states"]:
        return False
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        norm, tokens = SimpleNamespace(weight=random(8), variance_epsilon=0.25), random(2, 3, 8) + 1
        try:
            agrees = torch.allclose(forward(norm, tokens), _at_once(norm, tokens), rtol=1e-5, atol=0)
            norm.weight = norm.weight.bfloat16()
            return agrees and forward(norm, tokens.bfloat16()).dtype == torch.bfloat16
        except Exception:
            return False


def swap_norm(norm: Any) -> None:
    """Raises `NotUnderstood`, having changed nothing, unless `F.rms_norm` reproduces the module."""
    check_stock(norm)
    if not _is_plain(type(norm).forward):
        raise NotUnderstood(f"{type(norm).__name__} does not compute what F.rms_norm does")
    swap(norm, _at_once)
