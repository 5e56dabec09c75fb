"""A token's forward result has the same bits in any batch."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import moe_ops
from moe_ops._runtime import devices

from ..ops.gemm.test_quantized import BF16, FORMATS, SHIFTED, check_layer, expanding, frozen, layer, quantized
from ..support import INTERPRETED
from ..support.compare import assert_near
from ..support.launches import needs_gluon, pretending_card, watching_launches
from ..support.paths import running_on


@pytest.fixture(autouse=True)
def _tensor_cores():
    """numpy's order of a sum depends on the shapes. Tensor cores add a run of 16 at a time, whatever the tile."""
    if not INTERPRETED:
        yield
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from moe_ops._runtime import interpreter

    def dot(builder, left, right, total, *options):
        left, right = (builder.cast_impl(each, total.dtype).data.astype(np.float64) for each in (left, right))
        sums = total.data
        for k in range(0, len(right), 16):
            sums = (sums + left[:, k : k + 16] @ right[k : k + 16]).astype(sums.dtype)
        return TensorHandle(sums, total.dtype.scalar)

    interpreter.repair()
    with mock.patch.object(InterpreterBuilder, "create_dot", dot):
        yield


def assert_invariant(function, inputs, counts):
    """`function` returns tensors with a row for each token. Each smaller batch is drawn from all over the whole."""
    tokens, different = len(inputs[0]), {}
    whole = function(*inputs)
    for count in counts:
        chosen = torch.randperm(tokens, device=inputs[0].device)[:count]
        for place, part in enumerate(function(*[each.detach()[chosen] for each in inputs])):
            if not torch.equal(part, whole[place][chosen]):
                different[count, place] = float((part != whole[place][chosen]).float().mean())
    assert not different, "the shares of values that differ, by tokens and result"


def experts_on(weights, options):
    options = frozen(options)
    return lambda *inputs: [moe_ops.experts(*inputs, *weights, **options)]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, dict(extras=True)), (torch.float16, dict(activation="swiglu_oss", extras=True))],
    ids=["bf16", "fp16"],
)
def test_the_layer(kernels, dtype, options):
    inputs, weights, options = layer(kernels.maker(dtype), (None, None), 70, **options)
    assert_invariant(experts_on(weights, options), inputs, (1, 16, 20))
    kernels.assert_ran("few_up", "up_projection")


@pytest.mark.parametrize("formats", [("nvfp4", "int8 less rows"), ("int8", "int4")], ids=str)
def test_quantised_weights_give_the_bits_of_dense_ones(kernels, formats):
    inputs, weights, options = layer(kernels.maker(torch.float16), formats, 24, extras=True)
    (dense,) = experts_on([w.dequantize(torch.float16) for w in weights], options)(*inputs)
    with moe_ops.batch_invariant():
        assert torch.equal(experts_on(weights, options)(*inputs)[0], dense)
        assert torch.equal(experts_on(weights, options)(*[each.detach()[:3] for each in inputs])[0], dense[:3])
    with moe_ops.batch_invariant(), expanding(2**20):
        assert torch.equal(experts_on(weights, options)(*inputs)[0], dense)
    kernels.assert_ran("few_up", "up_projection", "expand")


@pytest.mark.parametrize(
    ("format", "rows", "in_order"),
    [("int4", 16, True), ("nf4", 16, True), ("int4", 4, False), ("int8", 16, False), ("nvfp4", 16, False)],
)
def test_without_the_switch_four_bits_take_its_order_where_that_is_faster(kernels, format, rows, in_order):
    m, launches = kernels.maker(BF16), []
    w, x = quantized(m, format, 160, 256, 2), m.data(2 * rows, 256).detach()
    with watching_launches(launches.append):
        ours = moe_ops.grouped_mm(x, w.mT, m.ints([rows, 2 * rows]))
    assert_near(ours, (x.double().view(2, rows, -1) @ w.dequantize(torch.float64).mT).flatten(0, 1), 2**-7)
    is_hopper = devices.card_of(torch.device(kernels.device)).capability == 90
    assert launches[-1].arguments["P_AS_DENSE"] == (in_order and is_hopper)


def with_row_padding(w, padding):
    """The same weight, with so many bytes of ones after each row but the last expert's last."""
    experts, cols, width = w.data.shape
    stride = width + padding // w.data.element_size()
    storage = w.data.new_ones((experts * cols - 1) * stride + width)
    data = storage.as_strided(w.data.shape, (cols * stride, stride, 1)).copy_(w.data)
    return moe_ops.QuantizedWeight(w.format, data, w.scale, w.global_scale, zero_point=w.zero_point)


