"""Models to which transformers has given kernels from the Hub, as `from_pretrained` does by default on a GPU."""

import copy
import pickle
from types import MethodType
from typing import NamedTuple

import pytest
import torch

transformers, kernels = map(pytest.importorskip, ("transformers", "kernels"))
if not hasattr(transformers.PreTrainedModel, "kernels_mode"):
    pytest.skip("needs a release of transformers that changes kernels with the mode", allow_module_level=True)

from moe_ops.integrations.transformers import optimize, unoptimize  # noqa: E402

from ..support.hf_models import assert_same_step, batch, experts_of, stock_model  # noqa: E402
from ..support.ragged import ragged, tokens_seen  # noqa: E402
from .test_transformers_experts import compiled_whole, recorded_calls  # noqa: E402

pytestmark = pytest.mark.every_version
CALLED = []


class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        CALLED.append("norm")
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Silu(torch.nn.Module):
    def forward(self, input):
        CALLED.append("silu")
        return torch.nn.functional.silu(input)


class Repository(NamedTuple):
    layer_name: str

    def load(self):
        return globals()[self.layer_name]


@pytest.fixture
def model():
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository("Norm")}, "SiLU": {"cpu": Repository("Silu")}}):
        model = stock_model()
        model.set_use_kernels(True)
        yield model


def hub_kernels_run_by(model):
    CALLED.clear()
    model(**batch())
    return set(CALLED)


def test_they_give_way_in_every_mode_and_come_back(plain, model):
    assert hub_kernels_run_by(model) == {"norm", "silu"}
    stock = copy.deepcopy(model)
    assert all(entry.optimized for entry in optimize(model).entries)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for is_training in (False, True):
            with recorded_calls() as calls:
                assert not hub_kernels_run_by(each.train(is_training))
            assert set(calls) == {"swiglu", "loss"}
    assert_same_step(model, stock, batch())
    assert hub_kernels_run_by(unoptimize(model)) == {"norm", "silu"}
    model.reset_kernels()
    assert not hub_kernels_run_by(model)


def test_padding_is_skipped_beside_one_that_is_left(plain, model, monkeypatch):
    optimize(model, exclude=["norm"])
    inputs = ragged()
    CALLED.clear()
    with tokens_seen(monkeypatch) as counts:
        model(**inputs)
    assert set(counts) == {int(inputs["attention_mask"].sum())} and set(CALLED) == {"norm"}


def test_compiled_experts_are_fused(plain, model):
    optimize(model)
    compiled, ops = compiled_whole(experts_of(model))
    compiled(torch.randn(9, 32), torch.randint(4, (9, 2)), torch.rand(9, 2))
    assert ops == ["moe.experts"]
    experts = experts_of(model)
    inputs = torch.randn(9, 32), torch.randint(4, (9, 2)), torch.rand(9, 2)
    experts.act_fn.forward = MethodType(lambda self, input: input.tanh(), experts.act_fn)
    torch.testing.assert_close(compiled(*inputs), experts(*inputs))


def test_a_forward_that_replaces_one_is_called(plain, model):
    activation = experts_of(model).act_fn
    activation.forward = MethodType(lambda self, input: CALLED.append("own") or input, activation)
    optimize(model)
    assert "own" in hub_kernels_run_by(model)


def test_a_change_of_mode_keeps_the_patches_where_there_is_no_kernel(plain, monkeypatch):
    model, fused = stock_model(), []
    model.set_use_kernels(True)
    optimize(model)
    rms_norm = torch.nn.functional.rms_norm
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda *args: fused.append(1) or rms_norm(*args))
    model.eval().train()(**batch())
    assert len(fused) == sum(type(each).__name__.endswith("RMSNorm") for each in model.modules())
