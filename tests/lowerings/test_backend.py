"""`backend="moe"`, its rewrites of stock PyTorch, and `explain`."""

import logging
import math
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

import moe_ops

from ..support import reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near, in_float64
from ..support.graphs import Rewritten, handwritten, layer_inputs
from ..support.paths import generated_code, op_calls_in, templates_in

LOSS = "F.cross_entropy of a linear head -> moe_ops.linear_cross_entropy"


def product_inputs(device):
    make = Maker(torch.bfloat16, device)
    return make.data(24, 16), make.data(3, 32, 16, scale=0.25), make.ints([8, 8, 24])


def stock_product(x, w, offsets):
    return F.grouped_mm(x, w.mT, offs=offsets)


def exact_product(x, w, offsets):
    return reference.grouped_mm(x, w.mT, offsets)


def test_grouped_mm(plain):
    function = Rewritten(stock_product, stock=True)
    assert_matches(function, exact_product, product_inputs("cpu"), tolerance=1e-2)
    assert_expected_inline(
        function.change,
        """\
v0 = _grouped_mm(x, w.mT, offs=offsets)
return v0
-- becomes --
v0 = moe.grouped_mm(x, w.mT, offsets, None, None)
return v0""",
    )


def test_grouped_mm_ignores_autocast_as_stock_does(plain):
    def function(*inputs):
        with torch.autocast("cpu", torch.float16):
            return stock_product(*inputs)

    inputs = product_inputs("cpu")
    rewritten = Rewritten(function, stock=True)
    (out,), _ = assert_matches(rewritten, exact_product, inputs, tolerance=1e-2)
    assert out.dtype == function(*inputs).dtype
    assert len(rewritten.rewrites) == 1


def test_other_grouped_products_are_left_alone(plain):
    function = Rewritten(lambda x, w: F.grouped_mm(x.view(3, 8, 16), w.mT), stock=True)
    function(*product_inputs("cpu")[:2])
    assert function.after == function.before
    assert "not a product of [R, K]" in function.declined[0]


def head_inputs(device, dtype=torch.float32):
    make = Maker(dtype, device)
    return make.data(3, 7, 16), make.data(40, 16, scale=0.25), make.labels((3, 7), 40)


def stock_loss(x, w, target, **options):
    logits = F.linear(x, w).float()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), target.view(-1), **options)


def test_loss_graph(plain):
    function = Rewritten(stock_loss, stock=True)
    function(*head_inputs("cpu", torch.bfloat16))
    assert_expected_inline(
        function.change,
        """\
v0 = linear(x, w)
v1 = float(v0)
v2 = view(v1, -1, 40)
v3 = view(target, -1)
v4 = cross_entropy(v2, v3)
return v4
-- becomes --
v0 = view(target, -1)
v1 = flatten(x, 0, -2)
v2 = moe.linear_cross_entropy(v1, w, v0, None, None, mean, -100, 0.0)
v3 = ne(v0, -100)
v4 = sum(v3)
v5 = eq(v4, 0)
v6 = masked_fill(v2, v5, nan)
return v6""",
    )


@pytest.mark.parametrize("mixed", [False, True])
def test_the_loss_of_a_head_with_lora(plain, mixed):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["head"], init_lora_weights=False)
    head = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"head": torch.nn.Linear(16, 40)}))["head"]

    def loss(x, target):
        with torch.autocast("cpu", enabled=mixed):
            return F.cross_entropy((head(x)[:, :-1] / 2).flatten(0, 1).float(), target[:, 1:].flatten())

    (x, _, target), function = head_inputs("cpu"), Rewritten(loss, stock=True)
    results, leaves = (
        (function(x, target), loss(x, target)),
        [x, head.lora_A.default.weight, head.lora_B.default.weight],
    )
    for ours, theirs in [results, *zip(*(torch.autograd.grad(each, leaves) for each in results), strict=True)]:
        assert_near(ours, theirs, 2e-2 if mixed else 1e-5)
    assert function.rewrites == [LOSS] and function.after.count("linear(") == 1


def shifted(x, w, target):
    logits = F.linear(x, w, w[:, 0])[..., :-1, :].contiguous()
    return torch.nn.CrossEntropyLoss()(logits.view(-1, 40), target[:, 1:].reshape(-1).to(logits.device))


def with_options(x, w, target):
    weight = torch.linspace(0.5, 2, 40, dtype=x.dtype)
    return F.cross_entropy(F.linear(x[0], w), target[0].abs() % 7, weight, ignore_index=2, label_smoothing=0.1)


def under_autocast(x, w, target):
    with torch.autocast("cpu"):
        return F.cross_entropy(F.linear(x, w).flatten(0, 1), target.flatten())


def after_autocast(x, w, target):
    with torch.autocast("cpu"):
        logits = F.linear(x, w)
    return F.cross_entropy(logits.float().flatten(0, 1), target.flatten())


