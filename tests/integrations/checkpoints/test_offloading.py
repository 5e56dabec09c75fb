"""`load_packed(offload=...)` against the same checkpoint with resident experts. Without a GPU, the CPU is the card."""

import copy
import functools
import gc
import io
import itertools
import os
import re
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moe_ops

from ...support import HAS_GPU, KERNEL_DEVICE
from ...support.gloo import LOOPBACK
from ...support.kernel_names import passes_in
from ...support.paths import path_fixture

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

from safetensors.torch import load_file  # noqa: E402

from moe_ops.integrations.transformers import (  # noqa: E402
    load_packed,
    optimize,
    save_adapter,
    save_merged,
    save_packed,
)
from moe_ops.integrations.transformers._checkpoints import files, offloading  # noqa: E402
from moe_ops.integrations.transformers._offload import host, link  # noqa: E402

from ...support.hf_models import COMMON, batch, experts_of, save_gpt_oss, step, stock_model  # noqa: E402
from ...support.offloading import assert_same_bits, assert_same_step, host_layers, pair, results, traffic_of  # noqa: E402

ROOT = Path(__file__).parents[3]
LAYERS, EXPERTS, DTYPE = 5, 8, torch.bfloat16 if HAS_GPU else torch.float32
# The last two layers of either direction are still on the card when it turns.
FORWARD, BACKWARD = [0, 1, 2, 3, 4], [2, 1, 0]
default = path_fixture("triton" if HAS_GPU else "plain")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("offloading")
    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=LAYERS, num_experts=EXPERTS, moe_intermediate_size=32, initializer_range=0.1)
    stock_model(**sizes).to(DTYPE).save_pretrained(root / "dense")
    save_packed(load_packed(root / "dense", quantize="nvfp4"), root / "packed")
    save_packed(load_packed(root / "dense", quantize="nvfp4", num_hidden_layers=1), root / "one")
    save_packed(load_packed(root / "dense", quantize="nvfp4", num_hidden_layers=3), root / "three")
    save_gpt_oss(root / "gpt_oss")
    return root


def _keep_experts(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op in moe_ops.expert_ops() else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTING = {
    "whole": dict(use_reentrant=False),
    "none": None,
    "reentrant": dict(use_reentrant=True),
    "selective": dict(
        use_reentrant=False, context_fn=functools.partial(create_selective_checkpoint_contexts, _keep_experts)
    ),
}


@pytest.mark.every_version
@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_a_step_moves_each_layer_at_most_twice(default, folders, checkpointing):
    model, resident = pair(folders / "packed")
    for each in (model, resident):
        optimize(each)
        if CHECKPOINTING[checkpointing]:
            each.gradient_checkpointing_enable(CHECKPOINTING[checkpointing])
    with traffic_of(model) as traffic:
        for _ in range(2):
            assert_same_step(model, resident)
    assert traffic.whole == FORWARD + BACKWARD + FORWARD[2:] + BACKWARD
    assert (traffic.most, traffic.chosen) == (2, [])
    assert host_layers(model)[0].streamer.moved == len(traffic.whole) * host_layers(model)[0].nbytes


def test_a_repeat_skips_the_down_product_of_adapted_experts(kernels, folders):
    model, resident = pair(folders / "one")
    optimize(model), optimize(resident)
    model.gradient_checkpointing_enable()
    assert_same_step(model, resident)
    assert passes_in(kernels.launched) == (3, 2)


def test_the_next_layer_is_on_its_way_before_this_one_runs(default, folders):
    model, seen = pair(folders / "packed")[0], []
    with traffic_of(model) as traffic:
        for layer in model.get_base_model().model.layers:
            layer.register_forward_hook(lambda *_: seen.append(traffic.whole[-1]))
            layer.self_attn.o_proj.register_full_backward_pre_hook(lambda *_: seen.append(traffic.whole[-1]))
        step(model, batch(KERNEL_DEVICE))
    assert seen == [1, 2, 3, 4, 4, 4, 2, 1, 0, 0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {}),
        *(("dense", dict(quantize=each, num_hidden_layers=3)) for each in ("nf4", "fp8", "int4")),
        # The layer then runs as separate ops, each of which saves a weight.
        ("packed", dict(hidden_act="mish")),
        *(
            (each, {})
            for each in sorted((ROOT / "tests/fixtures/published").glob("*/"))
            if each.name in ("awq", "modelopt-nvfp4-mixed")
        ),
    ],
    ids=lambda each: "-".join(map(str, each.values())) if isinstance(each, dict) else Path(each).name,
)
def test_every_kind_of_checkpoint(default, folders, name, options):
    model, resident = pair(folders / name, dtype=torch.bfloat16, **options)
    assert_same_bits(model.state_dict(), resident.state_dict())
    assert all(each.is_floating_point() and each.device.type == KERNEL_DEVICE for each in model.parameters())
    parts = [part for layer in host_layers(model) for part in layer.parts.values()]
    assert parts and all(part.is_cpu and part.is_pinned() == HAS_GPU for part in parts)
    tokens = torch.randint(2, 16, (3, 7), device=KERNEL_DEVICE)
    inputs = dict(input_ids=tokens, labels=tokens)
    with traffic_of(model) as traffic:
        assert_same_bits(results(model, inputs), results(resident, inputs))
    assert traffic.most <= 2


