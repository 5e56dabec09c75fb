"""`record_routing` and `replay_routing`, against stock models whose routers are read or overridden by hooks."""

import contextlib
import copy
import functools
import importlib.util
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

transformers = pytest.importorskip("transformers")

from moe_ops._runtime import invariance  # noqa: E402
from moe_ops.integrations.transformers import optimize, record_routing, replay_routing, unoptimize  # noqa: E402
from moe_ops.integrations.transformers._routing import record, replay  # noqa: E402

from ..support import HAS_GPU  # noqa: E402
from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import FAMILIES, VOCABULARY, stock_model  # noqa: E402
from ..support.paths import path_fixture  # noqa: E402
from ..support.ragged import tokens_seen  # noqa: E402
from .test_transformers_optimize import ROUTERS, SETTINGS  # noqa: E402

default = path_fixture("triton" if HAS_GPU else "plain")
DEVICE, L, E, K = "cuda" if HAS_GPU else "cpu", 2, 6, 2


@pytest.fixture
def pair(default):
    default.allow_no_kernel()
    stock = stock_model(device=DEVICE, num_hidden_layers=L, num_experts=E, norm_topk_prob=True, use_cache=True)
    optimize(model := copy.deepcopy(stock))
    yield model, stock
    unoptimize(model)


def tokens(*shape):
    return torch.randint(2, VOCABULARY, shape, device=DEVICE)


def some_ids(*shape):
    return torch.rand(*shape, L, E, device=DEVICE).argsort(-1)[..., :K]


def padded(side, lengths=(4, 6)):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(1)).long().to(DEVICE)
    mask = mask.flip(1) if side == "left" else mask
    return dict(input_ids=tokens(*mask.shape) * mask, attention_mask=mask)


@contextlib.contextmanager
def hooked(stock, hook):
    with contextlib.ExitStack() as stack:
        for index, layer in enumerate(stock.model.layers):
            stack.enter_context(layer.mlp.gate.register_forward_hook(functools.partial(hook, index)))
        yield


def forced(stock, ids):
    def hook(layer, router, inputs, output):
        logits, given = output[0], ids[:, :, layer].flatten(0, 1)
        given = torch.where(given < 0, output[2], given)
        return logits, logits.gather(1, given).softmax(1), given

    return hooked(stock, hook)


