"""A save is atomic, and writes what a server or stock transformers needs."""

import contextlib
import copy
import itertools
import json
import os
import re
import resource
import shutil
import signal
from unittest import mock

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("peft")

import peft
import transformers

from moe_ops.integrations.transformers import load_packed, optimize, save_adapter, save_merged, save_packed
from moe_ops.integrations.transformers._checkpoints import writing

from ...support.compare import assert_near
from ...support.hf_models import batch, llama4, stock_model
from ...support.packed_models import randomized, vision_model, with_lora
from ...support.published import linear_layers, tensors_in

FP32 = torch.float32


def packed(folder, family="qwen3_moe", format="int8", **settings):
    dense = vision_model(family) if family == "qwen3_5_moe" else stock_model(family, initializer_range=0.1, **settings)
    dense.save_pretrained(folder / "dense")
    return load_packed(folder / "dense", quantize=format)


def in_shards(save):
    def sharded(model, folder):
        with mock.patch.object(writing, "SHARD_BYTES", 12_000):
            save(model, folder)

    return sharded


SAVES = {
    "save_packed": save_packed,
    "save_packed in shards": in_shards(save_packed),
    "save_pretrained": lambda model, folder: model.save_pretrained(folder, max_shard_size="20KB"),
    "save_merged": in_shards(save_merged),
    "save_adapter": save_adapter,
}


def files_in(folder):
    """What a reader sees."""
    files = (each for each in folder.rglob("*") if each.is_file() and ".moe_ops" not in str(each.relative_to(folder)))
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


@pytest.fixture
def over_an_old_one(tmp_path, request):
    """A save, the folder with an older checkpoint and other files in it, and the files that the save should leave."""
    name, folder = request.param, tmp_path / "folder"
    old, new = packed(tmp_path, num_hidden_layers=2), packed(tmp_path, format="nf4")
    new.generation_config.max_length = 9
    if name in ("save_merged", "save_adapter"):
        old, new = with_lora(old, r=2), with_lora(new)
    in_shards(SAVES[name])(old, folder)
    SAVES[name](new, tmp_path / "fresh")
    for each in (folder, tmp_path / "fresh"):
        (each / "notes").mkdir()
        for other in ("tokenizer.json", "notes/model.safetensors", "model-best.safetensors"):
            (each / other).write_text(other)
    return lambda folder: SAVES[name](new, folder), folder, files_in(tmp_path / "fresh")


@contextlib.contextmanager
def stopping_at(count, stop):
    """Calls `stop` in place of that change of a folder."""
    calls = itertools.count()

    def counted(function):
        return lambda *args, **kwargs: stop() if next(calls) == count else function(*args, **kwargs)

    names = ("replace", "rename", "link", "symlink", "unlink", "rmdir")
    with mock.patch.multiple(os, **{name: counted(getattr(os, name)) for name in names}):
        yield


@pytest.mark.every_version
@pytest.mark.parametrize("over_an_old_one", SAVES, indirect=True)
def test_a_full_disk_leaves_the_old_checkpoint(over_an_old_one, tmp_path):
    save, folder, new = over_an_old_one
    old, listing = files_in(folder), sorted(folder.iterdir())
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    errors = []
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        for each in (folder, tmp_path / "absent" / "folder"):
            with pytest.raises(Exception) as error:
                save(each)
            errors.append(str(error.value))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert all("too large" in each for each in errors)
    assert files_in(folder) == old and sorted(folder.iterdir()) == listing and not (tmp_path / "absent").exists()
    save(folder)
    assert files_in(folder) == new and not list(folder.glob(".*"))


@pytest.mark.parametrize("over_an_old_one", ["save_packed", "save_pretrained", "save_adapter"], indirect=True)
def test_a_kill_at_any_point_leaves_one_checkpoint_whole(over_an_old_one, tmp_path):
    save, original, new = over_an_old_one
    old, outcomes = files_in(original), []
    for count in itertools.count():
        folder, killed = (tmp_path / f"{name}{count}" for name in ("failed", "killed"))
        shutil.copytree(original, folder)

        def stop(folder=folder, killed=killed):
            """A kill leaves the folder as it is at this moment. An error goes on from here."""
            shutil.copytree(folder, killed, symlinks=True)
            raise OSError("stopped")

        with contextlib.suppress(OSError), stopping_at(count, stop):
            save(folder)
        if not killed.exists():
            break
        assert files_in(folder) in (old, new)
        outcomes.append([old, new].index(files_in(killed)))
        if count % 5 == 0:
            save(killed)
            assert files_in(killed) == new and not any(
                each.is_symlink() or each.name[0] == "." for each in killed.iterdir()
            )
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_model_is_saved_over_its_own_source(plain, tmp_path, monkeypatch):
    model, tokens = packed(tmp_path), batch()["input_ids"]
    monkeypatch.chdir(tmp_path / "dense")
    (tmp_path / "dense" / "hf_quant_config.json").write_text("{}")
    for _ in range(2):
        save_packed(model, ".")
        assert torch.equal(load_packed(".")(tokens).logits, model(tokens).logits)
    assert sorted(os.listdir()) == ["config.json", "generation_config.json", "model.safetensors"]


