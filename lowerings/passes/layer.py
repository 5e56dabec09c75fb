"""Fuses a handwritten `permute -> grouped_mm -> activation -> grouped_mm -> unpermute` into the op behind `experts`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .activation import Activation, match_activation
from .nodes import (
    cast_source,
    either_order,
    has_shape,
    holds,
    is_tensor,
    needs_grad,
    op_arguments,
    peel,
    reshape_source,
    same_shape,
    steps_to,
    value_of,
)
from .rewrite import Declined, Rewrite

OTHER_PRECISION = "it casts to a precision that the fused op does not compute in"


class Product(NamedTuple):
    x: Node
    w: Node
    offsets: Node
    bias: Node | None = None


class Layer:
    """What the handwritten and the stock layer share. Both are read from their sum back to the tokens `x`.

    `unpermuted` gives the slots' probabilities, if its argument holds each row's.
    """

    x: Node
    up: Product
    down: Product
    # If it is a product of its own.
    gate: Product | None = None
    activation: Activation

    def __init__(self, unpermuted: Callable[[Node], Node | None]) -> None:
        self._unpermuted = unpermuted
        # Tensors that hold one probability for each slot, and multiply the down projection's output.
        self.late: list[Node] = []

    def _row_probs(self, node: Node) -> Node | None:
        is_column = same_shape(value_of(node).shape[1:], [1])
        return self._unpermuted(peel(node, cast_source, reshape_source)) if is_column else None

    def unweighted(self, node: Any, *, by_row: bool = True) -> Node | None:
        """The other factor, if `node` is a product with the probabilities."""
        for weights, rows in either_order(node, "mul") if is_tensor(node) else ():
            shape = value_of(node).shape
            fits = has_shape(rows, shape) and has_shape(weights, [*shape[:-1], 1])
            is_float = fits and value_of(weights).is_floating_point()
            if is_float and (probs := self._row_probs(weights) if by_row else weights):
                self.late.append(probs)
                return rows
        return None

    def read_activation(self) -> Node:
        """Its input."""
        activation = match_activation(self.down.x, self._row_probs, takes_two=True)
        if activation is None:
            raise Declined("what precedes the down projection is not a named activation of one product or two")
        self.activation = activation
        return activation.hidden

    def add_gate(self, gate: Product) -> None:
        """It must have the rows and the groups of the up projection."""
        up, rows = self.up, [peel(each.x, cast_source) for each in (gate, self.up)]
        if rows[0] is not rows[1] or value_of(gate.x).dtype != value_of(up.x).dtype or gate.offsets is not up.offsets:
            raise Declined("its gate and its up projection do not multiply the same rows")
        if (gate.bias is None) != (up.bias is None) or value_of(gate.w).dtype != value_of(up.w).dtype:
            raise Declined("its gate and its up projection differ in their dtype or in having a bias")
        self.gate = gate

    @property
    def probs(self) -> Node | None:
        return next(iter(self.activation.extras + self.late), None)

    def rewrite(self, results: list[Node], dtype: torch.dtype, *routing: Node) -> Rewrite:
        """That of the last of `results`, by an op that computes in `dtype` with fp32 sums.

        `results` may be wider where fp32 probabilities promoted them, but not where a cast asked for it.
        """
        if len(self.activation.extras + self.late) > 1:
            raise Declined("probabilities are applied more than once")
        weights = (
            self.up.w,
            self.up.bias,
            self.down.w,
            self.down.bias,
            *((self.gate.w, self.gate.bias) if self.gate else ()),
        )
        steps = steps_to(results[-1], self.x, self.probs, *weights, *routing)
        casts = {value_of(node).dtype for node in filter(cast_source, steps)}
        is_promoted = any(value_of(node).dtype != dtype for node in results)
        if not all(holds(cast, dtype) for cast in casts) or (is_promoted and casts - {dtype}):
            raise Declined(OTHER_PRECISION)
        return Rewrite(results[-1], steps, self.x)

    def arguments(
        self, rewrite: Rewrite, x: Node, probs: Node | None, dtype: torch.dtype, *, saved_probs: bool = False
    ) -> dict[str, Any]:
        """Those of the fused op. The separate steps save copies of most, and it saves the tensors or their casts."""
        w_up, w_down = (rewrite.call(torch.ops.aten.transpose.int, each.w, 1, 2) for each in (self.up, self.down))
        arguments = dict(
            x=rewrite.kept(
                x, was_saved=value_of(x).dtype != dtype, is_read=needs_grad(w_up, self.gate and self.gate.w)
            ),
            probs=rewrite.kept(probs, was_saved=saved_probs),
            w_up=rewrite.kept(w_up, was_saved=value_of(w_up).dtype != dtype or needs_grad(x), is_read=False),
            w_down=rewrite.kept(w_down, was_saved=value_of(w_down).dtype != dtype or needs_grad(self.down.x)),
            up_bias=rewrite.kept(self.up.bias, is_read=False),
            down_bias=rewrite.kept(self.down.bias, is_read=needs_grad(probs)),
            **self.activation.arguments(),
            value=rewrite.empty(value_of(rewrite.last).shape, dtype),
        )
        if self.gate:
            w_gate = rewrite.call(torch.ops.aten.transpose.int, self.gate.w, 1, 2)
            is_saved = value_of(w_gate).dtype != dtype or needs_grad(x)
            arguments["w_gate"] = rewrite.kept(w_gate, was_saved=is_saved, is_read=False)
            if self.gate.bias:
                arguments["up_bias"] = rewrite.call(torch.ops.aten.cat.default, [self.gate.bias, self.up.bias], 1)
        return arguments

    def finish(self, rewrite: Rewrite, fused: Node) -> str:
        rewrite.finish(rewrite.cast(fused, value_of(rewrite.last).dtype))
        return f"({self.activation.name}) -> one fused op"


def fuse_layer(last: Node) -> str | None:
    combine = op_arguments(last, "unpermute")
    if combine is None or not is_tensor(last):
        return None
    maps = {name: combine[name] for name in ("row_of_slot", "slot_of_row")}

    def unpermuted(node: Node) -> Node | None:
        call = op_arguments(node, "permute_probs")
        return call["probs"] if call and maps.items() <= call.items() else None

    layer = Layer(unpermuted)
    layer.late += filter(None, [combine["probs"]])
    rows = peel(combine["rows"], cast_source, layer.unweighted)
    if (down := op_arguments(rows, "grouped_mm")) is None:
        return None
    layer.down = Product(down["x"], down["w"], down["offsets"], down["bias"])
    up = op_arguments(hidden := layer.read_activation(), "grouped_mm")
    if up is None or (dispatch := op_arguments(up["x"], "permute")) is None:
        return None
    layer.x, layer.up = dispatch["x"], Product(up["x"], up["w"], up["offsets"], up["bias"])
    if not maps.items() <= dispatch.items() or up["offsets"] is not down["offsets"]:
        raise Declined("its steps do not share one routing")
    if up["fp8"] != down["fp8"] or up["out_dtype"] or down["out_dtype"]:
        raise Declined("its products set out_dtype or differ in fp8")
    if layer.activation.gate:
        gate = op_arguments(layer.activation.gate, "grouped_mm")
        if gate is None or gate["out_dtype"] or gate["fp8"] or up["fp8"]:
            raise Declined("its gate is not a product without out_dtype and fp8")
        layer.add_gate(Product(gate["x"], gate["w"], gate["offsets"], gate["bias"]))

    dtype = value_of(hidden).dtype
    rewrite = layer.rewrite([rows, last], dtype, *maps.values(), up["offsets"])
    arguments = layer.arguments(rewrite, layer.x, layer.probs, dtype, saved_probs=combine["probs"] is not None)
    arguments.update(maps, offsets=up["offsets"], probs_first=bool(layer.activation.extras), fp8=up["fp8"])
    return layer.finish(rewrite, rewrite.call(torch.ops.moe._routed_experts.default, **arguments))
