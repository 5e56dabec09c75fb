"""`fuse_loss` follows a model that is copied, hooked or changed afterwards, or says that it cannot."""

import copy
import functools
import inspect
import pickle
import types
import warnings

import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers")

from moe_ops.integrations.transformers import fuse_loss, unfuse_loss  # noqa: E402

from ..support.hf_models import (  # noqa: E402
    VOCABULARY,
    assert_fused_step,
    assert_same_step,
    batch,
    fused_pair,
    step,
    stock_model,
)

pytestmark = [pytest.mark.usefixtures("plain"), pytest.mark.filterwarnings("error:.*fuse_loss")]


def assert_unfused_step(model, stock, reason, call=None):
    """The first call warns, and the second does not."""
    with pytest.warns(UserWarning, match=f"fuse_loss: the model computes its own loss.*{reason}"):
        assert_same_step(model, stock, batch(), call)
    assert assert_same_step(model, stock, batch(), call).logits.shape[-1] == VOCABULARY


@pytest.mark.parametrize("fuse_first", [True, False])
def test_a_copy_of_a_prepared_model_trains_itself(fuse_first):
    accelerate = pytest.importorskip("accelerate")
    reset = functools.partial(accelerate.state.AcceleratorState._reset_state, True)
    stock = stock_model("llama")
    model = copy.deepcopy(stock)
    reset()
    try:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(fuse_loss(model)) if fuse_first else fuse_loss(accelerator.prepare(model))
        twin, stock = copy.deepcopy(accelerator.unwrap_model(model)), accelerator.prepare(stock)
        nn.init.zeros_(model.lm_head.weight)
        assert_fused_step(twin, stock, tolerance=3e-2)
        assert all(parameter.grad is None for parameter in model.parameters())
        if fuse_first:
            compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
            assert assert_fused_step(twin, stock, call=compiled, tolerance=3e-2).logits.dtype == torch.float32
            pytest.importorskip("accelerate", "1.16")
            bare = pickle.loads(pickle.dumps(accelerator.unwrap_model(twin, keep_fp32_wrapper=False)))
            assert_fused_step(bare, stock, tolerance=1e-1)
    finally:
        reset()


def test_a_forward_that_was_bound_anew_runs_and_is_pickled():
    """accelerate binds it anew before its release 1.16."""
    stock = stock_model("llama")
    model = fuse_loss(copy.deepcopy(stock))
    model.forward = types.MethodType(inspect.unwrap(model.forward.__func__), model)
    assert_fused_step(model, stock)
    assert_fused_step(pickle.loads(pickle.dumps(model)), stock)


def quarter(module, args, logits):
    return logits / 4


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hook_on_the_head_is_obeyed_and_named(compiled):
    model, stock = fused_pair("llama")
    call = torch.compile(model, backend="eager", fullgraph=True) if compiled else None
    assert_fused_step(model, stock, call=call)
    handles = [each.lm_head.register_forward_hook(quarter) for each in (model, stock)]
    assert_unfused_step(model, stock, "the hook quarter", call)
    with pytest.raises(ValueError, match="the hook quarter"):
        fuse_loss(model)
    for handle in handles:
        handle.remove()
    assert_fused_step(model, stock)


def hook_the_gradient(model):
    model.lm_head.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,))


