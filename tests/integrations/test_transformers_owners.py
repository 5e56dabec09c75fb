"""Experts that transformers, torchao or bitsandbytes has quantised in memory, against its own dequantisation."""

import copy

import pytest
import torch

import moe_ops

transformers = pytest.importorskip("transformers")

from moe_ops.integrations.transformers import optimize, save_packed, unoptimize  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import batch, experts_of, stock_model  # noqa: E402
from ..support.packed_models import (  # noqa: E402
    PROJECTIONS,
    assert_compiles_whole,
    assert_loads_back,
    assert_same_tuning,
    detail_of_experts,
)


def by_transformers(experts, name):
    w = moe_ops.quantize_weight(getattr(experts, name), "fp8")
    setattr(experts, name, torch.nn.Parameter(w.data))
    setattr(experts, f"{name}_scale_inv", torch.nn.Parameter(w.scale))
    return w.dequantize(torch.float32)


def by_torchao(kind, granularity, *arguments, **options):
    def quantize(experts, name):
        ao = pytest.importorskip("torchao.quantization")
        dense = getattr(experts, name).data
        w = getattr(ao, kind).from_hp(dense, granularity=getattr(ao, granularity)(*arguments), **options)
        setattr(experts, name, torch.nn.Parameter(w, requires_grad=False))
        return w.dequantize()

    return quantize


def by_bitsandbytes(**options):
    def quantize(experts, name):
        pytest.importorskip("bitsandbytes.nn.parametrize").replace_parameter_4bit(experts, name, **options)
        return getattr(experts, name)

    return quantize


def owned(quantize, family="qwen3_moe", device="cpu"):
    """A model whose experts another library has quantised, and its twin as that library dequantises it."""
    width = 128 if quantize is by_transformers else 64
    sizes = {"hidden_size": width, "intermediate_size" if family == "gpt_oss" else "moe_intermediate_size": width}
    stock = stock_model(family, device, initializer_range=0.1, **sizes)
    model = copy.deepcopy(stock)
    if quantize is by_transformers:
        others = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        replace = transformers.integrations.replace_with_fp8_linear
        replace(model, others, transformers.FineGrainedFP8Config())
    for name in PROJECTIONS:
        setattr(experts_of(model), name, copy.deepcopy(getattr(experts_of(stock), name)))
    for name in PROJECTIONS:
        getattr(experts_of(stock), name).data = quantize(experts_of(model), name)
    return model, stock


def asymmetric(experts, name):
    mapping = pytest.importorskip("torchao.quantization").MappingType.ASYMMETRIC
    return by_torchao("Int8Tensor", "PerRow", mapping_type=mapping)(experts, name)


OWNERS = {
    "torchao zero points": ("int8", asymmetric),
    "transformers": ("fp8", by_transformers),
    "torchao fp8": ("fp8", by_torchao("Float8Tensor", "PerRow")),
    "torchao int8": ("int8", by_torchao("Int8Tensor", "PerRow")),
    "torchao per tensor": ("int8", by_torchao("Int8Tensor", "PerTensor")),
    "torchao transposed": ("fp8", by_torchao("Float8Tensor", "PerRow", 1), "gpt_oss"),
    "bitsandbytes": ("nf4", by_bitsandbytes()),
    "bitsandbytes nested": ("nf4", by_bitsandbytes(compress_statistics=True)),
    "bitsandbytes transposed": ("nf4", by_bitsandbytes(), "gpt_oss"),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_another_librarys_experts_are_tuned_as_they_are(path, tmp_path, owner):
    format, *how = OWNERS[owner]
    model, stock = owned(*how, device=path.device)
    keys = list(model.state_dict())
    assert detail_of_experts(model) == f"moe_ops.experts, on {format} weights"
    if path.name == "plain":
        again = assert_loads_back(model, tmp_path, save_packed)
        assert detail_of_experts(again) == detail_of_experts(model)
    assert unoptimize(model).config._experts_implementation == "eager" and list(model.state_dict()) == keys
    # bitsandbytes keeps PyTorch's checkpoints. So does any gpt-oss, whose report has no line for them.
    left_stock = ["checkpointing"] if owner in ("bitsandbytes", "bitsandbytes nested") else []
    assert_same_tuning(model, stock, path.device, left_stock)
    # Blocks that run along the outputs leave the layer as separate ops.
    path.assert_ran(*(["grouped_mm"] if owner == "bitsandbytes transposed" else ["up_projection", "narrow_wgrad"]))


@pytest.mark.parametrize("owner", ["torchao int8", "bitsandbytes nested"])
def test_it_compiles_whole(plain, owner):
    assert_compiles_whole(*owned(OWNERS[owner][1]))


VARIANTS = {
    "block_size=[1, 1, 32]": by_torchao("Int8Tensor", "PerGroup", 32),
    "data in torch.float8_e5m2": by_torchao("Float8Tensor", "PerRow", float8_dtype=torch.float8_e5m2),
    "quant_type='fp4'": by_bitsandbytes(quant_type="fp4"),
    "blocksize=128": by_bitsandbytes(blocksize=128),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_stays_stock_and_is_named(variant):
    model, _ = owned(VARIANTS[variant])
    assert detail_of_experts(model).endswith(f"with {variant}") and model.config._experts_implementation == "eager"


def test_fp8_variants(plain, tmp_path):
    (model, stock), tokens = owned(by_transformers), batch()["input_ids"]
    optimize(model)
    experts = experts_of(model)
    experts.limit = 0.1
    assert not torch.allclose(model(tokens).logits, stock(tokens).logits, atol=1e-2)
    experts.limit = 1e9
    assert_near(model(tokens).logits, stock(tokens).logits, 1e-4)
    model.lm_head.to(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match=r"only the experts may be quantised, but lm_head\.weight"):
        save_packed(model, tmp_path)
    experts.block_size = (64, 64)
    with pytest.raises(NotImplementedError, match=r"weight_block_size=\(64, 64\)"):
        model(tokens)
    experts.activation_scheme = "static"
    assert detail_of_experts(model).endswith("activation_scheme='static'")