def sizes_from_the_logits(x, w, target):
    batch, length, vocabulary = (logits := F.linear(x, w)).shape
    losses = F.cross_entropy(logits.view(batch * length, vocabulary), target.view(batch * length), reduction="none")
    return losses.view(batch, length)


def scaled_and_capped(x, w, target):
    return F.cross_entropy(2 * torch.tanh(F.linear(x[0], w) * 3 / 2), target[0])


HEADS = {
    "after autocast": after_autocast,
    "sizes": sizes_from_the_logits,
    "capped": scaled_and_capped,
    "nll": lambda x, w, target: F.nll_loss(F.log_softmax(F.linear(x[0], w) / -4, dim=-1), target[0]),
    "shifted": shifted,
    "options": with_options,
    "autocast": under_autocast,
    "matmul": lambda x, w, target: F.cross_entropy((x @ w.T).flatten(0, 1), target.flatten(), reduction="sum"),
    "cut off": lambda x, w, target: F.cross_entropy((w[:, 0] + x[0] @ w.T)[1:, :20], target[0, 1:] % 20),
    "classes second": lambda x, w, target: F.cross_entropy(F.linear(x, w).transpose(1, 2), target, reduction="none"),
    "checkpointed": lambda *inputs: checkpoint(stock_loss, *inputs, use_reentrant=False),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in HEADS), ("shifted", torch.bfloat16), ("options", torch.bfloat16)],
    ids=str,
)
def test_loss_spellings(plain, name, dtype):
    function, inputs = Rewritten(HEADS[name], stock=True, dynamic=dtype == torch.float32), head_inputs("cpu", dtype)
    tolerance = 1e-5 if dtype == torch.float32 and "autocast" not in name else 1e-2
    (loss,), _ = assert_matches(function, HEADS[name], inputs, tolerance=tolerance)
    assert loss.dtype == HEADS[name](*inputs).dtype
    assert function.rewrites == [LOSS]


def test_a_scale_in_a_config_is_a_constant_and_a_passed_one_is_not(plain):
    def stock(x, w, target, config, temperature=None):
        return F.cross_entropy(F.linear(x[0], w) / (temperature or config.scale), target[0])

    function, inputs = Rewritten(stock, stock=True, dynamic=True), head_inputs("cpu")
    for scale, temperature in ((0.5, None), (3.0, None), (3.0, 0.7)):
        config = SimpleNamespace(scale=scale)
        assert_near(function(*inputs, config, temperature), stock(*in_float64(inputs), config, temperature), 1e-5)
    assert function.rewrites == [LOSS] * 2 and "its float is symbolic" in function.declined[0]


@pytest.mark.parametrize("weighted", [False, True])
def test_mean_over_nothing_is_nan(plain, weighted):
    x, w, target = head_inputs("cpu")
    function = Rewritten(stock_loss, stock=True)
    options = {"weight": torch.zeros(40)} if weighted else {}
    loss = function(x, w, target if weighted else torch.full_like(target, -100), **options)
    assert function.rewrites == [LOSS]
    assert math.isnan(loss.item())
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (x, w)))


def logits_returned(x, w, target):
    logits = F.linear(x[0], w)
    return F.cross_entropy(logits, target[0]) + logits.max()


def logits_changed(x, w, target):
    logits = F.linear(x[0], w)
    logits[:, 0] = -5
    return F.cross_entropy(logits, target[0])


def frozen_head(x, w, target):
    with torch.no_grad():
        logits = F.linear(x[0], w)
    return F.cross_entropy(logits, target[0])


@pytest.mark.parametrize(
    "stock",
    [
        logits_returned,
        logits_changed,
        frozen_head,
        lambda x, w, target: F.cross_entropy(-2 * F.linear(x[0], w).tanh(), target[0]),
        lambda x, w, target: F.cross_entropy(F.linear(x[0], w).tanh().tanh(), target[0]),
        lambda x, w, target: F.cross_entropy(2 / F.linear(x[0], w), target[0]),
        lambda x, w, target: F.nll_loss(F.linear(x[0], w).log_softmax(0), target[0]),
        lambda x, w, target: F.cross_entropy(F.linear(x[0], w), torch.full((7, 40), 0.025)),
        lambda x, w, target: F.cross_entropy(F.linear(x[0], w).view(14, 20), target[:2].flatten() % 20),
        lambda x, w, target: F.cross_entropy(F.linear(x[0], w)[:, :20].reshape(14, 10), target[:2].flatten() % 10),
        lambda x, w, target: F.cross_entropy(F.linear(x[0], w) + x[0, :, :1], target[0]),
        lambda x, w, target: F.cross_entropy(F.linear(x[0], w).bfloat16(), target[0]),
        lambda x, w, target: F.cross_entropy(F.linear(x, w), target.new_zeros(3, 40)),
    ],
)
def test_loss_left_alone(plain, stock):
    function, inputs = Rewritten(stock, stock=True), head_inputs("cpu")
    assert torch.equal(function(*inputs), stock(*inputs))
    assert function.after == function.before


