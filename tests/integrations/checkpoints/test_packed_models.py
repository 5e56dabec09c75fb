"""A packed model is an ordinary model: it can be cast, copied, pickled, dequantised and sharded."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

import transformers

from moe_ops.integrations.transformers import load_packed, save_merged, save_packed

from ...ops.gemm.test_quantized import FORMATS
from ...parallel.scenarios.launch import LOOPBACK
from ...support import reference
from ...support.compare import assert_near
from ...support.hf_models import batch, experts_of, stock_model
from ...support.packed_models import with_lora
from ...support.paths import running_on
from ...support.published import tensors_in

BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Two ranks do not divide its experts."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dense")
    stock_model(num_experts=3, initializer_range=0.1).save_pretrained(folder)
    return folder


def run_python(*arguments):
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, *arguments], check=True, cwd=Path(__file__).parents[3], env=environment)


def packed_tensors(state):
    return {name: each.clone() for name, each in state.items() if name.endswith(("_blocks", "_scales", "_scale"))}


CASTS = [
    (lambda model: model.to(BF16), BF16),
    (lambda model: model.half(), torch.float16),
    (lambda model: model.double(), torch.float64),
    (lambda model: model.type(BF16), BF16),
    (lambda model: model.float(), torch.float32),
    (lambda model: model.bfloat16(), BF16),
]


@pytest.mark.parametrize("format", FORMATS)
def test_a_cast_leaves_the_packed_tensors_alone(plain, tmp_path, dense, format):
    model, tokens = load_packed(dense, quantize=format, dtype=BF16), batch()["input_ids"]
    before, expected = packed_tensors(model.state_dict()), model(tokens).logits
    save_packed(model, tmp_path / "before")
    for cast, dtype in CASTS:
        assert cast(model) is model
        torch.testing.assert_close(packed_tensors(model.state_dict()), before, rtol=0, atol=0)
        assert {each.dtype for each in model.parameters() if each.is_floating_point()} == {dtype}
        assert_near(model(tokens).logits, expected, 0.03)
    model.half().save_pretrained(tmp_path / "after")
    stored = (packed_tensors(tensors_in(tmp_path / each)) for each in ("after", "before"))
    torch.testing.assert_close(*stored, rtol=0, atol=0)


def test_pefts_own_cast(plain, dense):
    peft = pytest.importorskip("peft")
    model = load_packed(dense, quantize="int4", dtype=BF16)
    before = packed_tensors(model.state_dict())
    peft.prepare_model_for_kbit_training(model)
    torch.testing.assert_close(packed_tensors(model.state_dict()), before, rtol=0, atol=0)
    assert model(**batch()).logits.dtype == torch.float32


def test_a_copy_is_a_model_of_its_own(plain, dense):
    model, tokens = load_packed(dense, quantize="nvfp4"), batch()["input_ids"]
    copied, expected = copy.deepcopy(model), model(tokens).logits
    assert torch.equal(copied(tokens).logits, expected)
    assert experts_of(copied.to("meta")).down_proj_blocks.is_meta
    assert torch.equal(model(tokens).logits, expected)


def test_no_cycle_keeps_its_memory(dense):
    model = load_packed(dense, quantize="int8")
    gc.collect()
    experts = weakref.ref(experts_of(model))
    del model
    assert experts() is None


def test_a_pickle_runs_in_a_new_process(plain, tmp_path, dense):
    model, tokens = with_lora(load_packed(dense, quantize="fp8")), batch()["input_ids"]
    torch.save((model, tokens, model(tokens).logits), tmp_path / "model.pt")
    code = (
        "import sys, torch; model, tokens, logits = torch.load(sys.argv[1], weights_only=False);"
        "torch.testing.assert_close(model.double()(tokens).logits.float(), logits, rtol=1e-4, atol=1e-4)"
    )
    run_python("-c", code, tmp_path / "model.pt")


def test_a_pickle_holds_no_token(dense):
    assert b"made-up" not in pickle.dumps(load_packed(dense, quantize="fp8", token="made-up"))


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "int4"])
def test_compiled_kernels_read_the_bits_as_floats(dense, format):
    with running_on("compiled") as path:
        model, m = load_packed(dense, quantize=format, dtype=BF16, device_map=path.device), path.maker(BF16)
        x, *routing = m.data(20, 32).detach(), m.ids(20, 2, 3), m.probs(20, 2).detach()
        y = torch.compile(experts_of(model), fullgraph=True)(x, *routing)
        experts = experts_of(model.dequantize(torch.float64))
        assert_near(y, reference.experts(x.double(), *routing, experts.gate_up_proj, experts.down_proj), 0.015)
        path.assert_ran("up_projection")


def test_it_exports(plain, dense):
    model, tokens = load_packed(dense, quantize="int4", dtype=BF16), batch()["input_ids"]
    assert torch.equal(torch.export.export(model, (tokens,)).module()(tokens).logits, model(tokens).logits)


def test_zero_points_go_wherever_the_model_does(plain, tmp_path):
    source = Path(__file__).parents[2] / "fixtures" / "published" / "awq"
    model, tokens = load_packed(source, dtype=torch.float32), torch.arange(12).view(2, 6)
    expected, state = model(tokens).logits, copy.deepcopy(model.state_dict())
    experts_of(model).down_proj_zero_points.zero_()
    assert not torch.allclose(model(tokens).logits, expected)
    model.load_state_dict(state)
    model.save_pretrained(tmp_path / "packed")
    exported = torch.export.export(model, (tokens,)).module()
    for same in (pickle.loads(pickle.dumps(model)).double().float(), load_packed(tmp_path / "packed"), exported):
        assert torch.equal(same(tokens).logits, expected)
    tuned = with_lora(model)
    save_merged(tuned, tmp_path / "merged", dtype=torch.float32)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", experts_implementation="eager")
    assert_near(stock(tokens).logits, tuned(tokens).logits, 1e-5)


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_a_refused_merge_has_changed_nothing(plain, tmp_path, dense, merge):
    model, tokens = with_lora(load_packed(dense, quantize="nf4")), batch()["input_ids"]
    state, logits = copy.deepcopy(model.state_dict()), model(tokens).logits
    with pytest.raises(NotImplementedError, match=r"cannot merge.*save_merged"):
        getattr(model, merge)()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model(tokens).logits, logits)
    model.save_pretrained(tmp_path / "adapter")
    assert len(tensors_in(tmp_path / "adapter")) == 6

    model.dequantize()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", experts_implementation="eager")
    assert_near(stock(tokens).logits, logits, 1e-5)


def test_an_adapter_that_leaves_the_experts_alone_is_merged(plain, dense):
    peft = pytest.importorskip("peft")
    model, tokens = with_lora(load_packed(dense, quantize="nf4")), batch()["input_ids"]
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.set_adapter("other")
    logits = model(tokens).logits
    assert_near(model.merge_and_unload()(tokens).logits, logits, 1e-5)


@pytest.mark.every_version
def test_fsdp_on_two_ranks(tmp_path, dense):
    for package in ("peft", "trl", "datasets"):
        pytest.importorskip(package)
    run_python("-m", "tests.integrations.checkpoints.ranks", dense, tmp_path)
