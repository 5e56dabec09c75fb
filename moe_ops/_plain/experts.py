"""The fused layer's ops in plain PyTorch."""

from itertools import accumulate

import torch
from torch import Tensor

from .._runtime.dtypes import sum_dtype
from .._values.activations import Activation
from .._values.operands import Adapted, LayerTargets, Maps, Mlps, Rows, Target, Weight
from . import widened, without_overflow
from .activations import activate, through_activation
from .adapters import factor_gradient, kept, pack, project
from .fp8 import in_fp8
from .grouped_mm import Groups, in_order, multiply, outer_sums, row_sums
from .permute import row_probs, take, unpermute
from .route import route


def _row_gradients(hidden: Tensor, grad: Tensor, weights: Tensor | None, curve: Activation) -> tuple[Tensor, ...]:
    """The pre-activation's gradient, the weighted activation, and each row's gradient for its weight."""
    activated = activate(hidden, curve)
    value = activated.value
    dots = (grad * value).sum(1, keepdim=True, dtype=sum_dtype(grad.dtype))
    if weights is not None:
        grad, value = (torch.mul(each, weights, out=torch.empty_like(each)) for each in (grad, value))
    return through_activation(grad, hidden, activated, curve), value, dots


def _weights_of_rows(probs: Tensor | None, slot_of_row: Tensor | None) -> Tensor | None:
    return None if probs is None or slot_of_row is None else row_probs(probs, slot_of_row)


