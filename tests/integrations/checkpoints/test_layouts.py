"""Each publisher's layout, against the stock model on the weights as their owner dequantises them."""

import shutil
from pathlib import Path

import pytest
import torch

import moe_ops

pytest.importorskip("transformers")

import transformers
from safetensors.torch import load_file

from moe_ops.integrations.transformers import load_packed, optimize, save_merged, save_packed

from ...support.compare import assert_near, relative_error
from ...support.hf_models import batch, experts_of, stock_model
from ...support.packed_models import assert_loads_back, with_lora
from ...support.published import SIZES, by_blocks, compressed, publish, publish_linear, rewrite, tensors_in

PUBLISHED = Path(__file__).parents[2] / "fixtures" / "published"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E8M0 = torch.float8_e8m0fnu


def check(folder, scratch, format, tokens, logits, *, tolerance=2e-5, writes_back=True):
    """It loads packed, is saved in our layout, and with nothing merged into it is written back as it came."""
    model, report = load_packed(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    assert {each.format for each in experts_of(model).packed_weights.values()} == {format}
    assert_near(model(tokens).logits, logits, tolerance)
    if writes_back:
        assert save_merged(model, scratch / "same", quantized=True) == (0, 0)
        before, after = tensors_in(folder), tensors_in(scratch / "same")
        assert {name: (each.shape, each.dtype) for name, each in after.items()} == {
            name: (each.shape, each.dtype) for name, each in before.items()
        }
        assert torch.equal(load_packed(scratch / "same", dtype=torch.float32)(tokens).logits, model(tokens).logits)
    save_packed(model, scratch / "packed")
    assert torch.equal(load_packed(scratch / "packed")(tokens).logits, model(tokens).logits)
    return model


def check_against(stock, folder, format, **options):
    tokens = batch()["input_ids"]
    return check(folder, folder, format, tokens, stock(tokens).logits, **options)


@pytest.mark.every_version
@pytest.mark.parametrize("name", sorted(each.parent.name for each in PUBLISHED.glob("*/config.json")))
def test_what_modelopt_awq_and_gptq_wrote(plain, tmp_path, name):
    expected = load_file(PUBLISHED / name / "expected.safetensors")
    format = "int4" if name == "awq" else name.split("-")[1]
    check(PUBLISHED / name, tmp_path, format, expected["tokens"], expected["logits"])


@pytest.mark.parametrize("with_nan", [False, True])
def test_every_fp8_code_of_a_dense_layer(tmp_path, with_nan):
    publish(stock_model(**SIZES), tmp_path, by_blocks((128, 128)), FP8, by_blocks((128, 128)))
    codes, name = torch.arange(64 * 64).view(64, 64).to(torch.uint8), "model.layers.0.self_attn.q_proj.weight"
    data = (codes if with_nan else codes.where(codes & 127 != 127, 0)).view(torch.float8_e4m3fn)
    rewrite(tmp_path, lambda state: state.update({name: data, name + "_scale_inv": torch.full((1, 1), 0.37)}))
    weight = load_packed(tmp_path).state_dict()[name]
    torch.testing.assert_close(weight, data.float() * 0.37, rtol=0, atol=0, equal_nan=True)


def test_modelopts_block_scales_have_four_dimensions(plain, tmp_path):
    def quantize(dense):
        tensors, rounded = by_blocks((32, 32), "weight_scale")(dense)
        return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, rounded

    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32}
    check_against(publish(stock_model(**SIZES), tmp_path, quantize, settings, quantize), tmp_path, "fp8")


def test_the_report_says_what_runs_unquantised():
    report = str(optimize(load_packed(PUBLISHED / "modelopt-fp8-cache-granite")))
    assert "quantises its activations and cache" in report
    assert "activations" not in str(optimize(load_packed(PUBLISHED / "gptq-int4")))


