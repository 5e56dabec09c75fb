"""The expert layer with gate and up as separate weights, and on rows that are sorted already."""

import math

import pytest
import torch

import moe_ops

from ...support import reference
from ...support.compare import TOLERANCE, assert_matches
from ...support.fp8 import LAYER
from ...support.paths import running_on
from ...support.samples import swiglu

E, H = 4, 24
FORMS = ("split", "sorted", "sorted and split")
every_form = pytest.mark.parametrize("form", FORMS)


def call(make, form, *, tokens=21, width=H, inner=32, weights=None):
    """The function's name, its arguments and its keywords. Expert 1 has no rows, and some rows have no expert."""
    w_up = make.data(E, inner * (1 if "split" in form else 2), width, scale=width**-0.5, dtype=weights)
    w_down, x = make.data(E, width, inner, scale=max(inner, 1) ** -0.5, dtype=weights), make.data(tokens, width)
    options = dict(w_gate=make.data(*w_up.shape, scale=width**-0.5, dtype=weights)) if "split" in form else {}
    if "sorted" in form:
        ends = [tokens // 7, tokens // 7, tokens * 2 // 3, tokens * 9 // 10]
        return "grouped_mlp", [x, w_up, w_down, make.ints(ends, torch.int64)], options
    return "experts", [x, make.ids(tokens, 2, E), make.probs(tokens, 2), w_up, w_down], options


def check(name, arguments, options, *, wrap=lambda function: function, tolerance=None):
    tolerance = tolerance or TOLERANCE[arguments[0].dtype]
    function = wrap(getattr(moe_ops, name))
    return assert_matches(function, getattr(reference, name), arguments, options, tolerance=tolerance)


def assert_fused(path, form):
    path.assert_ran("up_projection", "activation_gradient", "wgrad")
    assert path.name == "plain" or path.ran("unpermute") == ("sorted" not in form)


@every_form
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_values_and_gradients(eager, form, dtype):
    sizes = dict(tokens=150, inner=80, weights=torch.float32) if dtype == torch.bfloat16 else {}
    check(*call(eager.maker(dtype), form, **sizes))
    assert_fused(eager, form)


@pytest.mark.parametrize("form", ["split", "sorted and split"])
def test_compiled(form):
    with running_on("compiled") as path:
        check(*call(path.maker(), form), wrap=path)
        assert_fused(path, form)


def test_a_few_tokens_with_a_separate_gate(kernels):
    name, arguments, options = call(kernels.maker(torch.float32), "split", tokens=3, inner=48)
    arguments, gate = [each.detach() for each in arguments], options["w_gate"].detach()
    for function in (moe_ops.experts, torch.ops.moe.experts):
        options = dict(w_gate=gate, activation="swiglu_clamp_before", limit=0.7)
        check(name, arguments, options, wrap=lambda _, function=function: function)
    assert kernels.launched == ["few_up", "few_down"] * 2


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(path, wanted):
    name, (x, w_up, *rest), options = call(path.maker(torch.float32), "sorted and split")
    x, w_up, gate = (each.detach().requires_grad_(n == wanted) for n, each in enumerate((x, w_up, options["w_gate"])))
    check(name, [x, w_up, *(each.detach() for each in rest)], dict(w_gate=gate))
    assert path.name == "plain" or sum(name.endswith("wgrad") for name in path.launched) == (wanted > 0)


def test_sorted_rows_with_biases_and_adapters_are_fused_and_ignore_their_tail(path):
    make = path.maker(torch.float64)
    _, (x, w_up, w_down, offsets), _ = call(make, "sorted", inner=10)
    factors = [make.data(E, *shape) for shape in ((3, H), (20, 3), (2, 10), (H, 2))]
    biases = dict(up_bias=make.data(E, 20), down_bias=make.data(E, H))
    tail = (torch.arange(len(x), device=x.device) >= offsets[-1]).unsqueeze(1)

    def ours(x, w_up, w_down, a, b, c, d, **biases):
        loras = dict(up_lora=moe_ops.LoRA(a, b, 0.5), down_lora=moe_ops.LoRA(c, d))
        return moe_ops.grouped_mlp(x + torch.where(tail, math.nan, 0), w_up, w_down, offsets, **loras, **biases)

    def merged(x, w_up, w_down, a, b, c, d, **biases):
        return reference.grouped_mlp(x, w_up + 0.5 * b @ a, w_down + d @ c, offsets, **biases)

    assert_matches(ours, merged, [x, w_up, w_down, *factors], biases, tolerance=TOLERANCE[torch.float64])
    assert_fused(path, "sorted")


@pytest.mark.parametrize("form", ["split", "sorted and split"])
@pytest.mark.parametrize("reason", ["odd width", "strides", "bias", "function", "fp8"])
def test_what_is_not_fused_is_right(plain, form, reason):
    make = plain.maker(torch.float32)
    name, arguments, options = call(make, form, inner=20 if reason == "odd width" else 32)
    options |= {
        "strides": dict(w_gate=make.data(E, 32, H, transposed=True)),
        "bias": dict(up_bias=make.data(E, 64)),
        "function": dict(activation=swiglu),
        "fp8": dict(fp8="row"),
    }.get(reason, {})
    check(name, arguments, options, tolerance=LAYER if reason == "fp8" else None)


@pytest.mark.parametrize("form", ["split", "sorted and split"])
def test_a_quantised_gate_and_an_adapter_of_both_halves_run_stepwise(path, form):
    make = path.maker(torch.float32)
    name, arguments, options = call(make, form)
    gate, place = moe_ops.quantize_weight(options["w_gate"], "int8"), 1 if "sorted" in form else 3

    def ours(*arguments, a, b):
        return getattr(moe_ops, name)(*arguments, w_gate=gate, up_lora=moe_ops.LoRA(a, b))

    def merged(*arguments, a, b):
        whole = torch.cat([gate.dequantize(torch.float64), arguments[place]], 1) + b @ a
        return getattr(reference, name)(*arguments[:place], whole, *arguments[place + 1 :])

    factors = dict(a=make.data(E, 2, H, scale=0.2), b=make.data(E, 64, 2))
    assert_matches(ours, merged, arguments, factors, tolerance=TOLERANCE[torch.float32])
    assert not path.ran("up_projection")


@every_form
@pytest.mark.parametrize("sizes", [dict(tokens=0), dict(inner=0)], ids=str)
def test_empty(path, form, sizes):
    path.allow_no_kernel()
    check(*call(path.maker(torch.float32), form, **sizes))


@pytest.mark.parametrize("form", ["split", "sorted and split"])
def test_backward_keeps_no_copy_of_a_weight(path, form):
    (name, arguments, options), saved = call(path.maker(), form, tokens=5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        getattr(moe_ops, name)(*arguments, **options)
    given = {each.data_ptr() for each in (*arguments, *options.values())}
    assert max(each.numel() for each in saved if each.data_ptr() not in given) <= 10 * 64


@every_form
def test_fake_and_exported(plain, form):
    name, arguments, options = call(plain.maker(torch.float32), form)
    op = getattr(torch.ops.moe, name).default
    checks = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
    assert set(torch.library.opcheck(op, tuple(arguments), options, test_utils=checks).values()) == {"SUCCESS"}

    class Layer(torch.nn.Module):
        def forward(self, *arguments, **options):
            return getattr(moe_ops, name)(*arguments, **options)

    with torch.no_grad():
        program = torch.export.export(Layer(), tuple(arguments), options).run_decompositions()
    assert "moe._experts." in str(program.graph)
    check(name, arguments, options, wrap=lambda _: program.module())


@pytest.mark.parametrize(
    ("form", "change", "words"),
    [
        ("split", lambda w: dict(activation="swiglu_oss"), "experts: w_gate needs an .* 'swiglu_oss_halves' is"),
        ("split", lambda w: dict(activation="relu"), "w_gate needs an activation"),
        ("split", lambda w: dict(w_gate=w.mT), r"w_gate must have shape \[E, I, H\].* pass w_gate.mT"),
        ("split", lambda w: dict(w_gate=w[:, :16].contiguous(), activation=swiglu), "w_gate must have shape"),
        ("split", lambda w: dict(w_gate=w.long()), "w_gate must have one of the dtypes"),
        ("sorted", lambda w: dict(w_gate=w[:, :32]), r"grouped_mlp: w_up must have shape \[E, I, H\]"),
        ("sorted", lambda w: dict(offsets=torch.arange(5, device=w.device)), "without a leading 0"),
        ("sorted", lambda w: dict(offsets=torch.arange(5, device=w.device), activation=swiglu), "without a leading 0"),
        ("sorted", lambda w: dict(up_lora=moe_ops.LoRA(w, w)), "grouped_mlp: up_lora.b must have shape"),
    ],
)
def test_bad_input_is_refused(path, form, change, words):
    path.allow_no_kernel()
    name, arguments, options = call(path.maker(torch.float32), form)
    if name == "grouped_mlp":
        options["offsets"] = arguments.pop()
    with pytest.raises((TypeError, ValueError), match=words):
        getattr(moe_ops, name)(*arguments, **options | change(arguments[-2]))
