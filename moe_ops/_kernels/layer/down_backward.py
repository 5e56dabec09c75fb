"""Backward through the down projection, with the activation's gradient in the product's epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import term_dtype
from ..._runtime.runner import cdiv
from ..common.activation import load_gate_and_up
from ..common.epilogue import Epilogue, Gradients
from ..common.tiles import Slots, quarters, row_probs
from ..gemm.grouped_mm import multiply_groups
from ..gemm.loading import Left, Operands, Right, open_rows, open_weights
from ..gemm.product import Multiplication, listed_tile, multiply
from ..routing.schedule import Groups
from ..select import choose
from .activation_backward import differentiate, differentiate_rows, new_gradients


@triton.jit(do_not_specialize=["x_rows", "num_slots"])
def down_backward_kernel(
    x: Left,
    w: Right,
    table: tl.tensor,
    hidden: tl.tensor,
    weights: Slots,
    out: Gradients,
    x_rows: tl.tensor,
    num_slots: tl.tensor,
    extras: tl.tuple,
    P: tl.constexpr,
    A: tl.constexpr,
) -> None:
    """Leaves the rows past the last group unwritten: only grouped products read the results."""
    COL_TILES: tl.constexpr = (P.N + P.BN - 1) // P.BN
    PART: tl.constexpr = P.BN // 4
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))

    for turn in tl.range(tl.program_id(0), tl.load(table) * COL_TILES, tl.num_programs(0), flatten=P.FLATTEN):
        tile = listed_tile(operands, table, turn, P)
        total = multiply(operands, tile, P)
        index = tile.first + tl.arange(0, P.BM)
        rows = index.to(tl.int64)[:, None], (index < tile.end)[:, None]
        # Each quarter's pre-activation is loaded one quarter early, which is all that the registers hold.
        ahead = load_gate_and_up(hidden, rows, tile.col * P.BN, P.N, PART, A)
        weight = row_probs(weights, index, tile.end, num_slots, P.SUM)
        # Rounding frees registers. fp16 could overflow here, before the probability has been applied.
        parts = quarters(total.to(tl.bfloat16) if hidden.dtype.element_ty == tl.bfloat16 else total)
        dots = tl.zeros((P.BM,), P.SUM)
        for part in tl.static_range(4):
            col = tile.col * P.BN + part * PART
            inputs = ahead
            if part < 3:
                ahead = load_gate_and_up(hidden, rows, col + PART, P.N, PART, A)
            upstream = parts[part].to(P.SUM)
            dots += tl.sum(differentiate(upstream, inputs, weight, out, (rows, col), extras, P.N, A), 1)
        if out.terms is not None:
            tl.store(out.terms + index.to(tl.int64) * COL_TILES + tile.col, dots, index < tile.end)


def down_backward(
    product: Multiplication,
    groups: Groups,
    *,
    hidden: Tensor,
    weights: Slots,
    num_slots: int,
    epilogue: Epilogue,
    wanted: Gradients,
) -> Gradients:
    """The activation's backward pass, where `product` is its gradient."""
    run = groups.run
    dtype = term_dtype(hidden.dtype)
    choice = None if run.is_empty(hidden, product.rows.data) else choose(run, product.problem("down_backward", dtype))
    if choice is None or choice.kernel == "grouped_mm":
        upstream = multiply_groups(product, groups, dtype)
        return differentiate_rows(run, hidden, upstream, weights, num_slots, epilogue, wanted)
    table = groups.table(choice.tiles.rows)
    out = new_gradients(run, hidden, epilogue, wanted, terms=cdiv(product.cols, choice.tiles.cols))
    arguments = dict(
        product.arguments(),
        table=table,
        hidden=run.contiguous(hidden),
        weights=weights,
        out=out,
        num_slots=num_slots,
        **epilogue.arguments(),
    )
    product.launch(down_backward_kernel, choice, arguments, groups=groups)
    return out
