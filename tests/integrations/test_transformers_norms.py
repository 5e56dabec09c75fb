"""The norms' kernels, and the residuals that they add."""

import copy
import functools
import itertools
import weakref

import pytest
import torch

transformers = pytest.importorskip("transformers")

from moe_ops._ops.layer.norm import can_normalize, normalize  # noqa: E402
from moe_ops.integrations.transformers import optimize  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import assert_same_step, batch, stock_model  # noqa: E402
from ..support.ragged import FAMILIES  # noqa: E402

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OTHERS = ["experts", "router", "rotary", "loss"]


@pytest.mark.filterwarnings("ignore:invalid value")  # of the interpreter, in masked rows where `eps` is 0
@pytest.mark.parametrize(
    ("dtype", "added", "rows", "width", "is_trained", "eps"),
    [
        (BF16, BF16, 5, 2880, False, 1e-6),
        (BF16, None, 70, 128, True, 0.5),
        (FP16, FP16, 9, 1000, True, 1e-6),
        (FP32, BF16, 3, 12, True, 0.0),
        (FP32, None, 2, 16384, False, 1e-6),
    ],
)
def test_the_kernels(kernels, dtype, added, rows, width, is_trained, eps):
    def random(*shape, dtype=dtype):
        return torch.randn(shape, device=kernels.device).to(dtype)

    for count, is_residual in ((rows, True), (1, False)):
        x, weight = random(count, 2, width).transpose(0, 1).requires_grad_(), random(width).requires_grad_(is_trained)
        addend = added and random(2, count, width, dtype=added).requires_grad_()
        assert can_normalize(x, addend, weight)
        ours = normalize(x, addend, weight, eps, is_residual)
        rounded = x if addend is None else x + addend
        total, gains = (each.detach().double().requires_grad_() for each in (rounded, weight))
        theirs = (total * (total.square().mean(2, keepdim=True) + eps).rsqrt() * gains, total)[: len(ours)]
        seeds = [random(2, count, width) for _ in ours]
        torch.autograd.backward(ours, seeds)
        torch.autograd.backward(theirs, [each.double() for each in seeds])
        pairs = [*zip(ours, theirs, strict=True), (x.grad, total.grad)]
        pairs += [(addend.grad, total.grad)] if added else []
        for one, other in pairs + [(weight.grad, gains.grad)] * is_trained:
            assert_near(one.double(), other, max(torch.finfo(one.dtype).eps, 2e-6))
    assert kernels.launched == ["norm", "norm_backward"] * 2


def test_what_the_kernels_leave_to_pytorch(kernels):
    def takes(shape=(3, 8), dtype=BF16, addend=None, width=8, gains=BF16):
        x, weight = torch.ones(shape, dtype=dtype), torch.ones(width, dtype=gains)
        return can_normalize(*[None if each is None else each.to(kernels.device) for each in (x, addend, weight)])

    assert takes()
    assert not takes((0, 8)) and not takes((1, 16385), width=16385) and not takes(width=1) and not takes(gains=FP32)
    assert not takes(dtype=torch.float64, gains=torch.float64)
    assert not takes(addend=torch.ones(3, 8)) and not takes(addend=torch.ones(1, 8, dtype=BF16))
    kernels.allow_no_kernel()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 2048])
def test_a_row_has_the_same_bits_anywhere_in_a_batch(width):
    x, addend, weight = (torch.randn(shape, device="cuda").to(BF16) for shape in ((4099, width), (4099, width), width))
    whole = normalize(x, addend, weight, 1e-6, False)[0]
    for start, end in itertools.combinations((0, 1, 3, 22, 4099), 2):
        assert torch.equal(normalize(x[start:end], addend[start:end], weight, 1e-6, False)[0], whole[start:end])


def pair(device, family="qwen3_moe"):
    stock = stock_model(family, device, **FAMILIES.get(family, {}))
    for name, parameter in stock.named_parameters():
        if "norm" in name or not parameter.any():
            parameter.data.normal_("norm" in name, 0.3)
    optimize(model := copy.deepcopy(stock), exclude=OTHERS)
    return model, stock


def residuals_added(model, stock, monkeypatch, device):
    """Compares a step with stock's. For each norm that took the residual, whether it added to it."""
    calls = []
    monkeypatch.setattr(
        "moe_ops.integrations.transformers._patches.layers.normalize",
        lambda x, addend, *rest: calls.append(addend is not None) or normalize(x, addend, *rest),
    )
    assert_same_step(model, stock, batch(device))
    return calls


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "olmoe", "deepseek_v3", "gpt_oss", "granitemoe"])
def test_a_layers_norms_take_its_residuals(kernels, monkeypatch, family):
    """Granite scales what it adds."""
    added = residuals_added(*pair(kernels.device, family), monkeypatch, kernels.device)
    assert added == ([] if family == "granitemoe" else [False, True])
    kernels.assert_ran("norm", "norm_backward")


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_them(kernels, monkeypatch, is_reentrant):
    model, stock = pair(kernels.device)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert residuals_added(model.train(), stock, monkeypatch, kernels.device) == [False, True] * 2


def test_a_checkpoint_keeps_nothing_from_within_the_layer(kernels):
    (model, _), seen = pair(kernels.device), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layer = model.train().model.layers[0]
    layer.self_attn.register_forward_hook(lambda module, args, output: seen.append(weakref.ref(output[0])))
    layer.mlp.register_forward_pre_hook(lambda module, args: seen.append(weakref.ref(args[0])))
    loss = model(**batch(kernels.device)).loss
    assert loss.requires_grad and [each() for each in seen] == [None, None]


@pytest.mark.parametrize("name", ["input_layernorm", "post_attention_layernorm"])
@pytest.mark.parametrize("change", ["hook", "pre-hook", "forward"])
def test_a_norm_that_other_code_changes_is_called(kernels, monkeypatch, name, change):
    models = pair(kernels.device)
    for model in models:
        norm = model.model.layers[0].get_submodule(name)
        if change == "hook":
            norm.register_forward_hook(lambda module, args, output: output * 2)
        elif change == "pre-hook":
            norm.register_forward_pre_hook(lambda module, args: args[0] + 1)
        else:
            norm.forward = torch.tanh
    assert residuals_added(*models, monkeypatch, kernels.device) == [name == "input_layernorm"]


@pytest.mark.parametrize("is_later", [False, True])
def test_a_wrapper_of_the_class_gets_the_layer_itself(kernels, monkeypatch, is_later):
    models = pair(kernels.device)
    kind = type(layer := models[0].model.layers[0])
    forward = kind.forward

    @functools.wraps(forward)
    def noting(self, *args, **kwargs):
        self.was_called = True
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", noting)
    if not is_later:
        optimize(models[0], exclude=OTHERS)
    assert residuals_added(*models, monkeypatch, kernels.device) == [] and layer.was_called