def choices(stock, input_ids, attention_mask=None):
    """Those of one pass without a cache."""
    found, mask = [], torch.ones_like(input_ids) if attention_mask is None else attention_mask
    with hooked(stock, lambda layer, router, inputs, output: found.append(output[2])), torch.no_grad():
        stock(input_ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    return torch.stack(found, 1).unflatten(0, input_ids.shape).masked_fill(mask[:, :, None, None] == 0, -1)


def counted(ids):
    return torch.stack([layer[layer >= 0].bincount(minlength=E) for layer in ids.unbind(2)])


def loss_of(model, x, **others):
    return model(input_ids=x, labels=x, use_cache=False, **others).loss


def assert_same_gradients(model, stock):
    for ours, (name, theirs) in zip(model.parameters(), stock.named_parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 2e-4, name)


@pytest.mark.parametrize("side", ["left", "right"])
def test_recording_leaves_out_padding(default, pair, side):
    (model, stock), inputs, more = pair, padded(side), tokens(1, 3)
    with record_routing(model) as routing:
        model(**inputs)
        assert torch.equal(routing.expert_ids, first := choices(stock, **inputs))
        model(inputs_embeds=model.model.embed_tokens(more))
    model(more)
    ids = routing.expert_ids
    assert torch.equal(ids[:2], first) and torch.equal(ids[2:, :3], choices(stock, more)) and (ids[2, 3:] == -1).all()
    assert torch.equal(routing.counts, counted(ids)) and routing.counts.sum() == 13 * L * K
    assert [len(each) for each in routing.sequences] == [4, 6, 3]
    default.assert_ran("top_k")


GENERATIONS = {
    "greedy": {},
    "samples": dict(do_sample=True, num_return_sequences=2),
    "no cache": dict(use_cache=False),
    "static cache": dict(cache_implementation="static", disable_compile=True),
    "chunks": dict(prefill_chunk_size=4),
    "beams": dict(num_beams=3, num_return_sequences=2),
    "beams without a cache": dict(num_beams=2, use_cache=False),
    "drafts": dict(prompt_lookup_num_tokens=3),
    "guidance": dict(guidance_scale=1.5),
}


@pytest.mark.parametrize("name", GENERATIONS)
def test_recording_follows_generate(pair, name, monkeypatch):
    model, stock = (each.eval() for each in pair)
    inputs = padded("left") if name != "drafts" else dict(input_ids=tokens(1, 3).repeat(1, 2))
    monkeypatch.setattr(record, "STEPS", 4)
    ends = list(range(2, 12)) if name in ("samples", "beams") else None
    config = transformers.GenerationConfig(max_new_tokens=7, eos_token_id=ends, pad_token_id=0, **GENERATIONS[name])
    with record_routing(model) as routing:
        sequences = model.generate(**inputs, generation_config=config)
    mask = torch.ones_like(sequences)
    mask[:, :6] = inputs.get("attention_mask", mask[:, :6]).repeat_interleave(len(mask) // len(inputs["input_ids"]), 0)
    for row, new in zip(mask, sequences[:, 6:].tolist(), strict=True):
        end = next((place for place, token in enumerate(new) if token in (ends or ())), len(new))
        row[6 + end + (name != "beams") :] = 0
    expected = choices(stock, sequences, mask)[:, :-1]
    assert torch.equal(routing.expert_ids, expected) and torch.equal(routing.counts, counted(expected))


def test_interleaved_caches_keep_their_rows(pair):
    (model, stock), x = pair, tokens(2, 6)
    with record_routing(model) as routing, torch.no_grad():
        outputs = [model(row[None, :4]) for row in x]
        for row, output in zip(x, outputs, strict=True):
            name = "cache" if "cache" in output else "past_key_values"
            model(row[None, 4:], **{name: output[name]})
    assert torch.equal(routing.expert_ids, choices(stock, x))


@pytest.mark.parametrize("name", ["greedy", "no cache", "static cache"])
def test_generate_replays(pair, name, monkeypatch):
    monkeypatch.setattr(replay, "STEPS", 3)
    model, stock = (each.eval() for each in pair)
    x, ids, options = tokens(2, 4), some_ids(2, 6), dict(output_logits=True, return_dict_in_generate=True)
    for given in (ids, list(ids)):
        with replay_routing(model, given):
            output = model.generate(x, max_new_tokens=5, **options, **GENERATIONS[name])
        with forced(stock, torch.cat([ids, torch.full_like(ids[:, :3], -1)], 1)):
            assert_near(torch.stack(output.logits, 1), stock(output.sequences).logits[:, 3:-1], 2e-4)
    with pytest.raises(ValueError, match="beam search"), replay_routing(model, ids):
        model.generate(x, max_new_tokens=2, num_beams=2)


def checkpoint(model, how):
    kind, _, reentrant = how.partition(" ")
    if kind == "own":
        model.gradient_checkpointing_enable(dict(use_reentrant=bool(reentrant)))
    elif kind == "wrapped":
        impl = wrappers.CheckpointImpl.REENTRANT if reentrant else wrappers.CheckpointImpl.NO_REENTRANT
        for layer in model.model.layers:
            layer.mlp = wrappers.checkpoint_wrapper(layer.mlp, impl)


def assert_micro_batches(model, stock, call, frees=(True, False, False, True)):
    """Some choose freely, and backward runs within yet another block."""
    total = 0
    for is_free in frees:
        x, ids = tokens(2, 5), some_ids(2, 5)
        with contextlib.nullcontext() if is_free else forced(stock, ids):
            loss_of(stock, x).backward()
        if is_free:
            total += loss_of(call, x)
            continue
        with record_routing(model) as routing, replay_routing(model, given := ids.clone()):
            total += loss_of(call, x)
        given.zero_()
        assert torch.equal(routing.expert_ids, ids)
    with record_routing(model) as late, replay_routing(model, some_ids(2, 5)):
        total.backward()
    with pytest.raises(RuntimeError, match="recorded no routing"):
        late.counts  # noqa: B018
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("how", ["none", "own", "own reentrant", "wrapped", "wrapped reentrant"])
def test_each_repeat_has_its_own_calls_ids(default, pair, how):
    checkpoint(pair[0], how)
    assert_micro_batches(*pair, pair[0])
    default.assert_ran("top_k", "top_k_backward")


@pytest.mark.parametrize("part", ["model", "layers", "blocks", "broken"])
# The package `kernels` sets a global in attention, which breaks a stock model's graph too.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=bool(importlib.util.find_spec("kernels")))
def test_compiled_training(pair, part):
    model, stock = pair
    checkpoint(model, "own")
    counter = CompileCounterWithBackend("aot_eager" if part == "model" else "eager")
    options = dict(backend=counter, fullgraph=part != "broken")
    model.disable_input_require_grads()
    for layer in model.model.layers:
        if part == "broken":
            layer.input_layernorm.register_forward_pre_hook(lambda *unused: torch._dynamo.graph_break())
        elif part != "model":
            (layer if part == "layers" else layer.mlp).compile(**options)
    if part == "broken":
        model.model.compile(**options)
    frees = {"model": (True, False, False), "broken": (False, False)}.get(part, (True, False, False, True))
    assert_micro_batches(model, stock, torch.compile(model, **options) if part == "model" else model, frees)
    assert part == "broken" or 2 <= counter.frame_count <= 4


@pytest.mark.parametrize("how", ["own", "wrapped"])
def test_padding_is_skipped_under_replay(pair, how, monkeypatch):
    (model, stock), inputs, ids = pair, padded("left"), some_ids(2, 6)
    checkpoint(model, how)
    inputs |= dict(labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100), use_cache=False)
    inputs["labels"][0, 2] = -100  # predicted from padding
    with replay_routing(model, ids), record_routing(model) as routing, tokens_seen(monkeypatch) as counts:
        loss = model(**inputs).loss
    loss.backward()
    with forced(stock, ids):
        stock(**inputs).loss.backward()
    assert_same_gradients(model, stock)
    assert counts == [11] * L and torch.equal(routing.expert_ids[:, 2:], ids[:, 2:])


def test_compiled_generate(pair):
    model, stock = (each.eval() for each in pair)
    config = transformers.CompileConfig(fullgraph=True, **{} if HAS_GPU else dict(backend="aot_eager", mode=None))
    config._compile_all_devices = True
    options = dict(cache_implementation="static", compile_config=config, max_new_tokens=5)
    for stance in ("default", "fail_on_recompile"):
        inputs, ids = padded("left"), some_ids(2, 7)
        with torch.compiler.set_stance(stance), record_routing(model) as routing, replay_routing(model, ids):
            sequences = model.generate(**inputs, **options)
        mask = torch.cat([inputs["attention_mask"], torch.ones_like(sequences[:, 6:])], 1)
        with forced(stock, torch.cat([ids, torch.full_like(ids[:, :4], -1)], 1)):
            assert torch.equal(routing.expert_ids, choices(stock, sequences, mask)[:, :-1])
    assert "_compiled_call" in vars(model)


@pytest.mark.parametrize("side", ["left", "right", "packed"])
def test_sequences_in_vllms_layout(pair, side):
    model, ids = pair[0], [some_ids(3), some_ids(6)]
    inputs = padded(side)
    real = inputs["attention_mask"].bool()
    if side == "packed":
        positions = torch.cat([torch.arange(4), torch.arange(6)])[None].to(DEVICE)
        inputs, real = dict(input_ids=tokens(1, 10), position_ids=positions), positions >= 0
    arrays = [each.cpu().numpy().astype("uint8") for each in ids]
    with replay_routing(model, arrays), record_routing(model) as routing:
        model(**inputs)
    used = routing.expert_ids[real]
    assert torch.equal(used[:3], ids[0]) and torch.equal(used[4:], ids[1]) and (used[3] >= 0).all()
    with pytest.raises(ValueError, match="0 has 4 tokens, and its expert_ids 6"), replay_routing(model, arrays[::-1]):
        model(**inputs)


def test_dense_layers_may_have_rows_as_in_vllm(default):
    model = stock_model(device=DEVICE, num_hidden_layers=2, num_experts=E, mlp_only_layers=[0])
    optimize(model)
    with replay_routing(model, ids := some_ids(5)), record_routing(model) as routing:
        model(tokens(1, 5))
    assert torch.equal(routing.expert_ids[0], ids[:, 1:])


def test_batches_take_rows_in_turn_and_the_innermost_block_decides(pair):
    model, x, ids, inner = pair[0], tokens(3, 5), some_ids(3, 5), some_ids(1, 5)
    with record_routing(model) as routing, replay_routing(model, ids):
        model(x[:2])
        with replay_routing(model, inner):
            model(x[:1])
        with pytest.raises(ZeroDivisionError), model.model.norm.register_forward_hook(lambda *unused: 1 / 0):
            model(x[2:])
        model(x[2:])
        model(x)
    assert torch.equal(routing.expert_ids, torch.cat([ids[:2], inner, ids[2:], ids]))


def test_threads_have_their_own_blocks(pair):
    (model, stock), x, barrier = pair, tokens(2, 5), threading.Barrier(3, timeout=60)
    with record_routing(model):
        model(x)
    checkpoint(model, "own")
    cases = [some_ids(2, 5), some_ids(2, 5), torch.full((2, 5, L, K), -1, device=DEVICE)]

    def forward(ids):
        with replay_routing(model, ids) if ids is not cases[2] else contextlib.nullcontext():
            return loss_of(model, x)

    def meet(*unused):
        barrier.wait()

    with model.model.layers[1].register_forward_pre_hook(meet), ThreadPoolExecutor(3) as pool:
        losses = list(pool.map(forward, cases))
    sum(losses).backward()
    for ids in cases:
        with forced(stock, ids):
            loss_of(stock, x).backward()
    assert_same_gradients(model, stock)
    with pytest.warns(UserWarning, match="own thread"), replay_routing(model, cases[0]), ThreadPoolExecutor() as pool:
        pool.submit(model, x).result()


def test_blocks_hold_the_same_bits_until_the_last_ends(pair):
    first, second = record_routing(pair[0]), replay_routing(pair[0], some_ids(1, 1))
    for step in (first.__enter__, second.__enter__, lambda: first.__exit__(None, None, None)):
        step()
        assert invariance.is_on()
    second.__exit__(None, None, None)
    assert not invariance.is_on()


def test_under_peft(pair):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["gate"], init_lora_weights=False)
    with record_routing(pair[0]):
        pair[0](x := tokens(2, 5))
    model = peft.get_peft_model(pair[0], copy.deepcopy(config)).eval()
    with record_routing(model) as routing:
        output = model.generate(x, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    with replay_routing(model, routing.expert_ids):
        assert_near(model(output.sequences).logits[:, 4:-1], torch.stack(output.logits, 1), 2e-4)
    with replay_routing(model, ids := some_ids(2, 5)), record_routing(model) as routing:
        model(x)
    assert torch.equal(routing.expert_ids, ids)


@pytest.mark.parametrize(
    "family",
    [*FAMILIES, "llama4_text", "jetmoe", *(name for name in ROUTERS if "," not in name and name != "mistral4")],
)
def test_every_family_takes_given_experts(default, family):
    default.allow_no_kernel()
    settings = SETTINGS.get(family, {}) | ({"moe_intermediate_size": 8} | ROUTERS[family] if family in ROUTERS else {})
    model, x = stock_model(family, DEVICE, **settings), tokens(2, 5)
    if not all(entry.optimized for entry in optimize(model).entries if entry.kind == "router"):
        with pytest.raises(ValueError, match=r"layers\.0\..* does not run on moe_ops"), record_routing(model):
            pass
        return
    with record_routing(model) as routing:
        logits = model(x).logits
    other = (routing.expert_ids + 1) % routing.counts.shape[1]
    with replay_routing(model, routing.expert_ids):
        assert torch.equal(model(x).logits, logits)
    with replay_routing(model, other), record_routing(model) as routing:
        assert not torch.equal(model(x).logits, logits)
    assert torch.equal(routing.expert_ids, other)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda ids: ids.float(), TypeError, "integer dtype"),
        (lambda ids: None, TypeError, "must be a tensor"),
        (lambda ids: ids[..., :1], ValueError, "L = 2 and k = 2"),
        (lambda ids: ids[:, :, :1], ValueError, "L = 2 and k = 2"),
        (lambda ids: ids[:1], ValueError, "batch of 2 sequences, and expert_ids 1"),
        (lambda ids: ids.repeat(2, 1, 1, 1), ValueError, "batch of 4 sequences, but the calls had 2"),
        (lambda ids: ids[:, :3], ValueError, "3 positions, but the model was given 5"),
        (lambda ids: ids.repeat(1, 2, 1, 1), ValueError, "10 positions, but the model was given 5"),
        (lambda ids: ids.cpu() + E, ValueError, "ids below E = 6"),
    ],
)
def test_bad_ids_leave_the_model_free(pair, change, error, words):
    (model, stock), x = pair, tokens(2, 5)
    with pytest.raises(error, match=words), replay_routing(model, change(some_ids(2, 5))):
        model(x)
    assert_near(model(x).logits, stock(x).logits, 2e-4)


