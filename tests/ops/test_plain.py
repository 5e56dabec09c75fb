"""What is particular to the plain path: PyTorch's grouped product, no wait for the host, and fp16's range.

The other tests run its loop, on the CPU. Without a GPU, `grouped` takes a GPU's branches there, where PyTorch checks
the same alignments.
"""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import moe_ops
from moe_ops import LoRA
from moe_ops._plain import grouped_mm, matmul, permute, small_layer
from moe_ops._runtime import devices

from ..support import HAS_GPU, reference
from ..support.compare import TOLERANCE, assert_matches, assert_near, in_float64, trained
from ..support.paths import running_on

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
T, k, E, H, I = 40, 2, 5, 32, 24


@contextlib.contextmanager
def plain_path(name):
    """Yields the device."""
    with running_on("plain", eager=True), contextlib.ExitStack() as stack:
        if name != "small":
            stack.enter_context(mock.patch.object(grouped_mm, "is_one_kernel", lambda device: False))
        elif not HAS_GPU:
            stack.enter_context(mock.patch.object(grouped_mm, "is_one_kernel", lambda device: True))
        if name != "loop" and HAS_GPU:
            stack.enter_context(mock.patch.object(devices, "path_for", lambda device: devices.Path(False, "a test")))
        elif name != "loop":
            stack.enter_context(mock.patch.object(grouped_mm, "has_grouped_product", lambda device: True))
            stack.enter_context(mock.patch.object(permute, "_sum_on_host", permute._sum_on_device))
        yield "cuda" if name != "loop" and HAS_GPU else "cpu"


@pytest.fixture
def grouped():
    with plain_path("grouped") as device:
        yield device


@pytest.fixture(params=["loop", "grouped"])
def device(request):
    with plain_path(request.param) as device:
        yield device


