"""The routing of a CUDA graph that runs step after step, for which the host then launches nothing in each step."""

from collections.abc import Callable

import torch
from torch import Tensor

# Decoding waits for the host, so its ids are copied for this many steps at a time.
STEPS = 64


class Reel:
    """Given and chosen ids, each `[STEPS, L, batch, k]`, at which the graph counts its place on the device."""

    def __init__(self, device: torch.device) -> None:
        self.cursor = torch.empty(1, dtype=torch.int64, device=device)
        self.given: Tensor | None = None
        self.chosen: Tensor | None = None
        # The steps that have run since it was rewound, and those that still may.
        self.used = self.left = 0
        # Each gets the chosen ids of those steps, once and before they are written over.
        self.readers: list[Callable[[Tensor], None]] = []

    def drain(self) -> None:
        """No further step may run until it is rewound."""
        readers, self.readers, self.left = self.readers, [], 0
        for reader in readers if self.chosen is not None and self.used else ():
            reader(self.chosen[: self.used])  # type: ignore[index]

    def rewind(self, given: Tensor | None) -> None:
        """`given` has the ids of up to `STEPS` steps."""
        self.drain()
        self.used, self.left = 0, STEPS if given is None else len(given)
        self.cursor.zero_()
        if given is not None:
            if self.given is None:
                self.given = self.cursor.new_empty(STEPS, *given.shape[1:])
            self.given[: self.left].copy_(given)

    def read(self) -> Tensor | None:
        """In the graph: the step's given ids."""
        return None if self.given is None else self.given.index_select(0, self.cursor)[0]

    def write(self, chosen: list[Tensor]) -> None:
        """In the graph: ends the step. `chosen` is empty if nothing records."""
        if chosen:
            ids = torch.stack(chosen).unsqueeze(0)
            if self.chosen is None:
                self.chosen = ids.new_empty(STEPS, *ids.shape[1:])
            self.chosen.index_copy_(0, self.cursor, ids)
        self.cursor.add_(1)

    def count(self) -> None:
        """On the host, after each step."""
        self.used, self.left = self.used + 1, self.left - 1
