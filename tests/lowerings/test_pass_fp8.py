"""The passes that move quantisation and scales, and the one that shares a weight's cast or quantisation."""

import pytest
import torch
from expecttest import assert_expected_inline

import moe_ops

from ..support import reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near
from ..support.graphs import Rewritten, swiglu
from ..support.paths import generated_code, templates_in

E4M3 = torch.float8_e4m3fn


def tokens(device):
    """Token 0 is by far the largest, and has no row."""
    make = Maker(torch.bfloat16, device)
    x, ids = make.data(13, 40).detach(), make.ids(13, 2, 4)
    x[0], ids[0] = 1000, -1
    return x, moe_ops.route(ids, 4, align=4)[:2]


def quantized_rows(x, maps, block=(1, -1)):
    return moe_ops.quantize(moe_ops.permute(x, maps), block)


def test_permute_graph(plain):
    function = Rewritten(quantized_rows)
    function(*tokens("cpu"))
    assert_expected_inline(
        function.change,
        """\
v0 = moe.permute(x, maps_0, maps_1)
v1 = moe.quantize(v0, [1, -1], float8_e4m3fn)
return v1[0], v1[1]
-- becomes --
v0 = moe.quantize(x, [1, -1], float8_e4m3fn)
v1 = moe.permute(v0[0], maps_0, maps_1)
v2 = lt(maps_1, 0)
v3 = unsqueeze(v2, 1)
v4 = moe.permute(v0[1], maps_0, maps_1)
v5 = masked_fill(v4, v3, 1)
return v1, v5""",
    )


@pytest.mark.parametrize("block", [(1, -1), (1, 16), (-1, -1)], ids=str)
def test_quantizing_before_the_permute_changes_no_bit(path, block):
    inputs = *tokens(path.device), block
    function = Rewritten(quantized_rows)
    (q, scale), (expected_q, expected_scale) = function(*inputs), quantized_rows(*inputs)
    assert function.rewrites == ["quantize of permute -> permute of quantize"]
    assert torch.equal(q.view(torch.int8), expected_q.view(torch.int8))
    assert torch.equal(scale, expected_scale)
    path.assert_ran("permute")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, maps: quantized_rows(x, maps, (8, 8)), "spans"),
        (lambda x, maps: (rows := moe_ops.permute(x, maps), moe_ops.quantize(rows, (1, -1))), "used elsewhere"),
        (lambda x, maps: (moe_ops.quantize(a := swiglu(x), (1, -1)), a), "used elsewhere"),
        (lambda x, maps: moe_ops.quantize(swiglu(x.float().half()), (1, -1)), "precision"),
    ],
)
def test_quantize_left_alone(plain, function, reason):
    function = Rewritten(function)
    function(*tokens("cpu"))
    assert function.after == function.before
    assert reason in function.declined[0]


def quantized_activation(hidden):
    return moe_ops.quantize(swiglu(hidden), (1, 16))


def test_activation(path):
    hidden = Maker(torch.bfloat16, path.device).data(9, 64)
    function = Rewritten(quantized_activation)
    q, scale = function(hidden)
    assert_expected_inline(
        function.change,
        """\
v0 = chunk(hidden, 2, dim=-1)
v1 = silu(v0[0])
v2 = mul(v1, v0[1])
v3 = moe.quantize(v2, [1, 16], float8_e4m3fn)
return v3[0], v3[1]
-- becomes --
v0 = moe._activate_quantize(hidden, swiglu, 1.702, 7.0, [1, 16], float8_e4m3fn)
return v0[0], v0[1]""",
    )
    assert_near(q.double() * scale.repeat_interleave(16, 1), swiglu(hidden.double()), 0.04)
    assert not scale.requires_grad


def operands(device, x_scale, w_scale, *, transposed=False):
    def scale(shape):
        return (10 ** torch.rand(shape)).to(device)

    xq, wq = (
        torch.randn(shape).to(E4M3).to(device) for shape in [(21, 32), (3, 48, 32) if transposed else (3, 32, 48)]
    )
    return xq, wq, scale(x_scale), scale(w_scale), Maker(None, device).ints([8, 8, 19])


def dequantized(xq, wq, x_scale, w_scale, offsets, transposed=False):
    w = (w_scale * wq.to(torch.float32)).bfloat16()
    return moe_ops.grouped_mm((xq.float() * x_scale).bfloat16(), w.mT if transposed else w, offsets)