@pytest.mark.parametrize("variant", ["gptq_v2", "gptqmodel", "auto-round", "quantize_config.json"])
def test_gptqs_other_spellings(plain, tmp_path, variant):
    folder = Path(shutil.copytree(PUBLISHED / "gptq-int4-zero-points", tmp_path / "copy"))
    settings = dict(quant_method="gptq", bits=4, group_size=32, sym=False)

    def second_version(state):
        state.update({name: each + 0x11111111 for name, each in state.items() if name.endswith("qzeros")})

    if variant == "gptq_v2":
        rewrite(folder, second_version, quantization_config=settings | {"checkpoint_format": variant})
    elif variant == "gptqmodel":
        rewrite(folder, quantization_config=settings | {"meta": {"quantizer": ["gptqmodel:5.0"]}})
    elif variant == "auto-round":
        rewrite(
            folder, quantization_config=settings | {"quant_method": variant, "packing_format": "auto_round:auto_gptq"}
        )
    else:
        rewrite(folder, quantization_config=None)
        (folder / variant).write_text('{"bits": 4, "group_size": 32, "sym": false}')
    expected = load_file(folder / "expected.safetensors")
    assert_near(load_packed(folder)(expected["tokens"]).logits, expected["logits"], 2e-5)
    rewrite(folder, quantization_config=settings | {"sym": True})
    with pytest.raises(ValueError, match="the config calls them symmetric"):
        load_packed(folder)


_TOKENS = dict(num_bits=8, type="float", strategy="token", dynamic=True)
_MX = dict(type="float", strategy="group", group_size=32, scale_dtype=torch.uint8)
COMPRESSED = {
    "nvfp4": (
        "nvfp4",
        "nvfp4-pack-quantized",
        dict(num_bits=4, type="float", strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn),
    ),
    "mxfp4": ("mxfp4", "mxfp4-pack-quantized", dict(num_bits=4, **_MX)),
    "mxfp8": ("mxfp8", "mxfp8-quantized", dict(num_bits=8, **_MX)),
    "fp8 rows": ("fp8", "float-quantized", dict(type="float", strategy="channel", activations=_TOKENS)),
    "fp8 tensor": ("fp8", "float-quantized", dict(type="float", strategy="tensor")),
    "fp8 blocks": ("fp8", "float-quantized", dict(type="float", strategy="block", block_structure=[32, 32])),
    "int8 rows": ("int8", "int-quantized", dict(strategy="channel")),
    "int8 tensor": ("int8", "int-quantized", dict(strategy="tensor")),
    "int8 in words": ("int8", "pack-quantized", dict(strategy="group", group_size=32)),
    "int8 zero points": ("int8", "pack-quantized", dict(strategy="channel", symmetric=False)),
    "int8 one zero point": ("int8", "int-quantized", dict(strategy="tensor", symmetric=False)),
    "int4 by 16": ("int4", "pack-quantized", dict(num_bits=4, strategy="group", group_size=16)),
    "int4 rows": ("int4", "pack-quantized", dict(num_bits=4, strategy="channel")),
    "int4 zero points": ("int4", "pack-quantized", dict(num_bits=4, strategy="group", group_size=32, symmetric=False)),
}


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("name", "family"),
    [*((name, "qwen3_moe") for name in COMPRESSED), ("nvfp4", "granitemoe"), ("int4 zero points", "granitemoe")],
)
def test_compressed_tensors(plain, tmp_path, name, family):
    pytest.importorskip("compressed_tensors")
    format, layout, arguments = COMPRESSED[name]
    quantize, settings = compressed(layout, **arguments)
    stock = publish(stock_model(family, **SIZES), tmp_path, quantize, settings, quantize)
    # It dequantises NVFP4 in bf16.
    check_against(stock, tmp_path, format, tolerance=0.01 if format == "nvfp4" else 2e-5)


@pytest.mark.every_version
def test_compressed_tensors_with_a_group_for_each_kind_of_layer(plain, tmp_path):
    pytest.importorskip("compressed_tensors")
    experts, settings = compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)
    others, more = compressed("pack-quantized", strategy="channel", symmetric=False)
    settings["config_groups"]["group_1"] = more["config_groups"]["group_0"]
    stock = publish(stock_model(**SIZES), tmp_path, experts, settings | {"format": "mixed-precision"}, others)
    check_against(stock, tmp_path, "int4")