@pytest.mark.parametrize(
    ("stock", "reason"),
    [
        (logits_returned, "`max` also uses the logits"),
        (lambda x, w, t: (F.cross_entropy(z := x[0] @ w.T, t[0]), z.half()), "a function that returns only the loss"),
        (lambda x, w, t: F.cross_entropy(F.linear(x[0], w).relu(), t[0]), "`relu` lies between the head and the loss"),
    ],
    ids=["used", "returned", "changed"],
)
def test_the_user_learns_what_keeps_the_logits(plain, stock, reason):
    function = Rewritten(stock, stock=True)
    function(*head_inputs("cpu"))
    assert reason in function.declined[0]


def stock_model(x, w, offsets, head, target):
    return stock_loss(stock_product(x, w, offsets), head, target)


def model_inputs(device):
    make = Maker(torch.bfloat16, device)
    return *product_inputs(device), make.data(40, 32, scale=0.2), make.labels((24,), 40)


def test_backend_runs_our_kernels(kernels):
    def exact(x, w, offsets, head, target):
        return F.cross_entropy(exact_product(x, w, offsets) @ head.T, target)

    function = torch.compile(stock_model, backend="moe", fullgraph=True, options={"size_asserts": False})
    with generated_code() as codes:
        assert_matches(function, exact, model_inputs(kernels.device), tolerance=1.5e-2)
    assert "grouped_mm" in templates_in(codes[0])
    assert "wgrad" in templates_in(codes[1])
    assert "_reduced_loss" in op_calls_in(codes[0])
    assert "assert_size_stride(primals" not in codes[0]


def test_plain_compile_leaves_stock_code_alone(plain):
    function = Rewritten(
        lambda *inputs: moe_ops.grouped_mm(inputs[0], inputs[1].mT, inputs[2]).sum() + stock_model(*inputs)
    )
    function(*model_inputs("cpu"))
    assert function.after == function.before


def test_modes_reach_inductor(plain):
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=lambda graph, *a, **k: graph) as compile_fx:
        torch.compile(stock_product, backend="moe", mode="max-autotune-no-cudagraphs")(*product_inputs("cpu"))
    assert compile_fx.call_args.kwargs["config_patches"]["max_autotune"]


def test_explain(kernels):
    inputs = layer_inputs(kernels.device)
    with mock.patch.object(logging.getLogger("moe_ops"), "info") as log:
        explanation = moe_ops.explain(handwritten, *inputs)
    assert explanation.rewrites == ["expert layer (swiglu) -> one fused op"]
    log.assert_called_once_with("rewrote %s", *explanation.rewrites)
    assert "moe_ops.up_projection" in explanation.forward
    assert "moe_ops.wgrad" in set(explanation.backward) - set(explanation.forward)
    assert str(explanation).startswith("Rewritten:\n  expert layer (swiglu) -> one fused op\nForward runs:\n  moe_ops.")
    assert inputs[0].grad is None
    (choice,) = [each for each in explanation.choices if each.startswith("up_projection")]
    assert "-> up_projection, tiles " in choice and "reading the weights is all the work" in choice


def test_explain_shows_the_choices_of_an_op_that_stays_a_call(kernels):
    x, w, target = head_inputs(kernels.device)
    explanation = moe_ops.explain(moe_ops.linear_cross_entropy, x.flatten(0, -2), w, target.flatten())
    assert any(each.startswith("logit_stats") for each in explanation.choices)


def test_explain_gives_reasons_whatever_is_cached(plain):
    def function(x, w, target):
        return F.cross_entropy(logits := x @ w.T, target), logits

    x, w, target = (tensor.detach() for tensor in head_inputs("cpu"))
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=lambda graph, *a, **k: graph):
        reports = [moe_ops.explain(function, x[0], w, target=target[0], backend=b) for b in ("moe", "moe", "inductor")]
    assert "Left alone:\n  F.cross_entropy of a linear head: an intermediate result is used elsewhere" in str(
        reports[0]
    )
    assert reports[1] == reports[0]
    assert not reports[2].declined


def test_explain_refuses_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function"):
        moe_ops.explain(torch.ones(1))
    with pytest.raises(ValueError, match="backend must be one of"):
        moe_ops.explain(torch.sin, backend="eager")


def test_example(plain, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "speed_up_stock_code.py"))
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=lambda graph, *a, **k: graph):
        stock, ours = example["main"]("cpu")
    assert_near(torch.tensor(ours.loss), torch.tensor(stock.loss), 1e-2)
    assert 'backend="moe"' in capsys.readouterr().out
