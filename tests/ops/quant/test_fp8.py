import math

import pytest
import torch

import moe_ops

from ...support import reference
from ...support.cases import Maker
from ...support.compare import assert_matches, assert_near
from ...support.fp8 import (
    BLOCKS,
    LAYER,
    ONE_PRODUCT,
    ONE_SIGNED,
    assert_rows_near,
    check_one_signed_gradient,
    check_one_signed_product,
    dequantized,
    scaled_case,
    uneven,
)
from ...support.graphs import layer_inputs
from ...support.paths import generated_code, op_calls_in, running_on, templates_in

every_recipe = pytest.mark.parametrize("recipe", BLOCKS)


@pytest.mark.parametrize(
    "block", [(-1, -1), (1, -1), (-1, 1), (1, 128), (128, 128), (128, 1), (3, 5), (1, 96)], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_quantize(path, block, transposed):
    x = uneven(2, 130, 600, device=path.device, spread=1).bfloat16()
    x = x.mT.contiguous().mT if transposed else x
    q, scale = moe_ops.quantize(x, block)
    tall, wide = (size if each == -1 else each for each, size in zip(block, x.shape[1:], strict=True))
    peaks = torch.nn.functional.max_pool2d(x.double().abs(), (tall, wide), ceil_mode=True)
    assert (q.dtype, q.stride(), scale.dtype) == (torch.float8_e4m3fn, x.stride(), torch.float32)
    torch.testing.assert_close(scale.double(), peaks / 448, rtol=1e-6, atol=0)
    # Half a step: 2**-4 of the value, or 2**-10 of the scale among subnormals.
    bound = torch.maximum(x.double().abs() / 16, dequantized(torch.ones_like(x), scale, block) / 1024)
    assert ((dequantized(q, scale, block) - x).abs() <= bound * 1.0001).all()
    path.assert_ran("quantize")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_card_without_fp8_rounds_as_pytorch_does(dtype):
    """Every finite value, every tie between two, and the numbers on both sides of each tie."""
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()].unique()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])[None]
    with running_on("sm80") as path:
        q, scale = moe_ops.quantize(x.to(path.device), (1, -1), dtype=dtype)
    assert scale == 1
    assert torch.equal(q.cpu().float(), x.to(dtype).float())


@every_recipe
def test_a_card_without_fp8_trains(recipe):
    with running_on("sm80") as path:
        make = path.maker()
        arguments = make.data(256, 128), make.data(2, 128, 128), make.ints([100, 256])
        assert_matches(moe_ops.grouped_mm, reference.grouped_mm, arguments, dict(fp8=recipe), tolerance=0.08)
        path.assert_ran("quantize", "grouped_mm", "scaled_wgrad")


@every_recipe
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients_are_the_looped_ones(plain, recipe):
    x, ids, probs, *weights = layer_inputs("cpu")
    hidden = moe_ops.experts(x, ids, probs, *weights, fp8=recipe)
    y = moe_ops.grouped_mm(hidden, weights[1], torch.tensor([3, 3, 9, len(x)]), fp8=recipe)
    leaves, upstream = (x, probs, *weights), torch.randn(3, *y.shape, dtype=y.dtype)
    looped = zip(*(torch.autograd.grad(y, leaves, each, retain_graph=True) for each in upstream), strict=True)
    batched = torch.autograd.grad(y, leaves, upstream, is_grads_batched=True)
    torch.testing.assert_close(batched, tuple(map(torch.stack, looped)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("block", [(-1, -1), (1, -1), (1, 128)], ids=str)
def test_emulation_gives_the_same_bits(kernels, dtype, block):
    x = uneven(130, 600, device="cpu")
    ours = moe_ops.quantize(x.to(kernels.device), block, dtype=dtype)
    with running_on("plain") as plain:
        emulated = moe_ops.quantize(x, block, dtype=dtype)
        plain.assert_ran()
    kernels.assert_ran("quantize")
    assert torch.equal(ours[0].cpu().view(torch.uint8), emulated[0].view(torch.uint8))
    assert torch.equal(ours[1].cpu(), emulated[1])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_zeros_extremes_and_nan(path, dtype):
    x = torch.randn(5, 600, device=path.device)
    x[0], x[1], x[2, 3], x[3, 7], x[4] = 0, 1e-44, -math.inf, math.nan, 3.3e38
    q, scale = moe_ops.quantize(x, (1, -1), dtype=dtype)
    q, largest = q.float(), torch.finfo(dtype).max
    assert scale.isfinite().all() and (scale > 0).all()
    assert not q[0].any() and q[2, 3] == -largest and (q[4] == largest).all()
    assert q.isfinite().logical_not().nonzero().tolist() == [[3, 7]] and q[3, 7].isnan()
    empty, scale = moe_ops.quantize(x[:0], (-1, -1), dtype=dtype)
    assert empty.shape == (0, 600) and scale.tolist() == [[1.0]]


@every_recipe
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((300, 272, 144, [0, 150, 151, 290]), {}),
        ((9, 137, 130, [4, 8]), dict(dtype=torch.float8_e5m2)),
        ((90, 64, 272, [90]), dict(dense_depth=False)),
    ],
)
def test_scaled_grouped_mm(path, recipe, sizes, options):
    args, expected = scaled_case(recipe, path.device, *sizes, **options)
    result = moe_ops.scaled_grouped_mm(*args)
    assert result.dtype == torch.bfloat16 and not result.requires_grad
    assert_rows_near(result, expected, 1e-2)
    path.assert_ran("grouped_mm")


