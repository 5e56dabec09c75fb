"""fp8 products large enough for the Gluon kernels, which only Hopper runs."""

import math

import pytest
import torch

import moe_ops

from ..support import reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near
from ..support.fp8 import (
    BLOCKS,
    LAYER,
    ONE_SIGNED,
    assert_rows_near,
    check_one_signed_gradient,
    check_one_signed_product,
    dequantized,
    scaled_case,
)
from ..support.launches import needs_gluon, pretending_card
from ..support.paths import generated_code, op_calls_in, templates_in

pytestmark = [pytest.mark.gpu, needs_gluon()]
# Empty groups, one row, a tile's first half alone, and rows past the end.
ROWS, ENDS = 5000, [0, 1, 65, 65, 200, 4301, 4987]


def through_the_triton_kernel(*args, **options):
    with pretending_card("cuda", no_gluon="it is the reference"):
        return moe_ops.scaled_grouped_mm(*args, **options)


@pytest.mark.parametrize(
    ("depth", "cols", "dtype", "out_dtype"),
    [
        (7168, 2048, torch.float8_e4m3fn, torch.bfloat16),
        (272, 2056, torch.float8_e4m3fn, torch.float16),
        (656, 2235, torch.float8_e5m2, torch.float32),
        (48, 2048, torch.float8_e4m3fn, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("recipe", BLOCKS)
def test_results(kernels, recipe, depth, cols, dtype, out_dtype):
    (xq, wq, x_scale, w_scale, offsets, bias), _ = scaled_case(recipe, "cuda", ROWS, depth, cols, ENDS, dtype=dtype)
    x_scale /= 64  # keeps the results within fp16
    x, w = map(dequantized, (xq, wq), (x_scale, w_scale), BLOCKS[recipe])
    x_scale[ENDS[-1] :] = math.nan
    result = moe_ops.scaled_grouped_mm(xq, wq, x_scale, w_scale, offsets, bias, out_dtype=out_dtype)
    assert_rows_near(result, reference.grouped_mm(x, w, offsets, bias.double()), 1e-2)
    assert kernels.launched[-1] == "hopper_fp8_product"


@pytest.mark.parametrize("strided", [False, True])
def test_every_run_equals_the_triton_kernel(kernels, strided):
    (xq, wq, x_scale, w_scale, offsets, _), _ = scaled_case("block", "cuda", ROWS, 1168, 2056, ENDS)
    if strided:
        xq, wq, x_scale, w_scale = xq[:, :1152], wq[:, :1152], x_scale.T.contiguous().T[:, :9], w_scale[:, :9]
        w_scale = w_scale.mT.contiguous().mT
    x_scale[70, 2] = math.nan
    args = (xq, wq, x_scale, w_scale, offsets)
    expected = through_the_triton_kernel(*args)
    assert kernels.launched[-1] == "grouped_mm"
    assert expected.isnan().any(1).nonzero().tolist() == [[70]]
    for _ in range(100):
        torch.testing.assert_close(moe_ops.scaled_grouped_mm(*args), expected, rtol=0, atol=0, equal_nan=True)
    assert kernels.launched[-1] == "hopper_fp8_product"


@pytest.mark.parametrize("recipe", BLOCKS)
@pytest.mark.parametrize("data", ONE_SIGNED)
def test_terms_of_one_sign(kernels, recipe, data):
    check_one_signed_product(recipe, data, "cuda", rows=2200, K=7168, cols=2048)
    assert kernels.launched[-1] == "hopper_fp8_product"


@pytest.mark.parametrize(
    ("recipe", "K", "cols", "dtype"),
    [
        ("row", 1024, 1024, torch.bfloat16),
        ("row", 1264, 856, torch.float32),
        ("tensor", 2816, 384, torch.bfloat16),
        ("tensor", 1002, 901, torch.float16),
    ],
    ids=str,
)
def test_weight_gradients(kernels, recipe, K, cols, dtype):
    """Their tiles come in clusters or alone, in an even or an odd number, and with or without stores through TMA."""
    ends = [*ENDS, 14987]
    torch.manual_seed(0)
    found = check_one_signed_gradient(recipe, "cuda", ends, K, cols, dtype)
    assert kernels.launched[-1] == "hopper_fp8_wgrad"
    for _ in range(3):
        torch.manual_seed(0)
        assert torch.equal(check_one_signed_gradient(recipe, "cuda", ends, K, cols, dtype), found)


@pytest.mark.parametrize("recipe", ["row", "tensor"])
def test_a_compiled_layer_calls_the_weight_gradient(kernels, recipe):
    make = Maker(torch.bfloat16, "cuda")
    weights = make.data(20, 1024, 512, scale=1 / 22), make.data(20, 512, 512, scale=1 / 22)
    compiled = torch.compile(moe_ops.experts, fullgraph=True, dynamic=True)
    for tokens in (6000, 37):
        args = (make.data(tokens, 512), make.ids(tokens, 2, 20), make.probs(tokens, 2), *weights)
        assert_matches(compiled, reference.experts, args, dict(fp8=recipe), tolerance=LAYER)
    assert kernels.launched.count("hopper_fp8_wgrad") == 4


def test_no_group_has_rows(kernels):
    args, _ = scaled_case("block", "cuda", ROWS, 272, 2056, [0] * len(ENDS))
    assert not moe_ops.scaled_grouped_mm(*args).any()
    kernels.assert_ran("hopper_fp8_product")


def test_a_compiled_layer_calls_the_kernel_for_any_token_count(kernels):
    make = Maker(torch.bfloat16, "cuda")
    weights = make.data(4, 1024, 512, scale=1 / 22), make.data(4, 512, 512, scale=1 / 22)
    compiled = torch.compile(moe_ops.experts, fullgraph=True, dynamic=True)
    with generated_code() as codes:
        for tokens in (6000, 37):
            kernels.launched.clear()
            args = (make.data(tokens, 512), make.ids(tokens, 2, 4), make.probs(tokens, 2), *weights)
            assert_matches(compiled, reference.experts, args, dict(fp8="block"), tolerance=LAYER)
            assert kernels.launched == ["hopper_fp8_product"] * 4
    assert [op_calls_in(code) for code in codes] == [["_launch"] * 2] * 2
    assert {"quantize", "schedule"} <= set(templates_in(codes[0]))


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("depth", "cols"), [(256, 8192), (8192, 256)])
def test_more_than_2_to_the_31_elements(kernels, depth, cols):
    rows, tail = 262_200, 200
    (xq, wq, x_scale, w_scale, _, bias), expected = scaled_case("block", "cuda", tail, depth, cols, [100, tail])
    many = xq.view(torch.uint8).repeat(rows // tail, 1).view(xq.dtype), x_scale.repeat(rows // tail, 1)
    offsets = torch.tensor([rows - 100, rows], device="cuda")
    assert_near(moe_ops.scaled_grouped_mm(many[0], wq, many[1], w_scale, offsets, bias)[-tail:], expected, 1e-2)
    kernels.assert_ran("hopper_fp8_product")
