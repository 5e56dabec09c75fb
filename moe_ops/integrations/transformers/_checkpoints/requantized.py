"""Rounds merged weights back into the checkpoint that they came from.

Only the data changes. The scales and zero points stay, so a weight that no adapter has moved keeps its code, and one
that an adapter has moved past its block's range is clipped.
"""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import CONFIG_NAME

from .adapted import Adapted
from .files import SETTINGS_FILES, Stored
from .pieces import Piece
from .places import Places
from .plan import Plan, plan_published
from .readers import reader_for
from .stacks import Found, Spot
from .writing import Groups, write_model


class Rounding(NamedTuple):
    """Norms over all the quantised weights, each relative to that of the merged weights."""

    # What training has changed.
    update: float
    # What rounding to the checkpoint's formats has changed after that.
    error: float


class _Writer:
    def __init__(self, adapted: Adapted, tensors: dict[str, Stored], places: Places, plan: Plan) -> None:
        self.adapted, self.left, self.places, self.plan = adapted, dict(tensors), places, plan
        # Of the merged weights, of the update, and of the error.
        self.squares = torch.zeros(3, dtype=torch.float64, device="cpu")

    def _rounded(self, piece: Piece, matrices: Iterable[Tensor], held_in: torch.dtype) -> dict[str, Tensor]:
        """`held_in` is the dtype to which loading rounds the piece's weights."""
        data, grid = piece.data.read(), piece.grid()
        for index, matrix in enumerate(matrices):
            for rows in piece.chunks():
                exact, scales = matrix[rows].to("cpu", torch.float32), grid(index, rows)
                new = piece.encode(exact, *scales)
                before, after = (piece.decode(each, *scales).to(held_in) for each in (data[index, rows], new))
                self.squares += torch.stack([each.norm() for each in (exact, exact - before, exact - after)]).square()
                data[index, rows] = new
        stored = self.left.pop(piece.data_name)
        return {piece.data_name: piece.restore(data).contiguous().view(-1).view(stored.dtype).view(stored.shape)}

    def _dense(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        stored = self.left.pop(name)
        return {name: tensor.to(stored.dtype).reshape(stored.shape)}

    def _others(self, keys: list[str], names: dict[str, str]) -> dict[str, Tensor]:
        merged = {key: self.adapted.tensor(key, None) for key in keys if key in names or not self.adapted.is_tied(key)}
        tensors = {names[key]: merged.pop(key) for key in list(merged) if key in names}
        written: dict[str, Tensor] = {}
        for name, tensor in (tensors | self.adapted.as_checkpoint(merged)).items():
            if name in self.plan.others:
                piece = self.plan.others[name]
                written |= self._rounded(piece, tensor.reshape(piece.shape), self.adapted.dtype)
            elif name in self.left:
                written |= self._dense(name, tensor)
            else:
                raise NotImplementedError(f"{self.adapted.who}: the source has no place for {name}; save it dense")
        return written

    def _stack(self, key: str, parts: list[tuple[Found, Spot]]) -> Groups:
        def shares(spot: Spot, matrices: Iterable[Tensor]) -> Iterator[Tensor]:
            for matrix in matrices:
                share = spot._replace(experts=slice(None)).of(matrix[None])[0]
                share = share.flatten(0, 1) if spot.alternates else share
                yield share.mT if spot.is_flipped else share

        def merged() -> Iterable[Tensor]:
            return self.adapted.matrices(key) if self.adapted.is_stack(key) else self.adapted.tensor(key, None)

        def written(found: Found, spot: Spot, matrices: Iterable[Tensor]) -> dict[str, Tensor]:
            if isinstance(found.tensor, Piece):
                return self._rounded(found.tensor, shares(spot, matrices), torch.float32)
            return self._dense(
                found.name, torch.stack([each.to("cpu", found.tensor.dtype) for each in shares(spot, matrices)])
            )

        by_expert: dict[int | None, list[tuple[Found, Spot]]] = {}
        for found, spot in parts:
            by_expert.setdefault(found.place.expert, []).append((found, spot))
        for found, spot in by_expert.pop(None, ()):
            yield written(found, spot, merged())
        for expert, matrix in enumerate(merged() if by_expert else ()):
            for found, spot in by_expert[expert]:
                yield written(found, spot, [matrix])

    def groups(self) -> Groups:
        placed = (
            (name, self.places.of(name)) for name in self.plan.state if name in self.left or name in self.plan.others
        )
        names = {place.key: name for name, place in placed if place is not None and not place.steps}
        for keys in self.adapted.groups():
            yield self._others([key for key in keys if not self.places.is_experts(key)], names)
        for key, parts in self.plan.stacks.items():
            yield from self._stack(key, parts)
        for name, stored in self.left.items():
            yield {name: stored.read()}


def save_requantized(adapted: Adapted, folder: Any) -> Rounding:
    origin: Any = getattr(getattr(adapted.model.config, "quantization_config", None), "origin", None)
    if origin is None or origin.settings is None:
        raise ValueError(
            f"{adapted.who}: quantized=True needs a model that load_packed has read in a publisher's layout"
        )
    if origin.settings.get("quant_method") == "torchao":
        raise NotImplementedError(f"{adapted.who}: quantized=True does not write torchao's layout")
    origin.source.file(CONFIG_NAME, required=True)
    files = {name: content for name in (CONFIG_NAME, *SETTINGS_FILES) if (content := origin.source.json(name))}
    places = Places(adapted.skeleton)
    with origin.source.tensors(files[CONFIG_NAME].pop("transformers_weights", None)) as tensors:
        plan = plan_published(tensors, places, reader_for(origin.settings, adapted.model.config.model_type))
        adapted.skeleton._weight_conversions = [each for each in places.conversions if each.was_used()]
        writer = _Writer(adapted, tensors, places, plan)
        write_model(adapted.model, folder, adapted.skeleton.config, writer.groups(), files)
    weights, update, error = writer.squares.tolist()
    rounding = Rounding(*(math.sqrt(each / weights) if weights else 0.0 for each in (update, error)))
    if rounding.error > rounding.update / 2:
        warnings.warn(
            f"{adapted.who}: rounding has changed the weights by {rounding.error:.2%}, where training had changed them "
            f"by {rounding.update:.2%}. Without quantized=True the update is kept.",
            stacklevel=3,
        )
    return rounding