def wrap_the_forward(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda x: forward(x) / 4


def wrap_the_head(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.Tanh())


def learn_the_scale(model):
    model.logit_scale = nn.Parameter(torch.tensor(0.4))


def name_another_loss(model):
    model.loss_type = "ForMaskedLM"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (name_another_loss, "loss_type"),
        (hook_the_gradient, "the hook hook_the_gradient"),
        (wrap_the_forward, "more than cast and multiply"),
        (wrap_the_head, "got torch.nn.modules.container.Sequential"),
        (learn_the_scale, "by fixed numbers"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_change_that_cannot_be_fused_gives_the_models_own_loss(change, reason):
    model, stock = fused_pair("cohere")
    change(model), change(stock)
    assert_unfused_step(model, stock, reason)


@pytest.mark.parametrize(
    ("family", "name", "values", "compiled"),
    [
        ("granite", "logits_scaling", [4.0, 0.5, 1.0], False),
        ("cohere", "logit_scale", [0.3, 1.0, 0.0], True),
        ("gemma4_text", "final_logit_softcapping", [1.5, None], False),
    ],
)
def test_a_changed_scale_or_cap_is_followed(family, name, values, compiled):
    model, stock = fused_pair(family)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else None
    for value in values:
        for each in (model, stock):
            setattr(each if family == "cohere" else each.config, name, value)
        assert_fused_step(model, stock, call=call)


def test_a_temperature_in_the_call_is_obeyed():
    class Tempered(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, temperature=1.0):
            logits = self.lm_head(self.model(input_ids)[0]) / temperature
            return transformers.modeling_outputs.CausalLMOutput(
                self.loss_function(logits, labels, self.vocab_size), logits
            )

    stock = stock_model("llama")
    stock.__class__ = Tempered
    model = fuse_loss(copy.deepcopy(stock))
    assert_fused_step(model, stock)
    with pytest.warns(UserWarning, match="argument `temperature`"):
        assert_same_step(model, stock, batch() | {"temperature": 4})


TEMPERATURE = 1.0


def cooled(logits):
    return logits / TEMPERATURE


class Knobs:
    temperature = 1.0


def model_that_changes_its_logits(change):
    class Custom(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, divisor=None, **kwargs):
            logits = change(self, self.lm_head(self.model(input_ids)[0]))
            logits = (logits if divisor is None else logits / divisor) * kwargs.get("factor", 1)
            loss = self.loss_function(logits, labels, self.config.vocab_size)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    model = stock_model("llama")
    model.__class__, model.knobs, model.steps = Custom, Knobs(), torch.tensor(1)
    return model


def test_a_scale_whose_changes_cannot_be_seen_is_refused():
    state = {"temperature": 1.0}
    for name, change in {
        "TEMPERATURE": lambda model, logits: cooled(logits),
        "state": lambda model, logits: logits / state["temperature"],
        "Knobs.temperature": lambda model, logits: logits / Knobs.temperature,
        "self.knobs": lambda model, logits: logits / model.knobs.temperature,
        "self.steps": lambda model, logits: logits / model.steps,
    }.items():
        with pytest.raises(ValueError, match=f"its forward reads `{name}`"):
            fuse_loss(model_that_changes_its_logits(change))


@pytest.mark.parametrize(
    ("argument", "compiled"), [({"divisor": 4}, False), ({"divisor": torch.tensor(4.0)}, True), ({"factor": 3}, False)]
)
def test_a_scale_in_any_argument_is_obeyed(argument, compiled):
    stock = model_that_changes_its_logits(lambda model, logits: torch.tanh(logits / 8) * 8)
    model = fuse_loss(copy.deepcopy(stock))
    call = torch.compile(model, backend="eager", fullgraph=True) if compiled else None
    assert_fused_step(model, stock, batch() | {"divisor": None}, call)
    with pytest.warns(UserWarning, match=f"argument `{next(iter(argument))}`"):
        assert_same_step(model, stock, batch() | argument, call)


def test_a_new_head_is_followed():
    model, stock = fused_pair("llama")
    for each in (model, stock):
        torch.manual_seed(1)
        each.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
        each.lm_head = nn.Linear(32, VOCABULARY + 3)
    assert_fused_step(model, stock)


def test_a_partitioned_weight():
    """As under ZeRO-3, the weight has shape [0] except between the head's hooks."""
    stock = stock_model("llama").requires_grad_(False)
    stock.model.norm.requires_grad_()
    model = copy.deepcopy(stock)
    weight, whole = model.lm_head.weight, model.lm_head.weight.data
    weight.data = torch.empty(0)
    with pytest.raises(RuntimeError, match=r"fuse_loss: the head's weight has shape \[0\].*partitioned"):
        fuse_loss(model)(**batch())

    def release(module, args, output):
        weight.data = torch.empty(0)

    release.__module__ = "deepspeed.runtime.zero"
    model.lm_head.register_forward_pre_hook(lambda module, args: setattr(weight, "data", whole))
    model.lm_head.register_forward_hook(release)
    assert_fused_step(model, stock)
    assert weight.shape == (0,)


def with_other_labels(model, change):
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda labels, **inputs: forward(labels=change(labels), **inputs))
    return model


@pytest.mark.parametrize("compiled", [False, True])
def test_labels_that_change_on_their_way_give_the_models_own_loss(compiled):
    stock = stock_model("llama")
    model, stock = with_other_labels(copy.deepcopy(stock), torch.fliplr), with_other_labels(stock, torch.fliplr)
    fuse_loss(model)
    assert_unfused_step(model, stock, "changes the labels", torch.compile(model, backend="eager") if compiled else None)
    with pytest.raises(RuntimeError, match=r"changes the labels.*pass no cache"):
        model(**batch(), past_key_values=transformers.DynamicCache())


def test_a_replaced_forward_is_refused_and_copied_labels_are_the_same():
    model = with_other_labels(copy.deepcopy(stock := stock_model("llama")), torch.clone)
    wrapped = vars(model.forward).pop("__wrapped__")
    with pytest.raises(ValueError, match="its forward has been replaced"):
        fuse_loss(model)
    model.forward.__wrapped__ = wrapped
    assert_fused_step(fuse_loss(model), stock)


@pytest.mark.parametrize("compiled", [False, True])
def test_reading_the_logits_says_what_to_do(compiled):
    model = fuse_loss(stock_model("llama"))
    logits = (torch.compile(model, backend="eager", fullgraph=True) if compiled else model)(**batch()).logits
    assert isinstance(logits, torch.Tensor) and logits.shape == (2, 7, 0)
    assert copy.deepcopy(torch.cat([logits, logits])[:, :-1].detach().cpu().double()).shape == (4, 6, 0)
    assert logits.new_ones(3).sum() == 3
    for read in [
        lambda: logits.reshape(-1, logits.shape[-1]),
        lambda: logits[:, :-1].contiguous().argmax(-1),
        lambda: (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1),
        lambda: logits.float().logsumexp(-1),
        lambda: logits.gather(2, torch.zeros(2, 7, 1).long()),
    ]:
        with pytest.raises(RuntimeError, match=r"fuse_loss: this call's logits.*unfuse_loss\(model\)"):
            read()


@pytest.mark.parametrize("compiled", [False, True])
def test_training_that_goes_around_the_fusion_is_told_once(compiled):
    model, tokens = fuse_loss(stock_model("llama")), batch()["input_ids"]
    backbone = torch.compile(model.model, backend="eager", fullgraph=True) if compiled else model.model
    with torch.no_grad():
        model(tokens)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model.lm_head(backbone(tokens).last_hidden_state).sum().backward()
    assert sum("trained without its fused loss" in str(each.message) for each in caught) == 1

    used, undone = fuse_loss(stock_model("llama")), unfuse_loss(fuse_loss(stock_model("llama")))
    step(used, batch())
    for each in (used, undone):
        assert each(tokens).logits.shape[-1] == VOCABULARY
