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
        (656, 2236, torch.float8_e5m2, torch.float32),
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
    assert kernels.launched[-1] == "hopper_product"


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
    assert kernels.launched[-1] == "hopper_product"


@pytest.mark.parametrize("recipe", BLOCKS)
@pytest.mark.parametrize("data", ONE_SIGNED)
def test_terms_of_one_sign(kernels, recipe, data):
    check_one_signed_product(recipe, data, "cuda", rows=2200, K=7168, cols=2048)
    assert kernels.launched[-1] == "hopper_product"


@pytest.mark.parametrize(
    ("recipe", "K", "cols", "dtype"),
    [
        ("row", 1024, 1024, torch.bfloat16),
        ("row", 1264, 856, torch.float32),
        ("tensor", 2816, 384, torch.bfloat16),
        ("tensor", 1000, 902, torch.float16),
    ],
    ids=str,
)
def test_weight_gradients(kernels, recipe, K, cols, dtype):
    """Their tiles come in clusters or alone, and in an even or an odd number."""
    ends = [*ENDS, 14987]
    torch.manual_seed(0)
    found = check_one_signed_gradient(recipe, "cuda", ends, K, cols, dtype)
    assert kernels.launched[-1] == "hopper_wgrad"
    for _ in range(3):
        torch.manual_seed(0)
        assert torch.equal(check_one_signed_gradient(recipe, "cuda", ends, K, cols, dtype), found)


def layer_case(H, I, activation="swiglu", *, dtype=torch.bfloat16, tokens=700, experts=4, bias=False):
    make, cols = Maker(dtype, "cuda"), I if activation == "relu2" else 2 * I
    weights = make.data(experts, cols, H, scale=H**-0.5), make.data(experts, H, I, scale=I**-0.5)
    ids = make.ids(tokens, 2, experts)
    ids[ids == 1] = -1  # an empty expert, and dropped slots
    biases = dict(up_bias=make.data(experts, cols), down_bias=make.data(experts, H)) if bias else {}
    return (make.data(tokens, H), ids, make.probs(tokens, 2), *weights), dict(biases, activation=activation)


def products(kernels):
    return [name.removeprefix("hopper_") for name in kernels.launched if name.startswith("hopper_")]


STEP = ["up_projection", "product", "down_backward", "wgrad", "product", "wgrad"]


@pytest.mark.parametrize(
    ("recipe", "H", "I", "activation", "tokens"),
    [
        ("block", 512, 768, "swiglu", 700),
        ("block", 496, 256, "geglu_tanh", 200),
        ("block", 720, 464, "swiglu_oss", 700),
        ("block", 512, 496, "relu2", 700),
        ("row", 496, 464, "swiglu_oss_halves", 700),
        ("tensor", 512, 512, "swiglu_oss", 700),
    ],
)
def test_the_layer(kernels, recipe, H, I, activation, tokens):
    """Block scales come from the epilogues, so launches quantise only the weights, the tokens and the gradient."""
    args, options = layer_case(H, I, activation, tokens=tokens, bias=activation != "swiglu")
    with pretending_card("cuda", sms=4):
        first = assert_matches(moe_ops.experts, reference.experts, args, dict(options, fp8=recipe), tolerance=LAYER)
        assert products(kernels) == STEP
        assert recipe != "block" or kernels.launched.count("quantize") == 6
        with torch.no_grad():
            for _ in range(20):
                assert torch.equal(moe_ops.experts(*args, **options, fp8=recipe), first[0][0])


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oss"])
def test_the_epilogues_scale_each_block_by_itself(kernels, activation):
    """Blocks of the activation differ by more than e4m3's range, and the down projection evens them out again."""
    (x, ids, probs, w_up, w_down), options = layer_case(512, 512, activation)
    sizes = 2.0 ** torch.tensor([0, -20, 0, -20], device="cuda").repeat_interleave(128)
    gates = w_up.data[:, :512] if activation == "swiglu" else w_up.data[:, ::2]
    if activation == "swiglu":
        gates *= sizes[:, None]
    else:
        w_up.data *= sizes.repeat_interleave(2)[:, None]
    w_down.data /= sizes
    with pretending_card("cuda", sms=4):
        args, options = (x, ids, probs, w_up, w_down), dict(options, fp8="block")
        assert_matches(moe_ops.experts, reference.experts, args, options, tolerance=LAYER)
    assert products(kernels) == STEP


