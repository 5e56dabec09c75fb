"""The rotary embedding in one launch, and attention that plans for no length."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.integrations.sdpa_attention import sdpa_attention_forward  # noqa: E402

from moe_ops._ops.layer.rotary import can_rotate, rotate  # noqa: E402
from moe_ops.integrations.transformers import _attention, optimize  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import assert_same_step, batch, stock_model  # noqa: E402
from ..support.ragged import FAMILIES, MASKS, model_pair, ragged  # noqa: E402


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "turned", "tables"),
    [(torch.float32, 3, 12, 12, 1), (torch.bfloat16, 18, 16, 16, 2), (torch.float16, 2, 22, 6, 2)],
)
def test_the_rotary_kernel(kernels, dtype, heads, width, turned, tables):
    def random(*shape):
        return torch.randn(shape, device=kernels.device).to(dtype)

    def reference(x):
        partners = torch.cat([-x[..., turned // 2 : turned], x[..., : turned // 2]], 3)
        return torch.cat([x[..., :turned] * cos[:, None] + partners * sin[:, None], x[..., turned:]], 3)

    for length in (3, 1):
        inputs = (
            random(2, length, heads, width).transpose(1, 2).requires_grad_(),
            random(2, 2, length, width).requires_grad_(),
        )
        cos, sin, seeds = (
            random(tables, length, turned),
            random(tables, length, turned),
            [random(*x.shape) for x in inputs],
        )
        assert can_rotate(*inputs, cos, sin, takes_part=True)
        assert can_rotate(*inputs, cos, sin, takes_part=False) == (turned == width)
        exact = [each.detach().double().requires_grad_() for each in inputs]
        ours, theirs = rotate(*inputs, cos, sin, False), [reference(each) for each in exact]
        grads = (
            torch.autograd.grad(ours, inputs, seeds),
            torch.autograd.grad(theirs, exact, [x.double() for x in seeds]),
        )
        for one, other in zip((*ours, *grads[0]), (*theirs, *grads[1]), strict=True):
            assert_near(one.double(), other, torch.finfo(dtype).eps)
    kernels.assert_ran("rotary")


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_only_the_optimised_model_rotates_in_one_launch(kernels, family):
    options = {"exclude": ["experts", "router", "norm", "loss"]}
    model, stock, _ = model_pair(family, kernels.device, options=options, num_hidden_layers=1)
    assert_same_step(model, stock, batch(kernels.device))
    assert kernels.launched == ["rotary"] * 2


def test_other_rotations_stay_stock(plain, monkeypatch):
    def is_fused(model):
        return any(entry.kind == "rotary" for entry in optimize(model).entries)

    assert not is_fused(stock_model("ernie4_5_moe", **FAMILIES["ernie4_5_moe"]))
    model = stock_model()
    assert is_fused(model)
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    assert not is_fused(model)


def ops_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, " ".join({event.name for event in profile.events()})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [None, torch.bool, torch.bfloat16])
@pytest.mark.parametrize(
    ("length", "keys", "widths"), [(37, 37, (64, 64)), (1, 45, (64, 64)), (5, 32, (64, 64)), (21, 21, (48, 32))]
)
def test_attention_without_a_plan(kind, length, keys, widths):
    module = SimpleNamespace(is_causal=True, num_key_value_groups=4, **{_attention.MARK: 2})
    shapes = (2, 8, length, widths[0]), (2, 2, keys, widths[0]), (2, 2, keys, widths[1])
    inputs = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for shape in shapes]
    exact = [each.detach().cpu().double().requires_grad_() for each in inputs]
    allowed = (torch.rand(2, 1, length, keys) < 0.6).index_fill(3, torch.tensor(0), True)
    mask = kind and (allowed if kind is torch.bool else allowed.to(kind).log()).cuda()
    _attention.masked_rows_attend(inputs[0].device)  # which asks cuDNN once
    ours, ran = ops_of(lambda: _attention._attend(module, *inputs, mask, scaling=0.2, position_ids=None)[0])
    assert "cudnn" not in ran and ("flash" if kind is None and widths[0] == widths[1] else "efficient") in ran
    theirs = sdpa_attention_forward(module, *exact, kind and allowed, scaling=0.2)[0]
    seed = torch.randn_like(ours)
    grads = torch.autograd.grad(ours, inputs, seed), torch.autograd.grad(theirs, exact, seed.cpu().double())
    for one, other in zip((ours, *grads[0]), (theirs, *grads[1]), strict=True):
        assert_near(one.cpu().double(), other, 2e-2)


@pytest.mark.gpu
def test_an_optimised_model_never_meets_cudnn_and_leaves_it_on():
    model, stock, _ = model_pair("qwen3_moe", "cuda", dtype=torch.bfloat16, initializer_range=0.1, head_dim=64)
    inputs = ragged(MASKS["left"], "cuda")
    del inputs["labels"]
    _attention.masked_rows_attend(model.device)  # which asks cuDNN once
    logits, ran = ops_of(lambda: model(**inputs).logits)
    assert_near(logits, stock.bfloat16()(**inputs).logits, 5e-2)  # at padding too
    ran += ops_of(lambda: model.generate(inputs["input_ids"], max_new_tokens=3, use_cache=True))[1]
    ran += ops_of(lambda: copy.deepcopy(model).generate(**inputs, max_new_tokens=3, use_cache=True))[1]
    assert "cudnn" not in ran and torch.backends.cuda.cudnn_sdp_enabled()
