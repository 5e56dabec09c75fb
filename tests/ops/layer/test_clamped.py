"""The clamped activations, with limits that bite, and `alpha` and `limit` as run-time values."""

import math

import pytest
import torch

import moe_ops
from moe_ops._values.activations import CLAMPED

from ...support import reference
from ...support.compare import TOLERANCE, assert_matches, in_float64
from ...support.fp8 import LAYER
from ...support.graphs import layer_inputs
from ...support.launches import watching_launches

FP32 = TOLERANCE[torch.float32]


@pytest.mark.parametrize("activation", CLAMPED)
def test_values_and_gradients(eager, activation):
    """Neither number is an fp32 one, and the three tokens take the kernels for a few."""
    options = dict(activation=activation, alpha=1.3, limit=0.7)
    x, ids, probs, *weights = arguments = layer_inputs(eager.device, torch.float64)
    assert_matches(moe_ops.experts, reference.experts, arguments, options, tolerance=TOLERANCE[torch.float64])
    few = [each.detach() for each in (x[:3].float(), ids[:3], probs[:3], *(w.float() for w in weights))]
    assert_matches(moe_ops.experts, reference.experts, few, options, tolerance=FP32)
    eager.assert_ran("up_projection", "activation_gradient", "few_up")


@pytest.mark.parametrize("limit", [0, math.inf])
def test_the_extreme_limits(path, limit):
    arguments, options = layer_inputs(path.device, torch.float32), dict(activation="swiglu_oss_halves", limit=limit)
    assert_matches(moe_ops.experts, reference.experts, arguments, options, tolerance=FP32)


@pytest.mark.parametrize("bad", [dict(alpha=math.nan), dict(limit=-1.0), dict(limit=math.nan)], ids=str)
def test_a_plan_lets_no_bad_number_pass(kernels, bad):
    arguments = layer_inputs(kernels.device, tokens=2)
    moe_ops.experts(*arguments, activation="swiglu_oss")
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        moe_ops.experts(*arguments, activation="swiglu_oss", **bad)


@pytest.mark.parametrize("bad", [dict(alpha=0.0), dict(alpha=-1.0), dict(limit=0.0), dict(limit=math.inf)], ids=str)
def test_soft_caps_are_positive_and_finite(kernels, bad):
    arguments = layer_inputs(kernels.device, tokens=2)
    moe_ops.experts(*arguments, activation="swiglu_softcap")
    with pytest.raises(ValueError, match="must be caps between"):
        moe_ops.experts(*arguments, activation="swiglu_softcap", **bad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("caps", [(1e4, 1e6), (0.05, 0.1)], ids=str)
def test_soft_caps_far_from_the_values(eager, caps, dtype):
    options, arguments = dict(activation="swiglu_softcap", alpha=caps[0], limit=caps[1]), on_a_grid(eager.device, 20)
    arguments = [each.detach().to(dtype).requires_grad_() if each.requires_grad else each for each in arguments]
    assert_matches(moe_ops.experts, reference.experts, arguments, options, tolerance=TOLERANCE[dtype])


def on_a_grid(device, tokens):
    """fp8 holds these tokens and weights exactly, so no rounding takes a pre-activation across a limit."""
    x, ids, probs, w_up, w_down = layer_inputs(device, torch.float32, tokens=tokens)
    return x.detach().sign().requires_grad_(), ids, probs, (w_up.detach().sign() / 4).requires_grad_(), w_down


@pytest.mark.parametrize("way", ["training", "few tokens", "capacity", "fp8"])
def test_new_numbers_make_no_plan(kernels, way):
    from moe_ops._runtime import plan

    from ...runtime.test_plans import counting_plans

    arguments = on_a_grid(kernels.device, tokens=5)
    arguments = [each.detach() for each in arguments] if way == "few tokens" else arguments
    options = {"capacity": dict(capacity=2), "fp8": dict(fp8="row")}.get(way, {}) | dict(activation="swiglu_oss")
    launches, made, tolerance = [], [], LAYER if way == "fp8" else FP32
    with counting_plans(), watching_launches(launches.append):
        for alpha, limit in ((1.3, 0.7), (0.4, 1.2)):
            numbers = dict(alpha=alpha, limit=limit)
            assert_matches(moe_ops.experts, reference.experts, arguments, options | numbers, tolerance=tolerance)
            made.append(plan.Planner.call_count)
    assert made[0] == made[1] > 0
    # As arguments of a launch they are no part of its binary, which they would be as constants.
    holders = {name for each in launches for name, value in each.arguments.items() if value in (1.3, 0.7)}
    assert {name.rpartition("_")[2] for name in holders} == {"alpha", "limit"}
    assert not any(name.startswith("A_") for name in holders)


@pytest.mark.parametrize("way", ["dense", "fp8", "quantized", "one quantized", "sorted"])
def test_a_graph_serves_every_later_value(plain, way):
    x, ids, probs, w_up, w_down = on_a_grid("cpu", tokens=20)
    fp8 = "row" if way == "fp8" else None
    weights, graphs = [w_up, w_down], []
    for place in {"quantized": (0, 1), "one quantized": (1,)}.get(way, ()):
        weights[place] = moe_ops.quantize_weight(weights[place], "int8")
    dense = [w.dequantize(torch.float32) if isinstance(w, moe_ops.QuantizedWeight) else w for w in weights]

    def layer(api, x, weights, alpha, limit):
        options = dict(activation="swiglu_oss", alpha=alpha, limit=limit, fp8=fp8)
        if way == "sorted":
            return api.grouped_mlp(x, *weights, torch.tensor([3, 3, 9, 18]), **options)
        return api.experts(x, ids, probs.detach(), *weights, **options)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for numbers in ((1.3, 0.7), (0.4, 1.2), (2.0, 0.3), (0.9, 1.7)):
        assert_matches(
            lambda x, numbers=numbers: compiled(moe_ops, x, weights, *numbers),
            lambda x, numbers=numbers: layer(reference, x, in_float64(dense), *numbers),
            [x],
            tolerance=LAYER if fp8 else FP32,
        )
    assert len(graphs) == 2
    with pytest.raises((ValueError, RuntimeError), match="limit must be at least 0"):
        compiled(moe_ops, x, weights, 1.0, -1.0)


@pytest.mark.parametrize(("fast", "fp8"), [("compiled", None), ("triton", "row")], indirect=["fast"])
def test_the_kernels_read_the_numbers_from_a_tensor(fast, fp8):
    arguments, numbers = on_a_grid(fast.device, tokens=20), torch.tensor([1.3, 0.7], device=fast.device)
    assert_matches(
        fast(lambda *given: torch.ops.moe.experts(*given, "swiglu_oss", fp8=fp8, clamp=numbers)),
        lambda *given: reference.experts(*given, "swiglu_oss", alpha=1.3, limit=0.7),
        arguments,
        tolerance=LAYER if fp8 else FP32,
    )
    fast.assert_ran("activation_gradient", "quantize" if fp8 else "up_projection")
