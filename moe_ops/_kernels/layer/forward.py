"""The expert layer's forward pass."""

import torch
from torch import Tensor

from ..._runtime.runner import Runner
from ..._values.operands import Maps, Mlps, Rows
from ..common.epilogue import activating
from ..gemm.adapted import kept
from ..gemm.grouped_mm import multiply_groups
from ..gemm.narrow import project
from ..gemm.packing import pack
from ..gemm.product import Multiplication
from ..quant.epilogues import quantizing
from ..quant.operands import rows_operand, weight_operand
from ..routing.schedule import Groups
from ..routing.unpermute import unpermute
from ..select import permutes_first
from .operands import permuted, quantizes_in_epilogue, weights_of
from .up_projection import up_product, up_projection


def experts(
    run: Runner,
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    mlps: Mlps,
    probs_first: bool,
    save: bool,
    transposed: bool = False,
    out_dtype: torch.dtype | None = None,
    sums: bool = True,
) -> tuple[Tensor | None, ...]:
    """The layer's output, the pre-activation if `save` asks for it, and what is kept of adapters if there are any."""
    num_rows, width, out_dtype = maps.num_rows(x), mlps.down.data.shape[2], out_dtype or x.dtype
    hidden_shape = (num_rows if save else 0, mlps.up.cols)
    packed, (up_weight, down_weight) = pack(run, (mlps.up, mlps.down), x.dtype, transposed)
    mlps = Mlps(up_weight, mlps.activation, down_weight)

    def of_adapters(*projected: Tensor | None) -> tuple[Tensor, ...]:
        return kept(run, packed, projected, like=run.like(hidden_shape, x.dtype), transposed=transposed)

    if run.known(num_rows == 0) or run.known(maps.num_slots(x) == 0):
        return run.zeros((x.shape[0], width), out_dtype), run.zeros(hidden_shape, x.dtype), *of_adapters(None, None)

    mlps = mlps._replace(up=weight_operand(run, mlps.up))
    tokens = rows_operand(run, maps.tokens(x), mlps.up, maps)
    problem = up_product(run, tokens, mlps).problem("up_projection")
    if not maps.are_sorted and permutes_first([problem], run.card):
        tokens = permuted(run, tokens, mlps.up, maps)
    # Nothing reads a row that no slot has, and after an exchange of a fixed size most rows may be such.
    groups, num_slots = Groups(run, maps.offsets, num_rows, zero_tail=maps.are_sorted), maps.num_slots(x)
    up = up_product(run, project(groups, tokens, mlps.up)[0], mlps)
    weights, epilogue = weights_of(run, probs if probs_first else None, maps), activating(run, mlps.activation, x.dtype)
    inputs, inner_width = None, mlps.down.data.shape[1]
    if quantizes_in_epilogue(run, up.problem("up_projection"), inner_width, mlps.down):
        epilogue, inputs = quantizing(run, epilogue, num_rows, inner_width)
    stores = inputs is None or mlps.down.adapter is not None
    activated, hidden = up_projection(
        up, groups, weights=weights, num_slots=num_slots, epilogue=epilogue, save=save, stores=stores
    )

    down = weight_operand(run, mlps.down)
    if inputs is None:
        inputs = rows_operand(run, Rows(activated), down, maps)
    elif stores:
        inputs = inputs._replace(unquantized=Rows(activated))
    late_probs = None if probs_first else probs
    # Backward multiplies unweighted gradients, so it needs the adapter's input weighted.
    weights = weights_of(run, late_probs if save and down.adapter else None, maps)
    inputs, weighted = project(groups, inputs, down, weights=weights, num_slots=num_slots)
    run.pause()  # backward reads nothing that is made from here on
    rows = multiply_groups(Multiplication(run, inputs, down), groups, maps.rows_dtype(x.dtype))
    out = rows if maps.are_sorted or not sums else unpermute(run, rows, maps.row_of_slot, late_probs, out_dtype)
    return out, hidden, *(of_adapters(up.rows.projected, weighted) if save else of_adapters(None, None))
