"""The persistent grouped GEMM."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.runner import Runner
from .. import select
from ..common.tiles import halves, open_output, quarters, store_rows, store_tile
from ..routing import schedule
from ..routing.schedule import locate
from .product import load_bias, multiply, multiply_blocks, open_rows, open_weights, operands, source_rows


@triton.jit(do_not_specialize=["x_rows", "num_rows"])
def grouped_mm_kernel(
    x: tl.tensor,
    w: tl.tensor,
    table: tl.tensor,
    slot_of_row: tl.tensor,
    bias: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    out: tl.tensor,
    x_rows: tl.tensor,
    num_rows: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    x_scale_strides: tl.tuple,
    w_scale_strides: tl.tuple,
    E: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    X_LOAD: tl.constexpr,
    W_LOAD: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    TMA_STORE: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    COL_TILES: tl.constexpr = (N + BN - 1) // BN
    left = open_rows(x, x_rows, x_strides, K, BM, BK, X_LOAD)
    right = open_weights(w, w_strides, E, K, N, BK, BN, W_LOAD, False)
    if TMA_STORE:
        target = open_output(out, N, N, BM, BN // 2, True)

    for tile in tl.range(tl.program_id(0), tl.load(table) * COL_TILES, tl.num_programs(0), flatten=FLATTEN):
        expert, first, end, col_tile = locate(table, tile, COL_TILES, BM)
        sources, live = source_rows(slot_of_row, first, end, x_rows, TOP_K, BM)
        if x_scale is not None:
            x_scales = x_scale + sources.to(tl.int64) * x_scale_strides[0]
            w_scales = w_scale + expert.to(tl.int64) * w_scale_strides[0]
        if BLOCKWISE:
            total = multiply_blocks(
                left, x_strides, first, sources, live, right, w_strides, expert, col_tile,
                x_scales, x_scale_strides[1], w_scales, w_scale_strides, K, N, BK, BN, X_LOAD, W_LOAD,
            )  # fmt: skip
        else:
            total = multiply(
                left, x_strides, first, sources, live, right, w_strides, expert, col_tile,
                K, N, BK, BN, X_LOAD, W_LOAD, False, SUM, PRECISION,
            )  # fmt: skip
        cols = (col_tile * BN + tl.arange(0, BN))[None, :]
        if x_scale is not None and not BLOCKWISE:
            total *= tl.load(x_scales, live, other=0.0)[:, None]
            total *= tl.load(w_scales + cols * w_scale_strides[2], cols < N, other=0.0)
        if bias is not None:
            total += load_bias(bias, expert, cols, cols < N, N, x.dtype.element_ty if x_scale is None else SUM).to(SUM)
        if TMA_STORE:
            # Half a tile at a time leaves shared memory for one more pipeline stage.
            low, high = halves(total)
            store_rows(target, low, first, end, col_tile * BN, N, N, True)
            store_rows(target, high, first, end, col_tile * BN + BN // 2, N, N, True)
        else:
            rows = (first + tl.arange(0, BM))[:, None]
            parts = quarters(total)
            for part in tl.static_range(4):
                part_cols = (col_tile * BN + part * (BN // 4) + tl.arange(0, BN // 4))[None, :]
                store_tile(out, rows.to(tl.int64), part_cols, parts[part], (rows < end) & (part_cols < N), N)

    for spare in range(tl.load(table + 1) + 16 * tl.program_id(0), num_rows, 16 * tl.num_programs(0)):
        for col in range(0, N, BN):
            tail_rows = (spare + tl.arange(0, 16))[:, None].to(tl.int64)
            tail_cols = (col + tl.arange(0, BN))[None, :]
            store_tile(out, tail_rows, tail_cols, tl.zeros((16, BN), SUM), (tail_rows < num_rows) & (tail_cols < N), N)


def plan_product(
    run: Runner,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    slot_of_row: Tensor | None,
    top_k: int,
    *,
    paired: bool = False,
    width: int | None = None,
    summing: str = "fast",
) -> tuple[dict[str, Any], list[select.Tiles], dict[str, Callable[[], Tensor]]]:
    """Choose tiles and list them. Returns the arguments that grouped kernels share, the choices, and samples."""
    experts, depth, cols = w.shape
    num_rows = x.shape[0] if slot_of_row is None else slot_of_row.shape[0]
    arguments = operands(run, x, w, gathered=slot_of_row is not None, paired=paired)
    choices = select.product_tiles(
        run,
        schedule.rows_per_group(run, num_rows, experts),
        depth,
        cols,
        width or x.element_size(),
        tma=arguments["X_LOAD"] == "tma" and arguments["W_LOAD"] != "pointers",
        summing=summing,
    )
    height = choices[0].rows
    arguments.update(
        table=schedule.row_tiles(run, offsets, num_rows, height),
        slot_of_row=run.dense(slot_of_row),
        num_rows=num_rows,
        TOP_K=top_k,
    )
    samples = {
        "table": lambda: schedule.sample_row_tiles(run, num_rows, experts, height),
        "slot_of_row": lambda: schedule.sample_slots(run, num_rows),
    }
    return arguments, choices, samples


def _broadcast_strides(run: Runner, scale: Tensor | None) -> tuple[int, ...] | None:
    if scale is None:
        return None
    return tuple(0 if run.known(size == 1) else step for size, step in zip(scale.shape, scale.stride(), strict=True))


def product(
    run: Runner,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    slot_of_row: Tensor | None = None,
    top_k: int = 1,
    *,
    fusable: bool = False,
    scales: tuple[Tensor, Tensor] | None = None,
    summing: str = "fast",
) -> Tensor:
    """`x @ w + bias` by groups. With `slot_of_row`, `x` holds tokens and the loads gather them."""
    shape = (x.shape[0] if slot_of_row is None else slot_of_row.shape[0], w.shape[2])
    out = run.empty(shape, out_dtype)
    if run.is_empty(out) or (bias is None and run.is_empty(x)):
        return run.zeros(shape, out_dtype)
    # An fp64 result needs the small tiles that wide operands get.
    width = max(x.element_size(), 4) if out_dtype == torch.float64 else None
    arguments, choices, samples = plan_product(run, x, w, offsets, slot_of_row, top_k, width=width, summing=summing)
    # A TMA store overlaps the next tile's main loop, but Inductor cannot add an epilogue to it.
    tma_store = not (fusable and run.fuses_epilogues) and run.tma_reads(out)
    x_scale, w_scale = scales or (None, None)
    arguments.update(
        bias=run.dense(bias),
        x_scale=x_scale,
        w_scale=w_scale,
        x_scale_strides=_broadcast_strides(run, x_scale),
        w_scale_strides=_broadcast_strides(run, w_scale),
        out=out,
        BLOCKWISE=summing == "blockwise",
        TMA_STORE=tma_store,
    )
    if summing == "promoted":
        arguments["PRECISION"] = summing
    configs = [tiles.config(run.card, FLATTEN=tiles.flatten) for tiles in choices]
    run.launch(
        grouped_mm_kernel, arguments, configs, result="out" if fusable and not tma_store else None, samples=samples
    )
    return out


def grouped_mm(
    run: Runner,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    master: Tensor | None,
) -> Tensor:
    return product(run, x, w, offsets, bias, out_dtype, fusable=True)


def scaled_product(
    run: Runner,
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    summing: str,
    out_dtype: torch.dtype,
    *for_backward: Any,
) -> Tensor:
    if summing == "blockwise" and out_dtype != torch.float64 and select.uses_block_mm(run, x, w):
        from ..hopper.block_mm import block_mm

        return block_mm(run, x, w, x_scale, w_scale, offsets, bias, out_dtype)
    scales = (x_scale, w_scale)
    return product(run, x, w, offsets, bias, out_dtype, fusable=not for_backward, scales=scales, summing=summing)
