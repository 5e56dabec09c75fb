"""Quantised weights in the warp-specialised kernels. A pretended card of few SMs gives each many tiles."""

import pytest
import torch

import moe_ops
from moe_ops import QuantizedWeight

from ..ops.gemm.test_quantized import BF16, FORMATS, FP32, SHIFTED, check_layer, layer, merged, quantized
from ..ops.gemm.test_quantized_owners import assert_same, every_code
from ..support import reference
from ..support.compare import TOLERANCE, assert_matches
from ..support.launches import needs_gluon, pretending_card
from ..support.paths import running_on

pytestmark = [pytest.mark.gpu, needs_gluon()]
LAYER = ("hopper_up_projection", "hopper_down_backward", "hopper_product")
# No width fills its last tile or step.
SIZES = (5, 480, 736)


@pytest.fixture(autouse=True)
def _few_sms():
    with pretending_card("cuda", sms=5):
        yield


def check_product(path, w):
    """Empty groups, one row, a tile's first half alone, and rows past the end."""
    m = path.maker(BF16)
    offsets = m.ints([0, 1, 65, 65, 200, 801, 887])
    assert_matches(
        lambda x, bias: moe_ops.grouped_mm(x, w.mT, offsets, bias),
        lambda x, bias: reference.grouped_mm(x, merged(w).mT, offsets, bias),
        (m.data(900, w.shape[2]), m.data(7, w.shape[1])),
        tolerance=TOLERANCE[BF16],
    )


@pytest.mark.parametrize("format", [*FORMATS, *SHIFTED])
def test_the_layer(kernels, format):
    check_layer(kernels, *layer(kernels.maker(BF16), (format, format), 700, sizes=SIZES))
    kernels.assert_ran(*LAYER)
    assert not kernels.ran("expand")


@pytest.mark.parametrize(
    ("formats", "dtype", "activation"),
    [(("mxfp4", "fp8"), BF16, "swiglu_oss"), (("nf4", "int4"), torch.float16, "swiglu")],
)
def test_adapters_and_biases(kernels, formats, dtype, activation):
    check_layer(kernels, *layer(kernels.maker(dtype), formats, 700, extras=True, sizes=SIZES, activation=activation))
    kernels.assert_ran(*(LAYER if dtype == BF16 else LAYER[::2]))  # fp16 sums reach no epilogue unweighted
    assert dtype != BF16 or not kernels.ran("expand")


def test_compiled_code_calls_them(kernels):
    inputs, weights, options = layer(kernels.maker(BF16), ("nvfp4", "int8"), 700, extras=True, sizes=SIZES)
    with torch.compiler.config.patch(force_disable_caches=True):
        check_layer(lambda function: torch.compile(function, fullgraph=True), inputs, weights, options)
    kernels.assert_ran(*LAYER)
    assert not kernels.ran("expand")


def test_compiled_code_calls_the_kernels_that_fetch_whole_lines():
    with running_on("compiled") as path, torch.compiler.config.patch(force_disable_caches=True):
        inputs, weights, options = layer(path.maker(BF16), ("nvfp4", "int4"), 20, sizes=SIZES)
        check_layer(path, inputs, weights, options)
    assert {"up_projection", "grouped_mm"} <= set(path.launched)


@pytest.mark.parametrize(
    ("format", "scale_shape", "global_shape"),
    [("fp8", (7, 456, 1), None), ("fp8", (7, 1, 1), None), ("int4", (7, 456, 4), None), ("nvfp4", None, (7, 456))],
)
def test_other_scales_and_their_strides(kernels, format, scale_shape, global_shape):
    w = quantized(kernels.maker(BF16), format, 456, 480, 7)
    scale = w.scale if scale_shape is None else (torch.rand(scale_shape, device="cuda") + 0.5) * w.scale.max()
    global_scale = global_shape and (torch.rand(global_shape, device="cuda") + 0.5) * w.global_scale[:, None]
    check_product(kernels, QuantizedWeight(format, w.data, scale.mT.contiguous().mT, global_scale))
    assert kernels.launched.count("hopper_product") == 2 and not kernels.ran("expand")


def test_a_reduction_of_one_step(kernels):
    check_product(kernels, quantized(kernels.maker(BF16), "mxfp4", 456, 32, 7))
    kernels.assert_ran("hopper_product")


@pytest.mark.parametrize("format", [*FORMATS, *SHIFTED])
def test_every_weight_is_the_dequantised_one(kernels, format):
    """An identity matrix reads the weights out, forward and backward. The bytes are random, but for fp8's NaN."""
    w = quantized(kernels.maker(BF16), format, 512, 512, 1)
    stored = w.data.view(torch.uint8).random_(256)
    if w.data.dtype == torch.float8_e4m3fn:
        stored.masked_fill_(stored % 128 == 127, 0)
    x = torch.eye(512, dtype=BF16, device="cuda", requires_grad=True)
    y = moe_ops.grouped_mm(x, w.mT, torch.tensor([512], dtype=torch.int32, device="cuda"))
    dense = w.dequantize(FP32)[0].to(BF16)
    assert torch.equal(y, dense.T) and torch.equal(torch.autograd.grad(y, x, x.detach())[0], dense)
    assert kernels.launched.count("hopper_product") == 2 and not kernels.ran("expand")


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_under_extreme_scales(kernels, format):
    """Each expert is eight copies of one row, so their mean shows it, with its NaNs where they are."""
    w = every_code(format).to("cuda")
    data, scale = (
        each.view(torch.uint8).transpose(0, 1).repeat(1, 8, 1).view(each.dtype) for each in (w.data, w.scale)
    )
    w = QuantizedWeight(format, data, scale, None if w.global_scale is None else w.global_scale.expand(32))
    x, offsets = torch.full((32 * 32, 8), 1 / 8, dtype=BF16, device="cuda"), 32 * torch.arange(1, 33, device="cuda")
    assert_same(moe_ops.grouped_mm(x, w, offsets)[::32], w.dequantize(BF16)[:, 0])
    kernels.assert_ran("hopper_product")


def test_repeats_with_changing_routing(kernels):
    (x, _, probs), weights, _ = layer(kernels.maker(BF16), ("mxfp4", "fp8"), 700, sizes=SIZES)
    routings = [(torch.rand(700, 2, device="cuda") ** power * 5.2).long() for power in (1, 2, 4, 16)]
    firsts = {}
    for turn in torch.randint(len(routings), (1000,)).tolist():
        y = moe_ops.experts(x, routings[turn], probs, *weights)
        results = torch.cat([y, *torch.autograd.grad(y, (x, probs), x)], 1).detach()
        assert torch.equal(results, firsts.setdefault(turn, results))
    kernels.assert_ran(*LAYER)
