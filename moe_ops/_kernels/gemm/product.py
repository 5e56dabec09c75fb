"""The main loop that every row-by-weight product shares, and what a program prepares for it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats import DENSE
from ..._formats.encoded import Encoded
from ..._runtime import invariance
from ..._runtime.runner import Config, Runner, cdiv, map_parts
from ..._runtime.scoping import device_function
from ..._values.operands import Rows, Weight, padded_rank
from ..architectures import architecture_of
from ..common.fp8 import promoted_dot, widen
from ..common.tiles import sum_type
from ..problem import Choice, Problem, Tiles
from ..routing.schedule import Groups, locate, new_tickets
from ..select import cta_count, decodes_in_order, expands, summing_on
from . import loading
from .decoding import coding_of, encoded_operand, multiply_decoding
from .expanding import windows
from .loading import Left, Operands, Product, Right, Tile, add_adapter, load_rows, source_rows, tile_columns
from .ordering import dealing


@triton.jit
def listed_tile(operands: Operands, table: tl.tensor, index: tl.tensor, P: tl.constexpr) -> Tile:
    expert, first, end, col = locate(table, index, (P.N + P.BN - 1) // P.BN, P.BM)
    sources, live = source_rows(operands.x, operands.x_rows, first + tl.arange(0, P.BM), end, P.TOP_K)
    return Tile(expert, first, end, col, sources, live)


@triton.jit
def _bias(operands: Operands, tile: Tile, P: tl.constexpr) -> tl.tensor:
    cols, inside = tile_columns(tile, P)
    bias = tl.load(operands.w.bias + tl.cast(tile.expert, tl.int64) * P.N + cols, inside, other=0.0)
    if operands.x.scales is None:  # as a cast of the parameter would round it
        bias = bias.to(operands.x.data.dtype.element_ty)
    return bias.to(P.SUM)


@triton.jit
def multiply(operands: Operands, tile: Tile, P: tl.constexpr) -> tl.tensor:
    """A tile of `x @ w + bias`, with the format's scales and the adapter's product.

    In 16 bits every kernel adds in one order: the bias, runs of 16 along K, and then the adapter's. The tensor cores
    give the same bits for that with any tile, so a row's result does not depend on how many there are.
    """
    STEPS: tl.constexpr = (P.K + P.BK - 1) // P.BK + ((P.RANK + P.BK - 1) // P.BK if P.JOINED else 0)
    total = tl.zeros((P.BM, P.BN), P.SUM)
    if P.BIAS_FIRST:
        total += _bias(operands, tile, P)
    if P.CODING is not None:
        if STEPS > 0:
            total = multiply_decoding(total, operands, tile, P)
    elif STEPS > 0:
        if P.STEP_SCALES is not None:
            scales = P.STEP_SCALES(operands, tile, 0, P)
        for step in range(STEPS):
            if P.STEP_SCALES is not None:
                # Triton pipelines only loads that feed a product, so each step fetches the next one's scales by hand.
                factor = scales[0][:, None] * scales[1]
                scales = P.STEP_SCALES(operands, tile, tl.minimum(step + 1, STEPS - 1), P)
            left = widen(load_rows(operands, tile, step * P.BK, P), P.WIDEN)
            right = P.DECODE(operands, tile, step * P.BK, P)
            if P.STEP_SCALES is not None:
                total += tl.dot(left, right) * factor
            elif P.PRECISION == "promoted":
                total += promoted_dot(left, right)
            else:
                total = tl.dot(left, right, total, input_precision=P.PRECISION, out_dtype=P.SUM)
    if P.RESCALE is not None:
        total = P.RESCALE(total, operands, tile, P)
    if operands.w.adapter is not None and not P.JOINED:
        total = add_adapter(total, operands, tile, P)
    if operands.w.bias is not None and not P.BIAS_FIRST:
        total += _bias(operands, tile, P)
    return total


def precision(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def broadcast_strides(run: Runner, scales: Tensor | None) -> tuple[int, ...] | None:
    if scales is None:
        return None
    return tuple(0 if run.known(size == 1) else step for size, step in zip(scales.shape, scales.stride(), strict=True))


def left_of(run: Runner, rows: Rows) -> Left:
    data, slot_of_row, _, scales, projected, _ = rows
    return Left(data, data.stride(), run.dense(slot_of_row), scales, broadcast_strides(run, scales), projected)


class Multiplication:
    """`rows @ weight`, as `select` and as a kernel need to be told of it. A lone `[K, N]` matrix is one expert."""

    def __init__(
        self,
        run: Runner,
        rows: Rows,
        weight: Weight,
        *,
        layout: str | None = None,
        paired: bool = False,
        summing: str | None = None,
        may_expand: bool = True,
    ) -> None:
        self.run, self.rows, self.weight, self.layout, self.paired = run, rows, weight, layout, paired
        (*stack, self.K, _), self.cols = weight.data.shape, weight.cols
        self.experts, self.dtype = stack[0] if stack else 1, rows.exact.data.dtype
        self.summing = summing_on(run.card, summing or weight.format.summing)
        self.rank = padded_rank(weight.adapter) if weight.adapter else 0
        # A quantised weight either expands into a scratch buffer, or is decoded in the main loop.
        self.encoded = weight.data if isinstance(weight.data, Encoded) else None
        self.expands = self.as_dense = False
        if self.encoded is not None and self.encoded.transposed:
            sizes = cdiv(run.hint(rows.num_rows), max(self.experts, 1)), rows.data.element_size()
            self.as_dense = invariance.is_on() or decodes_in_order(self.encoded.format, *sizes, run.card)
        if self.encoded is not None and may_expand and self.K and self.cols:
            self.expands = expands(run.hint(rows.num_rows), self.experts, rows.data.element_size())

    def _weight_order(self) -> str | None:
        if self.encoded is not None:
            width = self.rows.data.element_size()
            if not (self.expands and self.run.card.tma and width == 2 and self.encoded._stored_shape[2] % 8 == 0):
                return None
            return "nk" if self.encoded.transposed else "kn"
        if self.weight.gate is not None and not self.run.tma_reads(self.weight.gate.mT):
            return None
        if self.run.tma_reads(self.weight.data.mT):
            return "nk"
        return "kn" if self.run.tma_reads(self.weight.data) else None

    def _packed_order(self) -> str | None:
        if self.encoded is None or not self.run.tma_reads(self.encoded.data, widest=4):
            return None
        return "nk" if self.encoded.transposed else "kn"

    def _adapter_order(self) -> str:
        adapter = self.weight.adapter
        if adapter is None or all(map(self.run.known, (adapter.b.stride(1) == self.rank, adapter.b.stride(2) == 1))):
            return "nk"
        return "kn"

    def _joins(self, order: str | None) -> bool:
        """Whether the loads of the main loop, which reads the weight by TMA in this order, suit the adapter too."""
        adapter = self.weight.adapter
        if adapter is None or self.weight.format is not DENSE or not self.run.known(self.rows.data.stride(1) == 1):
            return False
        return order == self._adapter_order() and self.run.tma_reads(adapter.b if order == "nk" else adapter.b.mT)

    def _loads_adapter(self) -> bool:
        """Whether a warp-specialised kernel can. Beside fp8 it has steps of its own, in either order."""
        adapter = self.weight.adapter
        if adapter is not None and self.weight.scales is not None:
            return self.run.tma_reads(adapter.b if self._adapter_order() == "nk" else adapter.b.mT)
        return self._joins(self._weight_order() or self._packed_order())

    def problem(self, kind: str, out_dtype: torch.dtype | None = None) -> Problem:
        x = self.rows.data
        return Problem(
            kind=kind,
            groups=self.experts,
            rows=self.run.hint(self.rows.num_rows),
            K=self.K,
            cols=self.cols,
            width=x.element_size(),
            out_width=(out_dtype or self.dtype).itemsize,
            aligned_rows=self.run.tma_reads(x),
            other_order=self._weight_order(),
            gathered=None if self.rows.slot_of_row is None else "left",
            summing=self.summing,
            layout=self.layout,
            vectors=self.weight.bias is not None,
            rank=self.rank,
            adapter_alike=self._loads_adapter(),
            encoding=None if self.encoded is None else self.encoded.format,
            decodes=None if self.encoded is None or self.expands else "nk" if self.encoded.transposed else "kn",
            packed_order=self._packed_order(),
            invariant=self.as_dense or (self.rows.scales is not None and invariance.is_on()),
        )

    def arguments(self) -> dict[str, Any]:
        data, bias, scales, _, adapter, gate, *_ = self.weight
        if self.encoded is not None:
            right = encoded_operand(self.run, self.encoded)._replace(bias=self.run.dense(bias))
        else:
            # A lone matrix gets any stride that a descriptor accepts.
            strides = data.stride() if len(data.shape) == 3 else (16, *data.stride())
            right = Right(data, strides, self.run.dense(bias), scales, broadcast_strides(self.run, scales), gate=gate)
        if adapter is not None:
            assert self.rows.projected is not None
            right = right._replace(adapter=adapter.b)
        return dict(x=left_of(self.run, self.rows), w=right, x_rows=self.rows.data.shape[0])

    def _starts_from_bias(self) -> bool:
        """A lone matrix is a head's, whose bias no warp-specialised kernel takes."""
        is_scaled_late = self.encoded is not None and not (self.as_dense or self.expands)
        is_stacked = self.weight.bias is not None and len(self.weight.data.shape) == 3
        return is_stacked and self.rows.data.element_size() == 2 and not is_scaled_late

    def _describes_fours(self, tiles: Tiles) -> bool:
        """Pointers copy fours of 4-bit weights 8 bytes at a time, which is slow enough to repay a descriptor per tile.

        With one step Triton pipelines the loop over tiles, and fails on a descriptor in it. A lone column has no stride
        in its `Coding`.
        """
        return tiles.whole_lines and self._packed_order() is not None and self.K > tiles.K and self.cols > 1

    def constants(self, tiles: Tiles, *, tma_store: bool = False, tma_loads: bool = True) -> Product:
        x, format, order = self.rows.data, self.weight.format, self._weight_order()
        # Making a descriptor would take a short-lived CTA longer than its loads and stores.
        tma_loads = tma_loads and self.encoded is None and tiles.waves == 1
        reads_weights = tma_loads and (order == "nk" or (order == "kn" and not self.paired))
        reads_weights &= self.weight.gate is None  # a tile is one load, which no descriptor spreads over two tensors
        joined = reads_weights and self._joins(order)
        dealt, by_fours = dealing(self.run, x, self.encoded, tiles) if self.encoded and self.as_dense else (0, False)
        return Product(
            E=self.experts,
            K=self.K,
            N=self.cols,
            TOP_K=self.rows.top_k,
            X_LOAD="tma" if tma_loads and self.rows.slot_of_row is None and self.run.tma_reads(x) else "pointers",
            W_LOAD=f"tma_{order}" if reads_weights else "pointers",
            PAIRED=self.paired,
            TMA_STORE=tma_store and tiles.waves == 1,
            SUM=sum_type(x.dtype),
            PRECISION="promoted" if self.summing == "promoted" else precision(x.dtype),
            WIDEN=x.element_size() == 1 and not self.run.card.fp8,
            DECODE=device_function(format.decode_tile, loading),
            STEP_SCALES=device_function(format.step_scales, loading),
            RESCALE=device_function(format.rescale, loading),
            BM=tiles.rows,
            BN=tiles.cols,
            BK=tiles.K,
            FLATTEN=tiles.flatten and reads_weights and (joined or not self.rank),
            RANK=self.rank,
            JOINED=joined,
            ADAPTER_ORDER=self._adapter_order(),
            CODING=None if self.encoded is None else coding_of(self.run, self.encoded),
            BACK=self.encoded is not None and not self.encoded.transposed,
            RUN=tiles.run,
            BIAS_FIRST=self._starts_from_bias(),
            AS_DENSE=self.as_dense,
            DEALT=dealt,
            BY_FOURS=by_fours,
            FOURS_BY_TMA=by_fours and self._describes_fours(tiles),
        )

    def configs(self, choice: Choice, *, tma_store: bool = False) -> list[Config]:
        """For a persistent kernel."""
        return [
            Config(
                cta_count(self.run.card, tiles, self.run.hint(self.rows.num_rows), self.K, self.cols),
                dict(P=self.constants(tiles, tma_store=tma_store)),
                tiles.warps,
                tiles.stages,
                tiles.whole_lines,
            )
            for tiles in (choice.tiles, *choice.variants)
        ]

    def launch(
        self,
        kernel: Any,
        choice: Choice,
        arguments: dict[str, Any],
        *,
        groups: Groups | None = None,
        tma_store: bool = False,
        **for_inductor: Any,
    ) -> None:
        """Launches `kernel`, or the warp-specialised one that `choice` puts in its place."""
        if self.expands and not choice.tiles.decoder:
            self._launch_windows(kernel, choice, arguments, groups, tma_store)
        elif choice.warp_specialized:
            product, order = self.constants(choice.tiles), self._weight_order() or self._packed_order()
            launcher, updates = architecture_of(self.run.card).launcher, for_inductor.get("updates", ())
            arguments = dict(arguments, tickets=new_tickets(self.run) if groups is None else groups.tickets())
            dtype = self.dtype if self.rows.projected is None else self.rows.projected.dtype
            launcher.launch_product(self.run, choice, arguments, product, order, dtype, updates)
        else:
            self.run.launch(kernel, arguments, self.configs(choice, tma_store=tma_store), **for_inductor)

    def _launch_windows(
        self, kernel: Any, choice: Choice, arguments: dict[str, Any], groups: Groups | None, tma_store: bool
    ) -> None:
        """Each launch writes its own rows of the same results, which its runner must be told."""
        results = ["hidden"] if choice.kernel.endswith("up_projection") else []
        map_parts(lambda name, _: results.append(name), "out", arguments["out"])
        choice, dtype = choice._replace(variants=()), self.rows.data.dtype
        for weight, table in windows(self.run, self.weight, arguments["table"], dtype, self._adapter_order()):
            dense = Multiplication(self.run, self.rows, weight, layout=self.layout, paired=self.paired)
            given = dict(arguments, w=dense.arguments()["w"], table=table)
            dense.launch(kernel, choice, given, groups=groups, tma_store=tma_store, updates=results)