def test_a_router_that_cannot_replay_is_named(pair):
    (model, stock), x, ids = pair, tokens(2, 5), some_ids(2, 5)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.gate .*call optimize"), replay_routing(stock, ids):
        pass
    gate = model.model.layers[1].mlp.gate
    with replay_routing(model, ids), pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.gate did not run"):
        gate.forward = functools.partial(type(gate).forward, gate)
        model(x)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.gate"), replay_routing(model, ids):
        pass


def test_copies_are_free_and_unoptimize_leaves_nothing(pair):
    (model, stock), x = pair, tokens(2, 5)
    checkpoint(model, "own")
    model.disable_input_require_grads()
    with replay_routing(model, some_ids(2, 5)):
        optimize(model)
        loss_of(model, x).backward()
        for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_near(duplicate(x).logits, stock(x).logits, 2e-4)
            with replay_routing(duplicate, ids := some_ids(2, 5)), record_routing(duplicate) as routing:
                loss_of(duplicate, x).backward()
            assert torch.equal(routing.expert_ids, ids)
    assert b"moe_ops" not in pickle.dumps(unoptimize(model))


def test_the_benchmarks(pair):
    from benchmarks import hf_model
    from benchmarks import replay as job

    assert len(list(job.timed(job.workloads(hf_model.TINY, 1, 4, 2, graphs=False), 1, 1))) == 2
    for row in job.gap(pair[0], tokens(4, 3), 4):
        assert row["in a given layer"] == "0.0%" and row["largest"] < 1e-3
