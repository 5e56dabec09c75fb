"""`_experts_backward`, and the gradient of the forward ops. They keep `x`, the pre-activation and the routing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import experts as plain
from ..._runtime.dtypes import sum_dtype, term_dtype
from ..._runtime.eager import Executor
from ..._runtime.runner import Runner
from ..._values.operands import Adapted, LayerTargets, Maps, Mlps, Packed, Rows, Target
from ..common.adapters import (
    FACTORS,
    Foldings,
    adapted_of,
    as_factor,
    factor_gradients_like,
    folded,
    gradient_order,
    unfolded,
)
from ..common.dtypes import target_of
from ..common.fast_path import obstacle
from ..common.library import INNER_OPS, backward_of, call, inner
from ..routing.permute import as_single_choice
from .arguments import ACTIVATION, BUNDLES, EXTRAS, FP8, TENSORS, WEIGHTS, Experts, Masters
from .forward import KEPT, call_experts

_VARYING = "grad", "hidden", "x", *Maps._fields[:2], "probs", "alpha", "limit", "up_projected", "down_projected"


def _packed_mlps(
    experts: Experts, up_packed_a: Any, up_packed_b: Any, down_packed_a: Any, down_packed_b: Any, transposed: bool
) -> Mlps:
    packed = Packed(up_packed_a, up_packed_b), Packed(down_packed_a, down_packed_b)
    up, down = (given and each.adapter(transposed) for each, given in zip(packed, experts.adapters(), strict=True))
    return experts.mlps((up, down))


def _adapted(experts: Experts, up_projected: Any, down_projected: Any, orders: list[int]) -> tuple[Adapted, Adapted]:
    """`orders` has three numbers for each factor: its `gradient_order`, or -1 if its gradient is not wanted."""
    up_a, up_b, down_a, down_b = ([dim for dim in orders[start : start + 3] if dim >= 0] for start in (0, 3, 6, 9))
    up, down = experts.adapters()
    return adapted_of(up, up_projected, up_a, up_b), adapted_of(down, down_projected, down_a, down_b)


def _targets(
    x_dtype: torch.dtype | None,
    probs_dtype: torch.dtype | None,
    up_dtype: torch.dtype | None,
    up_transposed: bool,
    down_dtype: torch.dtype | None,
    down_transposed: bool,
    up_bias_dtype: torch.dtype | None,
    gate_dtype: torch.dtype | None,
) -> LayerTargets:
    up = None if up_dtype is None else Target(up_dtype, up_transposed)
    down = None if down_dtype is None else Target(down_dtype, down_transposed)
    gate = None if gate_dtype is None else Target(gate_dtype, up_transposed)
    return LayerTargets(x_dtype, probs_dtype, up, down, up_bias_dtype, gate)


@inner(
    "_experts_backward(Tensor grad, Tensor hidden, Tensor x, Tensor? row_of_slot, Tensor? slot_of_row, Tensor offsets,"
    " Tensor? probs, ScalarType? x_dtype, ScalarType? probs_dtype, ScalarType? up_dtype, bool up_transposed,"
    " ScalarType? down_dtype, bool down_transposed, ScalarType? up_bias_dtype, ScalarType? gate_dtype, int[] orders,"
    " bool transposed, bool sums,"
    " Tensor? up_packed_a, Tensor? up_packed_b, Tensor? up_projected, Tensor? down_packed_a,"
    f" Tensor? down_packed_b, Tensor? down_projected, {WEIGHTS}, {ACTIVATION}, Tensor? clamp, Tensor? w_gate, {EXTRAS},"
    f" {FP8}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    plain=plain.experts_backward,
    program=lambda: _kernels.layer.backward.experts_backward,
    varying=_VARYING,
    bundles=dict(BUNDLES, mlps=_packed_mlps, adapted=_adapted, targets=_targets),
)
def _experts_backward(
    x: Tensor,
    hidden: Tensor,
    sums: bool,
    probs: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    targets: LayerTargets,
    adapted: tuple[Adapted, ...],
) -> tuple[Tensor, ...]:
    """The gradients in the order of `LayerTargets`, and then the factors'. One without a dtype or an order is empty."""

    def gradient(shape: Any, dtype: torch.dtype | None) -> Tensor:
        return x.new_empty(0) if dtype is None else x.new_empty(shape, dtype=dtype)

    def of_weight(w: Tensor, target: Target | None) -> Tensor:
        return x.new_empty(0) if target is None else gradient(target.viewed(w).shape, target.dtype)

    return (
        gradient(((x if sums else hidden).shape[0], x.shape[1]), targets.x),
        gradient(probs is not None and probs.shape, targets.probs),
        of_weight(w_up, targets.up),
        of_weight(w_down, targets.down),
        gradient(w_up.shape[:2], targets.up_bias),
        of_weight(w_up, targets.gate),
        *(each for of_adapter in adapted for each in factor_gradients_like(x, of_adapter)),
    )


