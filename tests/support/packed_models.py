"""What the tests of transformers models with quantised experts share."""

import pytest
import torch
import transformers

from moe_ops.integrations.transformers import load_packed, optimize

from .compare import assert_near
from .hf_models import COMMON, batch

PROJECTIONS = ("gate_up_proj", "down_proj")


def vision_model(family, **settings):
    text = COMMON | dict(num_experts=4, moe_intermediate_size=24, head_dim=16, initializer_range=0.1) | settings
    text["rope_parameters"] = dict(rope_type="default", rope_theta=1e4, mrope_section=[1, 1, 0])
    if family == "qwen3_5_moe":
        text |= dict(layer_types=["full_attention"], shared_expert_intermediate_size=16)
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=32, patch_size=2)
    vision |= dict(num_position_embeddings=4, deepstack_visual_indexes=[])
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()


def with_lora(model, **settings):
    """With random factors, on the queries and on the experts."""
    peft = pytest.importorskip("peft")
    targets = dict(
        target_modules=["q_proj"], target_parameters=[f"experts.{name}" for name in (*PROJECTIONS, "up_proj")]
    )
    return randomized(peft.get_peft_model(model, peft.LoraConfig(**dict(r=4, lora_alpha=6) | targets | settings)))


def randomized(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def factors_of(model):
    """By the weight that they adapt, as PEFT nests its wrappers the other way around a parametrized module."""
    wrappers = {getattr(each, "parameter_name", "q_proj"): each for each in model.modules() if hasattr(each, "lora_A")}
    sides = [getattr(wrappers[name], side) for name in (*PROJECTIONS, "q_proj") for side in ("lora_A", "lora_B")]
    return [side["default"].weight for side in sides]


def assert_same_tuning(model, stock, device, left_stock=()):
    """`model` is on the device already: bitsandbytes' scales would not follow it there."""
    peft = pytest.importorskip("peft")
    targets = [f"model.layers.0.mlp.experts.{name}" for name in PROJECTIONS]
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets)
    model, stock = (peft.get_peft_model(each, config) for each in (model, stock.to(device)))
    assert {entry.kind for entry in optimize(model).entries if not entry.optimized} == set(left_stock)
    ours, theirs = factors_of(model), factors_of(stock)
    with torch.no_grad():
        for mine, other in zip(ours, theirs, strict=True):
            assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
            mine.copy_(other.normal_(0, 0.2))
    inputs = batch(device)
    output, expected = model(**inputs), stock(**inputs).loss
    assert output.logits.shape[-1] == 0
    assert_near(output.loss, expected, 1e-5)
    for pair in zip(torch.autograd.grad(output.loss, ours), torch.autograd.grad(expected, theirs), strict=True):
        assert_near(*pair, 1e-3)
    with pytest.raises(NotImplementedError, match="cannot merge"):
        model.merge_adapter()


def assert_loads_back(model, folder, save):
    save(model, folder)
    again, tokens = load_packed(folder, device_map=model.device), batch(model.device)["input_ids"]
    for each in (again, model):
        optimize(each)
    assert torch.equal(again(tokens).logits, model(tokens).logits)
    return again


def detail_of_experts(model):
    return next(entry.detail for entry in optimize(model).entries if entry.kind == "experts")


def assert_compiles_whole(model, stock):
    optimize(model)
    inputs = batch()
    assert_near(torch.compile(model, backend="eager", fullgraph=True)(**inputs).loss, stock(**inputs).loss, 1e-5)
