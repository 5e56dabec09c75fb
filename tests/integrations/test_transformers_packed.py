"""Quantised checkpoints that stay packed, against transformers on the same weights dequantised."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moe_ops

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from moe_ops.integrations.transformers import load_packed  # noqa: E402

from ..ops.gemm.test_quantized import FORMATS  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import MXFP4, batch, experts_of, save_gpt_oss, stock_model  # noqa: E402
from ..support.packed_models import assert_compiles_whole, assert_loads_back, assert_same_tuning, detail_of_experts  # noqa: E402


@pytest.fixture
def checkpoint(tmp_path):
    save_gpt_oss(tmp_path)
    return tmp_path


def dequantised(folder):
    config = transformers.Mxfp4Config(dequantize=True)
    options = dict(quantization_config=config, experts_implementation="eager")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()


def assert_saved_bit_for_bit(model, folder):
    again = assert_loads_back(model, folder, type(model).save_pretrained)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_gpt_oss_is_tuned_in_mxfp4(path, checkpoint):
    model = load_packed(checkpoint, dtype=torch.float32, device_map=path.device)
    experts = experts_of(model)
    assert sum(each.nbytes for name, each in experts.named_parameters() if "bias" not in name) == 4 * 3 * 64 * 17
    assert_same_tuning(model, dequantised(checkpoint), path.device)
    path.assert_ran("up_projection", "narrow_wgrad")


def test_gpt_oss_is_saved_as_it_came(plain, checkpoint, tmp_path_factory):
    model, folder = load_packed(checkpoint), tmp_path_factory.mktemp("saved")
    assert detail_of_experts(model) == "moe_ops.experts, on mxfp4 weights"
    model.load_state_dict(model.state_dict())
    assert_saved_bit_for_bit(model, folder)
    before, after = (load_file(each / "model.safetensors") for each in (checkpoint, folder))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert json.loads((folder / "config.json").read_text())["quantization_config"] == MXFP4


def test_gpt_oss_compiles_whole(plain, checkpoint):
    assert_compiles_whole(load_packed(checkpoint), dequantised(checkpoint))


def test_the_benchmarks_gpt_oss_learns(plain):
    pytest.importorskip("peft")
    from benchmarks import quantized

    sizes = dict(num_hidden_layers=1, hidden_size=64, intermediate_size=64, num_local_experts=4, vocab_size=64)
    model = quantized._gpt_oss("cpu", num_attention_heads=2, num_key_value_heads=2, **sizes)
    train = quantized._trainer(model, 16)
    assert train() > train() and detail_of_experts(model) == "moe_ops.experts, on mxfp4 weights"


def test_what_cannot_be_loaded_is_refused(checkpoint, tmp_path_factory):
    with pytest.raises(ValueError, match="quantize needs a dense checkpoint, got one with the quant_method 'mxfp4'"):
        load_packed(checkpoint, quantize="nf4")
    with pytest.raises(ValueError, match=r"quantize must be one of .*got 'fp4'"):
        load_packed(checkpoint, quantize="fp4")
    with pytest.raises(NotImplementedError, match="tp_plan is not supported"):
        load_packed(checkpoint, tp_plan="auto")
    rewrite(checkpoint, lambda state: state.pop("model.layers.0.mlp.experts.down_proj_scales"))
    with pytest.raises(ValueError, match=r"lacks .*down_proj_scales"):
        load_packed(checkpoint)
    stock_model(moe_intermediate_size=20).save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    with pytest.raises(NotImplementedError, match="got qwen3_moe with the quant_method None"):
        load_packed(folder)
    rewrite(folder, quantization_config=FP8)
    with pytest.raises(ValueError, match="none of the checkpoint's experts are quantised"):
        load_packed(folder)
    rewrite(folder, quantization_config=None)
    with pytest.raises(NotImplementedError, match="down_proj in 'int4': its rows have 20 weights"):
        load_packed(folder, quantize="int4")
    stock_model("llama").save_pretrained(folder)
    with pytest.raises(NotImplementedError, match="LlamaForCausalLM does not use transformers' experts interface"):
        load_packed(folder, quantize="int8")


# Their checkpoints hold each expert apart, stacks under other names, transposed stacks, and no gates.
LAYOUTS = ("qwen3_moe", "granitemoe", "gpt_oss", "mixtral", "nemotron_h", "deepseek_v3", "olmoe")


@pytest.mark.every_version
@pytest.mark.parametrize(("format", "family"), list(zip(FORMATS, LAYOUTS, strict=True)))
def test_quantising_while_loading(plain, tmp_path, format, family):
    stock, tokens = stock_model(family).eval(), batch()["input_ids"]
    stock.save_pretrained(tmp_path / "dense")
    model, experts = load_packed(tmp_path / "dense", quantize=format), experts_of(stock)
    for name, dense in experts.named_parameters():
        if dense.ndim == 3:
            dense = dense.data.mT if experts.is_transposed else dense.data
            w = moe_ops.quantize_weight(dense, format)
            dense.copy_(w.dequantize(torch.float32))
            assert getattr(experts_of(model), name).numel() == 0
            assert getattr(experts_of(model), name + "_blocks").nbytes == w.data.nbytes
    assert_near(model(tokens).logits, stock(tokens).logits, 1e-4)
    assert_saved_bit_for_bit(model, tmp_path / "packed")


class LiveStacks(TorchDispatchMode):
    """The most bytes that were ever alive in stacks of bf16 matrices."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if function in (torch.ops.aten.stack.default, torch.ops.aten.cat.default) and out.dtype == torch.bfloat16:
            self.storages.add(out.untyped_storage())
            self.peak = max(self.peak, sum(each.nbytes() for each in self.storages))
        return out


