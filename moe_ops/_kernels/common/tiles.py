"""Small device functions that move and split tiles."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime.devices import interpreting

# The interpreter runs no PTX.
HAS_PTX = tl.constexpr(not interpreting())


class Slots(NamedTuple):
    """What weights the rows: the probabilities `[T, k]`, or `None`, and each row's slot among them."""

    probs: Any
    slot_of_row: Any


class Output(NamedTuple):
    """Some columns of a matrix, for `store_rows`."""

    target: Any  # a descriptor from `open_groups`, or a pointer
    stride: Any
    width: Any


class Patch(NamedTuple):
    """Where a tile lies in a matrix."""

    rows: Any  # [BM, 1], int64
    live: Any  # which of them exist
    cols: Any  # [1, BN]


def sum_type(dtype: torch.dtype) -> Any:
    """The Triton type in which values of `dtype` are summed."""
    return tl.float64 if dtype == torch.float64 else tl.float32


@triton.jit
def read_number(value: tl.tensor, PLACE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A number that a launch passes as it is, which makes it fp32, or in a tensor."""
    if isinstance(value, tl.tensor):
        if value.dtype.is_ptr():
            value = tl.load(value + PLACE)
    return tl.cast(value, DTYPE)


@triton.jit
def as_fp32(values: tl.tensor) -> tl.tensor:
    """Triton takes three instructions for a pair of bf16 values, and this two."""
    if HAS_PTX and values.dtype == tl.bfloat16:
        PAIR: tl.constexpr = "{ .reg .b32 both; mov.b32 both, $2; shl.b32 $0, both, 16; and.b32 $1, both, 0xffff0000; }"
        return tl.inline_asm_elementwise(PAIR, "=r,=r,r", [values], tl.float32, True, 2)
    else:
        return values.to(tl.float32)


@triton.jit
def as_stored(total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Sums, rounded if `DTYPE` has 16 bits. That is how backward and an epilogue warpgroup see a pre-activation."""
    if DTYPE.primitive_bitwidth == 16:
        total = total.to(DTYPE).to(total.dtype)
    return total


@triton.jit
def store_tile(
    out: tl.tensor, rows: tl.tensor, cols: tl.tensor, value: tl.tensor, mask: tl.tensor, width: tl.constexpr
) -> None:
    """Write into a contiguous matrix; `rows` is int64. In a template this call is where Inductor adds epilogues."""
    tl.store(out + rows * width + cols, value.to(out.dtype.element_ty), mask)


@triton.jit
def patch_at(rows: tl.tuple, col: tl.tensor, BN: tl.constexpr) -> Patch:
    """`rows` holds a patch's `rows` and `live`."""
    return Patch(rows[0], rows[1], (col + tl.arange(0, BN))[None, :])


@triton.jit
def load_patch(
    matrix: tl.tensor, patch: Patch, STRIDE: tl.constexpr, WIDTH: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """Zeros outside the matrix. `POLICY` is the cache's, for evicting."""
    mask = patch.live & (patch.cols < WIDTH)
    return tl.load(matrix + patch.rows * STRIDE + patch.cols, mask, other=0.0, eviction_policy=POLICY)


@triton.jit
def store_patch(
    matrix: tl.tensor, tile: tl.tensor, patch: Patch, STRIDE: tl.constexpr, WIDTH: tl.constexpr, POLICY: tl.constexpr
) -> None:
    mask = patch.live & (patch.cols < WIDTH)
    tl.store(matrix + patch.rows * STRIDE + patch.cols, tile, mask, eviction_policy=POLICY)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The left and right halves. On an accumulator this only renames registers."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def quarters(tile: tl.tensor) -> tl.tuple:
    """A store passes through shared memory, where the pipeline leaves room for a quarter of a tile in fp32."""
    low, high = halves(tile)
    return halves(low) + halves(high)


@triton.jit
def alternate_columns(tile: tl.tensor) -> tl.tuple:
    """The even and the odd columns."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def below(index: tl.tensor, LIMIT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`index < LIMIT` within a block that starts below the limit: constant if blocks divide it evenly."""
    if LIMIT % BLOCK == 0:
        return tl.full(index.shape, 1, tl.int1)
    else:
        return index < LIMIT


@triton.jit
def slots_of(slot_of_row: tl.tensor, rows: tl.tensor, mask: tl.tensor, num_slots: tl.tensor) -> tl.tuple:
    """Each row's slot, and whether it has one. A slot out of range counts as none."""
    slots = tl.load(slot_of_row + rows, mask, other=-1)
    return slots, (slots >= 0) & (slots < num_slots)


@triton.jit
def row_probs(weights: Slots, rows: tl.tensor, end: tl.tensor, num_slots: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    """The rows' probabilities as a column: 0 for a row without a slot, and 1 if there are no `probs`."""
    if weights.probs is None:
        return 1.0
    else:
        slots, routed = slots_of(weights.slot_of_row, rows, rows < end, num_slots)
        return tl.load(weights.probs + slots, routed, other=0.0).to(SUM)[:, None]


@triton.jit
def group_bounds(offsets: tl.tensor, expert: tl.tensor, mask: tl.tensor, num_rows: tl.tensor) -> tl.tuple:
    """A group's first row and its end, forced into the matrix whatever the offsets hold."""
    start = tl.load(offsets + expert - 1, mask & (expert > 0), other=0)
    end = tl.load(offsets + expert, mask, other=0)
    start = tl.minimum(tl.maximum(start, 0), num_rows)
    end = tl.minimum(tl.maximum(end, start), num_rows)
    return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def banded(index: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """The tile at `index` when bands of rows are walked column by column, so that neighbours share data in L2."""
    first = index // (BAND * col_tiles) * BAND
    height = tl.minimum(row_tiles - first, BAND)
    within = index % (BAND * col_tiles)
    return first + within % height, within // height


@triton.jit
def open_groups(
    matrix: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> tl.tensor_descriptor:
    """A descriptor that clips each access at a row of the caller's choice: see `group_corner`.

    The second coordinate says where the group ends, the third counts from 2**30 rows before that, so that its bound
    does the clipping, and the first takes those rows back by wrapping round 2**64. Moving the base back instead would
    fault, as clipped loads touch it. The idea comes from `triton.tools.ragged_tma`, which makes these on the host.
    """
    step = tl.cast(stride, tl.int64)
    shape = [2**30 + 1, 2**30 + 1, 2**30, WIDTH]
    return tl.make_tensor_descriptor(matrix, shape, [2**34 - step, step, step, 1], [1, 1, BM, BN])


@triton.jit
def group_corner(first: tl.tensor, end: tl.tensor, col: tl.tensor) -> tl.tuple:
    """The coordinates, in an `open_groups` descriptor, of row `first` in a group that stops at `end`."""
    return 2**30, end, 2**30 - end + first, col


@triton.jit
def open_output(out: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, P: tl.constexpr) -> Output:
    """`WIDTH` columns of a matrix, to be stored half a tile of the product `P` at a time."""
    if P.TMA_STORE:
        return Output(open_groups(out, STRIDE, WIDTH, P.BM, P.BN // 2), STRIDE, WIDTH)
    else:
        return Output(out, STRIDE, WIDTH)


@triton.jit
def store_rows(output: Output, value: tl.tensor, first: tl.tensor, end: tl.tensor, col: tl.tensor) -> None:
    """Write a tile at (`first`, `col`), without its rows from `end` on."""
    target = output.target
    if isinstance(target, tl.tensor):
        rows = (first + tl.arange(0, value.shape[0]))[:, None]
        cols = (col + tl.arange(0, value.shape[1]))[None, :]
        pointers = target + rows.to(tl.int64) * output.stride + cols
        tl.store(pointers, value.to(target.dtype.element_ty), (rows < end) & (cols < output.width))
    else:
        block = tl.reshape(value.to(target.dtype), (1, 1, value.shape[0], value.shape[1]))
        target.store(group_corner(first, end, col), block)


@triton.jit
def finished(total: tl.tensor) -> tl.tensor:
    """Makes a loop wait for a product whose left operand it computed.

    Triton would let Hopper's tensor cores read that operand's registers while the next step overwrites them
    (github.com/triton-lang/triton/issues/9433). It waits if anything else reads the sums, so this pretends to.
    """
    if HAS_PTX:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    return total
