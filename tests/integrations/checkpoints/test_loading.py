"""Quantised checkpoints that stay packed, against transformers on the same weights dequantised."""

import json
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moe_ops

pytest.importorskip("transformers")

import transformers
from safetensors.torch import load_file

from moe_ops.integrations.transformers import load_packed, save_packed

from ...ops.gemm.test_quantized import FORMATS
from ...support.compare import assert_near
from ...support.hf_models import MXFP4, batch, experts_of, save_gpt_oss, stock_model
from ...support.packed_models import (
    assert_compiles_whole,
    assert_loads_back,
    assert_same_tuning,
    detail_of_experts,
    vision_model,
    with_lora,
)
from ...support.published import by_blocks, publish, rewrite, tensors_in, write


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
    train = quantized.trainer(model, (1, 16))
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
    with pytest.raises(NotImplementedError, match=r"load it with .*load_packed"):
        type(stock).from_pretrained(tmp_path / "packed")
    model.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="only with experts_implementation='moe_ops'"):
        model(**batch())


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


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
REFUSED = [
    (FP8 | {"fmt": "e5m2"}, "fmt='e5m2'"),
    (int4() | {"format": "marlin-24"}, "format='marlin-24'"),
    (int4() | {"transform_config": {"config_groups": {}}}, "transform_config="),
    (int4() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config="),
    (int4(num_bits=3), "num_bits=3"),
    (int4(actorder="group"), "actorder='group'"),
    (GPTQ | {"desc_act": True}, "desc_act=True"),
    (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "bits=2"),
    (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
    ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
    ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
    ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "W4A8_AWQ"}}}, "quant_algo='W4A8_AWQ'"),
    ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bnb_4bit_quant_type='fp4'"),
    ({"quant_method": "aqlm"}, "the quant_method 'aqlm'"),
]


def test_a_setting_is_refused_by_name_before_any_weights_are_opened(tmp_path):
    config = stock_model().config
    for config.quantization_config, words in REFUSED:
        config.save_pretrained(tmp_path)
        with pytest.raises(NotImplementedError, match=words):
            load_packed(tmp_path)


def test_tensors_that_do_not_fit_are_named(tmp_path):
    shipped(tmp_path, "int4", hidden_size=32, moe_intermediate_size=32)
    whole, w = tensors_in(tmp_path), "model.layers.0.mlp.experts.1.up_proj.weight"
    q, parts = "model.layers.0.self_attn.q_proj.weight", ("_scale", "_packed", "_shape")
    for changes, words in [
        ({w + "_zero_point": torch.ones(1)}, f"with the tensor {w}_zero_point"),
        ({w + "_g_idx": torch.ones(32)}, f"with the tensor {w}_g_idx"),
        ({w + "_scale": None}, f"lacks {w}_scale"),
        ({w + "_packed": None}, f"lacks {w}_packed"),
        ({q + "_scale": None}, f"lacks {q}_scale"),
        ({w + "_scale": torch.ones(32, 3)}, f"the tensors of {w} do not fit"),
        ({w + "_scale": torch.ones(1, 32)}, f"the tensors of {w} do not fit"),
        (dict.fromkeys(w + each for each in parts), r"gate_up_proj is \[4, 64, 32\], .* make \[3, 64, 32\]"),
        ({w.replace(".1.", ".4.") + each: whole[w + each] for each in parts}, "experts.4.up_proj.weight .* not fit"),
        ({w + each: whole[w + each][:16] for each in parts}, r"\[1, 16, 32\] does not fit"),
        ({"model.norm.weight": torch.ones(31)}, r"model.norm.weight is \[32\], but the checkpoint's is \[31\]"),
    ]:
        write(tmp_path, {name: each for name, each in (whole | changes).items() if each is not None})
        with pytest.raises((NotImplementedError, ValueError), match=words):
            load_packed(tmp_path)


@pytest.mark.parametrize("source", ["dense", "packed", "shipped"])
def test_damaged_files_and_wrong_configs_are_named(tmp_path, source):
    shipped(tmp_path, "fp8", hidden_size=32, moe_intermediate_size=32)
    load_packed(tmp_path).save_pretrained(tmp_path / "packed")
    folder, options = (
        tmp_path if source == "shipped" else tmp_path / source,
        {"quantize": "int8"} if source == "dense" else {},
    )
    for wrong in ({"moe_intermediate_size": 64}, {"num_local_experts": 5}, {"vocab_size": 70}):
        with pytest.raises(ValueError, match=r"by the config|tensors make"):
            load_packed(folder, **options, **wrong)
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1\.mlp\.experts"):
        load_packed(folder, **options, num_hidden_layers=2)
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load_packed(folder, **options)


