"""PEFT's LoRA on an optimised model's linear layers, against its formula in float64 and against PEFT's own code."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

peft = pytest.importorskip("peft")

from moe_ops._ops.layer.linear import adapted_linear  # noqa: E402
from moe_ops.integrations.transformers import optimize, unoptimize  # noqa: E402

from ..support import KERNEL_DEVICE  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import assert_fused_step, stock_model  # noqa: E402

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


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
    return "adapted_linear" in y.grad_fn.name()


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


def operands(device, dtype, stored, leading, width, cols, rank):
    def random(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    a, b = random(rank, width, dtype=stored) / width**0.5, random(rank, cols, dtype=stored).T / rank**0.5
    return random(*leading, width), random(cols, width) / width**0.5, random(cols), a, b, random(*leading, cols)


def check_step(x, w, bias, a, b, upstream, trained="xab", dropped=None):
    named = dict(x=x, a=a, b=b, d=dropped)
    exact = {name: each.detach().double().requires_grad_() for name, each in named.items() if each is not None}
    leaves = [named[name].requires_grad_() for name in trained]
    ours = adapted_linear(x, dropped, w, bias, a, b, 0.75)
    theirs = exact["x"] @ w.double().T + bias + 0.75 * exact.get("d", exact["x"]) @ exact["a"].T @ exact["b"].T
    expected = torch.autograd.grad(theirs, [exact[name] for name in trained], upstream.double())
    for one, other in zip((ours, *torch.autograd.grad(ours, leaves, upstream)), (theirs, *expected), strict=True):
        assert_near(one, other, 2 * torch.finfo(w.dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "stored", "leading", "width", "cols", "rank"),
    [
        (BF16, FP32, (2, 135), 256, 384, 16),
        (BF16, BF16, (), 40, 700, 3),
        (FP16, FP32, (33,), 301, 7, 24),
        (BF16, FP32, (5, 1, 4), 130, 200, 32),
        (FP16, FP16, (1,), 1, 1, 1),
        *[
            pytest.param(BF16, FP32, (1, rows), 2048, 4096, rank, marks=pytest.mark.gpu)
            for rows, rank in [(1, 8), (901, 16), (3500, 16), (5003, 32), (16385, 8)]
        ],
    ],
)
def test_the_kernels(kernels, dtype, stored, leading, width, cols, rank):
    check_step(*operands(kernels.device, dtype, stored, leading, width, cols, rank))
    assert kernels.launched == ["low_rank", "low_rank", "narrow_wgrad"]


@pytest.mark.parametrize(
    ("trained", "backward"),
    [("x", ["low_rank"]), ("b", ["narrow_wgrad"]), ("a", ["low_rank", "narrow_wgrad"]), ("xd", ["low_rank"])],
)
def test_backward_launches_only_what_is_wanted(kernels, trained, backward):
    x, *others = operands(kernels.device, BF16, FP32, (3, 7), 48, 80, 8)
    dropped = torch.randn(x.shape, device=kernels.device) if "d" in trained else None
    check_step(x.transpose(0, 1).contiguous().transpose(0, 1), *others, trained, dropped)
    assert kernels.launched == ["low_rank", *backward]


def test_what_the_kernels_leave_to_pytorch(kernels):
    for leading, rank in ((4,), 33), ((0, 2), 8):
        check_step(*operands(kernels.device, BF16, FP32, leading, 16, 24, rank))
    x, w, bias, a, b, _ = operands(kernels.device, BF16, FP32, (4,), 16, 24, 8)
    for factors in (a[:, :8], b), (a, b[:16]), (a[:4], b):
        with pytest.raises(RuntimeError):
            adapted_linear(x, None, w, bias, *factors, 1.0)
    assert not kernels.launched
    kernels.allow_no_kernel()


def test_a_mode_in_backward_sees_the_factors_products(kernels):
    x, w, bias, a, b, upstream = operands(kernels.device, BF16, FP32, (5,), 16, 24, 3)
    y = adapted_linear(x, None, w, bias, a.requires_grad_(), b.requires_grad_(), 1.0)
    fused = torch.autograd.grad(y, (a, b), upstream, retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        watched = torch.autograd.grad(y, (a, b), upstream)
    assert counter.get_total_flops() == 2 * 5 * 3 * (24 + 16 + 24)
    for one, other in zip(watched, fused, strict=True):
        assert_near(one, other, 2**-6)


def test_a_new_adapter_changes_no_bit(kernels):
    x, w, bias, a, b, _ = operands(kernels.device, BF16, FP32, (2, 9), 64, 96, 8)
    assert torch.equal(adapted_linear(x, None, w, bias, a, b.zero_(), 2.0), torch.nn.functional.linear(x, w, bias))


def test_a_checkpointed_model_in_mixed_precision(kernels):
    stock = adapted(stock_model(device=kernels.device).to(BF16))
    optimize(model := copy.deepcopy(stock), exclude=["experts", "router", "norm", "rotary", "loss"])
    results, x = [], tokens(2, 5, dtype=BF16)
    for each in (model, stock):
        attention = each.get_decoder().layers[0].self_attn
        chain = torch.nn.Sequential(attention.q_proj, attention.o_proj)
        with torch.autocast(kernels.device, BF16):
            y = checkpoint(chain, x, use_reentrant=False)
        trained = [x, *(factor for factor in chain.parameters() if factor.requires_grad)]
        results.append((y, *torch.autograd.grad(y.float().square().sum(), trained)))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 2**-5)
    assert kernels.launched.count("low_rank") == 6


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