def test_the_dense_experts_are_never_all_held(plain, tmp_path):
    stock = stock_model(num_hidden_layers=4).bfloat16()
    stock.save_pretrained(tmp_path / "dense")
    with LiveStacks() as live:
        model = load_packed(tmp_path / "dense", quantize="int8", use_cache=True)
    one = experts_of(stock).gate_up_proj.nbytes
    assert one <= live.peak <= 2 * one and model.config.use_cache
    assert_saved_bit_for_bit(model, tmp_path / "packed")

    config = transformers.AutoConfig.from_pretrained(tmp_path / "packed")
    del config.quantization_config
    with pytest.raises(RuntimeError, match="mismatch"):
        type(stock).from_pretrained(tmp_path / "packed", config=config)
    with pytest.raises(TypeError, match="a cast of the model has changed its quantised gate_up_proj"):
        model.to(torch.bfloat16)(**batch())
    model.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="only with experts_implementation='moe_ops'"):
        model(**batch())


def rewrite(folder, change=lambda state: None, **settings):
    state = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(state)
    (folder / "model.safetensors").unlink()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}


def int4(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS | weights}},
        "ignore": ["lm_head"],
    }


def shipped(folder, format, **settings):
    """Saves a model with each projection quantised by itself, as these checkpoints are. Returns it dequantised."""
    sizes = dict(hidden_size=128, moe_intermediate_size=128, initializer_range=0.1) | settings
    stock = stock_model(**sizes)
    stock.generation_config.max_new_tokens = 3
    stock.save_pretrained(folder / "dense")
    stock.save_pretrained(folder)
    parts = {}

    def rounded(state):
        for name in [name for name in state if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
            w = moe_ops.quantize_weight(state[name][None], format)
            state[name] = w.dequantize(torch.float32)[0]
            data, scale, shape = w.data[0], w.scale[0], torch.tensor(w.shape[1:])
            if format == "fp8":
                parts[name] = {name: data, name + "_scale_inv": scale}
            else:
                parts[name] = {name + "_packed": data, name + "_scale": scale, name + "_shape": shape}

    def packed(state):
        for name, tensors in parts.items():
            del state[name]
            state.update(tensors)

    rewrite(folder / "dense", rounded)
    rewrite(folder, packed, quantization_config=FP8 if format == "fp8" else int4())
    return type(stock).from_pretrained(folder / "dense", experts_implementation="eager")


@pytest.mark.every_version
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_shipped_checkpoint_is_tuned_as_it_is(path, tmp_path, format):
    # Mixtral's tensors are renamed, and the names of 11 experts do not sort as their numbers do.
    settings = dict(family="mixtral", num_local_experts=11, intermediate_size=32, output_router_logits=False)
    stock = shipped(tmp_path, format, **(settings | dict(hidden_size=64) if format == "int4" else {}))
    model = load_packed(tmp_path, device_map=path.device)
    assert (model.name_or_path, model.generation_config.max_new_tokens) == (str(tmp_path), 3)
    if path.name == "plain":
        assert_saved_bit_for_bit(model, tmp_path / "saved")
    assert detail_of_experts(model) == f"moe_ops.experts, on {format} weights"
    assert_same_tuning(model, stock, path.device)
    path.assert_ran("up_projection", "narrow_wgrad")


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_transformers_reads_those_checkpoints_alike(plain, tmp_path, format):
    if format == "int4":
        pytest.importorskip("compressed_tensors")
    shipped(tmp_path, format)
    kind = transformers.FineGrainedFP8Config if format == "fp8" else transformers.CompressedTensorsConfig
    options = dict(quantization_config=kind(dequantize=True), experts_implementation="eager")
    stock, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options), batch()["input_ids"]
    assert_near(load_packed(tmp_path)(tokens).logits, stock.cpu()(tokens).logits, 1e-4)


def test_variants_of_checkpoints_are_named(tmp_path):
    shipped(tmp_path, "fp8", moe_intermediate_size=64)
    for config, words in [
        (FP8, "an intermediate size of 64"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme='static'"),
        (FP8 | {"weight_block_size": None}, "weight_block_size=None"),
        (int4() | {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        (int4() | {"transform_config": {"config_groups": {}}}, "transform_config="),
        (int4(num_bits=8), "num_bits=8"),
        (int4(symmetric=False), "symmetric=False"),
        (int4(actorder="group"), "actorder='group'"),
        (int4(group_size=16), "group_size=16"),
        ({"quant_method": "gptq"}, "the quant_method 'gptq'"),
    ]:
        rewrite(tmp_path, quantization_config=config)
        with pytest.raises(NotImplementedError, match=words):
            load_packed(tmp_path)


def test_tensors_that_do_not_fit_are_named(tmp_path):
    shipped(tmp_path, "int4", hidden_size=32, moe_intermediate_size=32)
    whole, w = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.1.up_proj.weight"
    for changes, words in [
        ({w + "_zero_point": torch.ones(1)}, f"with the tensor {w}_zero_point"),
        ({w + "_scale": None}, f"lacks {w}_scale"),
        ({w + "_scale": torch.ones(32, 3)}, f"the tensors of {w} do not fit"),
        ({w + "_scale": None, w + "_packed": None}, r"gate_up_proj is \[4, 64, 32\], .* make \[3, 64, 32\]"),
    ]:
        (tmp_path / "model.safetensors").unlink()
        state = {name: each.clone() for name, each in (whole | changes).items() if each is not None}
        save_file(state, tmp_path / "model.safetensors")
        with pytest.raises((NotImplementedError, ValueError), match=words):
            load_packed(tmp_path)