def in_fp4(scale, dtype=E8M0):
    def quantize(dense):
        w = moe_ops.quantize_weight(dense[None], "mxfp4")
        return {"weight": w.data[0].view(torch.int8), scale: w.scale[0].view(E8M0).to(dtype)}, w.dequantize(
            torch.float32
        )[0]

    return quantize


_V4 = dict(n_routed_experts=4, q_lora_rank=32, o_lora_rank=16, o_groups=2, head_dim=32, num_key_value_heads=1)
_V4 |= dict(layer_types=["sliding_attention"], mlp_layer_types=["moe"], partial_rotary_factor=0.25)
_INKLING = dict(n_routed_experts=4, head_dim=16, mlp_layer_types=["sparse"], unpadded_vocab_size=56)
_MXFP8, _E8M0_BLOCKS = FP8 | {"weight_block_size": [1, 32]}, by_blocks((128, 128), "scale", E8M0)
# The family and its settings, the format, the checkpoint's settings, and what quantises the experts and the rest.
FP8_LAYOUTS = {
    "DeepSeek-V4-Base": (
        "deepseek_v4",
        _V4,
        "fp8",
        FP8 | {"scale_fmt": "ue8m0"},
        by_blocks((128, 128), "scale"),
        _E8M0_BLOCKS,
    ),
    "DeepSeek-V4-Flash": ("deepseek_v4", _V4, "mxfp4", FP8 | {"expert_dtype": "fp4"}, in_fp4("scale"), _E8M0_BLOCKS),
    "fp4 with fp32 scales": ("mixtral", {}, "mxfp4", FP8, in_fp4("weight_scale_inv", torch.float32), None),
    "MiniMax-M3": (
        "mixtral",
        {},
        "mxfp8",
        _MXFP8 | {"quant_method": "mxfp8"},
        *[by_blocks((1, 32), exponents=torch.uint8)] * 2,
    ),
    "Inkling 2": ("inkling2_text", _INKLING, "mxfp8", _MXFP8, by_blocks((1, 32), "weight_scale", torch.uint8), None),
    "a gate that ends within a block": (
        "qwen3_moe",
        dict(hidden_size=160, moe_intermediate_size=192),
        "fp8",
        FP8,
        *[by_blocks((128, 128))] * 2,
    ),
    "Mistral": (
        "mixtral",
        {},
        "fp8",
        FP8 | {"weight_block_size": None, "activation_scheme": "static"},
        *[by_blocks(None, "qscale_weight")] * 2,
    ),
    "fbgemm": (
        "mixtral",
        dict(intermediate_size=64),
        "fp8",
        {"quant_method": "fbgemm_fp8"},
        *[by_blocks((1, 64), "weight_scale")] * 2,
    ),
    "transposed experts": (
        "gpt_oss",
        dict(intermediate_size=64),
        "fp8",
        FP8 | {"weight_block_size": [32, 64]},
        by_blocks((32, 64)),
        None,
    ),
}


@pytest.mark.every_version
@pytest.mark.parametrize("name", FP8_LAYOUTS)
def test_what_transformers_reads_as_fp8(plain, tmp_path, name):
    family, sizes, format, settings, experts, others = FP8_LAYOUTS[name]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    stock = publish(stock_model(family, **SIZES | sizes), tmp_path, experts, settings, others)
    check_against(stock, tmp_path, format)
    if name.startswith(("DeepSeek", "MiniMax", "fp4")):
        config = transformers.FineGrainedFP8Config(dequantize=True)
        theirs = type(stock).from_pretrained(tmp_path, quantization_config=config, experts_implementation="eager")
        torch.testing.assert_close(theirs.state_dict(), stock.state_dict(), rtol=0.01, atol=0, check_dtype=False)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "granitemoe"])
