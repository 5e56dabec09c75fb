"""Counts, the selection bias and class weights under checkpointing, casts and loading. `test_ranks.py` has wrappers."""

import copy
import io
import math
import operator
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from moe_ops import nn
from moe_ops.integrations.liger import LigerFusedLinearCrossEntropyLoss

from ..support.compare import assert_near

E, K, H, V = 4, 2, 8, 5
# bf16 holds none of these.
BIAS, CLASSES = torch.tensor([4.001, 4.002, 3.999, 4.004]), torch.tensor([1.003, 0.301, 2.007, 0.701, 1.502])

pytestmark = pytest.mark.usefixtures("plain")


class Stateful(torch.nn.Module):
    """Every module that has state. `BIAS` stands for a bias that training has left."""

    def __init__(self, trained=True):
        super().__init__()
        self.moe = nn.MoE(H, 8, E, K, track_counts=True, selection_bias=True)
        self.head = nn.LinearCrossEntropyLoss(H, V, weight=CLASSES)
        self.liger = LigerFusedLinearCrossEntropyLoss(CLASSES)
        if trained:
            self.moe.router.selection_bias.copy_(BIAS)

    def forward(self, x):
        y, _, counts = self.moe(x)
        target = torch.arange(len(x)) % V
        return self.head(y, target) + self.liger(self.head.linear.weight, y, target), counts


def assert_intact(model, call=None, dtype=torch.float32):
    """After a step, the state has its exact values, the counts are that step's, and the bias moves."""
    loss, counts = (model if call is None else call)(torch.randn(6, H, dtype=dtype))
    loss.backward()
    moe = model.moe
    assert loss.isfinite()
    assert torch.equal(moe.total_counts, counts.long()) and moe.total_counts.dtype == torch.int64
    for kept, values in (
        (moe.router.selection_bias, BIAS),
        (model.head.weight, CLASSES),
        (model.liger.ce_weight, CLASSES),
    ):
        assert torch.equal(kept.double(), values.double())
    moe.router.update_selection_bias(torch.tensor([0, 2, 0, 2]))
    assert_near(moe.router.selection_bias - BIAS, torch.tensor([1e-3, -1e-3, 1e-3, -1e-3]), 1e-3)


@pytest.mark.parametrize("compiled", ["no", "inside", "outside"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_once(reentrant, compiled):
    moe = nn.MoE(H, 8, E, K, track_counts=True)
    layer = torch.compile(moe, backend="aot_eager", fullgraph=True) if compiled == "inside" else moe

    def call(x):
        return checkpoint(lambda x: layer(x).output.sin(), x, use_reentrant=reentrant)

    if compiled == "outside":
        call = torch.compile(call, backend="aot_eager", fullgraph=True)
    for steps in (1, 2):
        call(torch.randn(5, H, requires_grad=True)).sum().backward()
        assert moe.total_counts.sum() == steps * 5 * K


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.bfloat16(), torch.bfloat16),
        (lambda model: model.half().float(), torch.float32),
        (lambda model: model.type(torch.bfloat16), torch.bfloat16),
        (lambda model: copy.deepcopy(model).to(torch.bfloat16).double(), torch.float64),
    ],
    ids=["bf16", "there_and_back", "type", "copy"],
)
def test_casts(cast, dtype):
    assert_intact(cast(Stateful()), dtype=dtype)


@pytest.mark.parametrize("build", ["context", "moved"])
@pytest.mark.parametrize("load", ["assign", "to_empty"])
def test_loading_onto_the_meta_device(build, load):
    with torch.device("meta" if build == "context" else "cpu"):
        model = Stateful(trained=False).to("meta")
    if load == "to_empty":
        model.to_empty(device="cpu")
        assert not model.moe.router.selection_bias.any() and torch.equal(model.head.weight, CLASSES)
    model.load_state_dict(Stateful().state_dict(), assign=load == "assign")
    assert not model.moe.total_counts.any()
    assert_intact(model)


