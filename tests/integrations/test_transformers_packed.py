"""Quantised checkpoints that stay packed, against transformers on the same weights dequantised."""

import json

import pytest
import torch

import moe_ops

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear  # noqa: E402

from moe_ops.integrations.transformers import load_packed, optimize  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import batch, experts_of, on_our_experts, stock_model  # noqa: E402

PROJECTIONS = ("gate_up_proj", "down_proj")
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


@pytest.fixture
def checkpoint(tmp_path):
    """A small gpt-oss, saved as OpenAI's are."""
    model = stock_model("gpt_oss", intermediate_size=64)
    state = {name: each.clone() for name, each in model.state_dict().items()}
    for name in [name for name in state if name.endswith(PROJECTIONS)]:
        w = moe_ops.quantize_weight(state.pop(name).mT.contiguous(), "mxfp4")
        state[f"{name}_blocks"], state[f"{name}_scales"] = w.data.unflatten(2, (-1, 16)), w.scale
    model.config.quantization_config = MXFP4
    model.config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


def dequantised(folder):
    config = transformers.Mxfp4Config(dequantize=True)
    options = dict(quantization_config=config, experts_implementation="eager")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()


def adapted(model):
    peft = pytest.importorskip("peft")
    targets = [f"experts.{name}" for name in PROJECTIONS]
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[], target_parameters=targets))


def assert_same_tuning(model, stock, device):
    model, stock = adapted(model).to(device), adapted(stock).to(device)
    ours, theirs = ([each for each in side.parameters() if each.requires_grad] for side in (model, stock))
    with torch.no_grad():
        for mine, other in zip(ours, theirs, strict=True):
            assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
            mine.copy_(other.normal_(0, 0.2))
    inputs = batch(device)
    losses = model(**inputs).loss, stock(**inputs).loss
    assert_near(*losses, 1e-5)
    for pair in zip(torch.autograd.grad(losses[0], ours), torch.autograd.grad(losses[1], theirs), strict=True):
        assert_near(*pair, 1e-3)
    with pytest.raises(NotImplementedError, match="cannot merge"):
        model.merge_adapter()


def test_gpt_oss_is_tuned_in_mxfp4(path, checkpoint):
    model = load_packed(checkpoint, dtype=torch.float32)
    experts = experts_of(model)
    assert sum(each.nbytes for name, each in experts.named_parameters() if "bias" not in name) == 4 * 3 * 64 * 17
    assert_same_tuning(model, dequantised(checkpoint), path.device)
    path.assert_ran("up_projection", "narrow_wgrad")


def test_gpt_oss_is_saved_as_it_came(plain, checkpoint, tmp_path_factory):
    model, folder = load_packed(checkpoint), tmp_path_factory.mktemp("saved")
    assert [entry.optimized for entry in optimize(model).entries if entry.kind == "experts"] == [True]
    model.load_state_dict(model.state_dict())
    model.save_pretrained(folder)
    before, after = (load_file(each / "model.safetensors") for each in (checkpoint, folder))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert json.loads((folder / "config.json").read_text())["quantization_config"] == MXFP4
    inputs = batch()
    assert torch.equal(load_packed(folder)(**inputs).loss, load_packed(checkpoint)(**inputs).loss)


def test_other_checkpoints_are_refused(checkpoint, tmp_path_factory):
    state = load_file(checkpoint / "model.safetensors")
    save_file(
        {name: each.clone() for name, each in state.items() if "_scales" not in name}, checkpoint / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"lacks .*down_proj_scales"):
        load_packed(checkpoint)
    stock_model().config.save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    with pytest.raises(NotImplementedError, match="got qwen3_moe with the quant_method None"):
        load_packed(folder)


def fp8_pair():
    """A model whose experts transformers has replaced by its fp8 ones, and its dequantised twin."""
    stock = stock_model(hidden_size=128, moe_intermediate_size=128, initializer_range=0.1)
    model = on_our_experts(stock)
    others = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    replace_with_fp8_linear(model, others, transformers.FineGrainedFP8Config())
    for name in PROJECTIONS:
        dense = getattr(experts_of(stock), name)
        w = moe_ops.quantize_weight(dense, "fp8")
        dense.data = w.dequantize(torch.float32)
        setattr(experts_of(model), name, torch.nn.Parameter(w.data))
        setattr(experts_of(model), f"{name}_scale_inv", torch.nn.Parameter(w.scale))
    return model, stock


def test_block_fp8_is_tuned_as_it_is(path):
    assert_same_tuning(*fp8_pair(), path.device)
    path.assert_ran("up_projection", "narrow_wgrad")


def test_fp8_variants(plain):
    (model, stock), inputs = fp8_pair(), batch()
    experts = experts_of(model)
    experts.limit = 0.1
    assert not torch.allclose(model(**inputs).logits, stock(**inputs).logits, atol=1e-2)
    experts.limit = 1e9
    assert_near(model(**inputs).logits, stock(**inputs).logits, 1e-4)
    experts.block_size = (64, 64)
    with pytest.raises(NotImplementedError, match=r"weight_block_size=\(64, 64\)"):
        model(**inputs)
    experts.activation_scheme = "static"
    with pytest.raises(NotImplementedError, match="activation_scheme='static'"):
        model(**inputs)
