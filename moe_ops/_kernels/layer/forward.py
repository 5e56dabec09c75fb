"""The expert layer's forward pass, and its up projection with the activation in the epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from ..._formats.operands import Maps, Mlps, Rows
from ..._runtime.runner import Runner
from ..common.activation import Clamp, activate, activation_arguments
from ..common.tiles import Output, Slots, alternate_columns, halves, open_output, row_probs, store_rows
from ..gemm.adapted import kept
from ..gemm.grouped_mm import multiply_groups
from ..gemm.loading import Left, Operands, Right, open_rows, open_weights
from ..gemm.narrow import project
from ..gemm.packing import pack
from ..gemm.product import Multiplication, listed_tile, multiply
from ..routing.permute import permute
from ..routing.schedule import Groups
from ..routing.unpermute import unpermute
from ..select import choose, permutes_first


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
    clamp: Clamp,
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
        total = multiply(operands, tile, P)
        low, high = halves(total)
        if hidden is not None:
            store_rows(lows, low, first, end, tile.col * (HALF if P.PAIRED else P.BN))
            store_rows(highs, high, first, end, tile.col * HALF if P.PAIRED else tile.col * P.BN + HALF)

        weight = row_probs(weights, first + tl.arange(0, P.BM), end, num_slots, P.SUM)
        if A.layout == "ungated":
            store_rows(output, activate(low, low, clamp, A)[0] * weight, first, end, tile.col * P.BN)
            store_rows(output, activate(high, high, clamp, A)[0] * weight, first, end, tile.col * P.BN + HALF)
        else:
            if not P.PAIRED:
                low, high = alternate_columns(total)
            store_rows(output, activate(low, high, clamp, A)[0] * weight, first, end, tile.col * HALF)

    if hidden is not None:
        for spare in range(tl.load(table + 1) + 16 * tl.program_id(0), num_rows, 16 * tl.num_programs(0)):
            for col in range(0, P.N, P.BN):
                store_rows(Output(hidden, P.N, P.N), tl.zeros((16, P.BN), P.SUM), spare, num_rows, col)


def up_product(run: Runner, rows: Rows, mlps: Mlps, *, may_expand: bool = True) -> Multiplication:
    layout, up = mlps.activation.layout, mlps.up
    if up.gate is not None:  # the two share their strides
        up = up._replace(data=run.contiguous(up.data.mT).mT, gate=run.contiguous(up.gate.mT).mT)
    return Multiplication(run, rows, up, layout=layout, paired=layout == "halves", may_expand=may_expand)


def permuted(run: Runner, tokens: Tensor, maps: Maps) -> Rows:
    return Rows(permute(run, tokens, maps.row_of_slot, maps.slot_of_row))


def weights_of(run: Runner, probs: Tensor | None, maps: Maps) -> Slots:
    return Slots(None, None) if probs is None else Slots(run.contiguous(probs), run.contiguous(maps.slot_of_row))


def experts(
    run: Runner,
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    mlps: Mlps,
    probs_first: bool,
    save: bool,
    transposed: bool = False,
) -> tuple[Tensor | None, ...]:
    """The layer's output, the pre-activation if `save` asks for it, and what is kept of adapters if there are any."""
    num_rows, (_, inner, width) = maps.num_rows(x), mlps.down.data.shape
    hidden_shape = (num_rows if save else 0, mlps.up.cols)
    packed, (up_weight, down_weight) = pack(run, (mlps.up, mlps.down), x.dtype, transposed)
    mlps = Mlps(up_weight, mlps.activation, down_weight)

    def of_adapters(*projected: Tensor | None) -> tuple[Tensor, ...]:
        return kept(run, packed, projected, like=run.like(hidden_shape, x.dtype), transposed=transposed)

    if run.known(num_rows == 0) or run.known(maps.num_slots(x) == 0):
        return run.zeros((x.shape[0], width), x.dtype), run.zeros(hidden_shape, x.dtype), *of_adapters(None, None)

    tokens = maps.tokens(x)
    if not maps.are_sorted and permutes_first([up_product(run, tokens, mlps).problem("up_projection")], run.card):
        tokens = permuted(run, x, maps)
    groups, num_slots = Groups(run, maps.offsets, num_rows), maps.num_slots(x)
    up = up_product(run, project(groups, tokens, mlps.up)[0], mlps)
    choice = choose(run, up.problem("up_projection"))
    table = groups.table(choice.tiles.rows)
    hidden, activated = run.empty(hidden_shape, x.dtype), run.empty((num_rows, inner), x.dtype)
    arguments = dict(
        up.arguments(),
        table=table,
        weights=weights_of(run, probs if probs_first else None, maps),
        hidden=hidden if save else None,
        out=activated,
        num_rows=num_rows,
        num_slots=num_slots,
        **activation_arguments(run, mlps.activation, x.dtype),
    )
    samples = groups.samples(choice.tiles.rows)
    up.launch(up_projection_kernel, choice, arguments, tma_store=run.tma_reads(activated), samples=samples)

    late_probs = None if probs_first else probs
    # Backward multiplies unweighted gradients, so it needs the adapter's input weighted.
    weights = weights_of(run, late_probs if save and mlps.down.adapter else None, maps)
    inputs, weighted = project(groups, Rows(activated), mlps.down, weights=weights, num_slots=num_slots)
    rows = multiply_groups(Multiplication(run, inputs, mlps.down), groups, x.dtype)
    out = rows if maps.are_sorted else unpermute(run, rows, maps.row_of_slot, late_probs)
    return out, hidden, *(of_adapters(up.rows.projected, weighted) if save else of_adapters(None, None))
