"""The layer's forward pass for a few tokens: two launches, and no sort.

There is a CTA for each slot and slice of columns. It reads all the ids, and goes on only if its slot *leads*: if it
is the first of a tile's worth that chose one expert. So an expert's weights are read once, however many slots chose it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.dtypes import term_dtype
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.operands import LoRA, Mlps, Rows, padded_rank
from ..common.epilogue import activating
from ..common.tiles import alternate_columns, as_stored, below, halves, patch_at, store_patch
from ..gemm.loading import Left, Operands, Right, Tile, load_rows, tile_columns
from ..gemm.product import Multiplication, multiply
from ..problem import Choice
from ..routing.route import load_ids
from ..select import FEW_SLOTS, FEW_TOKENS, choose
from .up_projection import up_product


class Few(NamedTuple):
    TOP_K: int
    # Powers of two that cover the tokens and the slots of any call.
    TOKENS: int
    SLOTS: int
    # The down projection's slices of columns.
    SLICES: int


class Combined(NamedTuple):
    rows: Any  # [T * k, H]: each slot's down projection
    arrivals: Any  # for each slice of columns, the CTAs that are done with it
    probs: Any
    out: Any


class Factors(NamedTuple):
    """An adapter as the caller holds it. Packing would read the factors of every expert, chosen or not."""

    a: Any
    # The strides are fields of their own, as Triton 3.6 can lose a constant in a nested tuple.
    a_expert: Any
    a_rank: Any
    a_k: Any
    b: Any
    b_expert: Any
    b_col: Any
    b_rank: Any


class Adapting(NamedTuple):
    RANK: int
    SCALE: float
    BR: int


@triton.jit
def _add_factors(
    total: tl.tensor, operands: Operands, tile: Tile, factors: Factors, P: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """Each CTA projects its few rows for itself, which costs less than another launch."""
    dtype: tl.constexpr = operands.x.data.dtype.element_ty
    expert = tl.cast(tile.expert, tl.int64)
    cols, inside = tile_columns(tile, P)
    a = factors.a + expert * factors.a_expert
    b = factors.b + expert * factors.b_expert + cols.to(tl.int64) * factors.b_col
    # Stages of `a` in fp32 would not fit in shared memory.
    for base in tl.range(0, L.RANK, L.BR, num_stages=1):
        ranks = (base + tl.arange(0, L.BR)).to(tl.int64)
        projected = tl.zeros((P.BM, L.BR), P.SUM)
        for k in tl.range(0, P.K, P.BK, num_stages=2):
            ks = (k + tl.arange(0, P.BK)).to(tl.int64)[:, None]
            pointers = a + ranks[None, :] * factors.a_rank + ks * factors.a_k
            values = tl.load(pointers, (ranks < L.RANK)[None, :] & below(ks, P.K, P.BK), other=0.0)
            scaled = (values.to(P.SUM) * tl.full((), L.SCALE, P.SUM)).to(dtype)
            rows = load_rows(operands, tile, k, P)
            projected = tl.dot(rows, scaled, projected, input_precision=P.PRECISION, out_dtype=P.SUM)
        right = tl.load(b + ranks[:, None] * factors.b_rank, (ranks < L.RANK)[:, None] & inside, other=0.0)
        right = right.to(P.SUM).to(dtype)
        total = tl.dot(projected.to(dtype), right, total, input_precision=P.PRECISION, out_dtype=P.SUM)
    return total


@triton.jit
def _led_slots(ids: tl.tensor, num_slots: tl.tensor, P: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """This CTA's expert, or -1 if its slot does not lead, and the tile's slots, with -1 for none."""
    own = tl.program_id(0) % num_slots
    lanes = tl.arange(0, F.SLOTS)
    expert = load_ids(ids, own, num_slots, P.E)
    same = load_ids(ids, lanes, num_slots, P.E) == expert
    earlier = tl.sum((same & (lanes < own)).to(tl.int32))
    places = tl.where(same, tl.cumsum(same.to(tl.int32), 0) - 1 - earlier, -1)
    slots = tl.max(tl.where(places[None, :] == tl.arange(0, P.BM)[:, None], lanes[None, :], -1), 1)
    return tl.where(earlier % P.BM == 0, expert, -1), slots


@triton.jit(do_not_specialize=["x_rows"])
def few_up_kernel(
    x: Left,
    w: Right,
    ids: tl.tensor,
    out: tl.tensor,
    arrivals: tl.tensor,
    x_rows: tl.tensor,
    factors: Factors,
    extras: tl.tuple,
    P: tl.constexpr,
    A: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Writes each slot's activation, and clears `arrivals` for the next launch."""
    num_slots = tl.cast(x_rows * F.TOP_K, tl.int32)
    expert, slots = _led_slots(ids, num_slots, P, F)
    # Under a branch, Triton 3.6 would lose a unit stride of `w`.
    operands = Operands(x, w, x_rows, x.data, w.data)
    if expert >= 0:
        tile = Tile(expert, 0, 0, tl.program_id(0) // num_slots, slots // F.TOP_K, slots >= 0)
        total = multiply(operands, tile, P)
        if L is not None:
            total = _add_factors(total, operands, tile, factors, P, L)
        total = as_stored(total, x.data.dtype.element_ty)
        if A.layout == "ungated":
            gate, up = total, total
        else:
            gate, up = halves(total) if P.PAIRED else alternate_columns(total)
        I: tl.constexpr = P.N if A.layout == "ungated" else P.N // 2
        patch = patch_at((slots.to(tl.int64)[:, None], tile.live[:, None]), tile.col * gate.shape[1], gate.shape[1])
        store_patch(out, A.APPLY(gate, up, 1.0, patch, extras, A), patch, I, I, "")
    for piece in range(tl.program_id(0), F.SLICES, tl.num_programs(0)):
        tl.store(arrivals + piece, 0)


@triton.jit
def _sum_choices(
    ids: tl.tensor, combined: Combined, num_slots: tl.tensor, tile: Tile, P: tl.constexpr, F: tl.constexpr
) -> None:
    """In the order of each token's choices, and with the roundings of `unpermute_kernel`, whichever CTA makes it."""
    UNROLL: tl.constexpr = F.TOP_K if F.TOP_K < 8 else 8
    tokens = tl.arange(0, F.TOKENS)[:, None].to(tl.int64)
    cols, inside = tile_columns(tile, P)
    total = tl.zeros((F.TOKENS, P.BN), P.SUM)
    for base in range(0, F.TOP_K, UNROLL):
        for choice in tl.static_range(UNROLL):
            slots = tokens * F.TOP_K + base + choice
            present = (slots < num_slots) & (base + choice < F.TOP_K)
            # The loads do not wait for the ids, so a dropped slot's unwritten row is discarded afterwards.
            row = tl.load(combined.rows + slots * P.N + cols, present & inside, other=0.0, cache_modifier=".cg")
            added = tl.fma(row.to(P.SUM), tl.load(combined.probs + slots, present, other=0.0).to(P.SUM), total)
            total = tl.where(present & (load_ids(ids, slots, num_slots, P.E) >= 0), added, total)
    tl.store(combined.out + tokens * P.N + cols, total, (tokens * F.TOP_K < num_slots) & inside)


@triton.jit(do_not_specialize=["x_rows"])
def few_down_kernel(
    x: Left,
    w: Right,
    ids: tl.tensor,
    combined: Combined,
    x_rows: tl.tensor,
    factors: Factors,
    P: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """The last CTA to finish a slice of columns sums it over each token's slots."""
    num_slots = tl.cast(x_rows, tl.int32)
    expert, slots = _led_slots(ids, num_slots, P, F)
    tile = Tile(expert, 0, 0, tl.program_id(0) // num_slots, slots, slots >= 0)
    operands = Operands(x, w, x_rows, x.data, w.data)
    if expert >= 0:
        total = multiply(operands, tile, P)
        if L is not None:
            total = _add_factors(total, operands, tile, factors, P, L)
        cols, inside = tile_columns(tile, P)
        tl.store(combined.rows + slots.to(tl.int64)[:, None] * P.N + cols, total, tile.live[:, None] & inside)
    # One thread announces the stores of all.
    tl.debug_barrier()
    if tl.atomic_add(combined.arrivals + tile.col, 1, sem="acq_rel") == num_slots - 1:
        _sum_choices(ids, combined, num_slots, tile, P, F)


def _configs(product: Multiplication, choice: Choice, num_slots: int) -> list[Config]:
    """Making a descriptor would take a CTA longer than its loads."""
    tiles = choice.tiles
    constants = dict(P=product.constants(tiles, tma_loads=False))
    return [Config(num_slots * cdiv(product.cols, tiles.cols), constants, tiles.warps, tiles.stages)]


def _adapter_arguments(x: Tensor, adapter: LoRA | None) -> dict[str, Any]:
    if adapter is None:
        return dict(factors=None, L=None)
    a, b, scale = adapter
    widest = 32 if x.element_size() == 2 and a.element_size() <= 4 else 16
    constants = Adapting(RANK=a.shape[1], SCALE=scale, BR=block_for(padded_rank(adapter), widest))
    return dict(factors=Factors._make([a, *a.stride(), b, *b.stride()]), L=constants)


def few_tokens(run: Runner, x: Tensor, expert_ids: Tensor, probs: Tensor, mlps: Mlps) -> Tensor:
    """For at least one and at most `FEW_TOKENS` tokens and `FEW_SLOTS` slots, and no empty weight."""
    (tokens, top_k), (_, inner, width) = expert_ids.shape, mlps.down.data.shape
    num_slots, ids = tokens * top_k, run.contiguous(expert_ids)
    activated = run.empty((num_slots, inner), x.dtype)
    of_up, of_down = _adapter_arguments(x, mlps.up.adapter), _adapter_arguments(x, mlps.down.adapter)
    mlps = Mlps(mlps.up._replace(adapter=None), mlps.activation, mlps.down._replace(adapter=None))
    up = up_product(run, Rows(x), mlps, may_expand=False)
    down = Multiplication(run, Rows(activated), mlps.down, may_expand=False)
    up_choice = choose(run, up.problem("few_up")._replace(rows=run.hint(num_slots)))
    down_choice = choose(run, down.problem("few_down"))
    few = Few(top_k, FEW_TOKENS, block_for(FEW_TOKENS * top_k, FEW_SLOTS), cdiv(width, down_choice.tiles.cols))

    arrivals = run.empty((few.SLICES,), torch.int32)
    arguments = dict(up.arguments(), ids=ids, out=activated, arrivals=arrivals, F=few, **of_up)
    arguments.update(activating(run, mlps.activation, x.dtype).arguments())
    run.launch(few_up_kernel, arguments, _configs(up, up_choice, num_slots))
    out = run.empty((tokens, width), x.dtype)
    combined = Combined(run.empty((num_slots, width), term_dtype(x.dtype)), arrivals, run.contiguous(probs), out)
    arguments = dict(down.arguments(), ids=ids, combined=combined, F=few, **of_down)
    run.launch(few_down_kernel, arguments, _configs(down, down_choice, num_slots), updates=("combined_arrivals",))
    return out
