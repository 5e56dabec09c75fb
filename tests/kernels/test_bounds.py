"""No stray read or write, whatever the offsets, row maps and labels hold. The interpreter shows every address."""

import contextlib
from unittest import mock

import pytest
import torch

from ..support import INTERPRETED
from ..support.launches import unchecked_values, watching_launches
from ..support.paths import path_fixture
from . import sanitize

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="on a GPU, run sanitize.py under compute-sanitizer")
kernels = path_fixture("triton", eager=True)


def _extent(tensor):
    """The addresses of the first byte, and of the one after the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * (tensor.numel() > 0)


@contextlib.contextmanager
def checked_addresses():
    """A kernel that touches memory outside its tensor arguments raises, before the access."""
    import numpy as np
    from triton.runtime.interpreter import _interpreter as memory

    extents = []

    def note_extents(launch):
        extents[:] = map(_extent, launch.tensors.values())

    def checked(name, mask_position):
        access = getattr(memory, name)

        def check(*arguments):
            pointers, mask = np.broadcast_arrays(arguments[0], arguments[mask_position])
            stray = pointers[mask.astype(bool)]
            for start, end in extents:
                stray = stray[(stray < start) | (stray >= end)]
            assert not stray.size, f"stray {name}"
            return access(*arguments)

        return mock.patch.object(memory, name, check)

    with watching_launches(note_extents), checked("load", 1), checked("store", 2):
        yield


# The fp8 layer launches the kernels of two fp8 products, which have cases of their own.
@pytest.mark.parametrize("name", [name for name in sanitize.CASES if name != "fp8_layers-tma"])
def test_bad_values_cause_no_stray_access(kernels, name):
    case, widths = sanitize.CASES[name]
    with unchecked_values(), checked_addresses():
        case("cpu", *widths)


def test_a_stray_access_is_seen(kernels):
    """Inner ops trust their arguments' shapes."""
    same, too_few_probs = torch.arange(4), torch.ones(4, 1)[:3]
    with checked_addresses(), pytest.raises(Exception, match="stray load"):
        torch.ops.moe._unpermute(torch.ones(4, 8), same[:, None], same, too_few_probs)