@pytest.mark.parametrize(("recipe", "rank"), [("block", 16), ("block", 80), ("row", 8)])
def test_frozen_weights_with_adapters(kernels, recipe, rank):
    (x, ids, probs, *dense), _ = layer_case(512, 256)
    block, make = BLOCKS[recipe][1][::-1], Maker(torch.bfloat16, "cuda")
    frozen = [moe_ops.QuantizedWeight("fp8", *moe_ops.quantize(w, block)) for w in dense]
    factors = [make.data(4, *shape, scale=0.1) for w in dense for shape in ((rank, w.shape[2]), (w.shape[1], rank))]

    def ours(x, probs, up_a, up_b, down_a, down_b):
        adapters = dict(up_lora=moe_ops.LoRA(up_a, up_b, 0.5), down_lora=moe_ops.LoRA(down_a, down_b, 0.5))
        return moe_ops.experts(x, ids, probs, *frozen, fp8=recipe, **adapters)

    def exact(x, probs, *factors):
        merged = [
            w.dequantize(torch.float64) + 0.5 * b @ a
            for w, a, b in zip(frozen, factors[::2], factors[1::2], strict=True)
        ]
        return reference.experts(x, ids, probs, *merged)

    with pretending_card("cuda", sms=4):
        assert_matches(ours, exact, (x, probs, *factors), {}, tolerance=LAYER)
    assert products(kernels)[:2] == STEP[:2] and kernels.launched.count("transpose") == (2 if recipe == "block" else 0)


@pytest.mark.parametrize("recipe", BLOCKS)
def test_wide_experts_take_their_weight_gradients_in_fp8(kernels, recipe):
    args, _ = layer_case(3072, 3072, tokens=1500)
    assert_matches(moe_ops.experts, reference.experts, args, dict(fp8=recipe), tolerance=LAYER)
    assert products(kernels) == STEP and "by_columns" in kernels.launched


def test_no_group_has_rows(kernels):
    args, _ = scaled_case("block", "cuda", ROWS, 272, 2056, [0] * len(ENDS))
    assert not moe_ops.scaled_grouped_mm(*args).any()
    kernels.assert_ran("hopper_product")


def test_a_compiled_layer_calls_the_kernel_for_any_token_count(kernels):
    make = Maker(torch.bfloat16, "cuda")
    weights = make.data(8, 2048, 1024, scale=1 / 32), make.data(8, 1024, 1024, scale=1 / 32)
    compiled = torch.compile(moe_ops.experts, fullgraph=True, dynamic=True)
    with generated_code() as codes:
        for tokens in (6000, 37):
            kernels.launched.clear()
            args = (make.data(tokens, 1024), make.ids(tokens, 2, 8), make.probs(tokens, 2), *weights)
            assert_matches(compiled, reference.experts, args, dict(fp8="block"), tolerance=LAYER)
            assert products(kernels) == STEP
    assert [op_calls_in(code) for code in codes] == [["_launch"] * 2, ["_launch"] * 4]
    assert {"quantize", "schedule"} <= set(templates_in(codes[0]))


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("depth", "cols"), [(256, 8192), (8192, 256)])
def test_more_than_2_to_the_31_elements(kernels, depth, cols):
    rows, tail = 262_200, 200
    (xq, wq, x_scale, w_scale, _, bias), expected = scaled_case("block", "cuda", tail, depth, cols, [100, tail])
    many = xq.view(torch.uint8).repeat(rows // tail, 1).view(xq.dtype), x_scale.repeat(rows // tail, 1)
    offsets = torch.tensor([rows - 100, rows], device="cuda")
    assert_near(moe_ops.scaled_grouped_mm(many[0], wq, many[1], w_scale, offsets, bias)[-tail:], expected, 1e-2)
    kernels.assert_ran("hopper_product")
