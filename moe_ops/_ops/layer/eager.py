"""`experts` on the fast path: the routing and the forward op as one plan, with the ops' own gradient."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _kernels
from ..._formats.encoded import QuantizedWeight
from ..._plain import small_layer
from ..._runtime import passes
from ..._runtime.compat import is_in_backward
from ..._runtime.eager import Executor, PausingExecutor
from ..._runtime.runner import Runner
from ..._values.activations import ACTIVATIONS, activation_of, are_caps
from ..._values.operands import LoRA, Maps
from ..common.adapters import FlatLoRA, unfolded
from ..common.arguments import NUMBERS
from ..common.checks import FLOATS, MAX_ROWS, Checks
from ..common.dtypes import operand_dtype
from ..common.fast_path import are_unwatched, autograd_node, backward_by_name, fast_path, obstacle
from . import backward
from .arguments import Experts, Masters, stored_parts
from .checks import check_tokens
from .experts import has_few_tokens

# A plan's arguments. Those of `Experts` may end early, which shortens the key of a usual call.
_NAMES = "x", "expert_ids", "probs", "foldings", *Experts._fields
_VARYING = {_NAMES.index(name): 0 for name in ("x", "expert_ids", "probs", "alpha", "limit")}
_NO_MASTERS = Masters()


def _unpacked(arguments: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Experts]:
    x, expert_ids, probs, foldings, *fields = arguments
    return x, expert_ids, probs, Experts(**unfolded(Experts(*fields)._asdict(), foldings))


def _check(arguments: Sequence[Any]) -> None:
    check_tokens(Checks("experts"), *_unpacked(arguments), fp8=None)


def _few_tokens(run: Runner, arguments: Sequence[Any]) -> Tensor:
    x, expert_ids, probs, experts = _unpacked(arguments)
    return _kernels.layer.few_tokens.few_tokens(run, x, expert_ids, probs, experts.mlps())


def _route_and_run(run: Runner, arguments: Sequence[Any], *, save: bool) -> Any:
    """The output, and for backward the routing and what forward has made."""
    x, expert_ids, probs, experts = _unpacked(arguments)
    slots = expert_ids.shape[0] * expert_ids.shape[1]
    maps = Maps(*_kernels.routing.route.route(run, expert_ids, experts.w_up.shape[0], slots, 1, slots)[:3])
    mlps, transposed = experts.mlps(), experts.packs_transposed()
    out, *made = _kernels.layer.forward.experts(run, x, maps, probs, mlps, False, save, transposed)
    return (out, *maps, *made) if save else out


_few = Executor(_few_tokens, _VARYING, _check)
_inference = Executor(functools.partial(_route_and_run, save=False), _VARYING, _check)
_training = Executor(functools.partial(_route_and_run, save=True), _VARYING, _check)
_repeating = PausingExecutor(_training.program, _VARYING, _check)


def _forward(ctx: Any, unfinished: list[Callable[[], None]] | None, *given: Any) -> Tensor:
    """If there is a list, it leaves the output unwritten, and puts there the function that writes it."""
    masters, arguments = Masters(*given[:3]), given[3:]
    experts = Experts(*arguments[4:])
    settings = backward.settings_of(experts, masters, False, experts.packs_transposed(), arguments[3])

    def rehearse(run: Runner, described: Sequence[Any], results: Sequence[Any]) -> None:
        """Runs backward's program before forward has, so that the kernels of both compile side by side."""
        wanted, like = set(itertools.compress(_RECORDED, ctx.needs_input_grad)), Experts(*described[4:])
        if wanted != {"down_bias"}:
            saved = described[0], described[2], *results[1:4], None, *like.tensors(), *results[4:]
            backward.program(run, (results[0], settings, wanted, like.alpha, like.limit, *saved))

    if unfinished is None:
        results = _training(arguments[0].device, arguments, rehearse)
    else:
        results, finish = _repeating.begin(arguments[0].device, arguments, rehearse)
        unfinished.append(finish)
    ctx.save_for_backward(arguments[0], arguments[2], *results[1:4], None, *experts.tensors(), *results[4:])
    ctx.settings, ctx.numbers, ctx.is_unwatched = settings, (experts.alpha, experts.limit), True
    return results[0]


_RECORDED = "unfinished", *Masters._fields, *_NAMES
_record = autograd_node("moe_experts", _forward, backward_by_name(_RECORDED, backward.gradient))