def test_backward_fetches_again_whatever_has_run_since(default, folders):
    """Two graphs at once, a checkpoint around all the layers, a call in between, and backward twice."""
    found, first, second = [], batch(KERNEL_DEVICE), batch(KERNEL_DEVICE, rows=3)
    model, resident = pair(folders / "packed")
    with traffic_of(model) as traffic:
        for each in (model, resident):
            trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
            loss = each(**first).loss + checkpoint(each, use_reentrant=False, **second).loss
            with torch.inference_mode():
                each(**second)
            found.append([*torch.autograd.grad(loss, trained, retain_graph=True), *torch.autograd.grad(loss, trained)])
    assert_same_bits(*found)
    assert traffic.most == 2


def test_autograd_keeps_all_else_as_usual(default, folders):
    model, saved = pair(folders / "packed")[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        step(model, batch(KERNEL_DEVICE))
    factor = next(each for name, each in model.named_parameters() if "experts.lora_A" in name)
    assert factor.data_ptr() in [each.data_ptr() for each in saved]
    assert torch.uint8 not in [each.dtype for each in saved]
    loss = model(**batch(KERNEL_DEVICE)).loss
    factor.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_threads_share_a_model(default, folders):
    model, resident = pair(folders / "packed")
    batches = [batch(KERNEL_DEVICE, rows=3) for _ in range(4)]

    def gradients(model, inputs):
        with torch.cuda.stream(torch.cuda.Stream() if HAS_GPU else None):
            found = torch.autograd.grad(
                model(**inputs).loss, [each for each in model.parameters() if each.requires_grad]
            )
            return torch.cat([each.flatten() for each in found]).cpu()

    if HAS_GPU:
        torch.cuda.synchronize()
    expected = [gradients(resident, each) for each in batches]
    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(functools.partial(gradients, model), batches)), expected)


def test_a_size_keeps_that_much_on_the_card(default, folders):
    size = host_layers(load_packed(folders / "packed", offload=True))[0].nbytes
    model, resident = pair(folders / "packed", offload=f"{2.9 * size / 1024}KiB")
    stays = ["host_layer" not in vars(experts_of(layer)) for layer in model.get_base_model().model.layers]
    assert stays == [False, True, False, True, False]
    assert sum(each.nbytes for each in model.parameters() if not each.is_floating_point()) == 2 * size
    with traffic_of(model) as traffic:
        assert_same_step(model, resident)
    assert traffic.whole == [0, 1, 2, 0]
    assert sum("from host memory" in entry.detail for entry in optimize(model).entries) == 3
    assert not host_layers(load_packed(folders / "packed", offload="1GiB"))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_the_kernel_copies_the_chosen_experts_and_no_others(kernels, dtype):
    device = torch.device(kernels.device)
    shapes = {(3, 2**19 + 2**14 + 16): torch.uint8, (3, 5, 7): torch.uint8, (3,): torch.int32, (3, 1): torch.int8}
    sources = [host.pinned_empty(*each, device).random_(100) for each in shapes.items()]
    targets = [torch.full_like(each, 101, device=device) for each in sources]
    link._fill(targets, sources, torch.tensor([[2, -1], [2, 3]], device=device).to(dtype))
    kernels.assert_ran("fetch")
    for target, source in zip(targets, sources, strict=True):
        assert torch.equal(target[2].cpu(), source[2]) and (target[:2] == 101).all()