def floats(device, dtype, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(device, dtype).requires_grad_()


def layer(device, form, dtype=BF16, width=H):
    """Expert 1 has no rows. Token 3 is dropped, and is all NaN."""
    ids = torch.tensor([-1, 0, 2, 3, 4])[torch.randint(E, (T, k))].index_fill(0, torch.tensor(3), -1).to(device)
    x, probs = floats(device, dtype, T, width), floats(device, FP32, T, k)
    x.detach()[3], probs.detach()[3] = math.nan, math.nan

    def weight(*shape):
        return floats(device, FP32 if form == "fp32 weights" else dtype, E, *shape, scale=shape[-1] ** -0.5)

    w_up, w_down = weight(I if form == "gate" else 2 * I, width), weight(width, I)
    options = {
        "gate": lambda: dict(w_gate=weight(I, width)),
        "biases": lambda: dict(up_bias=weight(2 * I), down_bias=weight(width), activation="swiglu_oss"),
        "capacity": lambda: dict(capacity=9),
        "function": lambda: dict(activation=lambda hidden: hidden[:, :I].tanh() * hidden[:, I:]),
        "lora": lambda: dict(
            up_lora=LoRA(weight(3, width), weight(2 * I, 3), 0.5), down_lora=LoRA(weight(3, I), weight(width, 3))
        ),
    }
    return (x, ids, probs, w_up, w_down), options.get(form, dict)()


def merged(w, lora):
    return w if lora is None else w + lora.scale * lora.b @ lora.a


def exact_layer(x, ids, probs, w_up, w_down, up_lora=None, down_lora=None, **options):
    return reference.experts(x, ids, probs, merged(w_up, up_lora), merged(w_down, down_lora), **options)


FORMS = ["dense", "gate", "biases", "capacity", "function", "lora"]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("form", [*FORMS, "fp32 weights"])
def test_the_layer(device, form, dtype):
    assert_matches(moe_ops.experts, exact_layer, *layer(device, form, dtype), tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize("tokens", [slice(0, 5), slice(3, 4)], ids=["five", "only a dropped one"])
@pytest.mark.parametrize("form", ["gate", "biases", "lora"])
def test_a_few_tokens(device, form, tokens):
    (*routed, w_up, w_down), options = layer(device, form)
    arguments = *(each[tokens] for each in routed), w_up, w_down
    with torch.no_grad():
        expected = exact_layer(*in_float64(arguments), **in_float64(options))
        assert_near(moe_ops.experts(*arguments, **options), expected, TOLERANCE[BF16])


def test_odd_widths_and_strided_weights(grouped):
    assert_matches(moe_ops.experts, exact_layer, *layer(grouped, "biases", width=29), tolerance=TOLERANCE[BF16])
    (x, ids, probs, *_), w = layer(grouped, "dense")[0], floats(grouped, BF16, E, 2 * I, 2 * H + 8, scale=0.2)

    def of_views(api):
        return lambda x, probs, w: api.experts(x, ids, probs, w[:, :, 1 : H + 1], w[:, :H, : 2 * I : 2])

    assert_matches(of_views(moe_ops), of_views(reference), (x, probs, w), tolerance=TOLERANCE[BF16])


def test_rows_past_the_last_offset(device):
    x, w, bias = (floats(device, BF16, *shape) for shape in ((T, H), (3, H, I), (3, I)))
    x.detach()[T - 3 :] = math.nan
    arguments = x, w, torch.tensor([7, 7, T - 3], device=device), bias
    (out,), (dx, *_) = assert_matches(moe_ops.grouped_mm, reference.grouped_mm, arguments, tolerance=TOLERANCE[BF16])
    assert not out[T - 3 :].any() and not dx[T - 3 :].any()


def test_an_fp32_weights_gradient_avoids_bf16(device):
    x, w, upstream = floats(device, BF16, T, H), floats(device, FP32, 1, H, I), floats(device, BF16, T, I)
    (found,) = torch.autograd.grad(moe_ops.grouped_mm(x, w, torch.tensor([T], device=device)), w, upstream)
    assert_near(found[0], x.double().T @ upstream.double(), TOLERANCE[FP32])


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("rows", [1, 9])
def test_sums_are_fp32(device, rows, native):
    """In bf16, a sum of ones would stop at 256."""
    x, w = (torch.ones(shape, dtype=BF16, device=device) for shape in ((rows, 4096), (1, 8, 4096)))
    with mock.patch.object(matmul, "onednn_multiplies", lambda dtype: native):
        assert (moe_ops.grouped_mm(x, w.mT, torch.tensor([rows], device=device)) == 4096).all()
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


def test_bad_offsets_end_no_process(grouped):
    x, w = floats(grouped, BF16, T, H), floats(grouped, BF16, 3, H, I)
    with mock.patch.object(devices, "checks_values", lambda device: False):
        out = moe_ops.grouped_mm(x, w, torch.tensor([9, 4, 2 * T], device=grouped))
    assert_near(out[:9], x[:9].double() @ w[0].double(), TOLERANCE[BF16])


@contextlib.contextmanager
def refusing_waits(device):
    if device == "cpu":
        refuse = mock.Mock(side_effect=AssertionError("a tensor was read on the host"))
        reads = dict.fromkeys(["tolist", "item", "nonzero", "__bool__", "__int__"], refuse)
        with mock.patch.multiple(torch.Tensor, **reads), mock.patch.object(devices, "checks_values", lambda _: False):
            yield
        return
    if not torch.version.hip and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch's grouped product waits on this card")
    torch.use_deterministic_algorithms(False)  # the fixture's means of poisoning memory, which changes `scatter`
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("form", FORMS)
def test_a_bf16_step_does_not_wait(grouped, form):
    (arguments, options), router = layer(grouped, form), moe_ops.nn.Router(H, E, k, balance_loss=0.1, device=grouped)
    tokens = floats(grouped, BF16, T, H)
    with mock.patch.object(F, "grouped_mm", wraps=F.grouped_mm) as products, refusing_waits(grouped):
        torch.autograd.grad(moe_ops.experts(*arguments, **options).sum(), trained((arguments, options)))
        _, probs, loss, _ = router(tokens)
        (probs.sum() + loss).backward()
    assert products.call_count >= 6


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oss", "relu2"])
def test_a_small_step_is_left_to_autograd(activation):
    with plain_path("small") as device, mock.patch.object(small_layer, "experts", wraps=small_layer.experts) as small:
        if not grouped_mm.is_one_kernel(torch.device(device)):
            pytest.skip("PyTorch's grouped product is a loop on this card")
        (*routed, w_up, w_down), options = layer(device, "dense")[0], dict(activation=activation)
        arguments = *routed, w_up[:, :I].detach().requires_grad_() if activation == "relu2" else w_up, w_down
        assert_matches(moe_ops.experts, exact_layer, arguments, options, tolerance=TOLERANCE[BF16])
        with torch.no_grad(), torch.autocast(device, BF16):
            found = moe_ops.experts(*arguments, **options)
            assert found.dtype == BF16
            assert_near(found, exact_layer(*in_float64(arguments), **options), TOLERANCE[BF16])
        with refusing_waits(device):
            torch.autograd.grad(moe_ops.experts(*arguments, **options).sum(), trained(arguments))
        assert small.call_count == 3
        assert_matches(moe_ops.experts, exact_layer, *layer(device, "biases"), tolerance=TOLERANCE[BF16])
        assert small.call_count == 3


@pytest.mark.parametrize("alone", [0, 2, 3])
def test_a_small_step_with_one_gradient_and_no_dropped_slot(alone):
    with plain_path("small") as device, mock.patch.object(small_layer, "experts", wraps=small_layer.experts) as small:
        if not grouped_mm.is_one_kernel(torch.device(device)):
            pytest.skip("PyTorch's grouped product is a loop on this card")
        x, ids, probs, *weights = (each.detach().nan_to_num(1) for each in layer(device, "dense")[0])
        arguments = x, ids.abs(), probs, *weights
        arguments[alone].requires_grad_()
        assert_matches(moe_ops.experts, exact_layer, arguments, {}, tolerance=TOLERANCE[BF16])
        for wrong in ((x[1:], ids, probs, *weights), (x, ids, probs[:, 1:], *weights), (x, ids, probs, *weights[::-1])):
            with pytest.raises((ValueError, RuntimeError), match=r"moe_ops\.experts|moe\.experts"):
                moe_ops.experts(*wrong)
        assert small.call_count == 1


def filled(device, *values, shape):
    """One fp16 matrix for each expert, each with its value in the first element and zeros elsewhere."""
    stack = torch.zeros(len(values), *shape)
    stack[:, 0, 0] = torch.tensor(values)
    return stack.to(device, FP16).requires_grad_()


# The token, each expert's up and down weight, the probabilities, and the upstream gradient.
OVERFLOWS = {
    "an expert's output": (16, (1, 20), (16, 320), (0.9, 0.1), 2**-4),
    "outputs that cancel": (16, (20, 20), (320, -300), (1, 1), 2**-6),
    "the pre-activation": (256, (512, 1), (2**-6, 1), (0.5, 0.5), 2**-4),
    "the activation's gradient": (2**-4, (2**-4, 2**-4), (512, 1), (2**-6, 1), 256),
    "tokens' gradients that cancel": (2**-6, (512, 512), (16, -15), (1, 1), 16),
}


@pytest.mark.parametrize("adapted", [False, True], ids=["dense", "lora"])
@pytest.mark.parametrize("case", OVERFLOWS)
def test_no_intermediate_overflows_in_fp16(device, case, adapted):
    token, up, down, probs, upstream = OVERFLOWS[case]
    x, probs = filled(device, token, shape=(1, 8))[0], torch.tensor([probs], dtype=FP32, device=device)
    weights = [filled(device, *values, shape=(8, 8)) for values in (up, down)]
    if adapted:  # the same layer, with its weights in the first factors of the adapters
        weights += [filled(device, 1, 1, shape=(8, 8)).detach(), torch.zeros_like(weights[0])]

    def step(call, x, probs, w_up, w_down, one=None, zero=None):
        adapters = dict(up_lora=LoRA(w_up, one), down_lora=LoRA(w_down, one)) if adapted else {}
        ids, dense = torch.tensor([[0, 1]], device=device), (zero, zero) if adapted else (w_up, w_down)
        y = call(x, ids, probs, *dense, activation="relu", **adapters)
        inferred = torch.no_grad()(call)(x, ids, probs, *dense, activation="relu", **adapters)
        return y, inferred, *torch.autograd.grad(y, (x, probs, w_up, w_down), torch.full_like(y, upstream))

    arguments = x, probs.requires_grad_(), *weights
    for ours, exact in zip(step(moe_ops.experts, *arguments), step(exact_layer, *in_float64(arguments)), strict=True):
        assert exact.to(ours.dtype).isfinite().all()
        assert_near(ours, exact, TOLERANCE[FP16])


def test_no_intermediate_overflows_in_an_fp16_product(device):
    x, offsets = filled(device, 256, shape=(1, 8))[0], torch.tensor([1], device=device)
    w, a, b = (filled(device, value, shape=(8, 8)) for value in (300, 512, -0.5))
    bias = torch.full((1, 8), -20_000, dtype=FP16, device=device)
    assert moe_ops.grouped_mm(x, w, offsets, bias)[0, 0] == 56_800
    y = moe_ops.grouped_mm(x, w, offsets, lora=LoRA(a, b))
    assert y[0, 0] == 256 * 44
    gradients = torch.autograd.grad(y[0, 0] / 16, (x, a, b))
    assert [each.flatten()[0].item() for each in gradients] == [44 / 16, -8, 8192]
