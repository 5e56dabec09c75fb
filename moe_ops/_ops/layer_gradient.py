"""What the expert layer's inner ops keep for backward, and their gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import devices
from .._runtime.compat import are_unobserved
from .._runtime.dtypes import sum_dtype
from .._values.operands import Maps, Rows, Target
from .adapters import FACTORS, Adapters, Foldings, as_factor, folded, gradient_order, unfolded
from .dtypes import target_of
from .encodings import Encodings
from .fused_layer import VARYING, variant
from .library import INNER_OPS, backward_of, ops
from .permute import as_single_choice

# The names of the saved tensors, in their order.
_ALWAYS = ("probs", "down_bias", *Maps._fields, "x", "expert_ids", "w_gate", "w_up", "w_down", "up_bias", "clamp")
_SCALES = ("w_up_scale", "w_up_global_scale", "w_down_scale", "w_down_global_scale")
_OF_ADAPTERS = tuple(f"{side}_{part}" for side in ("up", "down") for part in ("packed_a", "packed_b", "projected"))


class _Settings(NamedTuple):
    """All that backward knows of a call, beside its tensors and its two numbers."""

    activation: str
    probs_first: bool
    up: Target
    down: Target
    gate_dtype: torch.dtype | None
    formats: tuple[str, str] | None
    scales: tuple[float, float] | None
    transposed: bool
    foldings: Foldings | None

    def op(self, job: str) -> str:
        return variant(job, quantized=bool(self.formats), adapted=bool(self.scales))

    def named(self, alpha: float, limit: float, saved: Sequence[Any]) -> dict[str, Any]:
        """The ops' arguments. What forward made is missing if it was not kept."""
        named = dict(zip(_saved_names(bool(self.formats), bool(self.scales)), saved, strict=False), **self._asdict())
        named["alpha"], named["limit"] = alpha, limit
        named["up_format"], named["down_format"] = self.formats or (None, None)
        named["up_scale"], named["down_scale"] = self.scales or (None, None)
        return unfolded(named, self.foldings)


def _saved_names(quantized: bool, adapted: bool) -> tuple[str, ...]:
    return (*_ALWAYS, *_SCALES * quantized, *FACTORS * adapted, "hidden", *_OF_ADAPTERS * adapted)


def keep(
    ctx: Any,
    output: Any,
    x: Tensor,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    alpha: float,
    limit: float,
    row_of_slot: Tensor | None = None,
    slot_of_row: Tensor | None = None,
    offsets: Tensor | None = None,
    expert_ids: Tensor | None = None,
    up_master: Tensor | None = None,
    down_master: Tensor | None = None,
    clamp: Tensor | None = None,
    w_gate: Tensor | None = None,
    gate_master: Tensor | None = None,
    probs_first: bool = False,
    save: bool = False,
    adapters: Adapters | None = None,
    transposed: bool = False,
    encodings: Encodings | None = None,
    foldings: Foldings | None = None,
    unobserved: bool = False,
) -> None:
    """`unobserved` vouches for the tensors as `are_unobserved` would. What was made for backward is then no output."""
    if expert_ids is None and not unobserved:
        ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(
        *(probs, down_bias, row_of_slot, slot_of_row, offsets, x, expert_ids, w_gate, w_up, w_down, up_bias, clamp),
        *(encodings.scales() if encodings else ()),
        *(adapters.factors() if adapters else ()),
        *(output[1:] if save else ()),
    )
    ctx.unobserved, ctx.is_complete, ctx.numbers = unobserved, save, (alpha, limit)
    ctx.settings = _Settings(
        activation,
        probs_first,
        target_of(w_up, up_master),
        target_of(w_down, down_master),
        None if w_gate is None else target_of(w_gate, gate_master).dtype,
        encodings and (encodings.up_format, encodings.down_format),
        adapters and (adapters.up_scale, adapters.down_scale),
        transposed,
        foldings,
    )


def _dispatched(name: str, named: dict[str, Any]) -> Any:
    return getattr(ops, name).default(*[named[each] for each in INNER_OPS[name].names])


def _completed(ctx: Any) -> list[Any]:
    """A program that was exported without gradients has kept less."""
    settings, saved = ctx.settings, ctx.saved_tensors
    named = settings.named(*ctx.numbers, saved) | dict(up_master=None, down_master=None, gate_master=None, save=True)
    if (ids := named["expert_ids"]) is not None:
        maps = ops._route(ids, named["w_up"].shape[0], ids.numel(), 1, ids.numel())
        named.update(zip(Maps._fields, maps, strict=False), expert_ids=None)
    _, *kept = _dispatched(settings.op("experts"), named)
    return [*(named[each] for each in _ALWAYS), *saved[len(_ALWAYS) :], *kept]


def _weights_bias(settings: _Settings, probs: Tensor | None, down_bias: Tensor | None) -> bool:
    return down_bias is not None and probs is not None and not settings.probs_first