def test_scales_graph(plain):
    function = Rewritten(dequantized)
    function(*operands("cpu", (21, 1), (3, 1, 48)))
    assert_expected_inline(
        function.change,
        """\
v0 = to(wq, float32)
v1 = mul(w_scale, v0)
v2 = bfloat16(v1)
v3 = float(xq)
v4 = mul(v3, x_scale)
v5 = bfloat16(v4)
v6 = moe.grouped_mm(v5, v2, offsets, None, None, None)
return v6
-- becomes --
v0 = moe.scaled_grouped_mm(xq, wq, x_scale, w_scale, offsets, None, bfloat16, False)
return v0""",
    )


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "transposed"),
    [((), (), False), ((1, 1), (3, 1, 1), False), ((21, 1), (3, 1, 1), False), ((1,), (3, 48, 1), True)],
)
def test_scales_move_into_the_product(path, x_shape, w_shape, transposed):
    xq, wq, x_scale, w_scale, offsets = inputs = operands(path.device, x_shape, w_shape, transposed=transposed)
    function = Rewritten(dequantized, dynamic=True)
    out = function(*inputs, transposed)
    w = wq.double() * w_scale.double()
    assert_near(out, reference.grouped_mm(xq.double() * x_scale, w.mT if transposed else w, offsets), 1e-2)
    assert out.dtype == torch.bfloat16
    assert function.rewrites == ["grouped_mm of dequantised operands -> scaled_grouped_mm"]
    path.assert_ran("grouped_mm")


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "trained", "reason"),
    [((21, 1), (3, 1, 48), True, "gradient"), ((32,), (), False, "reduction"), ((), (32, 1), False, "reduction")],
)
def test_scales_left_alone(plain, x_shape, w_shape, trained, reason):
    inputs = operands("cpu", x_shape, w_shape)
    inputs[2].requires_grad_(trained)
    function = Rewritten(dequantized)
    assert function(*inputs).requires_grad == trained
    assert function.after == function.before
    assert reason in function.declined[0]


def test_passes_compose_under_inductor(kernels):
    def function(x, maps, wq, w_scale, offsets):
        xq, x_scale = quantized_rows(x, maps)
        return moe_ops.quantize(swiglu(dequantized(xq, wq, x_scale, w_scale, offsets)), (1, -1))

    x, maps = tokens(kernels.device)
    _, wq, _, w_scale, offsets = operands(kernels.device, (), (3, 1, 48))
    inputs = x[:, :32], maps, wq, w_scale, offsets
    with generated_code() as codes:
        q, scale = torch.compile(function, fullgraph=True)(*inputs)
    expected_q, expected_scale = function(*inputs)
    assert_near(q.float() * scale, expected_q.float() * expected_scale, 0.05)
    assert_expected_inline(
        " ".join(templates_in(codes[0])), """quantize permute permute schedule grouped_mm quantize"""
    )


def used_twice(x, y, w, offsets, fp8=None):
    return moe_ops.grouped_mm(x, w.mT, offsets, fp8=fp8), moe_ops.grouped_mm(y, w.transpose(1, 2), offsets, fp8=fp8)


def shared_weight(device):
    make = Maker(torch.bfloat16, device)
    return make.data(9, 16), make.data(9, 16), make.data(2, 32, 16, dtype=torch.float32), make.ints([4, 9])


def after_autograd(function, inputs):
    """The ops of ours in each graph that reaches Inductor's lowerings. Runs backward if there is one."""
    graphs = []

    def record(graph):
        ours = [node.target for node in graph.nodes if getattr(node.target, "namespace", None) == "moe"]
        graphs.append(" ".join(op.overloadpacket.__name__ for op in ours))

    options = {"post_grad_custom_post_pass": record, "fx_graph_cache": False}
    outputs = torch.compile(function, options=options, fullgraph=True)(*inputs)
    if outputs[0].requires_grad:
        torch.autograd.backward(outputs, [torch.ones_like(out) for out in outputs])
    return graphs, outputs


@pytest.mark.parametrize("training", [False, True])
def test_weight_is_cast_once(kernels, training):
    inputs = shared_weight(kernels.device)
    with torch.set_grad_enabled(training):
        graphs, outputs = after_autograd(used_twice, inputs)
    assert graphs[0] == "_cast _grouped_mm _grouped_mm"
    assert len(graphs) == 1 + training
    assert sum(graph.count("_cast") for graph in graphs) == 1
    for x, out in zip(inputs, outputs, strict=False):
        assert_near(out, reference.grouped_mm(x.double(), inputs[2].double().mT, inputs[3]), 1e-2)


def test_weight_is_quantized_once(kernels):
    with torch.no_grad():
        (graph,), _ = after_autograd(used_twice, (*shared_weight(kernels.device), "row"))
    assert_expected_inline(graph, """_quantize _quantize _quantize _fp8_mm _fp8_mm""")


def test_repeats_that_must_stay(kernels):
    def function(x, y, w, offsets):
        before = moe_ops.grouped_mm(x, w.mT, offsets)
        w.mul_(2)
        halves = [moe_ops.grouped_mm(x, half.mT, offsets) for half in w.chunk(2, 1)]
        return before, *halves, moe_ops.quantize(y, (1, -1))[1], moe_ops.quantize(y, (1, -1))[1]

    with torch.no_grad():
        (graph,), (before, *halves, scale, again) = after_autograd(function, shared_weight(kernels.device))
    assert graph.count("_cast") == 3
    assert torch.equal(torch.cat(halves, 1), 2 * before)
    assert scale.data_ptr() != again.data_ptr()


def test_master_weight_gradient_is_not_rounded(kernels):
    x, _, w, offsets = shared_weight(kernels.device)
    function = torch.compile(lambda x, w: moe_ops.grouped_mm(x, w.mT, offsets), fullgraph=True)
    _, (_, d_w) = assert_matches(function, lambda x, w: reference.grouped_mm(x, w.mT, offsets), (x, w), tolerance=1e-2)
    assert d_w.dtype == torch.float32
    assert not torch.equal(d_w, d_w.bfloat16().float())
    assert not kernels.launched
