"""Decodes a quantised weight a *window* of experts at a time, into one scratch buffer that a dense kernel then reads.

To that kernel a window is a whole problem: it has its own tile table, biases and adapters, all counted from 0.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats.encoded import Encoded
from ..._runtime.runner import Config, Runner, block_for, cdiv
from ..._values.operands import Weight
from ..common.tiles import below
from ..select import window_experts
from .decoding import coding_of, decode_block, encoded_operand
from .loading import Right


class Window(NamedTuple):
    data: Any  # [SPAN, OUT, IN]
    bias: Any
    adapter: Any


class Expansion(NamedTuple):
    E: int
    SPAN: int
    OUT: int
    # The elements of one expert's bias and of its adapter's second factor.
    BIAS: int
    ADAPTER: int
    BM: int
    BN: int


@triton.jit
def _list_window(table: tl.tensor, previous: tl.tensor, listed: tl.tensor, SPAN: tl.constexpr) -> None:
    """The window's part of `table`. Its first row also holds the next window's first expert and first tile."""
    first, start, total = tl.load(previous + 2), tl.load(previous + 3), tl.load(table)
    fields = tl.arange(0, 4)[None, :]
    counts = tl.zeros((256, 1), tl.int32)
    for base in range(start, total, 256):
        tiles = (base + tl.arange(0, 256))[:, None]
        own = (tiles < total) & (tl.load(table + 4 * (1 + tiles), tiles < total, other=0) < first + SPAN)
        entries = tl.load(table + 4 * (1 + tiles) + fields, own, other=0)
        tl.store(listed + 4 * (1 + tiles - start) + fields, entries - tl.where(fields == 0, first, 0), own)
        counts += own.to(tl.int32)
    count = tl.sum(counts)
    tl.store(listed, count)
    tl.store(listed + 1, tl.load(table + 1))
    tl.store(listed + 2, first + SPAN)
    tl.store(listed + 3, start + count)


@triton.jit
def _copy_share(source: tl.tensor, target: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr, N: tl.constexpr) -> None:
    for base in range(piece * 1024, N, PIECES * 1024):
        places = base + tl.arange(0, 1024)
        tl.store(target + places, tl.load(source + places, places < N), places < N)


@triton.jit
def expand_kernel(
    w: Right, table: tl.tensor, previous: tl.tensor, listed: tl.tensor, window: Window, P: tl.constexpr, Q: tl.constexpr
) -> None:
    """It learns its place from the `previous` window's table, so that one compiled kernel serves every window."""
    ACROSS: tl.constexpr = (Q.IN + P.BN - 1) // P.BN
    PIECES: tl.constexpr = (P.OUT + P.BM - 1) // P.BM * ACROSS
    if tl.program_id(0) == 0:
        _list_window(table, previous, listed, P.SPAN)
    place, piece = (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES
    expert = tl.load(previous + 2) + place
    if expert < P.E:
        rows = (piece // ACROSS * P.BM + tl.arange(0, P.BM))[:, None]
        cols = (piece % ACROSS * P.BN + tl.arange(0, P.BN))[None, :]
        live = below(rows, P.OUT, P.BM)
        values = decode_block(w, expert, rows, live, piece % ACROSS, P.BN, window.data.dtype.element_ty, True, Q)
        tl.store(window.data + (place * P.OUT + rows) * Q.IN + cols, values, live & below(cols, Q.IN, P.BN))
        if w.bias is not None:
            _copy_share(w.bias + expert * P.BIAS, window.bias + place * P.BIAS, piece, PIECES, P.BIAS)
        if w.adapter is not None:
            _copy_share(w.adapter + expert * P.ADAPTER, window.adapter + place * P.ADAPTER, piece, PIECES, P.ADAPTER)


def windows(
    run: Runner, weight: Weight, table: Tensor, dtype: torch.dtype, adapter_order: str
) -> Iterator[tuple[Weight, Tensor]]:
    """Fills the scratch buffer again and again, and yields it as a dense weight, with the window's tile table."""
    w, bias, adapter = weight.data, run.dense(weight.bias), weight.adapter
    assert isinstance(w, Encoded)
    (experts, rows, cols), width = w._stored_shape, w.shape[2]
    span = window_experts(experts, rows * cols * dtype.itemsize)
    rank = 0 if adapter is None else adapter.b.shape[2]
    factor_shape = (span, width, rank) if adapter_order == "nk" else (span, rank, width)
    window = Window(
        run.empty((span, rows, cols), dtype),
        None if bias is None else run.empty((span, width), bias.dtype),
        None if adapter is None else run.empty(factor_shape, dtype),
    )
    across = block_for(cols, 256, 32)
    constants = Expansion(experts, span, rows, width, width * rank, 8192 // across, across)
    config = Config(span * cdiv(rows, constants.BM) * cdiv(cols, across), dict(P=constants, Q=coding_of(run, w)))
    source = encoded_operand(run, w)._replace(bias=bias, adapter=adapter and adapter.b)
    previous = run.zeros((1, 4), torch.int32)
    for _ in range(cdiv(experts, span)):
        listed = run.empty(table.shape, torch.int32)
        arguments = dict(w=source, table=table, previous=previous, listed=listed, window=window)
        run.launch(expand_kernel, arguments, [config], updates=[f"window_{name}" for name in Window._fields])
        own = adapter and adapter._replace(b=window.adapter if adapter_order == "nk" else window.adapter.mT)
        yield Weight(window.data.mT if w.transposed else window.data, window.bias, adapter=own), listed
        previous = listed
