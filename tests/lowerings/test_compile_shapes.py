"""Compiled code: the kernels that it launches, epilogues, and sizes that are empty, changing or unknown."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend

import moe_ops

from ..support import reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near
from ..support.graphs import handwritten, layer_inputs
from ..support.paths import generated_code, op_calls_in, templates_in

PRODUCTS = {"grouped_mm", "up_projection", "wgrad"}


def launches(function, inputs):
    with generated_code() as codes:
        assert_matches(torch.compile(function, fullgraph=True), reference.experts, inputs, tolerance=1.5e-2)
    assert not [op for code in codes for op in op_calls_in(code)]
    return [" ".join(templates_in(code)) for code in codes]


def test_handwritten_layer_runs_the_kernels_of_experts(kernels):
    inputs = layer_inputs(kernels.device)
    forward, backward = launches(handwritten, inputs)
    assert_expected_inline(forward, """count place schedule up_projection grouped_mm unpermute""")
    # Inductor assumes no alignment of a CPU graph's inputs, so there the activation's gradient is a launch of its own.
    fused = backward.replace("grouped_mm activation_backward", "down_backward")
    assert_expected_inline(
        " ".join(sorted(fused.split())),
        """down_backward grouped_mm schedule unpermute wgrad wgrad""",
    )
    assert launches(moe_ops.experts, inputs) == [forward, backward]
    assert not kernels.launched


def test_handwritten_layer_keeps_only_the_pre_activation(kernels):
    inputs, saved = layer_inputs(kernels.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        torch.compile(handwritten, fullgraph=True)(*inputs)
    given = {tensor.data_ptr() for tensor in inputs}
    assert [tensor.shape for tensor in saved if tensor.is_floating_point() and tensor.data_ptr() not in given] == [
        (13, 16),  # the tokens, copied because the caller may write to its own
        (26, 48),
    ]


def product_inputs(device, rows=40, ends=(9, 9, 21)):
    make = Maker(torch.bfloat16, device)
    return make.data(rows, 16), make.data(len(ends), 16, 48, scale=0.25), make.ints(ends)


@pytest.mark.parametrize(
    ("rows", "depth", "cols"),
    [(40, 16, 48), pytest.param(2000, 256, 512, marks=pytest.mark.gpu)],
    ids=["small", "wide"],
)
@pytest.mark.parametrize(
    "epilogue", [lambda y, r: y + 7, lambda y, r: F.silu(y.float()) + r], ids=["constant", "residual"]
)
def test_epilogue_joins_the_product(kernels, epilogue, rows, depth, cols):
    make = Maker(torch.bfloat16, kernels.device)
    x, w, residual = make.data(rows, depth), make.data(3, depth, cols, scale=depth**-0.5), make.data(rows, cols)
    offsets = make.ints([rows // 4, rows // 4, rows // 2 + 1])
    function = torch.compile(lambda x, w, r: epilogue(moe_ops.grouped_mm(x, w, offsets), r), fullgraph=True)
    with torch.no_grad(), generated_code() as codes:
        out = function(x, w, residual)
    expected = epilogue(reference.grouped_mm(x.double(), w.double(), offsets), residual.double())
    assert_near(out, expected, 1e-2)
    assert_near(out[rows // 2 + 1 :], expected[rows // 2 + 1 :], 0, "rows past the last group")
    assert templates_in(codes[0]) == ["schedule", "grouped_mm"]
    assert codes[0].count(".run(") == 2


def test_statically_empty_layer_emits_no_product(kernels):
    forward, backward = launches(handwritten, layer_inputs(kernels.device, tokens=0))
    assert not PRODUCTS & {*forward.split(), *backward.split()}


def test_token_counts_share_one_compilation(kernels):
    counter = CompileCounterWithBackend("inductor")
    layer = torch.compile(handwritten, backend=counter, fullgraph=True, dynamic=True)
    with generated_code() as codes:
        for tokens in (9, 8, 17, 2, 70):
            assert_matches(layer, reference.experts, layer_inputs(kernels.device, tokens=tokens), tolerance=1.5e-2)
    assert (counter.frame_count, len(codes)) == (1, 2)
    assert "up_projection" in templates_in(codes[0])
    assert not kernels.launched


def test_backed_size_that_is_zero_at_run_time(kernels):
    def function(x, w, offsets):
        return moe_ops.grouped_mm(x[5:], w, offsets)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows, ends in [(30, (9, 9, 21)), (5, (0, 0, 0)), (6, (0, 1, 1))]:
        inputs = product_inputs(kernels.device, rows, ends)
        assert_matches(compiled, lambda x, *rest: reference.grouped_mm(x[5:], *rest), inputs, tolerance=1e-2)
    assert not kernels.launched


def test_row_count_from_item(kernels):
    def function(x, w, offsets, product=moe_ops.grouped_mm):
        rows = offsets[-1].item()
        torch._check(rows >= 0)
        torch._check(rows <= x.shape[0])
        return product(x[:rows], w, offsets)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True), generated_code() as codes:
        for ends in [(9, 9, 21), (0, 0, 0), (0, 1, 1)]:
            inputs = product_inputs(kernels.device, ends=ends)
            assert_matches(compiled, lambda *inputs: function(*inputs, reference.grouped_mm), inputs, tolerance=1e-2)
    assert counter.frame_count == 1
    assert {"grouped_mm", "wgrad"} <= set(templates_in(codes[1]))
    assert not kernels.launched


def test_unbacked_token_count(kernels):
    counter = CompileCounterWithBackend("inductor")
    layer = torch.compile(handwritten, backend=counter, fullgraph=True)
    with generated_code() as codes:
        for tokens in (13, 0, 1):
            inputs = layer_inputs(kernels.device, tokens=tokens)
            inputs[1].clamp_(0, 3)
            for tensor in inputs[:3]:
                torch._dynamo.decorators.mark_unbacked(tensor, 0)
            assert_matches(layer, reference.experts, inputs, tolerance=1.5e-2)
    assert counter.frame_count == 1
    assert "up_projection" in templates_in(codes[0])
    assert not kernels.launched


BUFFERS = {
    "dense": lambda flat: flat[: 3 * 16 * 48].view(3, 16, 48),
    "transposed": lambda flat: flat[: 3 * 16 * 48].view(3, 48, 16).mT,
    "offset and strided": lambda flat: flat[1 : 1 + 3 * 16 * 50].view(3, 16, 50)[:, :, :48],
}


@pytest.mark.parametrize("way", ["eager", "compiled", "compiled with the view"])
@pytest.mark.parametrize("buffer", BUFFERS)
def test_weight_gradient_is_added_in_place(kernels, buffer, way):
    x, _, offsets = product_inputs(kernels.device)
    dy, flat = torch.randn(40, 48).to(x), torch.randn(2600, device=kernels.device)
    # The buffer is a slice of a larger one, as Megatron's `main_grad` is.
    view, expected = BUFFERS[buffer], flat.double()
    for group, rows in zip(view(expected[64:]), [slice(0, 9), slice(9, 9), slice(9, 21)], strict=True):
        group += 2 * x[rows].detach().double().T @ dy[rows].double()

    def add_twice(target):
        out = view(target) if target.ndim == 1 else target
        before = out.sum()
        moe_ops.grouped_mm_wgrad_(out, x, dy, offsets)
        moe_ops.grouped_mm_wgrad_(out, x, dy, offsets)
        return out.sum() - before

    growth = (expected - flat).sum()
    function = add_twice if way == "eager" else torch.compile(add_twice, fullgraph=True)
    with generated_code() as codes:
        assert_near(function(flat[64:] if way == "compiled with the view" else view(flat[64:])), growth, 1e-3)
    assert_near(flat, expected, 1e-5)
    assert (kernels.launched if way == "eager" else templates_in(codes[0])).count("wgrad") == 2
