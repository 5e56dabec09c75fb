"""Tile choices for the GEMMs, from sizes and the card's properties. The first choice is the default."""

from typing import Any, NamedTuple

import triton
from torch import Tensor

from .._runtime.devices import interpreting
from .._runtime.runner import Card, Config, Runner, block_for, cdiv


class Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    # Programs that share an SM, so that one's epilogue overlaps another's main loop.
    residents: int = 1
    # Whether Triton fuses the tile loop with the main loop, which starts the next tile's loads before the epilogue.
    flatten: bool = False

    def config(self, card: Card, **constants: Any) -> Config:
        constants.update(BM=self.rows, BN=self.cols, BK=self.depth)
        return Config(card.sms * self.residents, constants, self.warps, self.stages)


# `block_mm_kernel`'s. The warps are those of one of its two warpgroups.
SPLIT_TILES = Tiles(128, 256, 128, 4, 4)


def _is_roomy(card: Card) -> bool:
    return card.shared_memory >= 200 * 1024


def _has_wide_tiles(card: Card) -> bool:
    """Whether a 128 x 256 tile fits. Blackwell has Hopper's shared memory, but its epilogues need more of it."""
    return card.capability == 90 and _is_roomy(card)


def _fit(card: Card, tiles: Tiles, width: int) -> Tiles:
    """Drop pipeline stages until the operands fit beside half an output tile."""
    stage = (tiles.rows + tiles.cols) * tiles.depth * width
    room = card.shared_memory // tiles.residents - tiles.rows * tiles.cols * max(1, width // 2) - 2048
    # Before Hopper one stage lives in registers.
    return tiles._replace(stages=max(1, min(tiles.stages, room // stage + (card.capability < 90))))


def _narrowed(cols: int, width: int) -> int:
    """A tile width of at most `cols` that wastes little of the last tile."""
    cols = block_for(width, cols, 32)
    return cols // 2 if cols == 256 and cdiv(width, 256) * 256 > 1.2 * cdiv(width, 128) * 128 else cols


def _with_variants(run: Runner, tiles: Tiles, width: int) -> list[Tiles]:
    choices = [tiles]
    if run.tunes:
        choices += [
            tiles._replace(stages=max(2, tiles.stages - 1)),
            tiles._replace(cols=max(32, tiles.cols // 2), stages=tiles.stages + 1),
            tiles._replace(depth=max(32, tiles.depth // 2), stages=tiles.stages + 2),
            tiles._replace(flatten=False),
        ]
    return list(dict.fromkeys(_fit(run.card, choice, width) for choice in choices))


def _for_block_scales(tiles: Tiles) -> Tiles:
    """Each step is one scale block deep, and its product needs registers beside the sum's."""
    return tiles._replace(cols=min(tiles.cols, 128), depth=128, flatten=False)


def knows_gluon() -> bool:
    """Gluon's interface still changes, so a later release takes the Triton kernel until it is added here."""
    return triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


def uses_block_mm(run: Runner, x: Tensor, w: Tensor) -> bool:
    """Whether `block_mm_kernel` can multiply these operands here, and would have tiles enough to fill the card."""
    if interpreting() or not knows_gluon() or not _has_wide_tiles(run.card):
        return False
    if run.is_empty(x) or not (run.tma_reads(x) and run.tma_reads(w.mT)):
        return False
    rows, (experts, _, cols) = run.hint(x.shape[0]), w.shape
    tiles = cdiv(rows, SPLIT_TILES.rows) * cdiv(cols, SPLIT_TILES.cols)
    return rows > 32 * experts and _narrowed(SPLIT_TILES.cols, cols) == SPLIT_TILES.cols and tiles >= run.card.sms


def product_tiles(
    run: Runner, group_rows: int, depth: int, cols: int, width: int, *, tma: bool, summing: str = "fast"
) -> list[Tiles]:
    """For groups of about `[group_rows, depth] @ [depth, cols]` with `width`-byte elements. All share one height."""
    if width > 2:
        tiles = Tiles(block_for(group_rows, 64, 16), _narrowed(64, cols), 128 // width, 4, 3, residents=2)
    elif group_rows <= 32:
        # Reading the weights is all the work, so many small programs keep loads in flight.
        rows = 16 if group_rows <= 8 else 64
        tiles = Tiles(rows, _narrowed(64, cols), 256 // width, 4, 4, residents=2 if _is_roomy(run.card) else 1)
    elif _has_wide_tiles(run.card):
        tiles = Tiles(128, _narrowed(256, cols), 128 // width, 8, 4, flatten=tma)
    else:
        tiles = Tiles(128, _narrowed(128, cols), 128 // width, 8, 3)
    if summing == "blockwise":
        return [_fit(run.card, _for_block_scales(tiles), width)]
    if summing == "promoted" and tiles.cols == 256:
        # Promotion needs registers for one instruction's result, which is narrower in a tall tile.
        tiles = tiles._replace(rows=256, cols=128)
    return _with_variants(run, tiles._replace(depth=block_for(depth, tiles.depth, 32 if width == 1 else 16)), width)


def wgrad_tiles(run: Runner, rows: int, cols: int, width: int, *, gathered: str | None) -> list[Tiles]:
    """For `[rows, cols]` results. A gathered operand takes the tile's short side, as its loads cost more."""
    if width > 2:
        tiles = Tiles(_narrowed(64, rows), _narrowed(64, cols), 128 // width, 4, 3, residents=2)
    elif not _has_wide_tiles(run.card):
        tiles = Tiles(_narrowed(128, rows), _narrowed(128, cols), 128 // width, 8, 3)
    elif gathered == "right":
        tiles = Tiles(_narrowed(256, rows), _narrowed(128, cols), 128 // width, 8, 4)
    else:
        tiles = Tiles(_narrowed(128, rows), _narrowed(256, cols), 128 // width, 8, 4, flatten=not gathered)
    choices = _with_variants(run, tiles, width)
    # The row map is loaded a stage ahead of the rows that it names, and that stage needs no buffer.
    return [choice._replace(stages=choice.stages + 1) for choice in choices] if gathered else choices


def scaled_wgrad_tiles(run: Runner, rows: int, cols: int, *, blockwise: bool) -> Tiles:
    tiles = wgrad_tiles(run, rows, cols, 1, gathered=None)[0]
    return _for_block_scales(tiles) if blockwise else tiles
