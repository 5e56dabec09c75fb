"""The layer's two forward ops: `_experts` on a given routing, and `_few_tokens`, which needs none."""

import torch
from torch import Tensor

from ... import _kernels
from ..._plain import experts as plain
from ..._runtime.runner import Runner
from ..._values.operands import Maps
from ..common.adapters import kept_like
from ..common.checks import check_maps, check_offsets
from ..common.library import call, inner, pin
from .arguments import ACTIVATION, BUNDLES, EXTRAS, FP8, WEIGHTS, Experts, Masters

# What backward needs of each adapter, beside the pre-activation.
KEPT = tuple(f"{side}_{part}" for side in ("up", "down") for part in ("packed_a", "packed_b", "projected"))


def _check_values(x: Tensor, maps: Maps) -> None:
    if not maps.are_sorted:
        check_maps("permute", maps.row_of_slot, maps.slot_of_row)
    check_offsets("grouped_mlp" if maps.are_sorted else "grouped_mm", maps.offsets, maps.num_rows(x))


def _plain(
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    experts: Experts,
    probs_first: bool,
    save: bool,
    transposed: bool,
    out_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    results = plain.experts(x, maps, probs, experts.mlps(), probs_first, save, transposed, out_dtype)
    return *results, *[x.new_empty(0) for _ in range(1 if experts.is_adapted else 1 + len(KEPT))]


def _program(
    run: Runner,
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    experts: Experts,
    probs_first: bool,
    save: bool,
    transposed: bool,
    out_dtype: torch.dtype,
    x_rows: Tensor | None,
) -> tuple[Tensor | None, ...]:
    program = _kernels.layer.forward.experts
    out, *made = program(run, x, maps, probs, experts.mlps(), probs_first, save, transposed, out_dtype, x_rows is None)
    made += [] if experts.is_adapted else [run.empty((0,), x.dtype) for _ in KEPT]
    if x_rows is None:
        return out, *made, run.empty((0,), x.dtype)
    return run.empty((x.shape[0], x_rows.shape[1]), out_dtype), *made, out


@inner(
    f"_experts(Tensor x, Tensor? row_of_slot, Tensor? slot_of_row, Tensor offsets, Tensor? probs, {WEIGHTS},"
    f" Tensor? up_master, Tensor? down_master, {ACTIVATION}, bool probs_first, bool save, Tensor? gate_master=None,"
    f" bool transposed=False, Tensor? x_master=None, Tensor? x_rows=None, Tensor? clamp=None,"
    f" Tensor? w_gate=None, {EXTRAS}, {FP8})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    plain=_plain,
    program=lambda: _program,
    varying=("x", "x_master", "x_rows", "row_of_slot", "slot_of_row", "probs", "alpha", "limit"),
    bundles=dict(
        BUNDLES, out_dtype=lambda x, x_master, x_rows: next(e for e in (x_rows, x_master, x) if e is not None).dtype
    ),
    check_values=_check_values,
)
def _experts(
    x: Tensor, maps: Maps, experts: Experts, save: bool, transposed: bool, out_dtype: torch.dtype, x_rows: Tensor | None
) -> tuple[Tensor, ...]:
    """The output, the pre-activation if `save` asks for it, `KEPT`, which is empty without an adapter, and the rows.

    Tokens without maps are in expert order already, and have no probabilities. `transposed` is that of `Packed`.
    `x_master` is a wider copy of `x`, which receives its gradient and gives the output its dtype. The rows are empty
    without `x_rows`, which is that of `Options`, and only for the kernels.
    """
    pin(x.shape[1], maps.tokens(x).top_k)
    experts.pin()
    mlps, kept_rows = experts.mlps(), maps.num_rows(x) if save else 0
    kept = [each for adapter in experts.adapters() for each in kept_like(x, adapter, kept_rows, transposed)]
    rows = x.new_empty(0) if x_rows is None else x_rows.new_empty(x_rows.shape)
    return x.new_empty(x.shape[0], mlps.down.cols, dtype=out_dtype), x.new_empty(kept_rows, mlps.up.cols), *kept, rows


def call_experts(
    x: Tensor,
    maps: Maps,
    probs: Tensor | None,
    experts: Experts,
    masters: Masters,
    *,
    probs_first: bool,
    save: bool,
    x_master: Tensor | None = None,
    x_rows: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The schema's order is that of its first release, with what came later at the end."""
    first = x, *maps, probs, *experts[:4], *masters[:2], *experts[4:7], probs_first, save
    return call("_experts", *first, masters.gate_master, experts.packs_transposed(), x_master, x_rows, *experts[7:])


@inner(
    f"_few_tokens(Tensor x, Tensor expert_ids, Tensor probs, {WEIGHTS}, {ACTIVATION}, Tensor? clamp, Tensor? w_gate,"
    f" {EXTRAS}) -> Tensor",
    plain=plain.few_tokens,
    program=lambda: _kernels.layer.few_tokens.few_tokens,
    varying=("x", "expert_ids", "probs", "alpha", "limit"),
    bundles=BUNDLES,
)
def _few_tokens(x: Tensor, expert_ids: Tensor, experts: Experts) -> Tensor:
    """For a call that needs no gradient."""
    pin(x.shape[1], expert_ids.shape[1])
    experts.pin()
    return x.new_empty(x.shape[0], experts.w_down.shape[1])
