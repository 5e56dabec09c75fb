"""The expert layer's backward pass.

With `G = grad @ w_down` and the activation `A` recomputed, a probability's gradient is `G . A`. The down projection's
output is therefore never kept (SonicMoE, arXiv:2512.14080).
"""

from typing import Any

from torch import Tensor

from ..._runtime.dtypes import term_dtype
from ..._runtime.runner import Runner
from ..._values.operands import Adapted, LayerTargets, LoRA, Maps, Mlps, Rows, Target, Weight
from ..common.epilogue import Gradients, differentiating
from ..gemm.group_sum import group_sum
from ..gemm.grouped_mm import multiply_groups
from ..gemm.narrow import project
from ..gemm.narrow_wgrad import Factor, factor_gradients
from ..gemm.product import Multiplication
from ..gemm.wgrad import sum_groups, wgrad_problem
from ..quant.epilogues import quantizing
from ..quant.fp8_wgrad import sum_in_fp8
from ..quant.operands import rows_operand, weight_operand
from ..routing.schedule import Groups
from ..routing.unpermute import SlotSums, combine
from ..select import permutes_first, sums_in_fp8
from .down_backward import down_backward
from .operands import permuted, quantizes_in_epilogue, weights_of


def _gradient_shape(weight: Weight, target: Target) -> tuple[int, ...]:
    return weight.data.shape if target.transposed else weight.data.mT.shape


def _of_no_rows(run: Runner, x: Tensor, maps: Maps, mlps: Mlps, targets: LayerTargets) -> dict[str, Any]:
    experts, _, cols = mlps.up.data.shape
    return dict(
        x=targets.x and run.zeros(x.shape, targets.x),
        probs=targets.probs and run.zeros(maps.row_of_slot.shape, targets.probs),
        up=targets.up and run.zeros(_gradient_shape(mlps.up, targets.up), targets.up.dtype),
        down=targets.down and run.zeros(_gradient_shape(mlps.down, targets.down), targets.down.dtype),
        up_bias=targets.up_bias and run.zeros((experts, cols), targets.up_bias),
        gate=targets.gate and run.zeros(_gradient_shape(mlps.up, targets.gate), targets.gate.dtype),
    )


def _through_both(run: Runner, d_gate: Tensor, d_up: Tensor, weight: Weight) -> Multiplication:
    """`d_gate @ w_gate + d_up @ w_up` in one loop. The kernels can add a second product for LoRA, which serves here."""
    assert weight.gate is not None
    run.note("gate and up are separate weights, so the tokens' gradient sums a product with each")
    w_up = run.contiguous(weight.data.mT)
    return Multiplication(run, Rows(d_gate, projected=d_up), Weight(weight.gate.mT, adapter=LoRA(w_up, w_up.mT)))