def _repeat(*given: Any) -> Tensor:
    """A call within backward, where autograd saves its tensors before the down product and the combine are launched.

    A checkpoint ends its repeat by raising from the last tensor that is saved. If that is one of these, the two are
    skipped and nobody gets the output. Otherwise they run before the caller has it, but for `passes.REPEAT`.
    """
    unfinished: list[Callable[[], None]] = []
    out = _record(unfinished, *given)
    if passes.current() != passes.REPEAT:
        unfinished.pop()()
    return out


@fast_path("experts")
def experts_at_once(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    weights: tuple[Any, Any, Any, Any],
    curve: tuple[Any, float, float],
    loras: tuple[Any, Any],
    w_gate: Any,
    fp8: str | None,
    capacity: int | None,
) -> Tensor | str:
    """`weights` holds the two weights and the two biases, and `curve` the activation, `alpha` and `limit`."""
    (w_up, w_down, up_bias, down_bias), (activation, alpha, limit) = weights, curve
    if fp8 is not None or capacity is not None:
        return "it has fp8 or a capacity"
    if not (type(activation) is str and type(alpha) in NUMBERS and type(limit) in NUMBERS):
        return "its activation is not a name with two Python numbers"
    if not (math.isfinite(alpha) and limit >= 0 and (activation != "swiglu_softcap" or are_caps(alpha, limit))):
        return "alpha or limit is out of range"

    extras: tuple[Any, ...] = ()
    foldings, frozen = None, []
    is_quantized = type(w_up) is QuantizedWeight or type(w_down) is QuantizedWeight
    if is_quantized or loras[0] is not None or loras[1] is not None:
        for lora in loras:
            if lora is not None and not (type(lora) in (LoRA, FlatLoRA) and type(lora.scale) in NUMBERS):
                return "an adapter is not a LoRA with a Python number as its scale"
            if lora is not None and (lora.a is None or lora.b is None):
                return "an adapter lacks a factor"
            extras += (None, None, 1.0) if lora is None else lora[:3]
        foldings = getattr(loras[0], "folding", None), getattr(loras[1], "folding", None)
    if is_quantized:
        if getattr(w_up, "transposed", False) or getattr(w_down, "transposed", False):
            return "a quantised weight is transposed"
        (w_up, of_up), (w_down, of_down) = stored_parts(w_up), stored_parts(w_down)
        extras += of_up + of_down
        frozen = [each for w, parts in ((w_up, of_up), (w_down, of_down)) if parts[0] for each in (w, *parts[1:])]
    tensors = [x, expert_ids, probs, w_up, w_down]
    for each in (up_bias, down_bias, w_gate, *(extras and extras[:2] + extras[3:5] + extras[7:9] + extras[10:])):
        if each is not None:
            tensors.append(each)
    if reason := obstacle(tensors):
        if len(tensors) == 5 and activation in ACTIVATIONS and are_unwatched(*tensors):
            layer = x, expert_ids, probs, w_up, w_down, activation_of(activation, alpha, limit)
            if small_layer.suits(*layer) and operand_dtype(x) == x.dtype:
                return small_layer.experts(*layer)
        return reason

    slots = expert_ids.shape
    if not (x.ndim == len(slots) == 2 and w_up.ndim == w_down.ndim == 3 and (w_gate is None or w_gate.ndim == 3)):
        return "a tensor has the wrong rank"
    if not (probs.shape == slots and slots[0] == x.shape[0] and slots[0] * slots[1] <= MAX_ROWS):
        return "the tokens, ids and probabilities do not fit together, or are too many"
    if frozen and any([each is not None and each.requires_grad for each in frozen]):
        return "a quantised weight requires a gradient"
    numbers = float(alpha), float(limit), None
    fields: tuple[Any, ...] = w_up, w_down, up_bias, down_bias, activation, *numbers, w_gate, *extras
    if (extras or w_gate is not None) and not Experts(*fields).can_fuse():
        return "the fused ops do not take these weights"

    trains = torch.is_grad_enabled() and any([each.requires_grad for each in tensors])
    dtype, masters = operand_dtype(x), _NO_MASTERS
    dtypes = {x.dtype, dtype}
    for w in (weights[0], weights[1], w_gate):
        if w is not None and type(w) is not QuantizedWeight:
            dtypes.add(w.dtype)
    if len(dtypes) > 1:
        if not dtypes.issubset(FLOATS):
            return "a tensor has the wrong dtype"
        x, (cast, masters) = x.to(dtype), Experts(*fields).cast(dtype)
        fields = cast[: len(fields)]
    arguments = x, expert_ids, probs, foldings, *fields
    if trains:
        return _repeat(*masters, *arguments) if is_in_backward() else _record(None, *masters, *arguments)
    few = has_few_tokens(expert_ids, w_up, w_down, decodes_to=dtype if is_quantized else None)
    return (_few if few else _inference)(x.device, arguments)
