"""The operands of the layer's products under an fp8 recipe. Without one, each is returned as it is."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..._formats.fp8 import E4M3, WHOLE, Fp8
from ..._runtime.runner import Runner
from ..._values.operands import Maps, Rows, Weight
from .quantize import quantize, transpose


def _quantize_stack(run: Runner, peaks: Tensor | None, w: Tensor, block: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`[E, K, N]` with `K` dense, read along whichever is dense in `w`."""
    if run.known(w.stride(1) == 1):
        data, scales = quantize(run, w.mT, block[::-1], E4M3, False, None, peaks=peaks)
        return data.mT, scales.mT
    data, scales = quantize(run, w, block, E4M3, True, None, peaks=peaks)
    return data.mT, scales


def weight_operand(run: Runner, weight: Weight) -> Weight:
    return weight.in_fp8(partial(_quantize_stack, run, weight.copies.peaks), partial(transpose, run))


def rows_operand(run: Runner, rows: Rows, weight: Weight, maps: Maps) -> Rows:
    """For a product with `weight`, which is an operand already. Tokens are quantised once, and gathered as bytes."""
    if not isinstance(weight.format, Fp8):
        return rows
    block, are_tokens = weight.format.rows_block, rows.slot_of_row is not None
    # A token without a row must not count towards a scale that all share.
    row_of_slot = maps.row_of_slot if are_tokens and block[0] == WHOLE else None
    data, scales = quantize(run, rows.data, block, E4M3, False, None if are_tokens else maps.offsets, None, row_of_slot)
    return rows._replace(data=data, scales=scales, unquantized=rows)