@pytest.mark.gpu
@every_recipe
@pytest.mark.parametrize("depth", [7168, 28672])
def test_deep_products(kernels, recipe, depth):
    args, expected = scaled_case(recipe, "cuda", 512, depth, 512, [200, 512])
    assert_rows_near(moe_ops.scaled_grouped_mm(*args), expected, 1e-2)
    kernels.assert_ran("grouped_mm")


@every_recipe
@pytest.mark.parametrize("data", ONE_SIGNED)
def test_terms_of_one_sign_are_added_in_fp32(kernels, recipe, data):
    check_one_signed_product(recipe, data, kernels.device, rows=100, K=28672 if kernels.device == "cuda" else 640)
    kernels.assert_ran("grouped_mm")


@pytest.mark.parametrize("recipe", ["row", "tensor"])
def test_a_long_group_loses_no_rows(kernels, recipe):
    rows = 700 if kernels.device == "cpu" else 100_000
    check_one_signed_gradient(recipe, kernels.device, [0, rows, rows, rows], 144, 160)
    kernels.assert_ran("scaled_wgrad")


@pytest.mark.gpu
def test_the_short_accumulator_runs_only_if_asked_for(kernels):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the loss of bits is Hopper's")
    with pytest.raises(AssertionError, match="relative error"):
        check_one_signed_product("row", "mean 2", "cuda", rows=100, K=7168, use_fast_accum=True)


@pytest.mark.parametrize("wrong", [lambda s: s[:, :1], lambda s: s.double(), lambda s: s[0], lambda s: s[:5]])
def test_a_wrong_scale_lists_the_accepted_ones(plain, wrong):
    (xq, wq, x_scale, *rest), _ = scaled_case("block", "cpu", 9, 137, 130, [4, 8])
    with pytest.raises(
        ValueError, match=r"\[1, 1\] and \[2, 1, 1\].*\[9, 1\] and \[2, 1, 130\].*\[9, 2\] and \[2, 2, 2\]"
    ):
        moe_ops.scaled_grouped_mm(xq, wq, wrong(x_scale), *rest)


@pytest.mark.parametrize("block", [(1, -1), (1, 128)], ids=str)
def test_permuting_commutes_with_dequantising(path, block):
    q, scale = moe_ops.quantize(uneven(19, 600, device=path.device), block)
    routing = moe_ops.route(Maker(torch.float32, path.device).ids(19, 2, 4), 4, align=16)
    moved = dequantized(moe_ops.permute(q, routing), moe_ops.permute(scale, routing), block)
    assert torch.equal(moved, reference.permute(dequantized(q, scale, block), *routing[:2]))


def linear_case(device, dtype=torch.bfloat16, transposed=True):
    make = Maker(dtype, device)
    w = make.data(4, 144, 160, scale=1 / 12, dtype=torch.float32, transposed=transposed)
    return make.data(200, 144), w, make.ints([1, 34, 34, 190]), make.data(4, 160)


@pytest.mark.every_version
@every_recipe
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_mm_recipes(path, recipe, transposed):
    args = linear_case(path.device, transposed=transposed)
    (y,), (dx, dw, _) = assert_matches(
        moe_ops.grouped_mm, reference.grouped_mm, args, dict(fp8=recipe), tolerance=ONE_PRODUCT
    )
    assert not y[190:].any() and not dx[190:].any() and not dw[2].any()
    assert dw.stride() == args[1].stride()
    path.assert_ran("quantize", "grouped_mm", "by_columns", "scaled_wgrad")
    assert "wgrad" not in path.launched


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_no_scale_spans_two_experts(path, recipe):
    x, w, offsets, _ = linear_case(path.device)
    sizes = torch.ones(200, 1, device=path.device, dtype=x.dtype)
    sizes[1:34] = 2.0**-20
    x, upstream = (x * sizes).detach(), torch.randn(200, 160, device=path.device, dtype=x.dtype) * sizes
    (dw,) = torch.autograd.grad(moe_ops.grouped_mm(x, w, offsets, fp8=recipe), w, upstream)
    for expert, rows in ((0, slice(0, 1)), (1, slice(1, 34)), (3, slice(34, 190))):
        assert_near(dw[expert], x[rows].double().T @ upstream[rows].double(), ONE_PRODUCT)