def test_weights_that_are_views_are_saved(plain, tmp_path):
    model, tokens = packed(tmp_path), batch()["input_ids"]
    attention, joined = model.model.layers[0].self_attn, torch.randn(80, 32) * 0.1
    attention.q_proj.weight.data, attention.k_proj.weight.data = joined[:32], joined[16:48]
    attention.v_proj.weight.data, attention.o_proj.weight.data = joined[48:], joined[48:].mT
    for name in ("save_packed", "save_pretrained"):
        SAVES[name](model, tmp_path / name)
        assert_near(load_packed(tmp_path / name)(tokens).logits, model(tokens).logits, 1e-6)


def test_an_offloaded_model_is_saved(plain, tmp_path):
    import accelerate

    model, tokens = packed(tmp_path), batch()["input_ids"]
    expected = model(tokens).logits
    accelerate.cpu_offload(model, "cpu").hf_device_map = {"model": "cpu"}
    assert model.model.layers[0].mlp.experts.down_proj_scales.is_meta and torch.equal(model(tokens).logits, expected)
    for name in ("save_packed", "save_pretrained"):
        SAVES[name](model, tmp_path / name)
        assert torch.equal(load_packed(tmp_path / name)(tokens).logits, expected)
    assert_merges(model, tmp_path / "merged")


def assert_unchanged_by(save, model, *args, **options):
    state, config, names = copy.deepcopy(model.state_dict()), model.config.to_dict(), dict(model.named_modules())
    save(model, *args, **options)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.config.to_dict() == config and dict(model.named_modules()) == names


def assert_merges(model, folder):
    tokens, kind = batch()["input_ids"], type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    logits = model(input_ids=tokens).logits
    assert_unchanged_by(in_shards(lambda *args: save_merged(*args, dtype=FP32)), model, folder)
    stock, report = kind.from_pretrained(folder, output_loading_info=True, experts_implementation="eager")
    assert not any(report.values()) and not hasattr(stock.config, "quantization_config")
    assert_near(stock(input_ids=tokens).logits, logits, 1e-5)
    assert torch.equal(model(input_ids=tokens).logits, logits)


FAMILIES = ("qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "nemotron_h", "qwen3_5_moe")


@pytest.mark.every_version
@pytest.mark.parametrize("family", FAMILIES)
def test_stock_transformers_loads_the_merged_model(plain, tmp_path, family):
    model = with_lora(packed(tmp_path, family), target_modules=["up_proj" if family == "nemotron_h" else "q_proj"])
    optimize(model)
    assert_merges(model, tmp_path / "merged")
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(tmp_path / "dense").keys()


def test_the_default_is_16_bits_rounded_once(plain, tmp_path):
    model = with_lora(packed(tmp_path, "minimax_m2", num_local_experts=4, head_dim=16))
    save_merged(model, tmp_path / "exact", dtype=FP32)
    save_merged(model, tmp_path / "default")
    expected = {
        name: each if name.endswith("_bias") else each.bfloat16()
        for name, each in tensors_in(tmp_path / "exact").items()
    }
    torch.testing.assert_close(tensors_in(tmp_path / "default"), expected, rtol=0, atol=0)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "default").dtype == torch.bfloat16
    save_merged(model.half(), tmp_path / "default")
    assert {each.dtype for each in tensors_in(tmp_path / "default").values()} == {torch.float16}


def two_adapters(model):
    model = with_lora(model)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.add_adapter("idle", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    return randomized(model)


def injected(model):
    model.add_adapter(with_lora(copy.deepcopy(model)).peft_config["default"])
    return randomized(model)


def merged_in_place(model):
    model = with_lora(model.dequantize())
    model.merge_adapter()
    return model


PLAIN_LORA = {
    "ranks and scales": lambda model: with_lora(
        model, use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"down_proj": 3}
    ),
    "two adapters": two_adapters,
    "injected": injected,
    "one projection and the router": lambda model: with_lora(
        model, target_modules=["k_proj"], target_parameters=["down_proj", "router.weight"]
    ),
    "a tied head": lambda model: with_lora(model, target_modules=["lm_head", "embed_tokens"]),
    "merged in place": merged_in_place,
}
OTHER_ADAPTERS = {
    "modules_to_save": lambda model: with_lora(model, modules_to_save=["lm_head", "post_attention_layernorm"]),
    "DoraLinearVariant": lambda model: with_lora(model, target_parameters=None, use_dora=True),
    "TrainableTokensLayer": lambda model: with_lora(model, trainable_token_indices=list(range(30))),
    "has a Linear": lambda model: randomized(
        peft.get_peft_model(model, peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]))
    ),
}


