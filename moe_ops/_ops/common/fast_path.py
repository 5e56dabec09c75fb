"""The fast path: an ordinary eager call runs its plan without the dispatcher, which a small step would mostly wait for.

Every inner op takes it through `library.call`. A public function can go further, and skip its checks as well: a plan's
key holds all that they read but the sizes and numbers that vary, so they need to run only when a plan is made.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._runtime import devices
from ..._runtime.compat import watcher
from ..._runtime.derivatives import refuse_second_derivatives

_Result = TypeVar("_Result")
Gradient = Callable[..., Mapping[str, Tensor | None]]
_log = logging.getLogger("moe_ops")


def are_unwatched(*tensors: Tensor) -> bool:
    """Whether the dispatcher has nothing to add to a call on these tensors, but autograd."""
    return not torch.compiler.is_compiling() and not watcher(tensors)


def obstacle(tensors: Sequence[Any]) -> str:
    """Why a call on these tensors cannot go straight to a plan. Empty if it can."""
    if torch.compiler.is_compiling():
        return "it is being compiled"
    if reason := watcher(tensors):
        return reason
    path = devices.path_for(tensors[0].device)
    return "" if path.triton else path.reason


def fast_path(op: str) -> Callable[[Callable[..., _Result | str]], Callable[..., _Result | None]]:
    """Marks a function that returns a call's result, or says what makes the call unusual.

    The reason goes to the log and the caller gets `None`. It then calls the op, which runs the call or refuses it.
    """

    def mark(attempt: Callable[..., _Result | str]) -> Callable[..., _Result | None]:
        @functools.wraps(attempt)
        def call(*arguments: Any) -> _Result | None:
            if (
                torch.compiler.is_compiling()
            ):  # asked in this frame, which Dynamo may enter even if it skips the caller's
                return None
            result = attempt(*arguments)
            if not isinstance(result, str):
                return result
            _log.debug("%s goes through the dispatcher, because %s", op, result)
            return None

        return call

    return mark


def backward_by_name(names: Sequence[str], function: Gradient, *, differentiable: bool = False) -> Callable[..., Any]:
    """Autograd's `backward` for arguments of these names, of which a call may leave out the last."""

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not differentiable:
            refuse_second_derivatives()
        needs = ctx.needs_input_grad
        wanted = set(itertools.compress(names, needs))
        found = function(ctx, wanted, *grads) if any([grad is not None for grad in grads]) else {}
        return tuple([found.get(each) if each in wanted else None for each in names[: len(needs)]])

    return backward


def autograd_node(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd function, which the profiler and `grad_fn` show under `name`."""
    methods = dict(forward=staticmethod(forward), backward=staticmethod(backward))
    function: Any = type(name, (torch.autograd.Function,), methods)
    return function.apply
