"""The one place where tests reach into the machinery that chooses a path, allocates and launches."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from moe_ops._ops.common import library
from moe_ops._runtime import devices
from moe_ops._runtime.runner import map_parts


class Launch(NamedTuple):
    # The kernel's name, without its `_kernel`.
    name: str
    # Every constant and size, as the plan was made with it. The parts of a tuple are named `argument_field`.
    arguments: dict
    # Only the interpreter receives tensors.
    tensors: dict
    # Whether its PTX gets a cache hint, for which compiled code calls it.
    hinted: bool


@contextlib.contextmanager
def watching_launches(notice):
    """Calls `notice(Launch)` before each launch outside generated code."""
    from moe_ops._runtime import launch

    call = launch.Launch.__call__

    def watched(self, programs, stream, *arguments):
        planned, given = {}, {}
        for (name, example), argument in zip(self.examples.items(), arguments, strict=True):
            map_parts(planned.setdefault, name, example)
            map_parts(given.setdefault, name, argument)
        others = {name: value for name, value in planned.items() if not isinstance(value, launch.Pointer)}
        tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        notice(Launch(self.kernel.fn.__name__.removesuffix("_kernel"), others, tensors, self.config.whole_lines))
        call(self, programs, stream, *arguments)

    with mock.patch.object(launch.Launch, "__call__", watched):
        yield


@contextlib.contextmanager
def watching_plain_versions(notice):
    """Calls `notice(op name, device)` whenever an inner op that has a program runs its plain version."""
    takes_kernels = library.takes_kernels

    def watched(name, device):
        taken = takes_kernels(name, device)
        if not taken:
            notice(name, device)
        return taken

    with mock.patch.object(library, "takes_kernels", watched):
        yield


def _poisoned(allocate):
    def poisoned(*arguments, **keywords):
        tensor = allocate(*arguments, **keywords)
        if tensor.dtype == torch.bool:
            return tensor
        return tensor.fill_(math.nan if tensor.is_floating_point() else min(torch.iinfo(tensor.dtype).max, 2**30 + 7))

    return poisoned


@contextlib.contextmanager
def poisoning_allocations():
    """What programs and Inductor's wrappers allocate starts as NaN, or as a huge integer."""
    guards = torch._C._dynamo.guards
    allocators = [(guards, "_empty_strided_cpu"), (guards, "_empty_strided_cuda")]
    with contextlib.ExitStack() as stack:
        for owner, name in allocators:
            stack.enter_context(mock.patch.object(owner, name, _poisoned(getattr(owner, name))))
        yield


def pretending_card(device, **properties):
    """Eager launches choose as they would if `device` had these properties of a `Card`."""
    card = devices.card_of(torch.device(device))._replace(**properties)
    return mock.patch.object(devices, "card_of", lambda device: card)


def forcing_plain():
    """CPU tensors take the plain path, although the interpreter is on."""
    return mock.patch.object(devices, "interpreting", lambda: False)


def unchecked_values():
    """Bad offsets, row maps and labels reach the kernels, as they do on a GPU."""
    return mock.patch.object(devices, "checks_values", lambda device: False)


def needs_gluon():
    """A mark for tests of the warp-specialised kernels."""
    card = devices.card_of(torch.device("cuda", 0)) if torch.cuda.is_available() else devices.INTERPRETER
    return pytest.mark.skipif(card.capability != 90 or bool(card.no_gluon), reason=card.no_gluon or "needs Hopper")