def activation_backward(
    hidden: Tensor,
    grad: Tensor | None,
    slot_of_row: Tensor | None,
    probs: Tensor | None,
    curve: Activation,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    grad = hidden.new_zeros(len(hidden), hidden.shape[1] // curve.inputs) if grad is None else grad
    d_hidden, value, dots = _row_gradients(widened(hidden), widened(grad), _weights_of_rows(probs, slot_of_row), curve)
    return tuple(
        result.contiguous() if want else result.new_empty(0, result.shape[1])
        for result, want in zip((d_hidden.to(grad.dtype), value.to(grad.dtype), dots), wanted, strict=True)
    )


def _product(rows: Rows, weight: Weight, groups: Groups, dtype: torch.dtype) -> Tensor:
    return multiply(*in_fp8(rows, weight, groups.offsets), groups, dtype)


def _combined(rows: Tensor, maps: Maps, groups: Groups, probs: Tensor | None = None) -> Tensor:
    if maps.are_sorted:
        return groups.with_zero_tail(rows)
    return unpermute(rows, maps.row_of_slot, maps.slot_of_row, probs)


def experts(
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    mlps: Mlps,
    probs_first: bool,
    save: bool,
    transposed: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    (up_packed, up), (down_packed, down) = pack(mlps.up, x.dtype, transposed), pack(mlps.down, x.dtype, transposed)
    groups = Groups(maps.offsets, maps.num_rows(x))
    # Weighting the narrower rows is less work. Small products would fall below fp16's range.
    weighs_first = probs_first or (down.bias is None and down.recipe is None and x.dtype != torch.float16)

    def compute(dtype: torch.dtype) -> tuple[Tensor, ...]:
        tokens = project(in_order(maps.tokens(x.to(dtype))), up, groups)
        hidden, projected = _product(tokens, up, groups, dtype), tokens.projected
        del tokens
        activated = activate(hidden, mlps.activation).value
        if weighs_first and probs is not None:
            activated *= row_probs(probs, maps.slot_of_row)
        inputs = project(activated, down, groups)
        out = _combined(_product(inputs, down, groups, dtype), maps, groups, None if weighs_first else probs)
        weighted = inputs.projected
        if weighted is not None and probs is not None and not weighs_first:
            weighted = weighted * row_probs(probs, maps.slot_of_row)
        hidden = groups.with_zero_tail(hidden).to(x.dtype) if save else x.new_empty(0, up.cols)
        results = out.to(out_dtype or x.dtype), hidden
        if up_packed is None and down_packed is None:
            return results
        return *results, *kept(x, up_packed, projected, save), *kept(x, down_packed, weighted, save)

    return without_overflow(compute, x.dtype)


def _few_on_host(x: Tensor, expert_ids: Tensor, probs: Tensor, mlps: Mlps) -> Tensor:
    """Python sorts a few slots in less time than the calls of a routing take."""
    ids, num_experts = expert_ids.flatten().tolist(), mlps.up.data.shape[0]
    order = sorted((slot for slot, expert in enumerate(ids) if 0 <= expert < num_experts), key=ids.__getitem__)
    counts = [0] * num_experts
    for slot in order:
        counts[ids[slot]] += 1
    slots, offsets = (expert_ids.new_tensor(each, dtype=torch.int64) for each in (order, [*accumulate(counts)]))
    tokens = slots // expert_ids.shape[1]
    rows = widened(experts(x.index_select(0, tokens), Maps(None, None, offsets), None, mlps, False, False)[0])
    rows *= probs.take(slots).unsqueeze(1)
    return rows.new_zeros(x.shape[0], rows.shape[1]).index_add_(0, tokens, rows).to(x.dtype)


def few_tokens(x: Tensor, expert_ids: Tensor, probs: Tensor, mlps: Mlps) -> Tensor:
    if x.is_cpu and x.dtype != torch.float16:  # in fp16, an expert's row may overflow before it is weighted
        return _few_on_host(x, expert_ids, probs, mlps)
    slots = expert_ids.numel()
    row_of_slot, slot_of_row, offsets, _ = route(expert_ids, mlps.up.data.shape[0], slots, 1, slots)
    return experts(x, Maps(row_of_slot, slot_of_row, offsets), probs, mlps, probs_first=False, save=False)[0]


def _gradients(
    grad: Tensor,
    hidden: Tensor,
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    mlps: Mlps,
    targets: LayerTargets,
    adapted: tuple[Adapted, Adapted] | None,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    groups, (up, curve, down) = Groups(maps.offsets, len(hidden)), mlps
    of_up, of_down = adapted or (Adapted(), Adapted())
    # In a wider dtype than forward's, what forward kept is made again, since it may have overflowed.
    is_repeat = dtype != x.dtype
    tokens = in_order(maps.tokens(x.to(dtype))) if is_repeat or targets.up or targets.gate or of_up.a else x[:0]
    if is_repeat:
        inputs = project(tokens, up, groups)
        hidden = torch.where(hidden.isfinite(), hidden, _product(inputs, up, groups, dtype))
        of_up = of_up._replace(projected=inputs.projected)

    d_rows = project(in_order(maps.tokens(grad.to(dtype))), down.transposed(), groups)
    upstream = _product(d_rows, down.transposed(), groups, dtype)
    d_hidden, weighted, dots = _row_gradients(hidden, upstream, _weights_of_rows(probs, maps.slot_of_row), curve)
    del upstream
    if is_repeat:
        of_down = of_down._replace(projected=project(weighted, down, groups).projected)
    d_outputs = project(d_hidden, up.transposed(), groups)
    d_gate, d_up = (d_hidden, d_hidden) if up.gate is None else d_hidden.tensor_split(2, 1)

    def of_tokens(target: torch.dtype) -> Tensor:
        rows = _product(d_outputs._replace(data=d_up), up.transposed(), groups, dtype)
        if up.gate is not None:
            rows += multiply(Rows(d_gate), Weight(up.gate.mT), groups, dtype)
        return _combined(rows, maps, groups).to(target)

    def of_weight(target: Target | None, left: Tensor, right: Tensor) -> Tensor:
        return x.new_empty(0) if target is None else outer_sums(*target.ordered(left, right), groups, target.dtype)

    slots = maps.row_of_slot
    found = (
        of_tokens(targets.x) if targets.x else x.new_empty(0),
        take(dots, slots.flatten()).view(slots.shape).to(targets.probs) if targets.probs else x.new_empty(0),
        of_weight(targets.up, d_up, tokens),
        of_weight(targets.down, d_rows.data, weighted),
        row_sums(d_hidden, groups, targets.up_bias) if targets.up_bias else x.new_empty(0),
        of_weight(targets.gate, d_gate, tokens),
    )
    if adapted is None:
        return found
    return (
        *found,
        factor_gradient(tokens, d_outputs.projected, groups, of_up.a),
        factor_gradient(d_hidden, of_up.projected, groups, of_up.b),
        factor_gradient(weighted, d_rows.projected, groups, of_down.a),
        factor_gradient(d_rows.data, of_down.projected, groups, of_down.b),
    )


def experts_backward(
    grad: Tensor,
    hidden: Tensor,
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    mlps: Mlps,
    targets: LayerTargets,
    adapted: tuple[Adapted, Adapted] | None = None,
) -> tuple[Tensor, ...]:
    layer = grad, hidden, x, maps, probs, mlps, targets, adapted
    return without_overflow(lambda dtype: _gradients(*layer, dtype), x.dtype)
