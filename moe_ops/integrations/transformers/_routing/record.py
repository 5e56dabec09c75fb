"""Recording: the calls' choices, put together by sequence and position."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._reel import STEPS, Reel
from .calls import Block, Call, Run

# Enough for the most experts that `top_k` takes.
_STORED = torch.int16


class Generated(NamedTuple):
    """What `generate` has returned, in the positions of its calls."""

    length: int
    prompt_mask: Tensor | None
    has_ended: Tensor  # [batch, new tokens]: true at the padding after a sequence's end
    beams: Tensor | None  # [batch, new tokens]: the row of the call that gave each token, or -1


class _Recorded(Run):
    def __init__(self, batch: int) -> None:
        super().__init__(batch)
        self.pieces: list[Tensor] = []  # each [L, batch, positions, k]
        self.steps: list[list[Tensor]] = []  # single positions after those, each [batch, k] for every layer
        self.reel: Reel | None = None  # or the graph's reel that holds such positions

    def follow(self, reel: Reel) -> None:
        """The next positions are those that a graph writes to this reel, which has just been rewound."""
        self.gather_steps()
        self.reel = reel
        reel.readers.append(self._add_steps)

    def _add_steps(self, ids: Tensor) -> None:
        """`ids` is `[positions, L, batch, k]`."""
        self.pieces.append(ids.to(_STORED).permute(1, 2, 0, 3))
        self.reel = None

    def add_step(self, chosen: list[Tensor]) -> None:
        if self.reel is not None:
            self.reel.drain()
        self.steps.append(chosen)
        if len(self.steps) == STEPS:
            self.gather_steps()

    def gather_steps(self) -> None:
        if self.reel is not None:
            self.reel.drain()
        if self.steps:
            ids = torch.stack([each for step in self.steps for each in step])
            self._add_steps(ids.view(len(self.steps), -1, *ids.shape[1:]))
            self.steps = []

    def write(self, past: int, piece: Tensor) -> None:
        self.gather_steps()
        excess = self.length - past
        while excess > 0:  # the cache has been cropped
            last = self.pieces.pop()
            excess -= last.shape[2]
            self.pieces += [last[:, :, :-excess]] if excess < 0 else []
        self.pieces.append(F.pad(piece, (0, 0, past - self.length, 0), value=-1) if past > self.length else piece)

    def whole(self) -> Tensor:
        """`[batch, positions, L, k]`."""
        self.gather_steps()
        if len(self.pieces) > 1:
            self.pieces = [torch.cat(self.pieces, 2)]
        return self.pieces[0].permute(1, 2, 0, 3)


class Recorder(Block):
    def __init__(self, prefix: int) -> None:
        """`prefix` counts the virtual tokens that PEFT puts before each sequence."""
        super().__init__()
        self.prefix, self.version = prefix, 0

    def add(self, call: Call, chosen: Tensor | list[Tensor]) -> None:
        """`chosen` is `[L, T, k]`, or a list by layers whose tensors may be kept."""
        if (place := self.locate(call)) is None:
            return
        run = place.run or _Recorded(call.batch)
        is_later = self.generation is not None and self.generation.run is not None
        if isinstance(chosen, Tensor):
            self._write(run, call, place.past, chosen, is_later)
        elif is_later and call.size == 1 and place.past == run.length:
            run.add_step(chosen)
        else:
            self._write(run, call, place.past, torch.stack(chosen), is_later)
        self.enter(run, call, place)
        self.version += 1

    def _write(self, run: _Recorded, call: Call, past: int, chosen: Tensor, is_later: bool) -> None:
        """`generate` has no padding after its first call but what `settle` finds."""
        piece = chosen.to(_STORED).view(chosen.shape[0], call.batch, call.size, chosen.shape[2])
        if not is_later:
            if call.mask is not None:
                piece.masked_fill_(call.padding(past).unsqueeze(2).to(piece.device), -1)
        elif call.cache is None:  # it runs the earlier positions again, whose tokens were sampled already
            piece, past = piece[:, :, run.length :].clone(), run.length
        run.write(past, piece)

    def settle(self, run: Any, generated: Generated) -> None:
        """Makes a run's rows those of the sequences that `generate` has returned."""
        ids, length = run.whole(), generated.length + self.prefix - 1
        if ids.shape[1] < length:
            raise RuntimeError(f"moe_ops recorded {ids.shape[1]} of the {length} positions that generate has routed")
        ids, prompt = ids[:, :length], length + 1 - generated.has_ended.shape[1]
        padding = F.pad(generated.has_ended[:, :-1], (prompt, 0)).to(ids.device)
        if generated.beams is not None:
            beams = generated.beams.to(ids.device, torch.int64)
            rows = torch.cat([beams[:, :1].expand(-1, prompt), beams[:, 1:]], 1)
            ids, padding = ids[rows, torch.arange(length, device=ids.device)], padding | (rows < 0)
        if (mask := generated.prompt_mask) is not None:
            mask = mask.to(ids.device).repeat_interleave(len(ids) // len(mask), 0)
            padding[:, prompt - mask.shape[1] : prompt] |= mask == 0
        run.pieces = [ids.masked_fill(padding[:, :, None, None], -1).permute(2, 0, 1, 3)]
        run.batch, run.length = ids.shape[:2]
        self.version += 1


class RecordedRouting:
    """What `record_routing` has seen so far. `L` counts the routers, in the model's order."""

    def __init__(self, recorder: Recorder, num_experts: int) -> None:
        self._recorder, self._num_experts = recorder, num_experts
        self._cached: tuple[int, Tensor] | None = None

    def _runs(self) -> list[Tensor]:
        if not self._recorder.runs:
            raise RuntimeError("moe_ops has recorded no routing: call the model within the block, in the same thread")
        return [run.whole() for run in self._recorder.runs]

    @property
    def expert_ids(self) -> Tensor:
        """int64 `[batch, positions, L, k]`, and -1 at padding. Each new batch's rows follow those before it."""
        if self._cached is None or self._cached[0] != self._recorder.version or self._recorder.generation:
            runs = self._runs()
            length = max(each.shape[1] for each in runs)
            ids = torch.cat([F.pad(each, (0, 0, 0, 0, 0, length - each.shape[1]), value=-1) for each in runs])
            self._cached = self._recorder.version, ids.to(torch.int64, memory_format=torch.contiguous_format)
        return self._cached[1]

    @property
    def sequences(self) -> list[Tensor]:
        """vLLM's layout: int16 `[positions, L, k]` for each row, without its padding. This waits for the device."""
        sequences: list[Tensor] = []
        for ids in self._runs():
            real = ids[:, :, 0, 0] >= 0
            sequences += ids[real].split(real.sum(1).tolist())
        return sequences

    @property
    def counts(self) -> Tensor:
        """int64 `[L, E]`: the slots that chose each expert, without padding."""
        runs = self._runs()
        counts = runs[0].new_zeros(runs[0].shape[2], self._num_experts + 1, dtype=torch.int64)
        for ids in runs:
            for layer, total in zip(ids.unbind(2), counts, strict=True):
                slots = layer.flatten().int() + 1
                total.index_add_(0, slots, total.new_ones(1).expand(len(slots)))
        return counts[:, 1:].contiguous()
