"""Lets a layer's repeat draw the random numbers of its first pass."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def generator_of(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


@contextlib.contextmanager
def rewinding(device: torch.device, state: Tensor | None = None) -> Iterator[None]:
    """The device's generator starts from this state, and is afterwards as it was."""
    before = (generator := generator_of(device)).get_state()
    generator.set_state(before if state is None else state)
    try:
        yield
    finally:
        generator.set_state(before)
