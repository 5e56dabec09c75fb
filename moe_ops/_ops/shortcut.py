"""The way of an ordinary eager call of `experts` past the dispatcher, which a small step would mostly wait for.

It runs the inner ops' own programs and their gradient, with routing and forward as one plan. A plan's key holds all
that the checks read but the token count, `alpha` and `limit`, so they run only when a plan is made.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.encoded import QuantizedWeight
from .._runtime import devices
from .._runtime.compat import are_unobserved
from .._values.operands import LoRA, Maps
from . import layer_gradient
from .adapters import Adapters, FlatLoRA, unfolded
from .arguments import NUMBERS
from .checks import FLOATS, MAX_ROWS, Checks
from .dtypes import cast_weight, is_transposed, operand_dtype
from .encodings import Encodings, encodings_of
from .experts import check_named_layer, has_few_tokens, stacked
from .fused_layer import variant
from .layer import Parameters, fuses_gate
from .layer_gradient import run_program
from .library import INNER_OPS, backward_by_name
from .quantized_experts import checked_stand_ins

_MASTERS = "up_master", "down_master", "gate_master"
_KEPT = "x", "probs", *Parameters._fields, "w_gate", "activation", "alpha", "limit"


def _picked(kind: Any, named: dict[str, Any]) -> Any:
    """The named tuple `kind`, from the arguments of the same names."""
    return kind._make([named[name] for name in kind._fields])


class _Plans:
    """Those of one variant of the layer. Their arguments are those of its op for a few tokens, and any foldings."""

    def __init__(self, quantized: bool, adapted: bool) -> None:
        from .._runtime.eager import Executor

        self._quantized, self._adapted = quantized, adapted
        self._op = functools.partial(variant, quantized=quantized, adapted=adapted)
        self._names = [*INNER_OPS[self._op("few_tokens")].names, *["foldings"] * adapted]
        varying = {self._names.index(name): 0 for name in ("x", "expert_ids", "probs", "alpha", "limit")}
        self.few_tokens = Executor(self._few_tokens, varying, self._check)
        self.inference = Executor(functools.partial(self._route_and_run, save=False), varying, self._check)
        self._training = Executor(functools.partial(self._route_and_run, save=True), varying, self._check)
        backward = backward_by_name([*_MASTERS, *self._names], layer_gradient.gradient)
        methods = dict(forward=staticmethod(self._forward), backward=staticmethod(backward))
        function: Any = type("_Experts", (torch.autograd.Function,), methods)
        self.training: Callable[..., Tensor] = function.apply

    def _named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        named = dict(zip(self._names, arguments, strict=True))
        return unfolded(named, named.get("foldings"))

    def _check(self, arguments: Sequence[Any]) -> None:
        check, named = Checks("experts"), self._named(arguments)
        parameters = _picked(Parameters, named)
        if self._quantized:
            parameters = checked_stand_ins(check, named["x"], parameters, _picked(Encodings, named))
        whole = stacked(named["x"], named["w_gate"], parameters.w_up, parameters.w_down, named["activation"], check.op)
        parameters = parameters._replace(w_up=whole)
        layer = named["x"], named["expert_ids"], named["probs"], parameters
        curve = named["activation"], named["alpha"], named["limit"], None
        adapters = Adapters(**{name: named[name] for name in Adapters._fields if name in named})
        check_named_layer(check, *layer, curve=curve, adapters=adapters, fp8=None)

    def _is_transposed(self, w_up: Tensor) -> bool:
        return not self._quantized and is_transposed(w_up)

    def _few_tokens(self, run: Any, arguments: Sequence[Any]) -> Any:
        return run_program(run, self._op("few_tokens"), self._named(arguments))

    def _route_and_run(self, run: Any, arguments: Sequence[Any], *, save: bool) -> tuple[Any, ...]:
        """The layer's results, and then its routing if backward needs it."""
        named = self._named(arguments)
        ids, w_up = named["expert_ids"], named["w_up"]
        slots = ids.shape[0] * ids.shape[1]
        maps = INNER_OPS["_route"].program(run, (ids, w_up.shape[0], slots, 1, slots))[:3]
        named.update(zip(Maps._fields, maps, strict=True), transposed=self._is_transposed(w_up))
        named.update(dict.fromkeys(_MASTERS), probs_first=False, save=save)
        results = run_program(run, self._op("experts"), named)
        return (*results, *maps) if save else results[0]

    def _forward(self, ctx: Any, up_master: Any, down_master: Any, gate_master: Any, *arguments: Any) -> Tensor:
        masters = up_master, down_master, gate_master

        def backward(run: Any, described: Sequence[Any], results: Sequence[Any]) -> None:
            self._keep(rehearsal := layer_gradient.Rehearsal(), masters, described, results)
            wanted = set(itertools.compress([*_MASTERS, *self._names], ctx.needs_input_grad))
            rehearsal.backward(run, wanted, results[0])

        results = self._training(arguments[0].device, arguments, backward)
        self._keep(ctx, masters, arguments, results)
        return results[0]

    def _keep(self, ctx: Any, masters: Sequence[Any], arguments: Sequence[Any], results: Sequence[Any]) -> None:
        named = dict(zip(self._names, arguments, strict=True))
        *output, row_of_slot, slot_of_row, offsets = results
        layer_gradient.keep(
            ctx,
            output,
            **{name: named[name] for name in _KEPT},
            **dict(zip(_MASTERS, masters, strict=True)),
            row_of_slot=row_of_slot,
            slot_of_row=slot_of_row,
            offsets=offsets,
            save=True,
            adapters=_picked(Adapters, named) if self._adapted else None,
            transposed=self._is_transposed(named["w_up"]),
            encodings=_picked(Encodings, named) if self._quantized else None,
            foldings=named.get("foldings"),
            unobserved=True,
        )