@pytest.mark.parametrize("name", ["one", "gpt_oss"])
def test_few_tokens_fetch_only_their_experts(kernels, folders, name):
    model, resident = pair(folders / name, dtype=torch.bfloat16)
    options = dict(max_new_tokens=3, do_sample=False, use_cache=True, output_logits=True, return_dict_in_generate=True)
    tokens = torch.randint(2, 16, (1, 9), device=KERNEL_DEVICE)
    with traffic_of(model) as traffic:
        assert_same_bits(*(each.eval().generate(input_ids=tokens, **options).logits for each in (model, resident)))
        assert (traffic.whole, traffic.chosen) == ([0], [0, 0])
        assert traffic.most == 1 or not HAS_GPU  # the interpreter keeps a launch's tensors in a cycle
        kernels.assert_ran("fetch", "few_up")
        # What they have fetched does not pass for the whole layer.
        assert_same_bits(*([each(input_ids=tokens).logits] for each in (model, resident)))
    assert traffic.whole == [0, 0]


@pytest.mark.parametrize("tokens", [40, 0, *([400] if HAS_GPU else [])])
def test_the_grouped_kernels_read_no_expert_that_is_missing(kernels, tmp_path, tokens):
    stock_model(num_experts=max(tokens, 4), moe_intermediate_size=96).save_pretrained(tmp_path)
    model, resident = pair(tmp_path, quantize="mxfp4", adapted=False, dtype=torch.bfloat16)
    x = torch.randn(tokens, 32, device=KERNEL_DEVICE, dtype=torch.bfloat16)
    ids, probs = moe_ops.top_k(torch.randn(tokens, 3, device=KERNEL_DEVICE), 2)
    with traffic_of(model) as traffic, torch.no_grad():
        assert torch.equal(*(experts_of(each)(x, 2 * ids, probs) for each in (model, resident)))
    assert (traffic.whole, traffic.chosen) == ([], [0])


@pytest.mark.parametrize("where", ["forward", "backward", "copy"])
def test_an_exception_leaves_the_model_usable(default, folders, where):
    model, resident = pair(folders / "packed")
    model.gradient_checkpointing_enable(CHECKPOINTING["whole"])
    owner, name = (link, "_fill") if where == "copy" else (moe_ops._functions, "experts")
    calls, function = iter(range(LAYERS + 2 if where == "backward" else 2, -99, -1)), getattr(owner, name)

    def failing(*args, **kwargs):
        if not next(calls):
            raise torch.OutOfMemoryError("on purpose")
        return function(*args, **kwargs)

    with mock.patch.object(owner, name, failing), pytest.raises(torch.OutOfMemoryError, match="on purpose"):
        step(model, batch(KERNEL_DEVICE))
    with traffic_of(model) as traffic:
        assert_same_step(model, resident)
    assert traffic.most == 2


def test_moves_and_casts_leave_the_experts_on_the_host(default, folders):
    model, resident = pair(folders / "packed")
    addresses = lambda: [part.data_ptr() for layer in host_layers(model) for part in layer.parts.values()]  # noqa: E731
    before = addresses()
    with traffic_of(model) as traffic:
        assert_same_step(model, resident)
        model.cpu()
        assert traffic.alive() == 0
    assert_same_step(*(each.to(KERNEL_DEVICE, torch.bfloat16) for each in (model, resident)))
    assert addresses() == before
    assert not any(each.is_meta for each in host_layers(model.to("meta"))[0].parts.values())


def test_a_deleted_model_frees_its_memory(default, folders):
    model = load_packed(folders / "packed", offload=True)
    with traffic_of(model) as traffic:
        step(model, batch(KERNEL_DEVICE))
    part = weakref.ref(experts_of(model).down_proj_blocks.untyped_storage())
    del model
    gc.collect()
    assert part() is None and traffic.alive() == 0


def _pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", [copy.deepcopy, _pickled])
def test_a_copy_streams_its_own_experts(default, folders, make):
    model, resident = pair(folders / "packed", adapted=False)
    step(model, batch(KERNEL_DEVICE))
    copied = make(model)
    experts_of(model).down_proj_blocks.zero_()
    with traffic_of(copied) as traffic:
        assert_same_step(copied, resident)
    assert traffic.whole == FORWARD + BACKWARD
    assert experts_of(copied).down_proj_blocks.is_pinned() == HAS_GPU
    assert len(make(experts_of(model)).host_layer.streamer.layers) <= 1


