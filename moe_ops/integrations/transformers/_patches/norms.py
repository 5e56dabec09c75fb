"""transformers' RMS norms in one launch each way: our kernel in eager calls, and PyTorch's op elsewhere.

Once the experts are fast, a step mostly waits for the host, and a third of a layer's launches are those of its norms.
PyTorch's op takes no residual, and under autocast recent releases run it on a copy in fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._ops.layer.norm import can_normalize, normalize
from ..._declining import Declined
from ..._patching import Wrapper, replacement
from ..._probing import StandIn, random_tensors, trial
from .base import Part, find_outermost, replacing
from .layers import NORM, adds_residuals, part_for


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    weight, dtype = norm.weight, hidden_states.dtype
    if not torch.compiler.is_compiling() and can_normalize(hidden_states, None, weight):
        return normalize(hidden_states, None, weight, float(norm.variance_epsilon), False)[0]
    shape = None if weight is None else weight.shape
    if shape != hidden_states.shape[-1:] or weight.dtype != dtype:  # the families promote and broadcast
        return type(norm).forward(norm, hidden_states)
    output = F.rms_norm(hidden_states, shape, weight, norm.variance_epsilon)
    return output if output.dtype == dtype else output.to(dtype)  # autocast may widen it


@trial
def _is_plain(kind: type, forward: Callable[..., Tensor], names: frozenset[str]) -> bool:
    random = random_tensors()
    norm: Any = StandIn(kind, names, weight=random(8), variance_epsilon=0.25)
    tokens = random(2, 3, 8) + 1
    try:
        agrees = torch.allclose(forward(norm, tokens), _rms_norm(norm, tokens), rtol=1e-5, atol=0)
        norm.weight = norm.weight.bfloat16()
        return agrees and forward(norm, tokens.bfloat16()).dtype == torch.bfloat16
    except Exception:  # whatever it raises for the attributes and arguments that the trial lacks
        return False


def _wrapper_for(norm: Any) -> Wrapper:
    kind: Any = type(norm)
    if not _is_plain(kind, kind.forward, frozenset(dir(norm))):
        raise Declined(f"{kind.__name__} does not compute what F.rms_norm does")
    return replacement(_rms_norm, kind.forward, "hidden_states")


def _is_norm(parent: Any, name: str, module: Any) -> bool:
    return type(module).__name__.endswith("RMSNorm") and type(module) is not nn.RMSNorm


def _layers(model: Any) -> list[Part]:
    return [part_for(each) for each in model.modules() if adds_residuals(each)]


PATCH = replacing(NORM, lambda model: find_outermost(model, _is_norm), _wrapper_for, "one fused step", _layers)