def test_compiled_straight_after_loading():
    with torch.device("meta"):
        model = Stateful(trained=False)
    model.load_state_dict(Stateful().state_dict(), assign=True)
    assert_intact(model, torch.compile(model, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("first", ["moved", "inferred"])
def test_the_first_use_after_loading(first):
    """accelerate's loader ends with `to`."""
    with torch.device("meta"):
        model = Stateful(trained=False)
    model.load_state_dict(Stateful().state_dict(), assign=True)
    if first == "moved":
        model.to("cpu")
    else:
        with torch.inference_mode():
            assert not model.moe.total_counts.any()
    assert_intact(model)


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_that_counts_is_exported_and_saved(strict):
    moe, x, file = nn.MoE(H, 8, E, K, track_counts=True, selection_bias=True), torch.randn(5, H), io.BytesIO()
    torch.export.save(torch.export.export(moe, (x,), strict=strict), file)
    output = torch.export.load(io.BytesIO(file.getvalue())).module()(x)
    assert isinstance(output, nn.MoEOutput) and all(map(torch.equal, output, moe(x)))
    assert moe.total_counts.sum() == 5 * K


def test_a_bias_that_is_loaded_in_bf16_moves():
    router = nn.Router(H, E, K, selection_bias=True)
    router.load_state_dict({name: each.bfloat16() + 4 for name, each in router.state_dict().items()}, assign=True)
    router.update_selection_bias(torch.tensor([0, 2, 0, 2]))
    assert router.selection_bias.tolist() == pytest.approx([4.001, 3.999, 4.001, 3.999], abs=1e-6)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", ["missing", "unexpected", "shape", "no tensor"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.MoE(H, 8, E, K, selection_bias=True, num_shared_experts=1),
        lambda: nn.Router(H, E, K, selection_bias=True),
        lambda: nn.Experts(E, H, 8),
        lambda: nn.GroupedLinear(E, H, 8, bias=True),
        lambda: nn.LinearCrossEntropyLoss(H, V, weight=CLASSES),
    ],
    ids=["moe", "router", "experts", "linear", "head"],
)
def test_a_load_that_raises_changes_nothing(make, fault, assign):
    module = make()
    parameters, before = list(module.parameters()), copy.deepcopy(module.state_dict())
    state = {name: each + 1 for name, each in before.items()}
    name, value = state.popitem()
    faults = {"unexpected": {name: value, "other": value}, "shape": {name: value[1:]}, "no tensor": {name: 1}}
    with pytest.raises(RuntimeError, match="in loading state_dict"):
        module.load_state_dict(state | faults.get(fault, {}), assign=assign)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(map(operator.is_, module.parameters(), parameters))
    assert module.load_state_dict(state, strict=False, assign=assign).missing_keys == [name]
    torch.testing.assert_close(module.state_dict(), state | {name: before[name]}, rtol=0, atol=0)


def test_a_hook_may_rename_what_is_loaded():
    module, weight = nn.GroupedLinear(E, H, 8), torch.randn(E, 8, H)
    module.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state.pop("kernel")))
    module.load_state_dict({"kernel": weight})
    assert torch.equal(module.weight, weight)


def test_calls_that_raise_leave_the_counts_and_the_bias():
    moe = Stateful().moe
    moe.experts.activation = "unknown"
    with pytest.raises(ValueError, match="activation must be one of"):
        moe(torch.randn(3, H))
    with pytest.raises(ValueError, match="rate must be finite"):
        moe.router.update_selection_bias(torch.arange(E), rate=math.nan)
    with pytest.raises(TypeError, match="track_counts=True"):
        moe.router.update_selection_bias(None)
    assert not moe.total_counts.any() and torch.equal(moe.router.selection_bias, BIAS)