class Settings(NamedTuple):
    """All that backward knows of a call, beside its tensors and `alpha` and `limit`. It is part of a plan's key."""

    activation: str
    up_scale: float
    down_scale: float
    up_format: str | None
    down_format: str | None
    fp8: str | None
    probs_first: bool
    transposed: bool
    up: Target
    down: Target
    gate_dtype: torch.dtype | None
    # How factors that came as matrices lie.
    foldings: Foldings | None


def settings_of(
    experts: Experts, masters: Masters, probs_first: bool, transposed: bool, foldings: Foldings | None = None
) -> Settings:
    options = experts.activation, experts.up_scale, experts.down_scale, experts.up_format, experts.down_format
    up, down = target_of(experts.w_up, masters.up_master), target_of(experts.w_down, masters.down_master)
    gate = None if experts.w_gate is None else target_of(experts.w_gate, masters.gate_master).dtype
    return Settings(*options, experts.fp8, probs_first, transposed, up, down, gate, foldings)


# The saved tensors. Those from `hidden` on are there only if forward made them.
_SAVED = "x", "probs", *Maps._fields, "expert_ids", *TENSORS, "hidden", *KEPT
_ARGUMENTS = "grad", "settings", "wanted", "alpha", "limit", *_SAVED


def _named(arguments: Sequence[Any]) -> dict[str, Any]:
    """`_ARGUMENTS` and the settings by name, with stacks in the place of flat factors."""
    named = dict.fromkeys(KEPT) | dict(zip(_ARGUMENTS, arguments, strict=False), **arguments[1]._asdict())
    return unfolded(named, arguments[1].foldings)


def _weights_bias(settings: Settings, probs: Tensor | None, down_bias: Tensor | None) -> bool:
    return down_bias is not None and probs is not None and not settings.probs_first


def _through_products(backward: Callable[[list[Any]], Any], arguments: Sequence[Any]) -> dict[str, Tensor]:
    """All that does not pass the down projection's bias. It reads only what a program may, so it can be planned."""
    named = _named(arguments)
    settings, wanted, x, probs, up, down = (named[each] for each in ("settings", "wanted", "x", "probs", "up", "down"))
    orders = {name: gradient_order(named[name], name, wanted) for name in FACTORS}
    adds_to_probs = _weights_bias(settings, probs, named["down_bias"])
    of_x = next((each for each in ("x_rows", "x_master") if each in wanted), "x")
    named.update(
        orders=[dim for order in orders.values() for dim in order or (-1, -1, -1)],
        sums=of_x != "x_rows",
        x_dtype=None if of_x not in wanted else x.dtype if of_x == "x" else term_dtype(x.dtype),
        probs_dtype=None if "probs" not in wanted else sum_dtype(x.dtype) if adds_to_probs else probs.dtype,
        up_dtype=up.dtype if wanted & {"w_up", "up_master"} else None,
        up_transposed=up.transposed,
        down_dtype=down.dtype if wanted & {"w_down", "down_master"} else None,
        down_transposed=down.transposed,
        up_bias_dtype=named["up_bias"].dtype if "up_bias" in wanted else None,
        gate_dtype=settings.gate_dtype if wanted & {"w_gate", "gate_master"} else None,
        up_bias=None,
        down_bias=None,
    )
    dx, d_probs, d_up, d_down, d_up_bias, d_gate, *d_factors = backward([named[each] for each in _BACKWARD.names])
    found = {of_x: dx, "probs": d_probs, "up_bias": d_up_bias}
    for (name, order), stored in zip(orders.items(), d_factors, strict=True):
        if order:
            found[name] = folded(as_factor(stored, name, order), name, settings.foldings)
    if named["up_dtype"]:
        found["w_up"] = found["up_master"] = up.viewed(d_up)
    if named["gate_dtype"]:
        found["w_gate"] = found["gate_master"] = up.viewed(d_gate)
    if named["down_dtype"]:
        found["w_down"] = found["down_master"] = down.viewed(d_down)
    return {name: each for name, each in found.items() if name in wanted}


