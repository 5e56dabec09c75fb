"""The examples and the model benchmark, at toy sizes."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from .support import HAS_GPU
from .support.paths import path_fixture

EXAMPLES = Path(__file__).parents[1] / "examples"
TINY = "--device cpu --steps 8 --batch 4 --context 16 --layers 1 --width 32 --experts 4 --lr 0.05 --backend aot_eager"

# For programs that take the GPU if there is one.
default = path_fixture("triton" if HAS_GPU else "plain")


def assert_used_layer_and_loss(path, layer="_experts"):
    path.assert_ran("up_projection", "logit_stats")
    assert path.name != "plain" or {layer, "_loss_exps"} <= path.fell_back


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_call_ops(path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: path.device == "cuda")
    assert example("call_ops")["w_up"].grad.any()
    assert "experts() equals the separate ops" in capsys.readouterr().out
    assert_used_layer_and_loss(path)


def test_fake_shapes(plain, capsys):
    assert example("fake_shapes")["w_up"].grad.shape == (256, 4096, 7168)
    assert "w_up must have shape" in capsys.readouterr().out
    assert not plain.fell_back, "something was computed"


def curve(tmp_path, *options):
    pytest.importorskip("tqdm")
    example("train_moe")["main"]([*TINY.split(), "--losses", str(tmp_path / "losses.json"), *options])
    return json.loads((tmp_path / "losses.json").read_text())


@pytest.mark.parametrize(
    ("options", "op", "tolerance"),
    [([], "_experts", 1e-4), (["--fp8", "block"], "_experts", 2e-2)],
    ids=["fp32", "fp8"],
)
def test_training_follows_plain_pytorch(plain, tmp_path, capsys, options, op, tolerance):
    expected = curve(tmp_path, "--plain")
    assert not plain.fell_back, "the baseline uses our ops"
    capsys.readouterr()
    losses = curve(tmp_path, *options)
    assert {"_experts", "_loss_exps"} <= plain.fell_back
    assert "tokens/s, peak" in capsys.readouterr().out
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 0.5
    assert losses == pytest.approx(expected, rel=tolerance)
    assert not options or losses != pytest.approx(expected, rel=1e-5), "fp8 had no effect"


def test_training_runs_the_kernels(kernels, tmp_path):
    """On a GPU the example trains under autocast."""
    options = "--device", kernels.device, "--steps", "3"
    expected = curve(tmp_path, *options, "--plain")
    assert not kernels.launched
    assert curve(tmp_path, *options) == pytest.approx(expected, rel=2e-2 if HAS_GPU else 1e-4)
    assert_used_layer_and_loss(kernels)


def test_training_takes_a_text_and_a_seed(tmp_path):
    (tmp_path / "text").write_text("ab" * 50)
    usual = curve(tmp_path, "--plain")
    assert curve(tmp_path, "--plain", "--text", str(tmp_path / "text"))[-1] < usual[-1] - 1
    assert curve(tmp_path, "--plain", "--seed", "1") != usual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text /no/such/file", "cannot read --text"),
        ("--context 100000000", "longer than the context"),
        ("--width 50", "multiple of 32"),
        ("--steps 0", "at least 1"),
        ("--plain --fp8 row", "not allowed with"),
    ],
)
def test_training_refuses_bad_options(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        curve(tmp_path, *options.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("options", "saved"), [("", "model"), ("--lora 2", "adapter_model")], ids=["full", "lora"])
def test_finetuning(default, tmp_path, capsys, options, saved):
    transformers, tokenizers, _ = map(pytest.importorskip, ("transformers", "tokenizers", "peft"))
    from .support.hf_models import recorded_calls, stock_model

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    stock_model().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b b " * 20)
    paths = [str(tmp_path), "--text", str(tmp_path / "text"), "--output", str(tmp_path / "out")]
    if torch.cuda.device_count() > 1:
        pytest.skip("Trainer would use nn.DataParallel")
    with recorded_calls() as calls:
        example("finetune_hf")["main"]([*paths, *f"--steps 2 --context 8 {options}".split()])
    assert calls == ["swiglu", "loss"] * 2
    assert "over 2 steps" in capsys.readouterr().out
    assert (tmp_path / "out" / f"{saved}.safetensors").exists()
    assert_used_layer_and_loss(default, "_experts")


def test_the_ragged_benchmarks(plain):
    pytest.importorskip("trl")
    from accelerate.state import AcceleratorState

    from benchmarks import generate, hf_model, sft

    setup = sft.Setup(hf_model.TINY, 1, 24, 1, "cpu", batch=2, is_ragged=True)
    try:  # it raises unless the first steps agree
        rows = [*sft.compare(setup), *generate.compare(setup, 2)]
    finally:
        AcceleratorState._reset_state(True)
    assert [row["contender"] for row in rows] == ["stock", "optimize"] * 2
    assert rows[1]["speed-up"] == pytest.approx(rows[0]["ms"] / rows[1]["ms"])


def test_the_benchmark_beside_unsloth(monkeypatch):
    from benchmarks import beside_unsloth, sft

    monkeypatch.delenv("UNSLOTH_PYTHON", raising=False)
    monkeypatch.setitem(sys.modules, "unsloth", None)
    assert not list(beside_unsloth.compare())

    setup, run = sft.Setup({}), sft.Run([{"loss": 12.0}], 100.0, 1.0, None, 1000)
    theirs = {"Unsloth": run, "Unsloth, TRL's AdamW": run._replace(ms=80.0)}
    rows = beside_unsloth.rows(setup, theirs | {"optimize": run._replace(ms=40.0)})
    assert [row["speed-up"] for row in rows] == [0.8, 1.0, 2.0]
    for change, message in (({"parameters": 999}, "999 parameters"), ({"logs": [{"loss": 12.1}]}, "loss")):
        with pytest.raises(AssertionError, match=message):
            list(beside_unsloth.rows(setup, theirs | {"optimize": run._replace(**change)}))


def test_model_benchmark(default, tmp_path):
    pytest.importorskip("transformers")
    from benchmarks import hf_model

    hf_model.main(["--tiny", "--layers=1", "--backend=eager", "--json", str(tmp_path / "figures.json")])
    report = json.loads((tmp_path / "figures.json").read_text())
    assert report["ours"]["loss"] == pytest.approx(report["stock"]["loss"], rel=2e-3)
    assert report["speedup"] == pytest.approx(report["stock"]["ms"] / report["ours"]["ms"])
    assert report["gradient_error"] < (hf_model.GRADIENT_TOLERANCE if HAS_GPU else 0.02)
    assert (report["ours"]["peak_mib"] is not None) == HAS_GPU
    assert_used_layer_and_loss(default)
