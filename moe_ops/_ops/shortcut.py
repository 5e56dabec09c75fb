"""The way of an ordinary eager call of `experts` past the dispatcher, which a small step would mostly wait for.

It runs the inner ops' own programs and their gradient, with routing and forward as one plan. A plan's key holds all
that the checks read but the token count, so they run only when a plan is made.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import devices
from .._runtime.compat import are_unobserved
from . import layer_gradient
from .adapters import Adapters
from .checks import FLOATS, MAX_ROWS, Checks
from .dtypes import cast_weight, is_transposed, operand_dtype
from .experts import check_named_layer, has_few_tokens
from .layer import Parameters
from .library import INNER_OPS, backward_by_name

# The arguments of every plan here, which are those of `_adapted_few_tokens`.
_NAMES = INNER_OPS["_adapted_few_tokens"].names
_VARYING = {_NAMES.index(name): 0 for name in ("x", "expert_ids", "probs")}


def _check(arguments: Sequence[Any]) -> None:
    named = dict(zip(_NAMES, arguments, strict=False))
    layer = (
        named["x"],
        named["expert_ids"],
        named["probs"],
        Parameters._make(named[name] for name in Parameters._fields),
    )
    curve = named["activation"], named["alpha"], named["limit"]
    adapters = Adapters(**{name: named[name] for name in Adapters._fields if name in named})
    check_named_layer(Checks("experts"), *layer, curve=curve, adapters=adapters, fp8=None)


def _route_and_run(run: Any, arguments: Sequence[Any], *, save: bool) -> tuple[Any, ...]:
    """The layer's results, and then its routing if backward needs it."""
    named = dict(zip(_NAMES, arguments, strict=False))
    ids, w_up = named["expert_ids"], named["w_up"]
    slots = ids.shape[0] * ids.shape[1]
    maps = INNER_OPS["_route"].program(run, (ids, w_up.shape[0], slots, 1, slots))[:3]
    named.update(zip(("row_of_slot", "slot_of_row", "offsets"), maps, strict=True))
    named.update(up_master=None, down_master=None, probs_first=False, save=save, transposed=is_transposed(w_up))
    op = INNER_OPS["_adapted_experts" if "up_a" in named else "_experts"]
    results = op.program(run, [named[name] for name in op.names])
    return (*results, *maps) if save else results[0]


def _few_tokens(run: Any, arguments: Sequence[Any]) -> Any:
    return INNER_OPS["_adapted_few_tokens" if len(arguments) == len(_NAMES) else "_few_tokens"].program(run, arguments)


_PROGRAMS: dict[str, Callable[..., Any]] = {
    "training": functools.partial(_route_and_run, save=True),
    "inference": functools.partial(_route_and_run, save=False),
    "few tokens": _few_tokens,
}


@functools.cache
def _executor(kind: str) -> Callable[..., Any]:
    from .._runtime.eager import Executor

    return Executor(_PROGRAMS[kind], _VARYING, _check)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, up_master: Tensor | None, down_master: Tensor | None, *arguments: Any) -> Tensor:
        x, _, probs, w_up, w_down, up_bias, down_bias, activation, alpha, limit, *adapters = arguments
        out, *kept, row_of_slot, slot_of_row, offsets = _executor("training")(x.device, arguments)
        layer_gradient.keep(
            *(ctx, (out, *kept), x, probs, w_up, w_down, up_bias, down_bias, activation, alpha, limit),
            row_of_slot=row_of_slot,
            slot_of_row=slot_of_row,
            offsets=offsets,
            up_master=up_master,
            down_master=down_master,
            save=True,
            adapters=Adapters(*adapters) if adapters else None,
            transposed=is_transposed(w_up),
        )
        return out

    backward = staticmethod(backward_by_name(["up_master", "down_master", *_NAMES], layer_gradient.gradient))


def experts_at_once(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    parameters: Parameters,
    curve: tuple[Any, float, float],
    adapters: Adapters | None,
) -> Tensor | None:
    """The layer's output, or `None` for a call that is in any way unusual, which the op then runs or refuses."""
    if torch.compiler.is_compiling():  # asked in this frame, which Dynamo may enter even if it skips the caller's
        return None
    w_up, w_down, up_bias, down_bias = parameters
    activation, alpha, limit = curve
    optional = (up_bias, down_bias) if adapters is None else (up_bias, down_bias, *adapters.factors())
    tensors = (x, expert_ids, probs, w_up, w_down, *[each for each in optional if each is not None])
    if not (are_unobserved(tensors) and type(activation) is str and type(alpha) is type(limit) is float):
        return None
    device, slots = x.device, expert_ids.shape
    if not (x.ndim == len(slots) == 2 and w_up.ndim == w_down.ndim == 3 and devices.path_for(device).triton):
        return None
    if not (probs.shape == slots and slots[0] == x.shape[0] and slots[0] * slots[1] <= MAX_ROWS):
        return None
    if adapters is not None and not (w_up.numel() and w_down.numel()):
        return None

    trains = torch.is_grad_enabled() and any([each.requires_grad for each in tensors])
    dtype, up_master, down_master = operand_dtype(x), None, None
    if not x.dtype is w_up.dtype is w_down.dtype is dtype:
        if not all(each.dtype in FLOATS for each in (x, w_up, w_down)):
            return None
        x, (w_up, up_master), (w_down, down_master) = x.to(dtype), cast_weight(w_up, dtype), cast_weight(w_down, dtype)
    arguments = x, expert_ids, probs, w_up, w_down, up_bias, down_bias, *curve, *(adapters or ())
    if trains:
        return _Experts.apply(up_master, down_master, *arguments)
    return _executor("few tokens" if has_few_tokens(expert_ids, parameters) else "inference")(device, arguments)