def test_new_weights_reach_a_layer_that_is_on_the_card(default, folders):
    model, resident = pair(folders / "packed", adapted=False)
    assert_same_step(model, resident)
    key = "model.layers.0.mlp.experts.down_proj_blocks"
    for each in (model, resident):
        each.state_dict()[key].bitwise_xor_(8)
    assert_same_step(model, resident)
    experts_of(resident).gate_up_proj_blocks.bitwise_xor_(8)
    model.load_state_dict(state := resident.state_dict())
    assert_same_step(model, resident)
    with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
        model.load_state_dict(state | {key: state[key][:1]})
    del state[key]
    assert model.load_state_dict(state, strict=False) == ([key], [])


SAVES = {
    "save_merged": (True, save_merged),
    "quantized": (True, functools.partial(save_merged, quantized=True)),
    "save_adapter": (True, save_adapter),
    "peft": (True, lambda model, folder: model.save_pretrained(folder)),
    "save_packed": (False, save_packed),
    "save_pretrained": (False, lambda model, folder: model.save_pretrained(folder)),
    "dequantize": (False, lambda model, folder: model.dequantize().save_pretrained(folder)),
}


@pytest.mark.filterwarnings("ignore:.*rounding")
@pytest.mark.parametrize("way_to_save", SAVES)
def test_every_save_writes_what_it_would_for_resident_experts(folders, tmp_path, way_to_save):
    (adapted, save), written = SAVES[way_to_save], []
    for place, model in enumerate(pair(folders / "gpt_oss", adapted=adapted)):
        save(model, tmp_path / str(place))
        (file,) = (tmp_path / str(place)).glob("*.safetensors")
        written.append(load_file(file))
    assert_same_bits(*written)


def test_an_adapter_folder_loads_onto_offloaded_experts(default, folders, tmp_path):
    pair(folders / "packed")[0].save_pretrained(tmp_path)
    model, resident = pair(tmp_path, adapted=False)
    tokens = batch(KERNEL_DEVICE)["input_ids"]
    assert len(host_layers(model)) == LAYERS
    assert_same_bits([model(tokens).logits], [resident(tokens).logits])


@pytest.mark.parametrize("kind", ["SFT", "GRPO", "DPO"])
def test_trl_trains_to_the_same_bits(default, folders, tmp_path, kind):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    tokenizer = runpy.run_path(str(ROOT / "examples" / "finetune_trl.py"))["digit_tokenizer"]
    answers = [" 3", " 8 8", " 5", " 4"]
    columns, settings, more = {
        "SFT": (dict(completion=answers), {}, {}),
        "DPO": (dict(chosen=answers, rejected=answers[::-1]), {}, {}),
        "GRPO": (
            {},
            dict(max_completion_length=3, num_generations=2),
            dict(reward_funcs=lambda completion_ids, **unused: [float(sum(each)) for each in completion_ids]),
        ),
    }[kind]
    data = datasets.Dataset.from_dict(dict(prompt=["1 + 2 =", "3 + 4 + 1 =", "5 + 0 =", "2 + 2 ="], **columns))
    models = pair(folders / "three")
    before = copy.deepcopy(peft.get_peft_model_state_dict(models[0]))
    for model in models:
        config = getattr(trl, f"{kind}Config")(
            tmp_path, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=0.01,
            bf16=HAS_GPU, save_steps=2, dataloader_pin_memory=False, report_to=[], disable_tqdm=True, **settings,
        )  # fmt: skip
        optimize(model, exclude=["loss"])
        getattr(trl, f"{kind}Trainer")(
            model, args=config, train_dataset=data, processing_class=tokenizer(), **more
        ).train()
    ours, theirs = map(peft.get_peft_model_state_dict, models)
    assert_same_bits(ours, theirs)
    assert not any(torch.equal(ours[key], each) for key, each in before.items())
    assert all(part.is_cpu for layer in host_layers(models[0]) for part in layer.parts.values())