def program(run: Runner, arguments: Sequence[Any]) -> dict[str, Tensor]:
    """Backward's whole choice of gradients and layouts, as one plan."""
    return _through_products(lambda given: _BACKWARD.program(run, given), arguments)


_BACKWARD = INNER_OPS["_experts_backward"]
_planned = Executor(program, {place: 0 for place, name in enumerate(_ARGUMENTS) if name in _VARYING})


def _keep(
    ctx: Any,
    output: Any,
    x: Tensor,
    probs: Tensor | None,
    experts: Experts,
    masters: Masters,
    row_of_slot: Tensor | None = None,
    slot_of_row: Tensor | None = None,
    offsets: Tensor | None = None,
    expert_ids: Tensor | None = None,
    probs_first: bool = False,
    save: bool = False,
    transposed: bool = False,
) -> None:
    if expert_ids is None:
        ctx.mark_non_differentiable(*output[1:])
    made = () if not save else output[1:-1] if experts.is_adapted else output[1:2]
    ctx.save_for_backward(x, probs, row_of_slot, slot_of_row, offsets, expert_ids, *experts.tensors(), *made)
    ctx.settings, ctx.numbers = settings_of(experts, masters, probs_first, transposed), (experts.alpha, experts.limit)
    ctx.is_unwatched = False


def _completed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A program that was exported without gradients has kept nothing, so forward runs again."""
    named = _named(arguments)
    experts = Experts._make(named[each] for each in Experts._fields)
    if (ids := named["expert_ids"]) is not None:
        maps = call("_route", ids, experts.w_up.shape[0], ids.numel(), 1, ids.numel())
        named.update(zip(Maps._fields, maps, strict=False), expert_ids=None)
    maps, first = Maps._make(named[each] for each in Maps._fields), named["probs_first"]
    _, *made, _ = call_experts(named["x"], maps, named["probs"], experts, Masters(), probs_first=first, save=True)
    named["settings"] = named["settings"]._replace(transposed=experts.packs_transposed())
    return *(named[each] for each in _ARGUMENTS[: len(arguments)]), *made


@backward_of("_few_tokens", setup=_keep)
@backward_of("_experts", setup=_keep)
def gradient(ctx: Any, wanted: set[str], grad: Tensor, *of_kept: None) -> dict[str, Tensor]:
    settings, saved = ctx.settings, ctx.saved_tensors
    grad = (grad if grad.dtype == saved[0].dtype else grad.to(saved[0].dtype)).contiguous()
    arguments: tuple[Any, ...] = grad, settings, frozenset(wanted), *ctx.numbers, *saved
    if len(arguments) <= _HIDDEN:
        arguments = _completed(arguments)
    if wanted == {"down_bias"}:
        found = {}
    elif obstacle([grad] if ctx.is_unwatched else [each for each in arguments if isinstance(each, Tensor)]):
        found = _through_products(lambda given: call("_experts_backward", *given), arguments)
    else:
        found = _planned(grad.device, arguments)
    bias = arguments[_DOWN_BIAS]
    if bias is None:
        return found
    probs, *routing = arguments[_PROBS : _PROBS + 4]
    maps, weighted = Maps(*routing), _weights_bias(settings, probs, bias)
    rows = maps.tokens(grad)
    if "down_bias" in wanted:
        weights = probs if weighted else None
        found["down_bias"] = call("_group_sum", grad, maps.offsets, bias.dtype, maps.slot_of_row, weights, rows.top_k)
    if "probs" in wanted and weighted:
        found["probs"] = (found["probs"] + _through_bias(rows, bias, maps)).to(probs.dtype)
    return found


_PROBS, _DOWN_BIAS, _HIDDEN = map(_ARGUMENTS.index, ("probs", "down_bias", "hidden"))


def _through_bias(grad: Rows, bias: Tensor, maps: Maps) -> Tensor:
    """The part of the probabilities' gradient that comes from weighting the down projection's bias."""
    dtype = grad.data.dtype
    column = bias.to(dtype).unsqueeze(2)
    dots = call("_product", grad.data, column, maps.offsets, None, sum_dtype(dtype), grad.slot_of_row, grad.top_k)
    slots = call("_unpermute", dots, as_single_choice(maps.row_of_slot), maps.slot_of_row, None)
    return slots.view(maps.row_of_slot.shape)