@pytest.mark.every_version
@pytest.mark.parametrize("family", ["ergo", "lara_mini", "inkling2_text"])
def test_families_whose_checkpoints_are_rearranged(plain, tmp_path, family):
    """They turn, split and interleave their tensors, and so leave some as views."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    sizes = dict(n_routed_experts=4, num_experts=4, moe_intermediate_size=24, head_dim=16, unpadded_vocab_size=56)
    sizes |= {"ergo": dict(num_hidden_layers=4), "inkling2_text": dict(mlp_layer_types=["sparse"])}.get(family, {})
    stock = stock_model(family, **sizes)
    stock.save_pretrained(tmp_path / "dense")
    save_packed(load_packed(tmp_path / "dense", quantize="int8"), tmp_path / "packed")
    state = load_packed(tmp_path / "packed").dequantize().state_dict()
    for name, expected in stock.state_dict().items():
        assert_near(state[name], expected, 0.01 if name.endswith("_proj") else 0, name)


def test_a_pickled_dense_checkpoint_is_quantised(tmp_path):
    stock_model().save_pretrained(tmp_path)
    expected = load_packed(tmp_path, quantize="int8").state_dict()
    torch.save(tensors_in(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with torch.inference_mode():
        torch.testing.assert_close(load_packed(tmp_path, quantize="int8").state_dict(), expected, rtol=0, atol=0)


def test_a_selection_bias_is_not_rounded(plain, tmp_path):
    model = stock_model("minimax_m2", num_local_experts=4, head_dim=16).bfloat16()
    block = model.model.layers[0].mlp
    block.gate.weight.data.zero_()
    block.e_score_correction_bias = 7 + torch.tensor([0.001, 0.004, 0.003, 0.002])
    publish(model, tmp_path, by_blocks((128, 128)), FP8)
    load_packed(tmp_path).save_pretrained(tmp_path / "packed")
    model.float().save_pretrained(tmp_path / "dense")
    chosen = []
    for folder, options in [(".", {}), ("packed", {}), ("dense", dict(quantize="nf4", dtype=torch.bfloat16))]:
        loaded = load_packed(tmp_path / folder, **options)
        experts_of(loaded).register_forward_pre_hook(lambda module, args: chosen.append(args[1].unique().tolist()))
        assert loaded(batch()["input_ids"]).logits.dtype == torch.bfloat16
    assert chosen == [[1, 2]] * 3


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3", "gemma4_text", "granitemoehybrid"])
def test_each_tensor_keeps_its_precision(plain, tmp_path, family):
    hybrid = dict(num_local_experts=4, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8, layer_types=["mamba"])
    stock = stock_model(
        family, initializer_range=0.1, tie_word_embeddings=False, **hybrid if "hybrid" in family else {}
    )
    for name, parameter in stock.named_parameters():
        is_wide = parameter.ndim == 1 or any(each in name for each in (".gate.", ".router.", "o_proj", "lm_head"))
        parameter.data = parameter.data * 1.001 if is_wide and "conv" not in name else parameter.data.bfloat16()
    stock.save_pretrained(tmp_path / "dense")
    stored = {name: each.clone() for name, each in stock.state_dict().items() if not name.endswith("_proj")}
    model, tokens = load_packed(tmp_path / "dense", quantize="int8"), batch()["input_ids"]
    for each in (model, assert_loads_back(model, tmp_path / "packed", save_packed)):
        torch.testing.assert_close(
            {name: each.state_dict()[name] for name in stored}, stored, rtol=0, atol=0, check_dtype=False
        )
    assert_near(model(tokens).logits, stock.float()(tokens).logits, 0.05)


@pytest.mark.every_version
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_the_class_is_the_checkpoints_own(plain, tmp_path, family):
    # With these sizes the down projection is square, so only the other shows that the stacks lie transposed.
    dense, tokens = vision_model(family, moe_intermediate_size=32), batch()["input_ids"]

    def turn(state):
        state.update(
            {name: each.mT for name, each in state.items() if family == "qwen3_vl_moe" and ".experts." in name}
        )

    publish(dense, tmp_path, by_blocks((32, 32)), FP8 | {"weight_block_size": [32, 32]}, change=turn)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    dense.save_pretrained(tmp_path / "dense")
    for model in (load_packed(tmp_path), load_packed(tmp_path / "dense", quantize="fp8")):
        for each in (model, assert_loads_back(model, tmp_path / "packed", save_packed)):
            assert type(each) is type(dense)
            torch.testing.assert_close(each.model.visual.state_dict(), dense.model.visual.state_dict(), rtol=0, atol=0)
            assert_near(each(tokens).logits, dense(tokens).logits, 0.05)


def test_an_adapters_folder(plain, tmp_path):
    shipped(tmp_path, "fp8", hidden_size=32, moe_intermediate_size=32)
    tuned, tokens = with_lora(load_packed(tmp_path)), batch()["input_ids"]
    tuned.save_pretrained(tmp_path / "adapter")
    model = load_packed(tmp_path / "adapter")
    assert detail_of_experts(model) == "moe_ops.experts, on fp8 weights"
    assert_near(model(tokens).logits, tuned(tokens).logits, 1e-5)