@pytest.mark.parametrize("by_tma", [True, False], ids=["tma", "pointers"])
@pytest.mark.parametrize(
    ("formats", "tokens", "width"),
    [(("nvfp4", "int4 less 32"), 17, 160), (("mxfp4", "nf4"), 30, 160), (("int4", "nvfp4"), 17, 1056)],
    ids=str,
)
def test_four_bits_by_tma_and_by_pointers(kernels, formats, tokens, width, by_tma):
    """No tile divides K or the columns. On a card of one SM, a CTA describes one expert after another."""
    inputs, weights, options = layer(kernels.maker(BF16), formats, tokens, sizes=(4, width, 160))
    (dense,) = experts_on([w.dequantize(BF16) for w in weights], options)(*inputs)
    weights, launches = [with_row_padding(w, 16 if by_tma else 8) for w in weights], []
    with pretending_card(kernels.device, sms=1), moe_ops.batch_invariant(), watching_launches(launches.append):
        assert torch.equal(experts_on(weights, options)(*inputs)[0], dense)
    products = [each.arguments for each in launches if each.arguments.get("P_BY_FOURS")]
    is_hopper = devices.card_of(torch.device(kernels.device)).capability == 90
    assert [each["P_FOURS_BY_TMA"] for each in products] == [by_tma and is_hopper] * 2


@pytest.mark.parametrize("format", ["nvfp4", "int8"])
def test_a_template_gives_the_bits_of_dense_weights(format):
    """With an epilogue to fuse, the product stays a template."""
    with running_on("compiled") as path:
        m = path.maker(BF16)
        x, w, offsets = m.data(24, 160).detach(), quantized(m, format, 136, 160), m.ints([3, 3, 24])
        product = path(lambda x, w: moe_ops.grouped_mm(x, w.mT, offsets).relu())
        with moe_ops.batch_invariant():
            assert torch.equal(product(x, w), product(x, w.dequantize(BF16)))
        assert not path.launched


def test_the_switch_keeps_gradients_right(kernels):
    with moe_ops.batch_invariant():
        check_layer(kernels, *layer(kernels.maker(BF16), ("nvfp4", "int8"), extras=True))


def test_compiled_code_follows_the_switch():
    with running_on("compiled") as path:
        m = path.maker(torch.float16)
        x, w, offsets = m.data(8, 64).detach(), quantized(m, "int8", 32, 64), m.ints([3, 3, 8])
        product = lambda x: moe_ops.grouped_mm(x, w.mT, offsets)  # noqa: E731
        compiled, results = torch.compile(product, fullgraph=True), []
        for enabled in (False, True):
            with moe_ops.batch_invariant(enabled):
                results.append(compiled(x))
        dense = path(lambda x: moe_ops.grouped_mm(x, w.dequantize(m.dtype).mT, offsets))
        assert torch.equal(results[1], dense(x)) and not torch.equal(*results)


def test_the_switch():
    from moe_ops._runtime.invariance import is_on

    with pytest.raises(KeyError), moe_ops.batch_invariant():
        moe_ops.batch_invariant(False)
        assert not is_on()
        moe_ops.batch_invariant(True)
        with moe_ops.batch_invariant(False):
            assert not is_on()
        assert is_on()
        raise KeyError
    with pytest.raises(TypeError, match="True or False"):
        moe_ops.batch_invariant("off")
    assert not is_on()


def scores_of(w, **options):
    def scores(x, target):
        found = moe_ops.token_scores(x, w, target, mean_logit=True, sum_sq_probs=True, **options)
        return [each for each in found if each is not None]

    return scores


def test_log_probabilities(kernels):
    """On a card of one SM, the whole batch has its tiles folded in the product, and the small ones in the merge."""
    m = kernels.maker(BF16)
    x, w = m.data(1000, 16).detach(), m.data(2300, 16).detach()
    target = torch.randint(2300, (1000,), device=m.device)
    with pretending_card(m.device, sms=1), moe_ops.batch_invariant():
        assert_invariant(scores_of(w), (x, target), (1, 40))
        tuned = scores_of(w)(x[:9].requires_grad_(), target[:9])
        assert all(map(torch.equal, tuned, scores_of(w)(x[:9], target[:9])))


