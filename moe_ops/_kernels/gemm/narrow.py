"""An adapter's first product, `rows @ a.mT`. Its result is as narrow as the rank."""

import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Config
from ..._values.operands import Rows, Weight
from ..common.tiles import Output, Slots, row_probs, store_rows
from ..routing.schedule import Groups
from ..select import choose
from .loading import Left, Operands, Right
from .product import Multiplication, listed_tile, multiply

_UNWEIGHTED = Slots(None, None)


@triton.jit(do_not_specialize=["x_rows", "num_rows", "num_slots"])
def narrow_kernel(
    x: Left,
    w: Right,
    table: tl.tensor,
    weights: Slots,
    out: tl.tensor,
    weighted: tl.tensor,
    x_rows: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Writes the product to `out`, and times the rows' probabilities to `weighted`."""
    COL_TILES: tl.constexpr = (P.N + P.BN - 1) // P.BN
    operands = Operands(x, w, x_rows, x.data, w.data)
    for index in range(tl.program_id(0), tl.load(table) * COL_TILES, tl.num_programs(0)):
        tile = listed_tile(operands, table, index, P)
        total = multiply(operands, tile, P)
        store_rows(Output(out, P.N, P.N), total, tile.first, tile.end, tile.col * P.BN)
        if weighted is not None:
            weight = row_probs(weights, tile.first + tl.arange(0, P.BM), tile.end, num_slots, P.SUM)
            store_rows(Output(weighted, P.N, P.N), total * weight, tile.first, tile.end, tile.col * P.BN)

    for spare in range(tl.load(table + 1) + 16 * tl.program_id(0), num_rows, 16 * tl.num_programs(0)):
        for col in range(0, P.N, P.BN):
            store_rows(Output(out, P.N, P.N), tl.zeros((16, P.BN), P.SUM), spare, num_rows, col)
            if weighted is not None:
                store_rows(Output(weighted, P.N, P.N), tl.zeros((16, P.BN), P.SUM), spare, num_rows, col)


def project(
    groups: Groups, rows: Rows, weight: Weight, *, weights: Slots = _UNWEIGHTED, num_slots: int = 0
) -> tuple[Rows, Tensor | None]:
    """`rows` as a product with `weight` takes them, and their projection times `weights`. Nothing may be empty."""
    if weight.adapter is None:
        return rows, None
    run = groups.run
    product = Multiplication(run, rows.exact, Weight(weight.adapter.a.mT))
    tiles, shape = choose(run, product.problem("narrow")).tiles, (groups.num_rows, product.cols)
    table, out = groups.table(tiles.rows), run.empty(shape, product.dtype)
    weighted = None if weights.probs is None else run.empty(shape, out.dtype)
    arguments = dict(
        product.arguments(),
        table=table,
        weights=weights,
        out=out,
        weighted=weighted,
        num_rows=groups.num_rows,
        num_slots=num_slots,
    )
    # Most CTAs have one or two tiles, which would not repay making descriptors.
    constants = dict(P=product.constants(tiles, tma_loads=False))
    run.launch(narrow_kernel, arguments, [Config(run.card.sms * tiles.residents, constants, tiles.warps, tiles.stages)])
    return rows._replace(projected=out), out if weighted is None else weighted
