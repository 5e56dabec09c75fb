"""Replaying: the given ids, checked, and cut to each call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._ops.common.checks import INTEGERS
from .._reel import STEPS
from .calls import Block, Call, Place, Run

_WHO = "moe_ops.integrations.transformers.replay_routing"
_SIGNED = (torch.int16, torch.int32, torch.int64)


class Layout(NamedTuple):
    """A model's routers."""

    layers: int
    k: int
    num_experts: int
    # If some of the model's layers are dense: the number of all, which vLLM reports, and the places of the sparse ones.
    depth: int | None
    sparse: list[int]


def _checked(given: Any, layout: Layout, ranks: tuple[int, ...]) -> Tensor:
    try:
        # vLLM's arrays may be read-only, which a tensor cannot share.
        ids = given if isinstance(given, Tensor) else torch.tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{_WHO}: expert_ids must be a tensor, an array or a list of those; {error}") from error
    if ids.dtype not in INTEGERS:
        raise TypeError(f"{_WHO}: expert_ids must have an integer dtype, got {ids.dtype}")
    if ids.ndim not in ranks or ids.shape[-1] != layout.k or ids.shape[-2] not in (layout.layers, layout.depth):
        raise ValueError(
            f"{_WHO}: expert_ids must have shape [batch, positions, L, k], or [positions, L, k] for each sequence, "
            f"with L = {layout.layers} and k = {layout.k}, got {list(ids.shape)}"
        )
    ids = ids if ids.dtype in _SIGNED else ids.to(torch.int16 if ids.dtype.itemsize == 1 else torch.int64)
    ids = ids if ids.shape[-2] == layout.layers else ids[..., layout.sparse, :]
    if ids.is_cpu and ids.numel():
        least, most = map(int, ids.aminmax())
        if least < -1 or most >= layout.num_experts:
            stray = least if least < -1 else most
            raise ValueError(f"{_WHO}: expert_ids must hold -1 or ids below E = {layout.num_experts}, got {stray}")
    return ids


class _Replayed(Run):
    def __init__(self, ids: Tensor, stop: int, is_generated: bool) -> None:
        """`ids` is `[batch, positions, L, k]`, and `stop` the first row of the block's ids that is left."""
        super().__init__(len(ids))
        self.ids, self.stop, self.is_generated = ids, stop, is_generated
        self.first_step = 0
        self.steps: list[tuple[Tensor, ...]] = []

    def cut(self, start: int, size: int, order: tuple[int, ...]) -> Tensor:
        """A copy, so that what the user does to the ids cannot reach a repeat in backward. It is -1 past their end."""
        known = self.ids[:, start : start + size]
        if known.shape[1] < size:
            known = F.pad(known, (0, 0, 0, 0, 0, size - known.shape[1]), value=-1)
        return known.permute(order).to(torch.int64, copy=True, memory_format=torch.contiguous_format)

    def step(self, position: int) -> tuple[Tensor, ...]:
        """`[batch, k]` for each layer."""
        if not 0 <= position - self.first_step < len(self.steps):
            size = min(STEPS, max(self.ids.shape[1] - position, 0) or STEPS)
            parts, layers = self.cut(position, size, (1, 2, 0, 3)).flatten(0, 1).unbind(), self.ids.shape[2]
            self.first_step, self.steps = position, [parts[at : at + layers] for at in range(0, len(parts), layers)]
        return self.steps[position - self.first_step]

    def ahead(self) -> Tensor:
        """`[positions, L, batch, k]` for up to `STEPS` of the next positions."""
        if self.length >= self.ids.shape[1]:
            return self.cut(self.length, STEPS, (1, 2, 0, 3))
        return self.ids[:, self.length : self.length + STEPS].permute(1, 2, 0, 3)

    def check_reached(self, end: int) -> None:
        if self.ids.shape[1] > end and (self.ids[:, end:] >= 0).any():
            raise ValueError(f"{_WHO}: expert_ids has {self.ids.shape[1]} positions, but the model was given {end}")


