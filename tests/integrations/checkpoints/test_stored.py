"""Packed checkpoints that released versions saved. `tests/fixtures/packed/make.py` says how."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

from safetensors.torch import load_file

from moe_ops.integrations.transformers import load_packed, save_packed

from ...support.compare import assert_near
from ...support.published import tensors_in

FOLDERS = sorted(each.parent for each in (Path(__file__).parents[2] / "fixtures" / "packed").glob("*/*/config.json"))


def test_there_are_some():
    assert len(FOLDERS) >= 16


@pytest.mark.every_version
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_it_opens_whole(plain, tmp_path, folder):
    expected, stored = load_file(folder / "expected.safetensors"), tensors_in(folder)
    model, report = load_packed(folder, output_loading_info=True)
    assert not any(report.values())
    assert_near(model(expected["tokens"]).logits, expected["logits"], 1e-5)

    # The files also hold what `state_dict` gave at the time.
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    missing, unexpected = model.load_state_dict(stored, strict=False)
    assert set(missing) <= set(model.all_tied_weights_keys) and not unexpected
    assert_near(model(expected["tokens"]).logits, expected["logits"], 1e-5)

    if folder.name != "shipped-mxfp4-save_pretrained":
        save_packed(model, tmp_path)
        torch.testing.assert_close(tensors_in(tmp_path), stored, rtol=0, atol=0)
