"""The pass that fuses a handwritten expert layer."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import moe_ops

from ..support import reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near, trained
from ..support.graphs import Rewritten, handwritten, layer_inputs, swiglu

pytestmark = pytest.mark.filterwarnings("ignore:moe_ops. 16-bit weights")


def test_graph(plain):
    layer = Rewritten(handwritten)
    layer(*layer_inputs("cpu"))
    assert_expected_inline(
        layer.change,
        """\
v0 = moe.route(ids, 4, 1, None)
v1 = moe.permute(x, v0[0], v0[1])
v2 = moe.grouped_mm(v1, w_up.mT, v0[2], None, None, None)
v3 = chunk(v2, 2, dim=-1)
v4 = silu(v3[0])
v5 = mul(v4, v3[1])
v6 = moe.grouped_mm(v5, w_down.mT, v0[2], None, None, None)
v7 = moe.unpermute(v6, v0[0], v0[1], probs)
return v7
-- becomes --
v0 = moe.route(ids, 4, 1, None)
v1 = transpose(w_up.mT, 1, 2)
v2 = transpose(w_down.mT, 1, 2)
v3 = moe_compiled.snapshot(x)
v4 = moe._routed_experts(v3, v0[0], v0[1], v0[2], probs, v1, v2, None, None, swiglu, 1.702, 7.0, False, None)
return v4""",
    )


def oss_of(gate, up):
    gate, up = gate.clamp(min=None, max=1.5), torch.clamp(up, -1.5, 1.5)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.2))


def by_split(hidden):
    gate, up = torch.split(hidden, [24, 24], dim=1)
    return torch.mul(up, torch.nn.SiLU()(gate))


def in_fp32(hidden):
    return swiglu(hidden.float()).type_as(hidden)


SPELLINGS = {
    "split": ("swiglu", by_split),
    "fp32": ("swiglu", in_fp32),
    "slices": ("swiglu", lambda h: F.silu(h[:, : h.shape[1] // 2]) * h[..., h.size(-1) // 2 :]),
    "sigmoid": ("swiglu", lambda h: h[:, :-24] * h[:, -24:] * h[:, :24].sigmoid()),
    "geglu": ("geglu", lambda h: F.gelu(h.split(24, -1)[0]) * h.split(24, -1)[1]),
    "geglu_tanh": ("geglu_tanh", lambda h: F.gelu(h[:, :24], approximate="tanh") * h[:, 24:]),
    "reglu": ("reglu", lambda h: h[:, 24:].mul(torch.relu(h[:, :24]))),
    "oss": ("swiglu_oss", lambda h: oss_of(h[..., ::2], h[:, 1::2])),
    "oss in halves": ("swiglu_oss_halves", lambda h: oss_of(*h.chunk(2, -1))),
    "clamp before": ("swiglu_clamp_before", lambda h: F.silu(h[:, :24].clamp(max=0.7)) * h[:, 24:].clamp(-0.7, 0.7)),
    "clamp after": ("swiglu_clamp_after", lambda h: h[:, 24:].clamp(-1, 1) * F.silu(h[:, :24]).clamp(max=1)),
    "square": ("relu2", lambda h: F.relu(h).square()),
    "power": ("relu2", lambda h: h.relu() ** 2),
    "gelu": ("gelu", F.gelu),
    "silu": ("silu", F.silu),
    "relu": ("relu", F.relu),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_activations(plain, spelling):
    name, activation = SPELLINGS[spelling]
    layer = Rewritten(functools.partial(handwritten, activation=activation))
    inputs = layer_inputs("cpu", torch.float32, gated="glu" in name)
    assert_matches(layer, functools.partial(reference.experts, activation=activation), inputs, tolerance=2e-5)
    assert layer.rewrites == [f"expert layer ({name}) -> one fused op"]


@pytest.mark.parametrize("bounds", [(-0.9, 0.9), (-0.9, 0.7), (None, 0.7)], ids=str)
def test_a_clamp_of_up_that_differs_from_the_gates_stays(plain, bounds):
    def activation(hidden):
        return F.silu(hidden[:, :24].clamp(max=0.7)) * hidden[:, 24:].clamp(*bounds)

    layer, inputs = Rewritten(functools.partial(handwritten, activation=activation)), layer_inputs("cpu", torch.float32)
    assert_matches(layer, functools.partial(reference.experts, activation=activation), inputs, tolerance=2e-5)
    assert layer.rewrites == []


def weighted(x, ids, probs, w_up, w_down, up_bias, down_bias, *, where, fp8=None):
    routing = moe_ops.route(ids, 4, align=4, capacity=5)
    row_probs = moe_ops.permute_probs(probs, routing)
    hidden = moe_ops.grouped_mm(moe_ops.permute(x, routing), w_up.mT, routing.offsets, up_bias, fp8=fp8)
    activated = swiglu(hidden)
    if where == "before":
        activated = (activated * row_probs[:, None]).to(x.dtype)
    elif where == "before, promoted":
        activated = row_probs.unsqueeze(-1) * activated
    elif where == "before, rounded":
        activated = activated * row_probs.to(x.dtype).view(-1, 1)
    rows = moe_ops.grouped_mm(activated, w_down.transpose(1, 2), routing.offsets, down_bias, fp8=fp8)
    if where == "after":
        rows = (rows * row_probs[:, None]).to(x.dtype)
    elif where == "after, promoted":
        rows = row_probs[..., None] * rows
    return moe_ops.unpermute(rows, routing, probs if where == "unpermute" else None), probs.sum()


def with_biases(device):
    make = Maker(torch.bfloat16, device)
    return *layer_inputs(device), make.data(4, 48), make.data(4, 16)


@pytest.mark.parametrize(
    "where", ["before", "before, promoted", "before, rounded", "after", "after, promoted", "unpermute", "nowhere"]
)
def test_probabilities(plain, where):
    function, inputs = functools.partial(weighted, where=where), with_biases("cpu")
    layer = Rewritten(function)
    outputs, _ = assert_matches(layer, function, inputs, tolerance=1e-2)
    assert outputs[0].dtype == function(*inputs)[0].dtype
    assert len(layer.rewrites) == 1


@pytest.mark.parametrize("where", ["before", "unpermute"])
def test_shared_fp8_recipe(plain, where):
    layer = Rewritten(functools.partial(weighted, where=where, fp8="row"))
    assert_matches(layer, functools.partial(weighted, where=where), with_biases("cpu"), tolerance=0.12)
    assert "_routed_experts(" in layer.after
    assert ", row)" in layer.after


def test_autocast_inside_the_graph(plain):
    def function(*inputs):
        with torch.autocast("cpu", torch.float16):
            return handwritten(*inputs)

    layer = Rewritten(function, dynamic=True)
    (out,), _ = assert_matches(layer, reference.experts, layer_inputs("cpu", torch.float32), tolerance=3e-3)
    assert out.dtype == torch.float16
    assert len(layer.rewrites) == 1


def disturbed(x, ids, probs, w_up, w_down, *, by):
    x, routing = x.clone(), moe_ops.route(ids, 4)
    rows = moe_ops.permute(x, routing)
    if by == "method":
        x.mul_(2)
    elif by == "operator":
        x += 1
    elif by == "setitem":
        x[0] = 3
    elif by == "inplace flag":
        F.relu(x, True)
    hidden = moe_ops.grouped_mm(rows, w_up.mT, routing.offsets, out_dtype=torch.float64 if by == "out_dtype" else None)
    with torch.no_grad() if by == "no_grad" else contextlib.nullcontext():
        activated = swiglu(hidden.bfloat16().to(hidden.dtype) if by == "rounding" else hidden)
    if by == "swapped halves":
        activated = F.silu(hidden[:, 24:]) * hidden[:, :24]
    elif by == "scaled":
        activated = 2 * activated
    elif by == "twice weighted":
        activated = activated * moe_ops.permute_probs(probs, routing)[:, None]
    elif by == "wide product":
        activated = activated.double()
    offsets = routing.offsets // 2 if by == "other offsets" else routing.offsets
    with torch.autocast("cpu") if by == "autocast" else contextlib.nullcontext():
        out = moe_ops.grouped_mm(activated, w_down.mT, offsets)
    out = moe_ops.unpermute(out, moe_ops.route(ids.flip(0), 4) if by == "other maps" else routing, probs)
    return out.sum() + {"hidden used": hidden, "rows used": rows, "activation used": activated}.get(by, x).sum()


REASONS = {
    "a mutation": ["method", "operator", "setitem", "inplace flag", "no_grad"],
    "used elsewhere": ["hidden used", "rows used", "activation used"],
    "not a named activation": ["swapped halves", "scaled"],
    "more than once": ["twice weighted"],
    "one routing": ["other offsets", "other maps"],
    "precision": ["rounding", "wide product"],
    "out_dtype": ["out_dtype"],
    "autocast": ["autocast"],
}


@pytest.mark.parametrize(("by", "reason"), [(by, reason) for reason, each in REASONS.items() for by in each])
def test_left_alone(plain, by, reason):
    function, inputs = functools.partial(disturbed, by=by), layer_inputs("cpu", torch.float32)
    layer = Rewritten(function)
    ours, theirs = layer(*inputs), function(*inputs)
    assert layer.after == layer.before
    assert reason in layer.declined[0]
    assert_near(ours, theirs, 0)
    gradients = (torch.autograd.grad(out, trained(inputs), materialize_grads=True) for out in (ours, theirs))
    torch.testing.assert_close(*gradients)


def test_gate_and_up_as_two_products(plain):
    def function(x, ids, probs, w_up, w_down):
        routing = moe_ops.route(ids, 4)
        rows = moe_ops.permute(x, routing)
        gate, up = (moe_ops.grouped_mm(rows, w.mT, routing.offsets) for w in w_up.chunk(2, 1))
        return moe_ops.unpermute(moe_ops.grouped_mm(F.silu(gate) * up, w_down.mT, routing.offsets), routing, probs)

    layer = Rewritten(function)
    assert_matches(layer, reference.experts, layer_inputs("cpu", torch.float32), tolerance=2e-5)
    assert layer.rewrites == ["expert layer (swiglu) -> one fused op"]


def test_two_layers_share_a_routing(plain):
    def function(x, ids, probs, w_up, w_down):
        routing = moe_ops.route(ids, 4)
        row_probs = moe_ops.permute_probs(probs, routing)[:, None]
        for _ in range(2):
            hidden = moe_ops.grouped_mm(moe_ops.permute(x, routing), w_up.mT, routing.offsets)
            x = moe_ops.unpermute(moe_ops.grouped_mm(swiglu(hidden) * row_probs, w_down.mT, routing.offsets), routing)
        return x

    layers = Rewritten(function)
    assert_matches(layers, function, layer_inputs("cpu", torch.float32), tolerance=2e-5)
    assert len(layers.rewrites) == 2
    assert "permute_probs" not in layers.after