def test_an_adapter_on_the_head_is_not_skipped():
    peft = pytest.importorskip("peft")
    head, x = nn.LinearCrossEntropyLoss(H, V), torch.randn(3, H)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["linear"]), head)
    for call in (lambda: head(x, torch.arange(3)), lambda: head.logits(x)):
        with pytest.raises(TypeError, match=r"linear must be a torch\.nn\.Linear"):
            call()


def test_scaled_fp16_logits_do_not_overflow():
    head = nn.LinearCrossEntropyLoss(H, V, bias=True, logit_scale=2**-4, dtype=torch.float16)
    head.linear.weight.detach().uniform_(50, 100)
    x, (weight, bias) = torch.full((2, H), 300.0), (each.double() for each in head.linear.parameters())
    assert_near(head.logits(x.half()), F.linear(x.double(), weight, bias) / 16, 2e-3)


def test_a_whole_saved_module():
    file = io.BytesIO()
    torch.save(Stateful(), file)
    assert_intact(torch.load(io.BytesIO(file.getvalue()), weights_only=False).bfloat16(), dtype=torch.bfloat16)


def test_modules_that_the_release_saved_whole():
    """The file holds the children of a `Stateful`, as the release pickled them. Never regenerate it."""
    model = Stateful(trained=False)
    for name, child in torch.load(Path(__file__).parents[1] / "fixtures" / "modules.pt", weights_only=False).items():
        setattr(model, name, child)
    assert_intact(model.bfloat16(), dtype=torch.bfloat16)


def test_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.inner = Stateful(trained=False)
            self.post_init()

    saved = Pretrained(transformers.PretrainedConfig())
    saved.inner.load_state_dict(Stateful().state_dict())
    saved.save_pretrained(tmp_path)
    assert_intact(Pretrained.from_pretrained(tmp_path, dtype=torch.bfloat16).inner.train(), dtype=torch.bfloat16)


def test_counts_can_be_written():
    moe = nn.MoE(H, 8, E, K, track_counts=True)
    moe(torch.randn(3, H))
    moe.total_counts.zero_()
    moe.total_counts += 1
    assert torch.equal(moe.total_counts, torch.ones(E).long())
    moe.total_counts = torch.zeros(E).long()
    counts = moe(torch.randn(3, H)).counts
    assert torch.equal(moe.total_counts, counts.long())


def test_class_weights_without_values_are_not_used():
    x, target, weights = torch.randn(3, H), torch.arange(3), CLASSES.to("meta")
    with pytest.raises(ValueError, match="ce_weight has no values"):
        LigerFusedLinearCrossEntropyLoss(weights).to_empty(device="cpu")(torch.randn(V, H), x, target)
    assert nn.LinearCrossEntropyLoss(H, V, weight=weights, device="meta").to_empty(device="cpu").weight.isnan().all()


def test_the_z_loss_takes_token_weights_but_not_class_weights():
    head = nn.LinearCrossEntropyLoss(H, V, weight=CLASSES, z_loss=0.1, reduction="none")
    x, target, factors = torch.randn(6, H, requires_grad=True), torch.tensor([0, 1, -100, 2, 2, 4]), torch.rand(6)
    logits, counted = x.double() @ head.linear.weight.double().T, target != -100
    entropies = F.cross_entropy(logits, target, CLASSES.double(), reduction="none")
    z_losses = 0.1 * logits.logsumexp(1).square() * counted
    ours, expected = (head(x, target) * factors).sum(), ((entropies + z_losses) * factors).sum()
    assert_near(ours, expected, 1e-5)
    assert_near(*(torch.autograd.grad(loss, x)[0] for loss in (ours, expected)), 1e-5)

    head.reduction, mass = "mean", CLASSES[target[counted]].sum()
    assert_near(head(x, target), (entropies + z_losses).sum() / mass, 1e-5)
    liger = LigerFusedLinearCrossEntropyLoss(CLASSES, lse_square_scale=0.1)
    assert_near(liger(head.linear.weight, x, target), entropies.sum() / mass + z_losses.sum() / counted.sum(), 1e-5)