class Replayer(Block):
    def __init__(self, expert_ids: Any, layout: Layout) -> None:
        super().__init__()
        self.rows: Tensor | list[Tensor]
        if isinstance(expert_ids, Sequence) and not isinstance(expert_ids, str):
            self.rows = [_checked(each, layout, (3,)) for each in expert_ids]
        else:
            ids = _checked(expert_ids, layout, (3, 4))
            self.rows = ids if ids.ndim == 4 else [ids]
        self._pending: tuple[Place, _Replayed] | None = None

    def _take(self, count: int) -> tuple[Any, int]:
        """Batches take the rows in turn, and start again after the last."""
        start = self.runs[-1].stop if self.runs and self.runs[-1].stop < len(self.rows) else 0
        if start + count > len(self.rows):
            left = f", of which earlier calls took {start}" if start else ""
            raise ValueError(
                f"{_WHO}: the call has a batch of {count} sequences, and expert_ids {len(self.rows)}{left}"
            )
        return self.rows[start : start + count], start + count

    def _spread(self, call: Call, past: int) -> tuple[Tensor, int]:
        """Lays sequences without padding over the call's tokens, and over later calls' if they are longer."""
        real = call.real(past).cpu()
        starts = real & (real.cumsum(1) == 1)
        positions = call.position_ids
        if not past and positions is not None and positions.ndim == 2:
            starts |= real & (positions.cpu() == 0)
        # A row of padding alone takes a sequence too, which must be empty.
        starts[:, 0] |= ~real.any(1)
        counts = starts.sum(1).tolist()
        sequences, stop = self._take(sum(counts))
        owners = starts.flatten().cumsum(0).view_as(real) - 1
        tokens, end = owners[real].bincount(minlength=len(sequences)), past + call.size
        lengths = torch.tensor([len(each) for each in sequences])
        fits = (lengths >= tokens - 1) | (self.generation is not None)
        fits &= (lengths <= tokens) | ((call.is_open or self.generation is not None) and len(sequences) == call.batch)
        for index in (~fits).nonzero().flatten().tolist():
            raise ValueError(
                f"{_WHO}: sequence {stop - len(sequences) + index} has {int(tokens[index])} tokens, and its expert_ids "
                f"{int(lengths[index])} positions; only the last token may go without"
            )
        if later := max(int((lengths - tokens).max()), 0):
            real = torch.cat([real, real.new_ones(call.batch, later)], 1)
            owners = torch.arange(call.batch).unsqueeze(1).expand(-1, end + later)
            tokens = tokens + later
        places = real.flatten().cumsum(0).view_as(real) - 1 - (tokens.cumsum(0) - tokens)[owners]
        sources = torch.where(real & (places < lengths[owners]), (lengths.cumsum(0) - lengths)[owners] + places, -1)
        free = sequences[0].new_full((1, *sequences[0].shape[1:]), -1)
        return torch.cat([*sequences, free]).to(call.device)[sources.to(call.device)], stop

    def _start(self, call: Call, past: int) -> _Replayed:
        ids, stop = self._spread(call, past) if isinstance(self.rows, list) else self._take(call.batch)
        run, end = _Replayed(ids.to(call.device), stop, self.generation is not None), past + call.size
        if self.generation is None and isinstance(self.rows, Tensor) and not past and ids.shape[1] < end - 1:
            raise ValueError(
                f"{_WHO}: expert_ids has {ids.shape[1]} positions, but the model was given {end}; only the last may go "
                "without, so pad the ids with -1 for others to choose freely"
            )
        if not (call.is_open or run.is_generated):
            run.check_reached(end)
        return run

    def given(self, call: Call) -> Tensor | None:
        """`[L, T, k]`."""
        self._pending = None
        if (place := self.locate(call)) is None:
            return None
        run = place.run or self._start(call, place.past)
        self._pending = place, run
        return run.cut(place.past, call.size, (2, 0, 1, 3)).flatten(1, 2)

    def commit(self, call: Call) -> None:
        """A call that has failed takes no rows, so it can be tried again."""
        if self._pending is not None:
            (place, run), self._pending = self._pending, None
            self.enter(run, call, place)

    def check_all_used(self) -> None:
        if self.runs and (stop := self.runs[-1].stop) < len(self.rows):
            raise ValueError(f"{_WHO}: expert_ids has a batch of {len(self.rows)} sequences, but the calls had {stop}")
        for run in self.runs:
            if not run.is_generated:
                run.check_reached(run.length)
