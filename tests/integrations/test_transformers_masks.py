"""The attention masks of a compiled model after `optimize`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")

from moe_ops.integrations.transformers import optimize, unoptimize  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import assert_same_step, batch, stock_model  # noqa: E402


def compiled_masks(model, stock, inputs, **options):
    """Compares a compiled step with stock's eager one, and says for each attention whether it had a mask."""
    masked = []

    def backend(graph, examples):
        for module in filter(lambda each: isinstance(each, torch.fx.GraphModule), graph.modules()):
            calls = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
            masked.extend(call.kwargs["attn_mask"] is not None for call in calls)
        return graph

    assert_same_step(model, stock, inputs, call=torch.compile(model, backend=backend, fullgraph=True, **options))
    return masked


def optimized(family="qwen3_moe", **settings):
    stock = stock_model(family, output_router_logits=False, **settings)
    model = copy.deepcopy(stock)
    return model, stock, [entry.name for entry in optimize(model).entries if entry.kind == "mask"]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v3"])
def test_a_call_without_a_mask_attends_without_one(plain, family):
    model, stock, reported = optimized(family)
    assert reported == ["model"]
    assert compiled_masks(model, stock, batch()) == [False]


def test_under_checkpointing_with_any_length(plain):
    model, stock, _ = optimized()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # Newer releases of transformers set a global in their attention.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert compiled_masks(model, stock, batch(), dynamic=True) == [False]


@pytest.mark.parametrize(
    "given",
    [
        dict(attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7])),
        dict(position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)),
    ],
    ids=["padded", "packed"],
)
def test_a_call_that_needs_its_mask_keeps_it(plain, given):
    model, stock, _ = optimized()
    assert compiled_masks(model, stock, batch() | given) == [True]


@pytest.mark.parametrize("by", ["hook", "forward", "a layer's hook"])
def test_a_mask_that_other_code_adds_later_is_kept(plain, by):
    model, stock, _ = optimized()
    padded = dict(attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7]))
    for decoder in (model.model, stock.model):
        if by == "hook":
            decoder.register_forward_pre_hook(lambda module, args, kwargs: (args, kwargs | padded), with_kwargs=True)
        elif by != "forward":
            decoder.layers[0].register_forward_pre_hook(_hide_the_second, with_kwargs=True)
        else:
            decoder.forward = lambda forward=decoder.forward, **kwargs: forward(**kwargs | padded)
    assert compiled_masks(model, stock, batch()) == [True]


def test_a_call_that_goes_on_from_a_cache_keeps_its_mask(plain):
    model, stock, _ = optimized(use_cache=True)
    tokens = batch()["input_ids"]
    with torch.no_grad():
        cache = transformers.DynamicCache()
        model(tokens[:, :3], past_key_values=cache)
        logits = torch.compile(model, backend="eager")(tokens[:, 3:], past_key_values=cache).logits
        assert_near(logits, stock(tokens).logits[:, 3:], 2e-4)


def test_a_window_keeps_its_mask(plain):
    """The probe's sequence lies within the window. One that is set later counts too."""
    assert not optimized("mixtral", sliding_window=4)[2]
    model, stock, reported = optimized("mixtral")
    model.config.sliding_window = stock.config.sliding_window = 4
    assert reported and compiled_masks(model, stock, batch()) == [True]


def test_a_model_that_adds_to_its_mask_is_left_alone(monkeypatch):
    module = transformers.models.qwen3_moe.modeling_qwen3_moe
    create = module.create_causal_mask
    monkeypatch.setattr(module, "create_causal_mask", lambda **given: create(**given, or_mask_function=_sees_the_first))
    assert not optimized()[2]


def _hide_the_second(layer, args, kwargs):
    return args, kwargs | {
        "attention_mask": (torch.ones(7, 7).tril() * (torch.arange(7) != 1)).bool().expand(2, 1, 7, 7)
    }


def _sees_the_first(sequence, head, query, key):
    return key < 2


def test_a_copy_is_undone():
    model, _, _ = optimized()
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert {"model", "model.layers.0"} <= {
            name for name, module in each.named_modules() if "forward" in vars(module)
        }
        assert not any("forward" in vars(module) for module in unoptimize(each).modules())
