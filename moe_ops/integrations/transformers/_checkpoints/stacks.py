"""Gathers a checkpoint's matrices into the stacks of a model's experts. Nothing is read until the loader asks."""

import functools
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._formats.fp8 import WHOLE
from ...._formats.quantized import FORMATS
from ...._formats.quantized.quantized import Block
from .._owners import refuse
from .._packed import Storage
from .files import WHO, Stored
from .pieces import Piece, refines
from .places import Place

# transformers' conversions, by what they do to a stack. Gathering does the stacking, joining and decoding.
_GATHERING = ("MergeModulelist", "Concatenate", "ErnieFuseAndSplitTextVisionExperts", "Inkling2LoopDequantizeExperts")
_THREADS = 4


class Spot(NamedTuple):
    """The part of a stack `[E, out, in]` that a tensor fills."""

    experts: slice
    rows: slice
    # Whether the tensor lies as `[E, in, out]`.
    is_flipped: bool = False
    # Whether its rows are the gate's and up's by turns, where the stack has all of one and then all of the other.
    alternates: bool = False

    def of(self, stack: Tensor) -> Tensor:
        """A view. If the tensor `alternates`, its rows take two dimensions."""
        part = stack[self.experts, self.rows] if stack.ndim > 1 else stack[self.experts]
        return part.unflatten(1, (2, -1)).transpose(1, 2) if self.alternates else part


class Found(NamedTuple):
    """One of the tensors, quantised or not, that make a stack."""

    name: str
    place: Place
    tensor: Piece | Stored

    @property
    def shape(self) -> tuple[int, ...]:
        """With the experts first."""
        is_one = isinstance(self.tensor, Stored) and self.place.expert is not None
        return (1, *self.tensor.shape) if is_one else self.tensor.shape


def upright_shape(module: Any, dense: Tensor) -> tuple[int, ...]:
    return tuple(dense.mT.shape if module.is_transposed and dense.ndim == 3 else dense.shape)


