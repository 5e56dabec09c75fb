"""The up projection, with the activation in its epilogue."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Runner
from ..._values.operands import Mlps, Rows
from ..common.epilogue import Epilogue
from ..common.tiles import (
    Output,
    Slots,
    alternate_columns,
    as_stored,
    halves,
    open_output,
    patch_at,
    row_probs,
    store_rows,
)
from ..gemm.loading import Left, Operands, Right, open_rows, open_weights
from ..gemm.product import Multiplication, listed_tile, multiply
from ..routing.schedule import Groups
from ..select import choose


@triton.jit(do_not_specialize=["x_rows", "num_rows", "num_slots"])
def up_projection_kernel(
    x: Left,
    w: Right,
    table: tl.tensor,
    weights: Slots,
    hidden: tl.tensor,
    out: tl.tensor,
    x_rows: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    extras: tl.tuple,
    P: tl.constexpr,
    A: tl.constexpr,
) -> None:
    """Writes the activation to `out`, whose rows past the last group nothing reads, and its input to `hidden`."""
    I: tl.constexpr = P.N if A.layout == "ungated" else P.N // 2
    HALF: tl.constexpr = P.BN // 2
    COL_TILES: tl.constexpr = (P.N + P.BN - 1) // P.BN
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))
    output = open_output(out, I, I, P)
    if hidden is not None:
        lows = open_output(hidden, P.N, I if P.PAIRED else P.N, P)
        highs = open_output(hidden + I, P.N, I, P) if P.PAIRED else lows

    for index in tl.range(tl.program_id(0), tl.load(table) * COL_TILES, tl.num_programs(0), flatten=P.FLATTEN):
        tile = listed_tile(operands, table, index, P)
        first, end = tile.first, tile.end
        total = as_stored(multiply(operands, tile, P), (x.data if x.scales is None else out).dtype.element_ty)
        low, high = halves(total)
        if hidden is not None:
            store_rows(lows, low, first, end, tile.col * (HALF if P.PAIRED else P.BN))
            store_rows(highs, high, first, end, tile.col * HALF if P.PAIRED else tile.col * P.BN + HALF)

        own = first + tl.arange(0, P.BM)
        weight, rows = row_probs(weights, own, end, num_slots, P.SUM), (own.to(tl.int64)[:, None], (own < end)[:, None])
        if A.layout == "interleaved":
            low, high = alternate_columns(total)
        for half in tl.static_range(2 if A.layout == "ungated" else 1):
            col = tile.col * P.BN + half * HALF if A.layout == "ungated" else tile.col * HALF
            value = A.APPLY(high if half else low, high, weight, patch_at(rows, col, HALF), extras, A)
            store_rows(output, value, first, end, col)

    if hidden is not None:
        for spare in range(tl.load(table + 1) + 16 * tl.program_id(0), num_rows, 16 * tl.num_programs(0)):
            for col in range(0, P.N, P.BN):
                store_rows(Output(hidden, P.N, P.N), tl.zeros((16, P.BN), P.SUM), spare, num_rows, col)


def up_product(run: Runner, rows: Rows, mlps: Mlps, *, may_expand: bool = True) -> Multiplication:
    layout, up = mlps.activation.layout, mlps.up
    if up.gate is not None:  # the two share their strides
        up = up._replace(data=run.contiguous(up.data.mT).mT, gate=run.contiguous(up.gate.mT).mT)
    return Multiplication(run, rows, up, layout=layout, paired=layout == "halves", may_expand=may_expand)


def up_projection(
    product: Multiplication,
    groups: Groups,
    *,
    weights: Slots,
    num_slots: int,
    epilogue: Epilogue,
    save: bool,
    stores: bool = True,
) -> tuple[Any, Tensor]:
    """What the epilogue makes, and the pre-activation, which has no rows unless `save` asks for it.

    Without `stores`, which only a warp-specialised kernel allows, the epilogue's own stores are all the result.
    """
    run, num_rows = groups.run, groups.num_rows
    choice = choose(run, product.problem("up_projection"))
    table = groups.table(choice.tiles.rows)
    hidden = run.empty((num_rows if save else 0, product.cols), product.dtype)
    out = run.empty((num_rows, product.cols // epilogue.inputs), epilogue.dtype) if stores else None
    arguments = dict(
        product.arguments(),
        table=table,
        weights=weights,
        hidden=hidden if save else None,
        out=out,
        num_rows=num_rows,
        num_slots=num_slots,
        **epilogue.arguments(),
    )
    samples = groups.samples(choice.tiles.rows)
    product.launch(
        up_projection_kernel,
        choice,
        arguments,
        groups=groups,
        tma_store=out is not None and run.tma_reads(out),
        samples=samples,
    )
    return out, hidden