def test_experts_as_linear_layers_in_a_family_that_stacks_them(plain, tmp_path, family):
    dense = stock_model(family, **SIZES)
    stock = publish_linear(dense, tmp_path, by_blocks((128, 128)), FP8)
    check_against(stock, tmp_path, "fp8")
    dense.save_pretrained(tmp_path / "stacked")
    publish_linear(dense, tmp_path / "linear", None, None)
    states = [load_packed(tmp_path / each, quantize="int8").state_dict() for each in ("linear", "stacked")]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_experts_that_the_quantiser_left_out(plain, tmp_path):
    dense, calls = stock_model(num_hidden_layers=3, **SIZES), iter(range(100))

    def some(matrix):
        """Of a layer's 12 matrices: all of the first, one of the second, and none of the third."""
        return by_blocks((128, 128))(matrix) if next(calls) < 13 else ({"weight": matrix}, matrix)

    stock, tokens = publish(dense, tmp_path, some, FP8), batch()["input_ids"]
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.experts\.down_proj is dequantised"):
        model = load_packed(tmp_path)
    assert [layer.mlp.experts.down_proj.numel() > 0 for layer in model.model.layers] == [False, True, True]
    assert_near(model(tokens).logits, stock(tokens).logits, 2e-5)
    assert_loads_back(model, tmp_path / "packed", save_packed)


@pytest.mark.every_version
@pytest.mark.parametrize("kind", ["nf4", "nested", "int8"])
def test_bitsandbytes(plain, tmp_path, kind):
    bnb = pytest.importorskip("bitsandbytes.functional")

    def quantize(dense):
        if kind == "int8":
            data, largest, _ = bnb.int8_vectorwise_quant(dense.half())
            return {"weight": data, "SCB": largest}, bnb.int8_vectorwise_dequant(data, largest)
        data, state = bnb.quantize_4bit(dense, quant_type="nf4", blocksize=64, compress_statistics=kind == "nested")
        parts = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
        return {"weight": data, **parts}, bnb.dequantize_4bit(data, state)

    options = dict(load_in_8bit=True) if kind == "int8" else dict(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    settings = transformers.BitsAndBytesConfig(**options).to_dict()
    stock = publish(stock_model(**SIZES | dict(moe_intermediate_size=64)), tmp_path, quantize, settings, quantize)
    check_against(stock, tmp_path, "int8" if kind == "int8" else "nf4")


@pytest.mark.every_version
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_torchao(plain, tmp_path, format):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    stock = stock_model(**SIZES).eval()
    kind, config = (
        (ao.Float8Tensor, ao.Float8WeightOnlyConfig())
        if format == "fp8"
        else (ao.Int8Tensor, ao.Int8WeightOnlyConfig())
    )
    state = stock.state_dict()
    for name, dense in list(state.items()):
        if name.endswith(("_proj", "q_proj.weight")):
            state[name] = kind.from_hp(dense, granularity=ao.PerRow())
            dense.copy_(state[name].dequantize())
    stock.save_pretrained(tmp_path)

    def flatten(stored):
        stored.clear()
        stored.update(flatten_tensor_state_dict(state)[0])

    rewrite(tmp_path, flatten, quantization_config=transformers.TorchAoConfig(config).to_dict())
    check_against(stock, tmp_path, format, writes_back=False)


@pytest.mark.parametrize("name", ["modelopt-nvfp4-mixed", "modelopt-fp8-gpt_oss", "awq", "gptq-int8"])
def test_an_update_is_rounded_into_the_sources_layout(plain, tmp_path, recwarn, name):
    model = with_lora(load_packed(PUBLISHED / name), lora_alpha=16)
    rounding = save_merged(model, tmp_path / "rounded", quantized=True)
    save_merged(model, tmp_path / "exact", dtype=torch.float32)
    exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exact").state_dict()
    before, after = (load_packed(each).dequantize().state_dict() for each in (PUBLISHED / name, tmp_path / "rounded"))
    keys = [key for key in exact if key.endswith(("_proj", "_proj.weight"))]
    exact, before, after = (torch.cat([state[key].flatten() for key in keys]) for state in (exact, before, after))
    assert rounding == pytest.approx((relative_error(before, exact), relative_error(after, exact)), rel=1e-3)
    assert 0 < rounding.error < rounding.update
    assert any("rounding has changed" in str(each.message) for each in recwarn) == (
        rounding.error > rounding.update / 2
    )
    assert (tmp_path / "rounded" / "hf_quant_config.json").exists() == name.startswith("modelopt")