def experts_backward(
    run: Runner,
    grad: Tensor,
    hidden: Tensor,
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    mlps: Mlps,
    targets: LayerTargets,
    adapted: tuple[Adapted, Adapted],
    sums: bool = True,
) -> tuple[Tensor, ...]:
    """The gradients in the order of `targets`, and then the adapters'.

    The rows of `x`'s go before the weights' come, which lowers the peak. Without `sums`, they are its gradient.
    """
    of_up, of_down = adapted

    def in_order(found: dict[str, Tensor | None], factors: list[Tensor | None]) -> tuple[Tensor, ...]:
        results = [*map(found.get, targets._fields), *factors]
        return tuple(run.empty((0,), grad.dtype) if each is None else each for each in results)

    if run.is_empty(hidden) or run.known(maps.num_slots(x) == 0):
        zeros = [each and run.zeros(each.stored_shape, each.dtype) for each in (of_up.a, of_up.b, of_down.a, of_down.b)]
        return in_order(_of_no_rows(run, x, maps, mlps, targets), zeros)
    up, down, gate, found = targets.up, targets.down, targets.gate, dict[str, Tensor | None]()
    groups = Groups(run, maps.offsets, hidden.shape[0], with_queue=bool(up or down or gate), zero_tail=maps.are_sorted)

    def in_fp8(weight: Weight) -> bool:
        return weight.recipe is not None and sums_in_fp8(run.card, weight.data.shape[1:], x.element_size())

    def gradient(weight: Weight, target: Target, left: Rows, right: Rows) -> Tensor:
        if in_fp8(weight):
            assert weight.recipe is not None
            return sum_in_fp8(groups, target.ordered(left, right), weight.recipe, target.dtype)
        return sum_groups(groups, target.ordered(left.exact, right.exact), target.dtype)

    back = weight_operand(run, mlps.down.transposed())

    def through_down(d_rows: Rows) -> Multiplication:
        return Multiplication(run, d_rows, back, layout=mlps.activation.layout)

    inner_width, d_rows = mlps.down.data.shape[1], rows_operand(run, maps.tokens(grad), back, maps)
    readers = [through_down(d_rows).problem("down_backward", term_dtype(x.dtype))]
    if down and d_rows.unquantized is None:
        like_weighted = Rows(run.like((hidden.shape[0], inner_width), hidden.dtype))
        readers.append(wgrad_problem(groups, down.ordered(d_rows, like_weighted), down.dtype))
    if not maps.are_sorted and permutes_first(readers, run.card):
        d_rows = permuted(run, d_rows, back, maps)
    d_inputs, _ = project(groups, d_rows, back)
    product, epilogue = through_down(d_inputs), differentiating(run, mlps.activation, hidden.dtype)
    d_outputs, problem = None, product.problem("down_backward", term_dtype(x.dtype))
    if targets.x and quantizes_in_epilogue(run, problem, inner_width, mlps.up):
        epilogue, d_outputs = quantizing(run, epilogue, hidden.shape[0], inner_width)
    is_read = up or gate or targets.up_bias or of_up.a or of_up.b
    goes_up = is_read or (targets.x and (d_outputs is None or mlps.up.adapter is not None))
    wanted = Gradients(
        d_hidden=goes_up,
        weighted=down or of_down.a,
        terms=targets.probs,
        d_up=goes_up and mlps.up.gate is not None,
    )
    d_hidden, weighted, terms, d_up = Gradients(None, None, None)
    if any(wanted) or d_outputs is not None:
        d_hidden, weighted, terms, d_up = down_backward(
            product,
            groups,
            hidden=hidden,
            weights=weights_of(run, probs, maps),
            num_slots=maps.num_slots(x),
            epilogue=epilogue,
            wanted=wanted,
        )
    if down:
        found["down"] = gradient(mlps.down, down, d_rows, Rows(weighted))

    back = weight_operand(run, mlps.up.transposed()) if targets.x else mlps.up.transposed()
    if d_outputs is None:
        d_outputs = rows_operand(run, Rows(d_hidden), back, maps)
    elif goes_up:
        d_outputs = d_outputs._replace(unquantized=Rows(d_hidden))
    if targets.x or of_up.a:
        d_outputs, _ = project(groups, d_outputs, back)
    factors = factor_gradients(
        groups,
        [
            Factor(maps.tokens(x), d_outputs.projected, of_up.a),
            Factor(Rows(d_hidden), of_up.projected, of_up.b),
            Factor(Rows(weighted), d_inputs.projected, of_down.a),
            Factor(maps.tokens(grad), of_down.projected, of_down.b),
        ],
    )

    rows, job, rows_dtype = None, None, maps.rows_dtype(targets.x or x.dtype)
    if targets.x and run.is_empty(x):
        found["x"] = run.zeros(x.shape, targets.x)
    elif targets.x and d_up is not None:
        rows = multiply_groups(_through_both(run, d_hidden, d_up, mlps.up), groups, rows_dtype)
    elif targets.x:
        rows = multiply_groups(Multiplication(run, d_outputs, back), groups, rows_dtype)
    if targets.probs:
        found["probs"] = run.empty(maps.row_of_slot.shape, targets.probs)
        job = SlotSums(terms, groups.offsets, found["probs"])
    if maps.are_sorted or not sums:
        found.setdefault("x", rows)
        rows = None
    if rows is not None or job:
        found.setdefault("x", combine(run, rows, maps.row_of_slot, targets.x or x.dtype, job=job))

    if targets.up_bias:
        found["up_bias"] = group_sum(run, Rows(d_hidden), maps.offsets, targets.up_bias, None)
    x_rows = maps.tokens(x)
    parts = dict(up=(up, d_outputs if d_up is None else Rows(d_up)), gate=(gate, d_outputs))
    sides = {name: (target, d_part) for name, (target, d_part) in parts.items() if target}
    readers = [wgrad_problem(groups, target.ordered(d.exact, x_rows), target.dtype) for target, d in sides.values()]
    if not maps.are_sorted and not in_fp8(mlps.up) and permutes_first(readers, run.card):
        x_rows = permuted(run, x_rows, None, maps)
    for name, (target, d_part) in sides.items():
        found[name] = gradient(mlps.up, target, d_part, x_rows)
    return in_order(found, factors)
