"""Products and layers with quantised weights, against float64 on the dequantised ones."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import moe_ops
from moe_ops import LoRA, QuantizedWeight, quantize_weight
from moe_ops._kernels import select

from ...support import reference
from ...support.compare import TOLERANCE, assert_matches, assert_near
from ...support.paths import running_on

FORMATS = ("fp8", "int8", "mxfp4", "nvfp4", "int4", "nf4", "mxfp8")
# Integer formats with zero points, and the weights that one of those covers.
SHIFTED = {"int4 less 32": ("int4", 32), "int8 less rows": ("int8", 2**20), "int8 less 64": ("int8", 64)}
BF16, FP32 = torch.bfloat16, torch.float32
# No block divides H.
E, H, I = 3, 136, 32


def quantized(m, format, cols, depth, experts=E):
    """Neighbouring blocks differ in size, so that a misplaced scale shows."""
    if format in SHIFTED:
        return shifted(m, *SHIFTED[format], cols, depth, experts)
    sizes = 2.0 ** torch.randint(-2, 2, (experts, cols, -(-depth // 16))).repeat_interleave(16, 2)[..., :depth]
    dense = torch.randn(experts, cols, depth) * sizes * max(depth, 1) ** -0.5
    return quantize_weight(dense.to(m.dtype), format).to(m.device)


def shifted(m, format, group, cols, depth, experts):
    data, shape = quantized(m, format, cols, depth, experts).data, (experts, cols, -(-depth // group))
    peak = 8 if format == "int4" else 128
    scale = ((torch.rand(shape) + 0.5) * depth**-0.5 / peak).to(m.device, m.dtype)
    zero_point = torch.randint(-peak, peak, shape, dtype=torch.int8).to(m.device)
    return QuantizedWeight(format, data, scale, zero_point=zero_point.mT.contiguous().mT)


def adapter(m, cols, depth, experts=E):
    a, b = m.data(experts, 5, depth, scale=depth**-0.5, dtype=FP32), m.data(experts, cols, 5, scale=0.4, dtype=FP32)
    return LoRA(a, b, 0.7)


def merged(w, lora=None):
    w = w.dequantize(torch.float64) if isinstance(w, QuantizedWeight) else w.double()
    return w if lora is None else w + lora.scale * lora.b @ lora.a


def layer(m, formats, tokens=21, *, extras=False, sizes=(E, H, I), **options):
    experts, width, inner = sizes
    shapes = (2 * inner, width), (width, inner)
    weights = [
        quantized(m, format, *shape, experts) if format else m.data(experts, *shape, scale=0.1).detach()
        for format, shape in zip(formats, shapes, strict=True)
    ]
    if extras:
        options.update(up_lora=adapter(m, *shapes[0], experts), down_lora=adapter(m, *shapes[1], experts))
        options.update(up_bias=m.data(experts, 2 * inner), down_bias=m.data(experts, width))
    return (m.data(tokens, width), m.ids(tokens, 2, experts), m.probs(tokens, 2)), weights, options


def check_layer(path, inputs, weights, options, tolerance=None):
    def expected(*inputs, up_lora=None, down_lora=None, fp8=None, **options):
        return reference.experts(*inputs, merged(weights[0], up_lora), merged(weights[1], down_lora), **options)

    ours = path(lambda *inputs, **options: moe_ops.experts(*inputs, *weights, **options))
    assert_matches(ours, expected, inputs, options, tolerance=tolerance or 1.5 * TOLERANCE[inputs[0].dtype])


def check_product(m, w, tolerance=None, **options):
    offsets = torch.tensor([17, 17, 37], dtype=torch.int32, device=m.device)
    assert_matches(
        lambda x, bias: moe_ops.grouped_mm(x, w.mT, offsets, bias, **options),
        lambda x, bias: reference.grouped_mm(x, merged(w).mT, offsets, bias),
        (m.data(40, w.shape[2]), m.data(E, w.shape[1])),
        tolerance=tolerance or TOLERANCE[m.dtype],
    )


@contextlib.contextmanager
def expanding(scratch_bytes):
    """Small problems go through a small scratch buffer."""
    from moe_ops._runtime.eager import plans_for

    plans_for.cache_clear()
    with mock.patch.multiple(select, _DECODING_ROWS=0, _SCRATCH_BYTES=scratch_bytes):
        yield
    plans_for.cache_clear()


def frozen(tensors):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tensors)


@pytest.mark.parametrize("format", [*FORMATS, *SHIFTED])
def test_a_product(eager, format):
    m = eager.maker(BF16)
    check_product(m, quantized(m, format, 136, H))
    eager.assert_ran("grouped_mm")
    assert not eager.ran("expand")


@pytest.mark.parametrize("format", [*FORMATS, *SHIFTED])
def test_a_product_through_the_scratch_buffer(kernels, format):
    m = kernels.maker(BF16)
    with expanding(2 * 136 * H * 2):
        check_product(m, quantized(m, format, 136, H))
    assert kernels.launched.count("expand") == kernels.launched.count("grouped_mm") == 4


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_fp8_arrives_as_integers_on_older_cards(format):
    with running_on("sm80") as path:
        m = path.maker(torch.float16)
        check_product(m, quantized(m, format, 24, 48))
        path.assert_ran("grouped_mm")


OTHER_SCALES = {
    "fp8 by rows": ("fp8", (E, 24, 1), None, BF16),
    "fp8 by experts": ("fp8", (E, 1, 1), None, FP32),
    "fp8 by 32": ("fp8", (E, 24, 5), None, BF16),
    "fp8 by 128": ("fp8", (E, 24, 2), None, BF16),
    "int8 by 64": ("int8", (E, 24, 3), None, BF16),
    "int4 by 16": ("int4", (E, 24, 9), None, BF16),
    "int4 by 128": ("int4", (E, 24, 2), None, torch.float16),
    "nvfp4 with rows' scales": ("nvfp4", None, (E, 24), torch.float64),
}


@pytest.mark.parametrize("name", OTHER_SCALES)
def test_other_scales_dtypes_and_strides(eager, name):
    format, scale_shape, global_shape, dtype = OTHER_SCALES[name]
    m = eager.maker(dtype)
    w = quantized(m, format, 24, H)
    scale = w.scale if scale_shape is None else (torch.rand(scale_shape, device=m.device) + 0.5) * w.scale.max()
    global_scale = global_shape and (torch.rand(global_shape, device=m.device) + 0.5) * w.global_scale[:, None]
    data, scale = (each.mT.contiguous().mT for each in (w.data, scale))
    check_product(m, QuantizedWeight(format, data, scale, global_scale), max(TOLERANCE[dtype], 1e-6))
    eager.assert_ran("grouped_mm")


def swiglu(hidden):
    gate, up = hidden.chunk(2, 1)
    return F.silu(gate) * up


LAYERS = {
    "GPT-OSS": (("mxfp4", "mxfp4"), dict(extras=True, activation="swiglu_oss", tokens=50), "up_projection"),
    "two formats": (("nvfp4", "int8"), dict(capacity=9), "up_projection"),
    "a function": (("int4", "nf4"), dict(activation=swiglu, extras=True), "grouped_mm"),
    "zero points": (("int4 less 32", "int8 less rows"), dict(), "up_projection"),
    "one dense weight": (("fp8", None), dict(), "grouped_mm"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer(eager, name):
    formats, settings, kernel = LAYERS[name]
    check_layer(eager, *layer(eager.maker(BF16), formats, **settings))
    eager.assert_ran(kernel)


@pytest.mark.parametrize(("formats", "extras"), [(("int4 less 32", "fp8"), False), (("mxfp4", "nf4"), True)])
def test_a_few_tokens(eager, formats, extras):
    inputs, weights, options = layer(eager.maker(BF16), formats, 3, extras=extras)
    check_layer(eager, frozen(inputs), weights, frozen(options))
    eager.assert_ran("few_up", "few_down")


def test_the_layer_through_the_scratch_buffer(fast):
    with expanding(2 * H * I * 2), torch.compiler.config.patch(force_disable_caches=True):
        check_layer(fast, *layer(fast.maker(BF16), ("mxfp4", "int4"), extras=fast.name != "compiled"))
    fast.assert_ran("expand", "up_projection", "grouped_mm")


def test_the_compiled_layer():
    with running_on("compiled") as path:
        check_layer(path, *layer(path.maker(BF16), ("nvfp4", "int4 less 32")))
        path.assert_ran("up_projection", "grouped_mm")
        assert not path.ran("expand")


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oss"])
def test_many_rows_in_several_windows(fast, activation):
    """Large enough for the warp-specialised kernels."""
    arguments = layer(fast.maker(BF16), ("mxfp4",) * 2, 8192, extras=True, sizes=(7, 512, 512), activation=activation)
    with expanding(3 << 20), torch.compiler.config.patch(force_disable_caches=True):
        check_layer(fast, *arguments)
    fast.assert_ran("expand", "up_projection", "grouped_mm")


def test_fp8_products(eager):
    m = eager.maker(BF16)
    check_layer(eager, *layer(m, ("fp8", "fp8"), fp8="block"), tolerance=0.08)
    w = quantized(m, "fp8", 32, 48)
    by_rows = QuantizedWeight("fp8", w.data, w.scale * (torch.rand(E, 32, 1, device=m.device) + 0.5))
    check_product(m, by_rows, 0.05, fp8="row")
    assert eager.name == "plain" or any("quantize" in name for name in eager.launched)


@pytest.mark.parametrize(("tokens", "sizes"), [(0, (E, 32, 32)), (5, (E, 32, 0)), (5, (E, 0, 32))])
def test_empty_is_ordinary(eager, tokens, sizes):
    eager.allow_no_kernel()
    check_layer(eager, *layer(eager.maker(BF16), ("mxfp4", "int8"), tokens, sizes=sizes))


@pytest.mark.parametrize("name", SHIFTED)
def test_zero_points_are_subtracted_before_scaling(plain, name):
    (format, group), w = SHIFTED[name], quantized(plain.maker(FP32), name, 8, H)
    values = QuantizedWeight(format, w.data, torch.ones_like(w.scale)).dequantize(FP32)
    blocks = torch.arange(H) // group
    expected = (values - w.zero_point[..., blocks]) * w.scale[..., blocks]
    for same in (w, w.mT.mT, w.to("cpu"), tree_map_only(torch.Tensor, torch.clone, w)):
        assert torch.equal(same.dequantize(FP32), expected)
    assert w.nbytes == w.data.nbytes + w.scale.nbytes + w.zero_point.numel() and w.global_scale is None


def test_backward_keeps_no_dense_copy(plain):
    inputs, weights, _ = layer(plain.maker(BF16), ("mxfp4", "nf4"), 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        moe_ops.experts(*inputs, *weights)
    own = {part.data_ptr() for w in weights for part in (w.data, w.scale)}
    assert own <= {each.data_ptr() for each in saved}
    assert max(each.numel() for each in saved if each.data_ptr() not in own) < H * I


@pytest.mark.parametrize("format", ["nvfp4", "int8 less rows"])
def test_export_and_fake_tensors(plain, format):
    class Layer(torch.nn.Module):
        def forward(self, x, ids, probs, up, data, scale, zero_point):
            return moe_ops.experts(x, ids, probs, up, QuantizedWeight("int4", data, scale, zero_point=zero_point))

    (x, *routing), (up, down), _ = layer(plain.maker(BF16), (format, "int4 less 32"))
    arguments = x, *routing, up, down.data, down.scale, down.zero_point
    for strict in (False, True):
        program = torch.export.export(Layer(), frozen(arguments), strict=strict).run_decompositions().module()
        results = [module(*arguments) for module in (program, Layer())]
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in results))
    with FakeTensorMode() as mode:
        fake = Layer()(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
    assert (fake.shape, fake.dtype) == (x.shape, BF16)


@pytest.mark.parametrize(
    ("format", "error", "bits"),
    [
        ("fp8", 0.03, 8),
        ("int8", 0.01, 8.1),
        ("mxfp4", 0.13, 4.25),
        ("nvfp4", 0.1, 4.5),
        ("int4", 0.1, 4.5),
        ("nf4", 0.1, 4.5),
        ("mxfp8", 0.03, 8.25),
    ],
)
def test_quantizing(format, error, bits):
    dense = torch.randn(2, 128, 256, dtype=BF16)
    dense[1, :64] = 0
    w = quantize_weight(dense, format)
    assert w.shape == dense.shape and w.mT.shape == dense.mT.shape
    assert 8 * w.nbytes / dense.numel() == pytest.approx(bits, abs=0.03)
    assert_near(w.dequantize(FP32), dense, error)
    assert not w.dequantize(FP32)[1, :64].any()
    assert torch.equal(w.mT.dequantize(BF16), w.dequantize(BF16).mT)
    dense[0, 3, 5] = torch.nan
    assert quantize_weight(dense, format).dequantize(FP32)[0, 3, 5].isnan()


def _product(w, **options):
    return moe_ops.grouped_mm(torch.ones(4, 64), w, torch.tensor([2, 4]), **options)


_bytes = functools.partial(torch.zeros, dtype=torch.uint8)
_INT8 = torch.zeros(2, 8, 64, dtype=torch.int8)
ERRORS = {
    "format must be one of": lambda: QuantizedWeight("fp4", _bytes(2, 8, 32), _bytes(2, 8, 2)),
    "must have the dtype torch.int32": lambda: QuantizedWeight("int4", _bytes(2, 8, 32), torch.ones(2, 8, 2)),
    r"data.flatten\(2\)": lambda: QuantizedWeight("mxfp4", _bytes(2, 8, 2, 16), _bytes(2, 8, 2)),
    r"must have shape \[2, 8, 2\] to fit": lambda: QuantizedWeight("mxfp4", _bytes(2, 8, 32), _bytes(2, 8, 4)),
    "has no global_scale": lambda: QuantizedWeight("mxfp4", _bytes(2, 8, 32), _bytes(2, 8, 2), torch.ones(2)),
    "'int8' has no global_scale": lambda: QuantizedWeight("int8", _INT8, torch.ones(2, 8, 1), _INT8[..., :1]),
    "has no zero_point": lambda: QuantizedWeight("mxfp4", _bytes(2, 8, 32), _bytes(2, 8, 2), zero_point=_INT8[..., :2]),
    "the shape of the scale": lambda: QuantizedWeight("int8", _INT8, torch.ones(2, 8, 1), zero_point=_INT8[..., :2]),
    "zero_point .* torch.int8": lambda: QuantizedWeight("int8", _INT8, torch.ones(2, 8, 1), zero_point=_bytes(2, 8, 1)),
    "needs a global_scale": lambda: QuantizedWeight(
        "nvfp4", _bytes(2, 8, 8), torch.ones(2, 8, 1).to(torch.float8_e4m3fn)
    ),
    "the data's device": lambda: QuantizedWeight("int8", _INT8, torch.ones(2, 8, 1, device="meta")),
    "packs 8 weights": lambda: quantize_weight(torch.ones(2, 8, 12), "int4"),
    "pass w.mT": lambda: _product(QuantizedWeight("int8", _INT8, torch.ones(2, 8, 1))),
    "is frozen": lambda: _product(QuantizedWeight("int8", _INT8, torch.ones(2, 8, 1, requires_grad=True)).mT),
    "needs weights of the format 'fp8'": lambda: _product(quantize_weight(torch.ones(2, 8, 64), "nf4").mT, fp8="row"),
    "QuantizedWeight' as parameter 'w_up'": lambda: setattr(
        moe_ops.nn.Experts(2, 8, 4), "w_up", quantize_weight(torch.ones(2, 8, 8), "int8")
    ),
    "fp8 must be 'block'": lambda: _product(quantize_weight(torch.ones(2, 8, 64), "fp8").mT, fp8="tensor"),
}


@pytest.mark.parametrize("words", ERRORS)
def test_errors(words):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        ERRORS[words]()


def test_one_graph_serves_any_number_of_tokens():
    def function(x, ids, probs, up, data, scale):
        return moe_ops.experts(x, ids, probs, up, QuantizedWeight("fp8", data, scale))

    with running_on("compiled") as path:
        m, compiled = path.maker(BF16), torch.compile(function, dynamic=True, fullgraph=True)
        up, down = layer(m, ("int4", "fp8"))[1]
        for tokens, stance in ((19, "default"), (27, "fail_on_recompile")):
            inputs = frozen(layer(m, ("int8", "int8"), tokens)[0])
            with torch.compiler.set_stance(stance):
                y = compiled(*inputs, up, down.data, down.scale)
            assert_near(y, reference.experts(inputs[0].double(), *inputs[1:], merged(up), merged(down)), 1.5e-2)
        path.assert_ran("up_projection", "grouped_mm")