_plans = functools.cache(_Plans)


class _Adapter(NamedTuple):
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    folding: None = None


_NO_ADAPTER = _Adapter()


def _adapter_arguments(lora: Any, tensors: list[Any]) -> _Adapter | FlatLoRA | None:
    """`None` stands for an unusual adapter. Its factors join `tensors`."""
    if lora is None:
        return _NO_ADAPTER
    if type(lora) not in (LoRA, FlatLoRA) or type(lora.scale) not in NUMBERS:
        return None
    tensors += lora.a, lora.b
    return _Adapter(*lora) if type(lora) is LoRA else lora


def experts_at_once(
    x: Tensor,
    expert_ids: Tensor,
    probs: Tensor,
    parameters: Parameters,
    curve: tuple[Any, float, float],
    loras: tuple[Any, Any],
    w_gate: Any,
) -> Tensor | None:
    """The layer's output, or `None` for a call that is in any way unusual, which the op then runs or refuses."""
    if torch.compiler.is_compiling():  # asked in this frame, which Dynamo may enter even if it skips the caller's
        return None
    w_up, w_down, up_bias, down_bias = parameters
    (activation, alpha, limit), (up_lora, down_lora) = curve, loras
    tensors = [x, expert_ids, probs, *[each for each in (up_bias, down_bias, w_gate) if each is not None]]
    extras: tuple[Any, ...] = ()
    frozen = []
    if quantized := type(w_up) is type(w_down) is QuantizedWeight:
        if w_up.transposed or w_down.transposed:
            return None
        extras = encodings = encodings_of(w_up, w_down)
        w_up, w_down = w_up.data, w_down.data
        frozen = [w_up, w_down, *[each for each in encodings.scales() if each is not None]]
    tensors += frozen or (w_up, w_down)
    if adapted := up_lora is not None or down_lora is not None:
        up, down = _adapter_arguments(up_lora, tensors), _adapter_arguments(down_lora, tensors)
        if up is None or down is None:
            return None
        extras = *extras, up.a, up.b, up.scale, down.a, down.b, down.scale, (up.folding, down.folding)

    if not (are_unobserved(tensors) and type(activation) is str and type(alpha) in NUMBERS and type(limit) in NUMBERS):
        return None
    if not (math.isfinite(alpha) and limit >= 0):
        return None
    device, slots = x.device, expert_ids.shape
    if not (x.ndim == len(slots) == 2 and w_up.ndim == w_down.ndim == 3 and devices.path_for(device).triton):
        return None
    if not (probs.shape == slots and slots[0] == x.shape[0] and slots[0] * slots[1] <= MAX_ROWS):
        return None
    if extras and any([each.requires_grad for each in frozen]):
        return None
    if (extras or w_gate is not None) and not (w_up.numel() and w_down.numel()):
        return None
    if w_gate is not None and (extras or w_gate.dtype is not w_up.dtype or not fuses_gate(w_gate, w_up, up_bias, None)):
        return None

    trains = torch.is_grad_enabled() and any([each.requires_grad for each in tensors])
    dtype, up_master, down_master, gate_master = operand_dtype(x), None, None, None
    if not (x.dtype is dtype and (quantized or w_up.dtype is w_down.dtype is dtype)):
        if not all(each.dtype in FLOATS for each in ((x,) if quantized else (x, w_up, w_down))):
            return None
        x = x.to(dtype)
        if not quantized:
            (w_up, up_master), (w_down, down_master) = cast_weight(w_up, dtype), cast_weight(w_down, dtype)
        if w_gate is not None:
            w_gate, gate_master = cast_weight(w_gate, dtype)
    plans = _plans(quantized, adapted)
    numbers = float(alpha), float(limit), None
    arguments = x, expert_ids, probs, w_up, w_down, up_bias, down_bias, activation, *numbers, w_gate, *extras
    if trains:
        return plans.training(up_master, down_master, gate_master, *arguments)
    few = has_few_tokens(expert_ids, w_up, w_down, decodes_to=dtype if quantized else None)
    return (plans.few_tokens if few else plans.inference)(device, arguments)
