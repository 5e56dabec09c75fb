"""The example and the benchmark of quantised checkpoints, at toy sizes."""

import sys

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("peft")

from ...support.hf_models import stock_model
from ...test_examples import default, example  # noqa: F401


def test_the_example(default, tmp_path):  # noqa: F811
    for package in ("compressed_tensors", "trl"):
        pytest.importorskip(package)
    if torch.cuda.device_count() > 1:
        pytest.skip("Trainer would use nn.DataParallel")
    from moe_ops.integrations import trl

    stock_model("granitemoe", intermediate_size=32, logits_scaling=1.0).save_pretrained(tmp_path)
    example("finetune_trl")["digit_tokenizer"]().save_pretrained(tmp_path)
    try:
        losses = example("finetune_quantized")["main"](["--model", str(tmp_path), "--output", str(tmp_path / "out")])
    finally:
        trl.disable()
    packed, trained, merged = losses.values()
    assert trained < packed - 0.2 and merged == pytest.approx(trained, rel=2e-2)
    default.assert_ran("up_projection")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("layout", ["fp8", "nvfp4", "int4", "gptq"])
def test_the_benchmark(tmp_path, layout):
    from benchmarks import checkpoints

    sizes = dict(
        hidden_size=128, moe_intermediate_size=128, num_experts=2, num_attention_heads=1, num_key_value_heads=1
    )
    checkpoints.write(tmp_path, layout, num_hidden_layers=2, vocab_size=16, **sizes)
    assert checkpoints.measure(tmp_path, layout, repeats=1)["dense layer, MiB"] == 2 * 3 * 128 * 128 * 2 / 2**20
    assert (tmp_path / "merged" / "model.safetensors").stat().st_size > 2 * 2 * 3 * 128 * 128 * 2