@pytest.mark.every_version
def test_triton_deals_weights_as_the_kernels_expect():
    """The order of a decoding product's sum rests on a choice that Triton makes."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.dealing", "90"]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


# Each count takes another kernel, or other tiles.
SIZES, TOKENS, COUNTS = (32, 1024, 512), 16384, (1, 16, 100, 300, 2048)
LAYERS = {
    "dense": (BF16, {}),
    "adapters and biases": (BF16, dict(extras=True, activation="swiglu_oss")),
    "fp16": (torch.float16, dict(activation="geglu")),
    "capped": (BF16, dict(activation="swiglu_softcap")),
}


@pytest.mark.gpu
@needs_gluon()
@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_at_every_size(kernels, name):
    dtype, options = LAYERS[name]
    inputs, weights, options = layer(kernels.maker(dtype), (None, None), TOKENS, sizes=SIZES, **options)
    assert_invariant(experts_on(weights, options), frozen(inputs), COUNTS)
    kernels.assert_ran("few_up", "hopper_up_projection", "hopper_product")


@pytest.mark.gpu
@needs_gluon()
@pytest.mark.parametrize("format", [*FORMATS, *SHIFTED])
def test_quantised_weights_at_every_size(kernels, format):
    m = kernels.maker(BF16)
    w, bias = quantized(m, format, 1024, 512, 40), m.data(40, 1024).detach()
    dense = w.dequantize(BF16)
    for rows in (4, 16, 22, 200):
        x, offsets = m.data(40 * rows, 512).detach(), m.ints([rows * each for each in range(1, 41)])
        with moe_ops.batch_invariant():
            ours = moe_ops.grouped_mm(x, w.mT, offsets, bias)
        assert torch.equal(ours, moe_ops.grouped_mm(x, dense.mT, offsets, bias)), rows
    kernels.assert_ran("hopper_product")


@pytest.mark.gpu
@needs_gluon()
@pytest.mark.parametrize("formats", [(None, None), ("mxfp4", "fp8")], ids=str)
def test_training_and_compiled_code_give_the_bits_of_sampling(kernels, formats):
    inputs, weights, options = layer(kernels.maker(BF16), formats, 2048, sizes=SIZES, extras=True)
    function = experts_on(weights, options)
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    with moe_ops.batch_invariant():
        (trained,) = function(*inputs)
        for run, count in ((function, 3), (compiled, 3), (compiled, 100)):
            assert torch.equal(run(*[each.detach()[:count] for each in inputs])[0], trained[:count]), count


@pytest.mark.gpu
@needs_gluon()
@pytest.mark.parametrize("is_capped", [False, True])
def test_log_probabilities_at_every_size(kernels, is_capped):
    m = kernels.maker(BF16)
    x, w = m.data(TOKENS, 512).detach(), m.data(50257, 512, scale=0.1).detach()
    target = torch.randint(len(w), (TOKENS,), device=m.device)
    options = dict(softcap=30.0, temperature=0.7, linear_bias=m.data(len(w)).detach()) if is_capped else {}
    logprobs = lambda x, target: moe_ops.token_logprobs(x, w, target, **options)  # noqa: E731
    with moe_ops.batch_invariant(is_capped):
        assert_invariant(logprobs, (x, target), (1, 16, 2048))
        sampled = logprobs(x[:40], target[:40])
        assert all(map(torch.equal, logprobs(x[:40].requires_grad_(), target[:40]), sampled))
        assert all(map(torch.equal, torch.compile(logprobs, fullgraph=True)(x[:40], target[:40]), sampled))


@pytest.mark.parametrize("options", [{}, dict(score="sigmoid", renormalize=True, selection_bias=True)], ids=str)
def test_the_router(kernels, options):
    router = moe_ops.nn.Router(256, 16, 4, device=kernels.device, **options)
    x = kernels.maker(BF16).data(70 if INTERPRETED else TOKENS, 256)
    assert_invariant(lambda x: router(x)[:2], [x], (1, 50))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["block", "row"])
def test_fp8_products(kernels, recipe):
    make = kernels.maker(BF16)
    shapes = (1024, 512), (512, 512)
    weights = [make.data(16, *shape, scale=1 / 22) for shape in shapes]
    up, down = (moe_ops.LoRA(make.data(16, 16, K, scale=0.1), make.data(16, N, 16, scale=0.1)) for N, K in shapes)
    options = dict(fp8=recipe, up_lora=up, down_lora=down, up_bias=make.data(16, 1024), down_bias=make.data(16, 512))
    inputs = make.data(8192, 512), make.ids(8192, 2, 16), make.probs(8192, 2)
    with moe_ops.batch_invariant():
        assert_invariant(lambda *inputs: [moe_ops.experts(*inputs, *weights, **options)], inputs, (1, 100, 1000))
    kernels.assert_ran("up_projection", "quantize")
