"""The layer as separate ops."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats import RECIPES
from ..._formats.encoded import Encoded
from ..._plain import widened
from ..._plain.activations import activate
from ..._values.activations import Activation, activation_of
from ..._values.operands import LoRA, Maps
from ..._values.prequantized import Prequantized, unwrapped
from ..common.adapters import Adapters
from ..common.arguments import activated
from ..common.dtypes import operand_dtype
from ..common.library import ops
from ..gemm.adapted import separate_update
from ..gemm.quantized import multiply_encoded
from ..quant.fp8 import Source, fp8_linear


class Parameters(NamedTuple):
    """The experts' weights `[E, out, in]`, dense or `Encoded`, and their biases."""

    w_up: Any
    w_down: Any
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Options(NamedTuple):
    activation: str | Callable[[Tensor], Tensor]
    alpha: float
    limit: float
    fp8: str | None
    # Whether the probabilities multiply the activation, and so leave `down_bias` unweighted.
    probs_first: bool = False
    # What becomes of the down projection's rows before they are summed, given them and the groups' ends.
    finish: Callable[[Tensor, Tensor], Tensor] | None = None
    adapters: Adapters | None = None
    clamp: Tensor | None = None
    # The products' dtype, where `x` is in its `term_dtype`: the result and `x`'s gradient are then terms of a sum.
    narrow: torch.dtype | None = None
    # Stands for `x` in expert order. With it, the kernels leave both sums over a token's slots to the caller: they
    # return an unwritten result beside the unweighted rows, and `x_rows` receives the gradient in the place of `x`.
    x_rows: Tensor | None = None


def _activate_plainly(hidden: Tensor, *, activation: Activation) -> Tensor:
    return activate(widened(hidden), activation).value


def _halves(w_gate: Any, w_up: Any, bias: Tensor | None, lora: LoRA | None) -> list[tuple[Any, ...]]:
    """The gate's projection and up's, whose bias and adapter are those of the two together."""
    parts = slice(None, w_up.shape[1]), slice(w_up.shape[1], None)
    return [
        (
            w,
            None if bias is None else bias[:, part],
            None if lora is None else LoRA(lora.a, lora.b[:, part], lora.scale),
        )
        for w, part in zip((w_gate, w_up), parts, strict=True)
    ]


def stepwise(
    op: str, x: Tensor, maps: Maps, probs: Tensor | None, parameters: Parameters, options: Options, w_gate: Any = None
) -> Tensor:
    """For a Python activation, and for whatever else the fused ops do not take."""
    w_up, w_down, up_bias, down_bias = parameters
    row_of_slot, slot_of_row, offsets = maps
    activation, fp8 = options.activation, options.fp8
    numbers = options.alpha, options.limit, options.clamp
    up_lora, down_lora = (None, None) if options.adapters is None else options.adapters.pair()
    encoded = any(isinstance(unwrapped(w), Encoded) for w in (w_gate, w_up, w_down))
    if (fp8 is None or encoded or options.adapters is not None) and isinstance(activation, str):
        # Only the fp8 product of a dense weight computes an activation on its way.
        activation = functools.partial(_activate_plainly, activation=activation_of(activation, *numbers))

    def project(source: Source, w: Any, bias: Tensor | None, lora: LoRA | None, dtype: Any = None) -> Tensor:
        w, copies = unwrapped(w), w.copies if isinstance(w, Prequantized) and w.copies.data is not None else None
        if fp8 is not None and (copies is not None or not callable(activation)):
            dtype = dtype or options.narrow or operand_dtype(source.data)
            out = fp8_linear(source, w.mT, offsets, bias, dtype, RECIPES[fp8], copies)
            return out if lora is None else out + separate_update(source.data, lora, offsets, dtype)
        # Public ops, in which the graph passes can still find a named activation.
        rows = source.data
        if isinstance(w, Encoded):
            return multiply_encoded(rows, w.mT, offsets, bias, out_dtype=dtype, fp8=fp8, lora=lora)
        if lora is not None:
            return ops.lora_grouped_mm(rows, w.mT, offsets, lora.a, lora.b, lora.scale, bias, dtype, fp8)
        return ops.grouped_mm(rows, w.mT, offsets, bias, dtype, fp8)

    tokens = Source(x, row_of_slot, slot_of_row)
    if callable(activation) and not maps.are_sorted:
        tokens = Source(ops.permute(x, row_of_slot, slot_of_row).to(options.narrow or x.dtype))
    if w_gate is None:
        hidden = project(tokens, w_up, up_bias, up_lora)
    else:
        hidden = torch.cat([project(tokens, *half) for half in _halves(w_gate, w_up, up_bias, up_lora)], 1)
    if callable(activation):
        source = Source(activated(op, activation, hidden, w_down.shape[2]))
    else:
        source = Source(hidden, None, None, activation, *numbers)
    widens = options.finish is None and maps.rows_dtype(hidden.dtype) != hidden.dtype
    bias = None if options.probs_first else down_bias
    rows = project(source, w_down, bias, down_lora, maps.rows_dtype(hidden.dtype) if widens else None)
    if options.finish is not None:
        rows = options.finish(rows, offsets)
    if maps.are_sorted:
        return rows
    out = ops.unpermute(rows, row_of_slot, slot_of_row, probs)
    if down_bias is not None and options.probs_first:
        # A product with a K of 0 spreads the bias over the rows.
        no_rows, no_weight = rows.new_empty(rows.shape[0], 0), rows.new_empty(w_down.shape[0], 0, w_down.shape[1])
        bias_rows = ops._grouped_mm(no_rows, no_weight, offsets, down_bias, rows.dtype, None)
        out = out + ops._unpermute(bias_rows, row_of_slot, slot_of_row, None)
    return out.to(hidden.dtype) if widens and options.narrow is None else out