def test_trainer_tunes_the_dense_layers_and_resumes(default, folders, tmp_path):
    data, found = [dict(input_ids=row, labels=row) for row in batch(rows=4)["input_ids"]], []
    for place, resumes in itertools.product(range(2), (False, True)):
        model, folder = pair(folders / "three", adapted=False)[place], tmp_path / str(place)
        arguments = transformers.TrainingArguments(
            folder, max_steps=2, per_device_train_batch_size=2, learning_rate=0.01, save_steps=1, report_to=[],
            dataloader_num_workers=int(HAS_GPU and not resumes), dataloader_pin_memory=False, disable_tqdm=True,
        )  # fmt: skip
        if resumes:
            experts_of(model).down_proj_blocks.zero_()
        transformers.Trainer(model, arguments, train_dataset=data).train(
            str(folder / "checkpoint-1") if resumes else None
        )
        found.append(model.state_dict())
    for each in found[1:]:
        assert_same_bits(each, found[0])


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_data_parallelism_passes_the_experts_by(default, folders, wrapper):
    from torch.distributed.fsdp import fully_shard

    model, resident = pair(folders / "three")
    inputs = batch(KERNEL_DEVICE, rows=3)
    with mock.patch.dict(os.environ, LOOPBACK):
        dist.init_process_group("nccl" if HAS_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        call = torch.nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else model
        for each in () if wrapper == "DDP" else (*model.get_base_model().model.layers, model):
            fully_shard(each)
        found = [each.to_local() if hasattr(each, "to_local") else each for each in results(model, inputs, call)]
        assert_same_bits(found, results(resident, inputs))
    finally:
        dist.destroy_process_group()
    assert all(part.is_cpu for layer in host_layers(model) for part in layer.parts.values())


def test_torch_compile_runs_the_experts_between_its_graphs(default, folders):
    model, resident = pair(folders / "three", adapted=False)
    with traffic_of(model) as traffic:
        assert_same_step(model, resident, torch.compile(model, backend="eager"))
    assert traffic.whole == [0, 1, 2, 0]
    assert resident.hf_quantizer.is_compileable and not model.hf_quantizer.is_compileable


def test_what_cannot_work_is_refused_by_name(folders):
    model = load_packed(folders / "gpt_oss", offload=True)
    experts, x = experts_of(model), torch.randn(3, 32, device=KERNEL_DEVICE)
    arguments = x, *moe_ops.top_k(x[:, :4], 2)
    with pytest.raises(Exception, match="offload="):
        torch.compile(experts, backend="eager", fullgraph=True)(*arguments)
    with pytest.raises(NotImplementedError, match="offload= cannot be exported"):
        torch.export.export(experts, arguments)
    with pytest.raises(NotImplementedError, match="frozen, but their down_proj requires a gradient"):
        experts.requires_grad_()(*arguments)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(offload=12), TypeError, "a size such as '12GiB', got 12"),
        *((dict(offload=each), ValueError, "a size such as") for each in ("12", "-1GiB", "infGiB")),
        (dict(device_map={"model": "cuda:0", "lm_head": "cpu"}), NotImplementedError, "on one GPU"),
        (dict(device_map={"": "disk"}), NotImplementedError, "on one GPU"),
        (dict(max_memory={0: "1GiB"}), NotImplementedError, "max_memory"),
        ({}, ValueError, "frozen, packed experts, got a dense checkpoint"),
    ],
)
def test_bad_options(folders, options, error, message):
    with pytest.raises(error, match=message):
        load_packed(folders / "dense", **dict(offload=True) | options)


@pytest.mark.parametrize("short", ["host", "card"])
def test_too_little_memory_is_an_error_before_anything_is_read(folders, tmp_path, short):
    model = load_packed(folders / "packed", offload=True)
    dense, layer = [each.nbytes for each in model.parameters()], host_layers(model)[0].nbytes
    expected = LAYERS * layer + 2 * max(dense) if short == "host" else sum(dense) + 2 * layer
    (tmp_path / "memory.max").write_text(f"{expected + 99 if short == 'host' else 'max'}\n")
    (tmp_path / "memory.stat").write_text("anon 60\nfile 1000\nshmem 40\nanon_thp 7\n")
    with (
        mock.patch.object(host, "_CGROUP", tmp_path),
        mock.patch.object(offloading, "_free_on", lambda device: expected - 1 if short == "card" else 2**30),
        mock.patch.object(files, "_read", side_effect=AssertionError),
        pytest.raises(
            MemoryError, match=re.escape(f"{expected:,} bytes of {'host' if short == 'host' else 'the'} mem")
        ),
    ):
        load_packed(folders / "packed", offload=True, device_map="cuda:0")


def test_the_benchmark(default):
    from benchmarks import offload

    sizes = COMMON | dict(num_hidden_layers=3, num_experts=4, moe_intermediate_size=64, initializer_range=0.02)
    model = offload.Model("qwen3_moe", sizes, "nf4", "sdpa", (2, 8), cap_gib=2**20)
    training, _ = offload.measure(model, steps=1, new_tokens=2, device=KERNEL_DEVICE)
    assert training["moved GiB"] == pytest.approx(training["host GiB"] * 2 / 3)