def _wanted(found: Found, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (
        shape[0] if found.place.expert is None else 1,
        shape[1] // (1 if found.place.side is None else 2),
        *shape[2:],
    )


def lies_flipped(found: Found, shape: tuple[int, ...]) -> bool | None:
    """Whether a stack lies as `[E, in, out]`, if its shape tells. One expert's matrix never does."""
    wanted = _wanted(found, shape)
    if found.place.expert is not None or len(wanted) != 3 or wanted[1] == wanted[2]:
        return None
    return found.shape == (wanted[0], wanted[2], wanted[1])


def spots_of(key: str, module: Any, shape: tuple[int, ...], parts: Sequence[Found], flipped: bool | None) -> list[Spot]:
    """Checks that they fill the stack. `flipped` is what the module's other stacks tell, for the square ones."""
    spots, filled = [], set[tuple[int, int]]()
    for found in parts:
        (_, expert, side, steps), wanted = found.place, _wanted(found, shape)
        kinds = [type(step).__name__ for step in steps if type(step).__name__ not in _GATHERING]
        if not set(kinds) <= {"Transpose", "Interleave"}:
            refuse("checkpoints", f"{key} made by {' and '.join(kinds)}")
        is_flipped = lies_flipped(found, shape)
        if is_flipped is None:
            turns = any(type(step).__name__ == "Transpose" and not step.check_dims for step in steps)
            is_flipped = (
                expert is None and len(shape) == 3 and (module.is_transposed != turns if flipped is None else flipped)
            )
        if found.shape != ((wanted[0], wanted[2], wanted[1]) if is_flipped else wanted) or (expert or 0) >= shape[0]:
            raise ValueError(
                f"{WHO}: by the config {key} is {[*shape]}, which {found.name} {[*found.shape]} does not fit"
            )
        rows = slice(None)
        if side is not None:
            rows = slice(side * wanted[1], (side + 1) * wanted[1]) if module.is_concatenated else slice(side, None, 2)
        experts = range(shape[0]) if expert is None else range(expert, expert + 1)
        covered = {(each, half) for each in experts for half in ((0, 1) if side is None else (side,))}
        if covered & filled:
            raise ValueError(f"{WHO}: the checkpoint has a part of {key} twice, once as {found.name}")
        filled |= covered
        spots.append(Spot(slice(experts.start, experts.stop), rows, is_flipped, "Interleave" in kinds))
    if lacking := [each for each in range(shape[0]) if not {(each, 0), (each, 1)} <= filled]:
        made = [shape[0] - len(lacking), *shape[1:]]
        raise ValueError(
            f"{WHO}: {key} is {[*shape]}, but the checkpoint's tensors make {made}: "
            f"it lacks some of expert {lacking[0]}"
        )
    return spots


def _gathered(shape: Sequence[int], dtype: torch.dtype, parts: Sequence[tuple[Spot, Stored]]) -> Stored:
    def write(stack: Tensor) -> None:
        is_inference = stack.is_inference()  # a mode belongs to its thread

        def put(chosen: Sequence[tuple[Spot, Stored]]) -> None:
            with torch.inference_mode(is_inference):
                for spot, part in chosen:
                    out = spot.of(stack)
                    if spot.alternates and part.shape[1] > 1:
                        part = part.viewed((part.shape[0], part.shape[1] // 2, 2, *part.shape[2:]))
                    elif part.shape and len(part.shape) != out.ndim:
                        part = part.viewed((*part.shape[:1], *[1] * (out.ndim - len(part.shape)), *part.shape[1:]))
                    part.into(out)

        with ThreadPoolExecutor(_THREADS) as pool:
            step = -(-len(parts) // _THREADS)
            list(pool.map(put, (parts[start : start + step] for start in range(0, len(parts), step))))

    return Stored.written_by(write, shape, dtype)


def dense_stack(
    module: Any, shape: tuple[int, ...], dtype: torch.dtype, parts: Sequence[Found], spots: Sequence[Spot]
) -> Stored:
    """As the model holds it."""
    upright = []
    for found, spot in zip(parts, spots, strict=True):
        tensor = found.tensor.dequantized(dtype) if isinstance(found.tensor, Piece) else found.tensor
        upright.append((spot, tensor.viewed(found.shape).mT if spot.is_flipped else tensor.viewed(found.shape)))
    stack = _gathered(shape, dtype, upright)
    return stack.mT if module.is_transposed and len(shape) == 3 else stack


def _common_block(pieces: Sequence[Piece], spots: Sequence[Spot]) -> Block | None:
    """One of the format's blocks that lies within each piece's own. The scales are repeated to suit it."""
    blocks = FORMATS[pieces[0].format].blocks
    kinds = {
        (each.plain_block, each.shape[1], spot.rows.step, spot.rows.stop, spot.alternates)
        for each, spot in zip(pieces, spots, strict=True)
    }

    def suits(block: Block, own: Block, rows: int, step: int | None, stop: int | None, alternates: bool) -> bool:
        """A block may not span rows of two pieces."""
        is_apart = not (alternates or step) and (stop is None or (block[0] != WHOLE and rows % block[0] == 0))
        return refines(block, own) and (block[0] == 1 or is_apart)

    choices = [each for each in (pieces[0].block, (1, WHOLE), *blocks) if each in blocks]
    return next((block for block in choices if all(suits(block, *kind) for kind in kinds)), None)


def _zero_points(piece: Piece) -> Stored:
    """Zeros for a symmetric matrix among others that are not."""
    return piece.zero_point or Stored.written_by(Tensor.zero_, piece.scale.shape, torch.int8)


def packed_stack(
    key: str, shape: tuple[int, ...], parts: Sequence[Found], spots: Sequence[Spot], title: str
) -> tuple[Storage, dict[str, Stored]] | None:
    """Its parts by their suffixes. Returns `None` if the stack must be dense."""
    pieces = [each.tensor for each in parts if isinstance(each.tensor, Piece)]
    if len(pieces) < len(parts) or len({each.format for each in pieces}) > 1:
        if pieces:
            warnings.warn(f"{WHO}: {key} is dequantised, because its experts are not all in one format", stacklevel=2)
        return None
    coding, block, transposed = FORMATS[pieces[0].format], None, spots[0].is_flipped
    if transposed and coding.packing == 1:  # the fused layer multiplies along the rows
        turned = [each.transposed() for each in pieces]
        if block := _common_block(turned, spots):
            pieces, transposed = turned, False
    if transposed and (len(spots) > 1 or spots[0].alternates):
        refuse(title, f"blocks that run along the outputs of a gate and up that lie apart, as in {key}")
    block = block or _common_block(pieces, spots)
    if block is None:
        refuse(title, f"{coding.name} experts in blocks of {' x '.join(map(str, pieces[0].block))}")

    dtype = functools.reduce(
        lambda one, other: one if one == other else torch.float32, {each.scale.dtype for each in pieces}
    )
    by_rows = coding.has_global_scale and any(
        each.global_scale and (each.global_scale.shape[1] > 1 or spot.rows != slice(None))
        for each, spot in zip(pieces, spots, strict=True)
    )
    is_shifted = any(each.zero_point for each in pieces)
    storage = Storage(coding.name, block, str(dtype).removeprefix("torch."), transposed, by_rows, is_shifted)

    def of_scales(spot: Spot) -> Spot:
        rows = spot.rows
        return spot if rows.stop is None else spot._replace(rows=slice(rows.start // block[0], rows.stop // block[0]))

    pairs = list(zip(spots, pieces, strict=True))
    columns: list[list[tuple[Spot, Any]]] = [
        [(spot, each.data) for spot, each in pairs],
        [(of_scales(spot), each.repeated_for(block, each.scale)) for spot, each in pairs],
        [
            (spot, each.global_scale)
            if by_rows
            else (spot._replace(alternates=False), each.global_scale.viewed(each.shape[:1]))
            for spot, each in pairs
            if each.global_scale
        ],
    ]
    if is_shifted:
        columns[2] = [(of_scales(spot), each.repeated_for(block, _zero_points(each))) for spot, each in pairs]
    stacks = zip(storage.shapes(*shape).items(), columns, strict=False)
    return storage, {suffix: _gathered(sizes, storage.dtypes[suffix], column) for (suffix, sizes), column in stacks}
