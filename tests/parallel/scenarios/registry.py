"""The table of scenarios, and a record of the collectives that code starts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Scenario(NamedTuple):
    function: Callable  # of a directory that the groups of all sizes share
    ranks: tuple


SCENARIOS = {}


def scenario(*ranks):
    def register(function):
        SCENARIOS[function.__name__] = Scenario(function, ranks or (2, 4))
        return function

    return register


class Collectives(TorchDispatchMode):
    """Records each collective's name, and the bytes that this rank gives it; likewise of the ops in `also`."""

    def __init__(self, also=()):
        super().__init__()
        self.names, self.bytes, self._also = [], [], also

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if name in self._also or ("c10d" in func.namespace and not name.startswith(("wait", "_wrap"))):
            self.names.append(name)
            self.bytes.append(args[0].nbytes if isinstance(args[0], torch.Tensor) else None)
        return func(*args, **(kwargs or {}))
