"""PEFT's LoRA on an optimised model's linear layers, against its formula in float64 and against PEFT's own code."""

import copy

import pytest
import torch

peft = pytest.importorskip("peft")

from moe_ops.integrations.transformers import optimize, unoptimize  # noqa: E402

from ..support import KERNEL_DEVICE  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import assert_fused_step, stock_model  # noqa: E402

BF16, FP32, ATTENTION = torch.bfloat16, torch.float32, ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=ATTENTION, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


def layers(dtype=FP32, **options):
    """One projection of a model that was optimised before PEFT wrapped it, and that of its stock twin."""
    stock = stock_model(device=KERNEL_DEVICE, attention_bias=True).to(dtype)
    model = copy.deepcopy(stock)
    optimize(model)
    return [adapted(each, **options).get_decoder().layers[0].self_attn.q_proj for each in (model, stock)]


def tokens(*leading, dtype=FP32):
    return torch.randn(*leading, 32, device=KERNEL_DEVICE).to(dtype).requires_grad_()


def is_fused(y):
    return "AdaptedLinear" in y.grad_fn.name()


def results(layer, x, upstream):
    trained = [each for each in (x, *layer.parameters()) if each.requires_grad]
    torch.manual_seed(2)
    y = layer(x)
    return y, *torch.autograd.grad(y, trained, upstream.to(y.dtype), materialize_grads=True)


@pytest.mark.parametrize("leading", [(2, 5), (), (0, 3)])
@pytest.mark.parametrize(
    ("dtype", "x_dtype", "tolerance"), [(FP32, FP32, 1e-5), (BF16, BF16, 1e-2), (BF16, FP32, 1e-2)]
)
def test_the_formula(leading, dtype, x_dtype, tolerance):
    (layer, stock), x = layers(dtype), tokens(*leading, dtype=x_dtype)
    upstream = tokens(*leading).detach()
    with torch.autocast(KERNEL_DEVICE, BF16, enabled=dtype is BF16):
        ours, theirs = results(layer, x, upstream), results(stock, x, upstream)
    assert is_fused(ours[0]) and not is_fused(theirs[0])
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    wide, w, bias, a, b = (each.detach().double().requires_grad_() for each in (x, *layer.parameters()))
    y = wide @ (w + 1.5 * b @ a).T + bias
    for actual, expected in zip(ours, (y, *torch.autograd.grad(y, (wide, a, b), upstream.double())), strict=True):
        assert_near(actual, expected, tolerance)


def _second_adapter(layer):
    torch.manual_seed(3)
    layer.lora_A["more"], layer.lora_B["more"] = (
        copy.deepcopy(each["default"]) for each in (layer.lora_A, layer.lora_B)
    )
    layer.lora_dropout["more"], layer.scaling["more"] = torch.nn.Identity(), 0.5
    layer.set_adapter(["default", "more"])


CHANGES = {
    "nothing": (lambda layer: None, {}, True),
    "dropout": (lambda layer: None, dict(lora_dropout=0.5), True),
    "a frozen factor": (lambda layer: layer.lora_A.requires_grad_(False), {}, True),
    "a new scale": (lambda layer: layer.scale_layer(0.3), {}, True),
    "DoRA": (lambda layer: None, dict(use_dora=True), False),
    "an adapter's bias": (lambda layer: None, dict(lora_bias=True), False),
    "a trained bias": (lambda layer: None, dict(bias="all"), False),
    "disabled": (lambda layer: layer.enable_adapters(False), {}, False),
    "merged": (lambda layer: layer.merge(), {}, False),
    "two adapters": (_second_adapter, {}, False),
    "a hook": (lambda layer: layer.base_layer.register_forward_hook(lambda module, args, y: y * 2), {}, False),
    "a pre-hook": (lambda layer: layer.lora_B["default"].register_forward_pre_hook(lambda _, x: x[0] * 2), {}, False),
    "a forward": (lambda layer: setattr(layer.base_layer, "forward", torch.sin), {}, False),
    "a wider adapter": (lambda layer: (layer.lora_A.double(), layer.lora_B.double()), {}, False),
}


@pytest.mark.parametrize("case", CHANGES)
def test_each_call_gives_what_peft_does(case):
    change, options, fuses = CHANGES[case]
    pair, x, upstream = layers(**options), tokens(6, 2).transpose(0, 1), tokens(2, 6).detach()
    for layer in pair:
        change(layer)
    ours, theirs = (results(layer, x, upstream) for layer in pair)
    assert is_fused(ours[0]) == fuses
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, expected, 1e-5)


def test_the_result_may_be_written_to_but_not_the_weight():
    (layer, stock), x = layers(), tokens(2, 5)
    ours, theirs = (torch.autograd.grad(each(x).mul_(2).sum(), x)[0] for each in (layer, stock))
    assert_near(ours, theirs, 1e-5)
    y = layer(x)
    layer.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_wrapped_model_is_reported_checkpointed_and_undone(plain):
    stock = adapted(stock_model())
    model = copy.deepcopy(stock)
    assert "adapter * (4): " in str(optimize(model))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_fused_step(model, stock)
    layer, x = model.get_decoder().layers[0].self_attn.o_proj, torch.randn(3, 32)
    assert is_fused(layer(x))
    unoptimize(model)
    assert not is_fused(layer(x))