@pytest.mark.parametrize("name", [*PLAIN_LORA, *OTHER_ADAPTERS])
def test_all_that_peft_trains_is_merged(plain, tmp_path, name):
    assert_merges((PLAIN_LORA | OTHER_ADAPTERS)[name](packed(tmp_path, "granitemoe")), tmp_path / "merged")


def test_experts_outside_the_interface_are_merged(tmp_path):
    model = with_lora(llama4())
    assert_merges(model, tmp_path / "merged")
    with pytest.raises(NotImplementedError, match="nor in transformers' experts interface; use save_merged"):
        save_adapter(model, tmp_path / "adapter")


def test_what_cannot_be_saved_is_refused(tmp_path):
    model = packed(tmp_path, "granitemoe")
    with pytest.raises(ValueError, match="no active adapter"):
        save_adapter(model, tmp_path / "out")
    with pytest.raises(ValueError, match="in a publisher's layout"):
        save_merged(model, tmp_path / "out", quantized=True)
    for words, adapt in OTHER_ADAPTERS.items():
        with pytest.raises(NotImplementedError, match=words):
            save_adapter(adapt(copy.deepcopy(model)), tmp_path / "out")
    prompt = peft.get_peft_model(
        copy.deepcopy(model), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(NotImplementedError, match="a learned prompt"):
        save_merged(prompt, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with_lora(model).save_pretrained(tmp_path / "out")
    with pytest.raises(ValueError, match="holds an adapter"):
        save_merged(model, tmp_path / "out")


def assert_serves(model, base, folder):
    """Adds the factors to the base checkpoint's own tensors, as a server does, and returns the adapted modules."""
    assert_unchanged_by(save_adapter, model, folder / "adapter")
    factors, config = (
        tensors_in(folder / "adapter"),
        json.loads((folder / "adapter" / "adapter_config.json").read_text()),
    )
    assert config["peft_type"] == "LORA" and not {"rank_pattern", "use_rslora", "target_parameters"} & config.keys()
    base.config.tie_word_embeddings = False
    base.lm_head.weight = copy.deepcopy(base.lm_head.weight)
    base.save_pretrained(folder / "base")
    stored, updates = tensors_in(folder / "base"), {}
    for name in [name for name in factors if re.search("lora_(embedding_)?A", name)]:
        a, b = factors.pop(name), factors.pop(re.sub(r"_A\b", "_B", name))
        assert len(a) == b.shape[1] == config["r"]
        module, update = (
            re.fullmatch(r"base_model\.model\.(.*)\.lora_.*", name)[1],
            config["lora_alpha"] / config["r"] * b @ a,
        )
        updates[module] = update.T if "embedding" in name.rpartition(".")[2] else update
    assert not factors
    stacked = {module: update for module, update in updates.items() if f"{module}.weight" not in stored}
    for module in updates.keys() - stacked.keys():
        stored[f"{module}.weight"] += updates[module]
    served = type(base).from_pretrained(None, config=base.config, state_dict=stored, experts_implementation="eager")
    views = dict(linear_layers(served))
    for module, update in stacked.items():
        assert not any(re.search(r"experts\.\d", name) for name in stored)
        usual = module.replace("w1", "gate_proj").replace("w3", "up_proj").replace("w2", "down_proj")
        views[f"{usual}.weight"] += update
    tokens = batch()["input_ids"]
    assert_near(served(input_ids=tokens).logits, model(input_ids=tokens).logits, 1e-5)
    return {re.sub(r"\.\d+", "", name) for name in updates}, config["target_modules"]


@pytest.mark.every_version
@pytest.mark.parametrize("family", FAMILIES)
def test_the_factors_fit_the_checkpoints_own_tensors(plain, tmp_path, family):
    model = packed(tmp_path, family)
    base = copy.deepcopy(model).dequantize()
    model = with_lora(model, target_modules=["up_proj" if family == "nemotron_h" else "q_proj"])
    modules, targets = assert_serves(model, base, tmp_path)
    of_experts = {name.rpartition(".")[2] for name in modules if ".experts." in name}
    if family == "nemotron_h":
        assert of_experts == {"up_proj", "down_proj"} == set(targets)
    else:
        assert of_experts == (
            {"w1", "w2", "w3"} if family in ("mixtral", "gpt_oss") else {"gate_proj", "up_proj", "down_proj"}
        )
        assert targets == ["down_proj", "gate_proj", "q_proj", "up_proj", "v_proj"]


@pytest.mark.parametrize("name", PLAIN_LORA)
def test_any_plain_lora_becomes_one_rank_and_one_scale(plain, tmp_path, name):
    model = packed(tmp_path, "granitemoe")
    base = copy.deepcopy(model).dequantize()
    modules, _ = assert_serves(PLAIN_LORA[name](model), base, tmp_path)
    assert sum(".experts." in name for name in modules) == 3