@every_recipe
def test_rows_past_the_end_are_ignored_but_a_live_nan_shows(path, recipe):
    x, w, offsets, _ = linear_case(path.device)
    upstream = torch.randn(200, 160, device=path.device, dtype=x.dtype)

    def step():
        y = moe_ops.grouped_mm(x, w, offsets, fp8=recipe)
        return y, *torch.autograd.grad(y, (x, w), upstream)

    clean = step()
    x.data[190:], upstream[190:], x.data[195], upstream[195] = math.nan, math.nan, 1e30, math.inf
    assert all(map(torch.equal, step(), clean))
    x.data[5, 3] = math.nan
    y, _, dw = step()
    assert y.isnan().any(1).nonzero().tolist() == [[5]] and dw.isnan().any(2).nonzero().tolist() == [[1, 3]]


def layer_case(device, tokens, **options):
    make = Maker(torch.bfloat16, device)
    weights = make.data(4, 320, 144, scale=1 / 12), make.data(4, 144, 160, scale=1 / 12)
    biases = dict(up_bias=make.data(4, 320), down_bias=make.data(4, 144))
    return (make.data(tokens, 144), make.ids(tokens, 2, 4), make.probs(tokens, 2), *weights), biases | options


# The compiled test below has every recipe with SwiGLU.
@pytest.mark.parametrize(
    ("recipe", "tokens", "activation"),
    [
        ("block", 100, "swiglu"),
        *((recipe, 100, "swiglu_oss") for recipe in BLOCKS),
        *((recipe, 0, "swiglu") for recipe in BLOCKS),
    ],
)
def test_experts_recipes(path, recipe, tokens, activation):
    args, kwargs = layer_case(path.device, tokens, fp8=recipe, activation=activation)
    assert_matches(moe_ops.experts, reference.experts, args, kwargs, tolerance=LAYER)
    path.assert_ran("route", *(("quantize", "up_projection", "grouped_mm", "wgrad") if tokens else ()))


@every_recipe
@pytest.mark.parametrize("dropped_by", ["id", "capacity"])
@pytest.mark.parametrize("padding", [1e30, math.inf])
def test_a_dropped_token_affects_no_other(path, recipe, dropped_by, padding):
    (x, ids, *rest), options = layer_case(path.device, 20, fp8=recipe)
    if dropped_by == "id":
        ids[-1] = -1
    else:
        ids[:4], ids[-1], options["capacity"] = 0, 0, 8
    upstream = torch.randn_like(x)

    def step():
        y = moe_ops.experts(x, ids, *rest, **options)
        return y, *torch.autograd.grad(y, (x, *rest), upstream)

    x.data[-1] = 0
    clean = step()
    x.data[-1], upstream[-1] = padding, padding
    assert all(map(torch.equal, step(), clean)) and clean[0].any()


@every_recipe
def test_frozen_inputs(plain, recipe):
    args, kwargs = layer_case("cpu", 50, fp8=recipe)
    for trains in (0, 2, 3, 4):
        some = [arg.detach().requires_grad_(index == trains) for index, arg in enumerate(args)]
        frozen = {name: value.detach() if torch.is_tensor(value) else value for name, value in kwargs.items()}
        assert_matches(moe_ops.experts, reference.experts, some, frozen, tolerance=LAYER)


@pytest.mark.parametrize("recipe", ["block", "tensor", "row"])
def test_compiled_layer_is_all_templates(kernels, recipe):
    compiled = torch.compile(moe_ops.experts, fullgraph=True, dynamic=True)
    with generated_code() as codes:
        for tokens in (100, 37):
            assert_matches(
                compiled, reference.experts, *layer_case(kernels.device, tokens, fp8=recipe), tolerance=LAYER
            )
    forward, backward = codes
    assert not op_calls_in(forward + backward) and not kernels.launched
    assert templates_in(forward).count("up_projection") == templates_in(forward).count("grouped_mm") == 1
    assert templates_in(backward).count("wgrad") == 2


def test_compiled_inference(kernels):
    (_, wq, _, w_scale, offsets, _), _ = scaled_case("block", kernels.device, 300, 272, 144, [0, 150, 151, 290])
    x = torch.randn(300, 272, device=kernels.device)

    def infer(x):
        xq, x_scale = moe_ops.quantize(x, (1, 128))
        return moe_ops.scaled_grouped_mm(xq, wq, x_scale, w_scale, offsets) + 7

    with generated_code() as codes:
        result = torch.compile(infer, fullgraph=True)(x)
    assert templates_in(codes[0]) == ["quantize", "schedule", "grouped_mm"] and codes[0].count(".run(") == 3
    assert_near(
        result, reference.grouped_mm(x.double(), dequantized(wq, w_scale, (128, 128)), offsets) + 7, ONE_PRODUCT
    )


def test_opcheck(plain):
    args, _ = scaled_case("block", "cpu", 9, 137, 130, [4, 8])
    checks = (
        "test_autograd_registration",
        "test_faketensor",
        "test_aot_dispatch_dynamic",
    )  # the fourth cannot read fp8
    for op, arguments in (
        (torch.ops.moe.quantize, (torch.randn(2, 9, 137).mT, [128, 128])),
        (torch.ops.moe.scaled_grouped_mm, args),
        (torch.ops.moe.grouped_mm, (*linear_case("cpu"), None, "row")),
    ):
        assert set(torch.library.opcheck(op.default, arguments, test_utils=checks).values()) == {"SUCCESS"}
