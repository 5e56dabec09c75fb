"""An epilogue that the package does not have runs in both languages' kernels, with no change to either."""

from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.compare import assert_near
from ..support.fp8 import dequantized
from ..support.launches import needs_gluon, pretending_card

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from moe_ops._kernels.common.activation import Formula, activate  # noqa: E402
from moe_ops._kernels.common.epilogue import Epilogue  # noqa: E402
from moe_ops._kernels.common.tiles import Slots  # noqa: E402
from moe_ops._kernels.gemm.product import Multiplication  # noqa: E402
from moe_ops._kernels.layer.up_projection import up_projection  # noqa: E402
from moe_ops._kernels.routing.schedule import Groups  # noqa: E402
from moe_ops._runtime.eager import Executor  # noqa: E402
from moe_ops._values.operands import Rows, Weight  # noqa: E402

ROWS, H, I = 300, 64, 256


class Scales(NamedTuple):
    target: Any
    stride: Any


@triton.jit
def quantizing(gate, up, weight, patch, extras, A: tl.constexpr):
    """A scale for each row of a tile, which has 128 columns."""
    value = activate(gate, up, None, A)[0] * weight
    scale = tl.max(tl.abs(value), 1)[:, None] / 448 + 1e-30
    first = patch.cols % 128 == 0
    tl.store(extras.target + patch.rows * extras.stride + patch.cols // 128, scale, patch.live & first)
    return value / scale


def program(run, arguments):
    x, w, offsets = arguments
    scales = run.empty((ROWS, I // 128), torch.float32)
    epilogue = Epilogue(Formula("silu", "halves", quantizing), Scales(scales, I // 128), torch.float8_e4m3fn)
    product = Multiplication(run, Rows(x), Weight(w.mT), layout="halves", paired=True)
    groups = Groups(run, offsets, ROWS)
    return up_projection(product, groups, weights=Slots(None, None), num_slots=ROWS, epilogue=epilogue, save=False)[
        0
    ], scales


@pytest.mark.parametrize("kernel", ["up_projection", pytest.param("hopper_up_projection", marks=needs_gluon())])
def test_a_quantising_epilogue(kernels, kernel):
    make = kernels.maker()
    x, w, offsets = make.data(ROWS, H).detach(), make.data(2, 2 * I, H, scale=0.1).detach(), make.ints([130, ROWS])
    with pretending_card(kernels.device, capability=90, sms=3, no_gluon="" if "hopper" in kernel else "it is off"):
        q, scales = Executor(program, {})(x.device, (x, w, offsets))
    assert kernels.launched[-1] == kernel
    gate, up = reference.grouped_mm(x.double(), w.double().mT, offsets).chunk(2, 1)
    assert_near(dequantized(q, scales, (1, 128)), F.silu(gate) * up, 0.04)
    assert (q.float().abs().unflatten(1, (-1, 128)).amax(2) == 448).all()