def _through_products(call: Callable[[str, dict[str, Any]], Any], arguments: Sequence[Any]) -> dict[str, Tensor]:
    """All that does not pass the down projection's bias. It reads only what a program may, so it can be planned."""
    grad, settings, wanted, alpha, limit, *saved = arguments
    named, up, down = settings.named(alpha, limit, saved), settings.up, settings.down
    x, probs = named["x"], named["probs"]
    orders = {name: gradient_order(named.get(name), name, wanted) for name in FACTORS}
    adds_to_probs = _weights_bias(settings, probs, named["down_bias"])
    named.update(
        {f"{name}_order": order for name, order in orders.items()},
        grad=grad,
        x_dtype=x.dtype if "x" in wanted else None,
        probs_dtype=None if "probs" not in wanted else sum_dtype(x.dtype) if adds_to_probs else probs.dtype,
        up_dtype=up.dtype if wanted & {"w_up", "up_master"} else None,
        up_transposed=up.transposed,
        down_dtype=down.dtype if wanted & {"w_down", "down_master"} else None,
        down_transposed=down.transposed,
        up_bias_dtype=named["up_bias"].dtype if "up_bias" in wanted else None,
        gate_dtype=settings.gate_dtype if wanted & {"w_gate", "gate_master"} else None,
    )
    dx, d_probs, d_up, d_down, d_up_bias, d_gate, *d_factors = call(settings.op("experts_backward"), named)
    found = dict(x=dx, probs=d_probs, up_bias=d_up_bias)
    for (name, order), stored in zip(orders.items(), d_factors, strict=False):
        if order:
            found[name] = folded(as_factor(stored, name, order), name, settings.foldings)
    if named["up_dtype"]:
        found["w_up"] = found["up_master"] = up.viewed(d_up)
    if named["gate_dtype"]:
        found["w_gate"] = found["gate_master"] = up.viewed(d_gate)
    if named["down_dtype"]:
        found["w_down"] = found["down_master"] = down.viewed(d_down)
    return {name: each for name, each in found.items() if name in wanted}


def _program(run: Any, arguments: Sequence[Any]) -> dict[str, Tensor]:
    return _through_products(functools.partial(run_program, run), arguments)


class Rehearsal:
    """Takes the place of `ctx` in `keep`, so that backward's program can run before forward has."""

    settings: _Settings
    numbers: tuple[float, float]

    def save_for_backward(self, *saved: Any) -> None:
        self._saved = saved

    def backward(self, run: Any, wanted: set[str], grad: Tensor) -> None:
        if wanted != {"down_bias"}:
            _program(run, (grad, self.settings, wanted, *self.numbers, *self._saved))


@functools.cache
def _executor(quantized: bool, adapted: bool) -> Callable[..., dict[str, Tensor]]:
    from .._runtime.eager import Executor

    names = ("grad", "settings", "wanted", "alpha", "limit", *_saved_names(quantized, adapted))
    return Executor(_program, {place: 0 for place, name in enumerate(names) if name in VARYING})


def run_program(run: Any, name: str, named: dict[str, Any]) -> Any:
    op = INNER_OPS[name]
    return op.program(run, [named[each] for each in op.names])


def _can_be_planned(ctx: Any, grad: Tensor, saved: Sequence[Tensor | None]) -> bool:
    if torch.compiler.is_compiling():
        return False
    others = () if ctx.unobserved else [each for each in saved if each is not None]
    return are_unobserved([grad, *others]) and devices.path_for(grad.device).triton


@backward_of("_quantized_adapted_few_tokens", setup=keep)
@backward_of("_quantized_adapted_experts", setup=keep)
@backward_of("_quantized_few_tokens", setup=keep)
@backward_of("_quantized_experts", setup=keep)
@backward_of("_adapted_few_tokens", setup=keep)
@backward_of("_adapted_experts", setup=keep)
@backward_of("_few_tokens", setup=keep)
@backward_of("_dense_experts", setup=keep)
@backward_of("_experts", setup=keep)
def gradient(ctx: Any, wanted: set[str], grad: Tensor, *of_kept: None) -> dict[str, Tensor]:
    settings, grad = ctx.settings, grad.contiguous()
    saved = ctx.saved_tensors if ctx.is_complete else _completed(ctx)
    arguments = grad, settings, frozenset(wanted), *ctx.numbers, *saved
    if wanted == {"down_bias"}:
        found = {}
    elif _can_be_planned(ctx, grad, saved):
        found = _executor(bool(settings.formats), bool(settings.scales))(grad.device, arguments)
    else:
        found = _through_products(_dispatched, arguments)
    probs, bias, *routing = saved[: _ALWAYS.index("x")]
    if bias is None:
        return found
    maps, weighted = Maps(*routing), _weights_bias(settings, probs, bias)
    rows = maps.tokens(grad)
    if "down_bias" in wanted:
        weights = probs if weighted else None
        found["down_bias"] = ops._group_sum(grad, maps.offsets, bias.dtype, maps.slot_of_row, weights, rows.top_k)
    if "probs" in wanted and weighted:
        found["probs"] = (found["probs"] + _through_bias(rows, bias, maps)).to(probs.dtype)
    return found


def _through_bias(grad: Rows, bias: Tensor, maps: Maps) -> Tensor:
    """The part of the probabilities' gradient that comes from weighting the down projection's bias."""
    dtype = grad.data.dtype
    column = bias.to(dtype).unsqueeze(2)
    dots = ops._product(grad.data, column, maps.offsets, None, sum_dtype(dtype), grad.slot_of_row, grad.top_k)
    return ops._unpermute(dots, as_single_choice(maps.row_of_slot), maps.slot_of_row, None).view(maps.row_of_slot.shape)
