"""The persistent grouped GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Runner
from ..._values.operands import Rows, Weight
from ..common.tiles import halves, open_output, quarters, store_rows, store_tile
from ..routing.schedule import Groups
from ..select import choose
from .loading import Left, Operands, Right, open_rows, open_weights
from .product import Multiplication, listed_tile, multiply


@triton.jit(do_not_specialize=["x_rows", "num_rows"])
def grouped_mm_kernel(
    x: Left, w: Right, table: tl.tensor, out: tl.tensor, x_rows: tl.tensor, num_rows: tl.tensor, P: tl.constexpr
) -> None:
    COL_TILES: tl.constexpr = (P.N + P.BN - 1) // P.BN
    operands = Operands(x, w, x_rows, open_rows(x, x_rows, P), open_weights(w, P))
    if P.TMA_STORE:
        output = open_output(out, P.N, P.N, P)

    for index in tl.range(tl.program_id(0), tl.load(table) * COL_TILES, tl.num_programs(0), flatten=P.FLATTEN):
        tile = listed_tile(operands, table, index, P)
        total = multiply(operands, tile, P)
        if P.TMA_STORE:
            # Half a tile at a time leaves shared memory for one more pipeline stage.
            low, high = halves(total)
            store_rows(output, low, tile.first, tile.end, tile.col * P.BN)
            store_rows(output, high, tile.first, tile.end, tile.col * P.BN + P.BN // 2)
        else:
            rows = (tile.first + tl.arange(0, P.BM))[:, None]
            parts = quarters(total)
            for part in tl.static_range(4):
                cols = (tile.col * P.BN + part * (P.BN // 4) + tl.arange(0, P.BN // 4))[None, :]
                store_tile(out, rows.to(tl.int64), cols, parts[part], (rows < tile.end) & (cols < P.N), P.N)

    for spare in range(tl.load(table + 1) + 16 * tl.program_id(0), num_rows, 16 * tl.num_programs(0)):
        for col in range(0, P.N, P.BN):
            tail_rows = (spare + tl.arange(0, 16))[:, None].to(tl.int64)
            tail_cols = (col + tl.arange(0, P.BN))[None, :]
            inside = (tail_rows < num_rows) & (tail_cols < P.N)
            store_tile(out, tail_rows, tail_cols, tl.zeros((16, P.BN), P.SUM), inside, P.N)


def multiply_groups(
    product: Multiplication, groups: Groups, out_dtype: torch.dtype, *, fusable: bool = False
) -> Tensor:
    """`rows @ weight + bias` by groups. If the result is the op's, Inductor may add to a `fusable` kernel."""
    run, shape = groups.run, (groups.num_rows, product.cols)
    if run.is_empty(run.like(shape, out_dtype)) or (product.weight.bias is None and run.is_empty(product.rows.data)):
        return run.zeros(shape, out_dtype)
    out = run.empty(shape, out_dtype)
    fusable = fusable and not product.expands
    fused = fusable and run.fuses_epilogues
    choice = choose(run, product.problem("product", out_dtype)._replace(fused=fused))
    arguments = dict(product.arguments(), table=groups.table(choice.tiles.rows), out=out, num_rows=groups.num_rows)
    # A TMA store overlaps the next tile's main loop, but Inductor cannot add an epilogue to it.
    tma_store = not fused and run.tma_reads(out)
    product.launch(
        grouped_mm_kernel,
        choice,
        arguments,
        groups=groups,
        tma_store=tma_store,
        result="out" if fusable and not tma_store else None,
        samples=groups.samples(choice.tiles.rows),
    )
    return out


def product(
    run: Runner, rows: Rows, weight: Weight, offsets: Tensor, out_dtype: torch.dtype, summing: str | None = None
) -> Tensor:
    multiplication = Multiplication(run, rows, weight, summing=summing)
    return multiply_groups(multiplication, Groups(run, offsets, rows.num_rows), out_dtype, fusable=True)
