"""The checkpoints that an optimised model takes in place of transformers' default ones, against no checkpoints."""

import copy
import gc
import logging
import weakref
from unittest import mock

import pytest
import torch

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

from moe_ops.integrations.transformers import optimize, record_routing, replay_routing, unoptimize  # noqa: E402

from ..support import KERNEL_DEVICE  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import batch  # noqa: E402
from ..support.kernel_names import passes_in  # noqa: E402
from ..support.ragged import FAMILIES, assert_same_gradients, model_pair, ragged, with_lora  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_.*` is deprecated")


def pair(*args, **settings):
    model, stock, _ = model_pair(*args, **settings)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train(), stock.train()


def checkpoints_in(tensor):
    pending, seen = [tensor.grad_fn], set()
    for node in pending:
        if node is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return sum(node.name() == "_CheckpointBackward" for node in seen)


def assert_same_step(model, stock, inputs, count=2, tolerance=2e-4):
    losses = []
    for each in (model, stock):
        torch.manual_seed(3)
        losses.append(each(**inputs, use_cache=False).loss)
    assert checkpoints_in(losses[0]) == count
    assert_near(*losses, tolerance)
    sum(losses).backward()
    assert_same_gradients(model, stock, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_gradient_of_a_family_reads_the_experts_output(kernels, family):
    """The repeat leaves it unwritten, which in these tests is NaN."""
    exclude = ["router", "norm", "rotary", "loss"]
    model, stock = pair(family, kernels.device, options={"exclude": exclude})
    assert_same_step(model, stock, ragged(["1" * 12, "1" * 7 + "0" * 5], kernels.device), tolerance=5e-4)
    sparse = sum(hasattr(each, "has_gate") for each in model.modules())
    assert sparse and passes_in(kernels.launched) == (2 * sparse, sparse)


@pytest.mark.parametrize("adapt", [None, with_lora])
@pytest.mark.parametrize("inputs", [ragged, batch])
def test_with_the_auxiliary_loss(plain, adapt, inputs):
    model, stock = pair(adapt=adapt, num_experts_per_tok=2, router_aux_loss_coef=0.5)
    assert_same_step(model, stock, inputs() | {"output_router_logits": True})


def test_a_loss_of_the_router_logits_alone_and_an_input_without_a_gradient(plain):
    (model, stock), inputs = pair(), batch()
    model.disable_input_require_grads()
    for each in (model, stock):
        each.get_input_embeddings().requires_grad_(False)
        loss = each(**inputs, output_router_logits=True, use_cache=False).router_logits[1].square().sum()
        assert checkpoints_in(loss) == 2 * (each is model)
        loss.backward()
    assert_same_gradients(model, stock, 2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_repeat_draws_the_same_dropout_and_leaves_the_generator_alone(dtype):
    def adapt(model):
        return with_lora(model, target_parameters=None, lora_dropout=0.5)

    options = {"exclude": ["experts", "router", "norm", "rotary", "loss"]}
    model, _ = pair(device=KERNEL_DEVICE, adapt=adapt, dtype=dtype, options=options, attention_dropout=0.3)
    (whole := copy.deepcopy(model)).gradient_checkpointing_disable()
    inputs, later = batch(KERNEL_DEVICE), []
    for each in (model, whole):
        torch.manual_seed(3)
        loss = each(**inputs, use_cache=False).loss
        assert checkpoints_in(loss) == 2 * (each is model)
        torch.rand(5, device=KERNEL_DEVICE)
        loss.backward()
        later.append(torch.rand(5, device=KERNEL_DEVICE))
    assert torch.equal(*later)
    assert_same_gradients(model, whole, 1e-5 if dtype is torch.float32 else 2e-2)


@pytest.mark.parametrize("is_within", [False, True])
def test_mixed_precision_with_backward_within_autocast_or_after_it(plain, is_within):
    (model, _), inputs = pair(), batch()
    (whole := copy.deepcopy(model)).gradient_checkpointing_disable()
    for each in (model, whole):
        with torch.autocast("cpu", torch.bfloat16):
            loss = each(**inputs, use_cache=False).loss
            assert checkpoints_in(loss) == 2 * (each is model)
            if is_within:
                loss.backward()
        if not is_within:
            loss.backward()
    assert_same_gradients(model, whole, 0)


def test_autograd_grad_twice_and_then_no_more(plain):
    (model, stock), inputs = pair(), batch()
    loss, weight = model(**inputs).loss, model.model.layers[0].self_attn.q_proj.weight
    (expected,) = torch.autograd.grad(stock(**inputs).loss, stock.model.layers[0].self_attn.q_proj.weight)
    for retains in (True, False):
        assert_near(torch.autograd.grad(loss, weight, retain_graph=retains)[0], expected, 2e-4)
    assert all(each.grad is None for each in model.parameters())
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_hook_on_a_parameter_runs_once(plain, is_late):
    (model, stock), inputs = pair(adapt=with_lora), batch()
    for each in (model, stock):
        loss = each(**inputs).loss if is_late else None
        for parameter in (one for one in each.parameters() if one.requires_grad):
            parameter.register_hook(lambda grad: 3 * grad)
        loss = loss if is_late else each(**inputs).loss
        assert checkpoints_in(loss) == 2 * (each is model)
        loss.backward()
    assert_same_gradients(model, stock, 2e-4)


def test_a_weight_that_two_layers_share_and_a_layer_without_a_checkpoint(plain):
    model, stock = pair(num_hidden_layers=3)
    for each in (model, stock):
        each.model.layers[2].self_attn.q_proj.weight = each.model.layers[0].self_attn.q_proj.weight
    model.model.layers[1].gradient_checkpointing = False
    assert_same_step(model, stock, batch())


def test_parameters_that_are_gone_by_backward_are_refused(plain):
    model, _ = pair()
    others = {name: torch.nn.Parameter(each.detach() + 1) for name, each in model.named_parameters()}
    loss = torch.func.functional_call(model, others, kwargs=batch()).loss
    with pytest.raises(RuntimeError, match="parameters have been replaced"):
        loss.backward()


@pytest.mark.parametrize("finds_unused", [False, True])
def test_under_ddp(plain, tmp_path, finds_unused):
    model, stock = pair(adapt=with_lora)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused)
        for _ in range(2):
            loss = wrapped(**(inputs := ragged())).loss
            assert checkpoints_in(loss) == 2
            (loss + stock(**inputs).loss).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same_gradients(model, stock, 2e-4)


@pytest.mark.parametrize("inputs", [ragged, batch])
def test_each_repeat_replays_the_routing_of_its_own_call(plain, inputs):
    (model, _), given = pair(num_experts_per_tok=2), inputs() | {"use_cache": False}
    (whole := copy.deepcopy(model)).gradient_checkpointing_disable()
    with record_routing(model) as routing:
        model(**given)
    others = torch.where(routing.expert_ids < 0, -1, (routing.expert_ids + 1) % 4)
    for each in (model, whole):
        with replay_routing(each, others):
            replayed = each(**given).loss
        free = each(**given).loss
        assert replayed != free and checkpoints_in(replayed + free) == 4 * (each is model)
        (replayed + 2 * free).backward()
    assert_same_gradients(model, whole, 1e-5)


def test_after_backward_a_loss_holds_nothing_of_its_call(plain):
    (model, _), tables = pair(), []
    rotary = type(model.model.rotary_emb)
    forward = rotary.forward

    def noting(*args, **kwargs):
        tables.append(weakref.ref((found := forward(*args, **kwargs))[0]))
        return found

    noting.__module__ = forward.__module__
    gc.disable()
    try:
        rotary.forward = noting
        loss = model(**batch()).loss
        assert checkpoints_in(loss) == 2 and tables[0]() is not None
        loss.backward()
        assert tables[0]() is None
    finally:
        rotary.forward = forward
        gc.enable()


def _loose_weight(model):
    linear = model.model.layers[0].self_attn.q_proj
    model.source = linear._parameters.pop("weight")
    linear.weight = model.source * 1


def _learned_scale(model):
    model.source = torch.nn.Parameter(torch.tensor(0.7))
    model.get_decoder().layers[0].self_attn.q_proj.scaling["default"] = model.source


def _hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output.sin())


LEFT = {
    "is no parameter": (None, _loose_weight, {}),
    "Linear holds a tensor": (with_lora, _learned_scale, {}),
    "has a hook": (None, _hook, {}),
    "hidden states": (None, lambda model: None, {"output_hidden_states": True}),
    "another checkpointing": (None, lambda model: model.gradient_checkpointing_enable({"use_reentrant": True}), {}),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_keeps_pytorchs_checkpoints(plain, reason):
    adapt, change, keywords = LEFT[reason]
    model, stock = pair(adapt=adapt)
    change(model), change(stock)
    with mock.patch.object(logging.getLogger("moe_ops"), "debug") as log:
        assert_same_step(model, stock, batch() | keywords, count=0)
    assert any("keeps its own checkpoints" in call.args[0] and reason in str(call.args[2]) for call in log.mock_calls)


def test_it_is_excluded_taken_again_and_undone(plain):
    model, stock = pair(options={"exclude": ["checkpointing"]})
    assert_same_step(model, stock, ragged(), count=0)
    assert "checkpointing model: one node" in str(optimize(model))
    assert_same_step(model, stock, ragged())
    optimize(model, exclude=["padding"])
    assert_same_step(model, stock, ragged())
    assert_same_step(unoptimize(model), stock, ragged(), count=0)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [512, 77])
def test_both_passes_take_the_same_attention(length):
    """cuDNN's kernels at the first length, and flash attention at the second."""
    model, _ = pair(device="cuda", dtype=torch.bfloat16, head_dim=64, max_position_embeddings=512)
    (whole := copy.deepcopy(model)).gradient_checkpointing_disable()
    tokens = torch.randint(2, 50, (2, length), device="cuda")
    losses = [each(tokens, labels=tokens, use_cache=False).loss for each in (model, whole)]
    assert checkpoints_in(losses[0]) == 2 and torch.equal(*losses)
    sum(losses).backward()
    assert_same_gradients(model, whole, 2e-2)
