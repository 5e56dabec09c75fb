"""The `forward` of a decoder's layer, which drops a needless mask and lets the norms' kernels add the residuals.

The two kinds share one patch, since under two each layer would get a function of its own, and Dynamo compile each anew.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._ops.common.fast_path import obstacle
from ...._ops.layer.norm import can_normalize, normalize
from ...._runtime.frames import with_room
from ..._modules import has_input_hooks, output_hooks, shallow_copy
from ..._patching import Wrapper, foreign_forward, runs_alone
from ..._probing import StandIn, random_tensors, trial
from .._compat import is_stock
from .base import Part

# A model hands its further keywords to its layers. Where no patch takes this one, the mask stays, and is right.
CAUSAL = "moe_ops_causal"
NORM, _KIND = "norm", "layer"
_CHILDREN = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


def _normed(norm: Any, x: Tensor, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The norm of `x + addend`, and that sum. A norm that other code watches is called as usual."""
    is_watched = "_hf_hook" in norm.__dict__ or has_input_hooks(norm) or any(output_hooks(norm))
    if not is_watched and runs_alone(norm, NORM) and can_normalize(x, addend, weight := norm.weight):
        return normalize(x, addend, weight, float(norm.variance_epsilon), True)
    total = x if addend is None else x + addend
    return norm(total), total


class _Residual:
    """Stands for a layer's norms and for the result of its attention, so that adding that runs the second norm too.

    The layer's own `forward` thus still runs, which in recent releases also checkpoints it. A checkpoint keeps this
    object until backward, so it holds each tensor only until its use.
    """

    def __init__(self, children: dict[str, Any]) -> None:
        self.children, self.held = children, list[Tensor]()

    def input_layernorm(self, x: Tensor) -> Tensor:
        normed, *self.held = _normed(self.children["input_layernorm"], x)
        return normed

    def self_attn(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        attended, *others = self.children["self_attn"](*args, **kwargs)
        self.held.append(attended)
        return self, *others

    def __radd__(self, residual: Tensor) -> Tensor:
        *self.held, total = _normed(self.children["post_attention_layernorm"], *self.held)
        return total

    @classmethod
    def __torch_function__(cls, add: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> Tensor:
        """Without this, PyTorch would reach `__radd__` through an exception in C++, which is slow."""
        return args[1].__radd__(args[0])

    def post_attention_layernorm(self, total: Tensor) -> Tensor:
        return self.held.pop()


def _twin(layer: Any) -> Any:
    residual = _Residual(layer._modules)
    return shallow_copy(layer, **{name: getattr(residual, name) for name in _CHILDREN[:3]})


@trial
def _is_usual(kind: type, body: Callable[..., Any], names: frozenset[str]) -> bool:
    hidden = random_tensors()(2, 3, 8)
    expected = (total := hidden + hidden.sin().square()) + total.cos().exp()
    for block in (torch.exp, lambda x: (x.exp(), None)):
        children = torch.sin, lambda hidden_states, **unused: (hidden_states.square(), None), torch.cos, block
        layer = StandIn(kind, names, **dict(zip(_CHILDREN, children, strict=True)))
        with contextlib.suppress(Exception):  # whatever it raises for the attributes and results that the trial lacks
            if torch.equal(body(layer, hidden), expected):
                return True
    return False


def _is_foreign(function: Any) -> bool:
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.")


def adds_residuals(layer: Any) -> bool:
    """Whether transformers' own code runs a norm before its attention and one before its block, and adds up both."""
    if not all(name in layer._modules for name in _CHILDREN) or foreign_forward(layer) is not None:
        return False
    body = inspect.unwrap(type(layer).forward, stop=_is_foreign)
    return is_stock(body) and not _is_foreign(body) and _is_usual(type(layer), body, frozenset(dir(layer)))


@functools.cache
def _wrapper(verified: Callable[..., Any] | None) -> Wrapper:
    def wrapper(stock: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A hook or another wrapper may have added to the mask on its way here.
        if kwargs.pop(CAUSAL, False) and runs_alone(layer, _KIND) and not has_input_hooks(layer):
            kwargs["attention_mask"] = None
        is_fused = not torch.compiler.is_compiling() and stock is verified and args and not obstacle(args[:1])
        return with_room(stock, _twin(layer), *args, **kwargs) if is_fused else stock(layer, *args, **kwargs)

    return wrapper


def part_for(layer: Any) -> Part:
    return layer, _KIND, _wrapper(type(layer).forward if adds_residuals(layer) else None)
