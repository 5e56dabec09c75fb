"""Fuses a handwritten `permute -> grouped_mm -> activation -> grouped_mm -> unpermute` into the op behind `experts`."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import report
from .activation import match_activation
from .nodes import (
    cast_source,
    factors_of,
    holds,
    is_tensor,
    needs_grad,
    op_arguments,
    peel,
    reshape_source,
    static_int,
    value_of,
)
from .rewrite import Rewrite

_WHAT = "expert layer"


class Operands(NamedTuple):
    """The differentiable arguments of the fused layer, under the op's names. Weights are `[E, out, in]`."""

    x: Node
    probs: Node | None
    w_up: Node
    w_down: Node
    up_bias: Node | None
    down_bias: Node | None

    def kept(self, rewrite: Rewrite, *, dtype: torch.dtype, activated: Node, saved_probs: bool = False) -> "Operands":
        """The separate steps save copies of most of these, and the fused op the tensors themselves or their casts."""
        x, w_up, w_down = (value_of(node) for node in (self.x, self.w_up, self.w_down))
        return Operands(
            x=rewrite.kept(self.x, was_saved=x.dtype != dtype, is_read=w_up.requires_grad),
            probs=rewrite.kept(self.probs, was_saved=saved_probs),
            w_up=rewrite.kept(self.w_up, was_saved=w_up.dtype != dtype or x.requires_grad, is_read=False),
            w_down=rewrite.kept(self.w_down, was_saved=w_down.dtype != dtype or needs_grad(activated)),
            up_bias=rewrite.kept(self.up_bias, is_read=False),
            down_bias=rewrite.kept(self.down_bias, is_read=needs_grad(self.probs)),
        )


def _maps(call: dict[str, Any]) -> tuple[Node, Node]:
    return call["row_of_slot"], call["slot_of_row"]


def _row_probs(node: Any, maps: tuple[Node, Node], passed: list[Node]) -> Node | None:
    """The probabilities `[T, k]`, if `node` is a column that holds each row's."""
    if not is_tensor(node) or value_of(node).ndim != 2 or static_int(value_of(node).shape[1]) != 1:
        return None
    steps: list[Node] = []
    source = peel(node, steps, cast_source, reshape_source)
    call = op_arguments(source, "permute_probs")
    if call is None or _maps(call) != maps:
        return None
    passed += [*steps, source]
    return call["probs"]


def keeps_precision(nodes: list[Node], results: list[Node], dtype: torch.dtype) -> bool:
    """Whether computing in `dtype` with fp32 sums honours the casts among `nodes`.

    `results` may be wider where fp32 probabilities promoted them, but not where a cast asked for it.
    """
    casts = [value_of(node).dtype for node in nodes if cast_source(node)]
    if not all(holds(cast, dtype) for cast in casts):
        return False
    return all(value_of(node).dtype == dtype for node in results) or all(cast == dtype for cast in casts)


def fuse_layer(last: Node) -> None:
    combine = op_arguments(last, "unpermute")
    if combine is None or not is_tensor(last):
        return
    maps = _maps(combine)
    private: list[Node] = []
    shared: list[Node] = []
    late = [] if combine["probs"] is None else [combine["probs"]]

    rows = peel(combine["rows"], private, cast_source)
    if factors := factors_of(rows):
        for weights, weighted in (factors, factors[::-1]):
            if is_tensor(weighted) and (probs := _row_probs(weights, maps, shared)):
                late.append(probs)
                private.append(rows)
                rows = peel(weighted, private, cast_source)
                break
    down = op_arguments(rows, "grouped_mm")
    if down is None:
        return
    activation = match_activation(down["x"], lambda node: _row_probs(node, maps, []) is not None)
    if activation is None:
        return report.declined(_WHAT, "what precedes the down projection is not a named activation of one product")
    up = op_arguments(activation.hidden, "grouped_mm")
    dispatch = op_arguments(up["x"], "permute") if up else None
    if up is None or dispatch is None:
        return
    early = [_row_probs(node, maps, shared) for node in activation.extras]
    private += [rows, *activation.nodes, activation.hidden, up["x"]]

    if _maps(dispatch) != maps or up["offsets"] is not down["offsets"]:
        return report.declined(_WHAT, "its steps do not share one routing")
    if len(early + late) > 1:
        return report.declined(_WHAT, "probabilities are applied more than once")
    dtype = value_of(activation.hidden).dtype
    if up["fp8"] != down["fp8"] or up["out_dtype"] or down["out_dtype"]:
        return report.declined(_WHAT, "its products set out_dtype or differ in fp8")
    if not keeps_precision(private + shared, [rows, last], dtype):
        return report.declined(_WHAT, "it casts to a precision that the fused op does not compute in")
    rewrite = Rewrite(last, private, shared)
    if not rewrite.is_allowed(_WHAT):
        return

    w_up, w_down = (rewrite.call(torch.ops.aten.transpose.int, product["w"], 1, 2) for product in (up, down))
    operands = Operands(dispatch["x"], next(iter(early + late), None), w_up, w_down, up["bias"], down["bias"])
    fused = rewrite.call(
        torch.ops.moe._routed_experts.default,
        **operands.kept(rewrite, dtype=dtype, activated=down["x"], saved_probs=combine["probs"] is not None)._asdict(),
        row_of_slot=combine["row_of_slot"],
        slot_of_row=combine["slot_of_row"],
        offsets=up["offsets"],
        activation=activation.name,
        alpha=activation.alpha,
        limit=activation.limit,
        probs_first=bool(early),
        fp8=up["fp8"],
        value=rewrite.empty(value_of(last).shape, dtype),
    )
    rewrite.finish(rewrite.cast(fused, value_of(last).dtype), f"{_WHAT} ({activation.name}) -> one fused op")
