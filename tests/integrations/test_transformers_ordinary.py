"""An optimised model is an ordinary model: it can be optimised again, copied, stored, exported, sharded and shared."""

import copy
import functools
import io
import lzma
import os
import pickle
import pickletools
import random
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

transformers, peft, trl, datasets = map(pytest.importorskip, ("transformers", "peft", "trl", "datasets"))

from moe_ops.integrations import trl as our_trl  # noqa: E402
from moe_ops.integrations.peft import linears  # noqa: E402
from moe_ops.integrations.transformers import _optimize, fuse_loss, optimize, register, unoptimize  # noqa: E402
from moe_ops.integrations.transformers._patches import routers  # noqa: E402

from ..support.compare import assert_near  # noqa: E402
from ..support.hf_models import (  # noqa: E402
    assert_fused_step,
    assert_same_step,
    batch,
    recorded_calls,
    step,
    stock_model,
)

ROOT = Path(__file__).parents[2]
KINDS = ["experts", "router", "norm", "adapter", "rotary", "attention", "checkpointing", "padding", "mask", "loss"]
pytestmark = pytest.mark.usefixtures("plain")


@pytest.fixture(autouse=True)
def _no_search_of_the_heap(monkeypatch):
    """It takes a second here. `test_in_a_new_process` covers it."""
    monkeypatch.setattr(_optimize, "_is_in_use", lambda: True)


def optimized_pair(*args, **settings):
    stock = stock_model(*args, **settings)
    optimize(model := copy.deepcopy(stock))
    return model, stock


def adapted(model):
    torch.manual_seed(1)
    targets = dict(target_modules=["o_proj"], target_parameters=["experts.down_proj"], modules_to_save=["gate"])
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def train_with_trl(model, folder, **options):
    tokenizer = runpy.run_path(str(ROOT / "examples" / "finetune_trl.py"))["digit_tokenizer"]()
    data = datasets.Dataset.from_dict({"input_ids": [[3, 9, 4, 7], [5, 6, 8, 2]]})
    settings = dict(max_steps=1, optim="sgd", learning_rate=0.05, bf16=False, gradient_checkpointing=False)
    settings["router_aux_loss_coef"] = 0.0  # for that loss, transformers adds hooks that cannot be pickled
    config = trl.SFTConfig(str(folder), use_cpu=True, save_strategy="no", report_to=[], **settings | options)
    trainer = trl.SFTTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer


def in_two_threads(model, call, inputs):
    """Both threads have entered the model before either goes on."""
    barrier = threading.Barrier(2, timeout=60)

    def wait(*unused):
        barrier.wait()

    with (
        model.get_input_embeddings().register_forward_hook(torch.compiler.disable(wait)),
        ThreadPoolExecutor(2) as pool,
    ):
        return list(pool.map(lambda each: call(**each), inputs))


def kinds_that_run(model, stock, tolerance=2e-4):
    """Compares a step with stock's."""
    inputs, whole = batch(), lambda each: each.full_tensor() if hasattr(each, "full_tensor") else each
    expected, wanted = step(stock, inputs)
    with (
        recorded_calls() as calls,
        mock.patch.object(routers, "top_k_as", wraps=routers.top_k_as) as top_k,
        mock.patch.object(F, "rms_norm", wraps=F.rms_norm) as norm,
        mock.patch.object(linears, "adapted_linear", wraps=linears.adapted_linear) as adapter,
    ):
        output, gradients = step(model, inputs)
    assert_near(output.loss, expected.loss, tolerance)
    for ours, theirs in zip(gradients, wanted, strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert_near(whole(ours), theirs, tolerance)
    ran = dict(experts="swiglu" in calls, loss="loss" in calls, router=top_k.called, norm=norm.called)
    return {kind for kind, did in (ran | {"adapter": adapter.called}).items() if did}


class Walk:
    """A model and its stock twin, to which the same things happen. Each action returns False if stock cannot do it."""

    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.stock = stock_model(self.random.choice(["qwen3_moe", "granitemoe", "deepseek_v3"]), rope_interleave=False)
        self.model, self.is_sharded, self.has_trl = copy.deepcopy(self.stock), False, False
        self.optimize()

    @property
    def has_peft(self):
        return isinstance(self.model, peft.PeftModel)

    def optimize(self):
        exclude = self.random.sample(KINDS, self.random.choice([0, 0, 1, 3]))
        report = optimize(self.model, exclude=exclude)
        self.kinds = set(KINDS) - set(exclude)
        if self.is_sharded:
            self.kinds.discard("checkpointing")
        assert {entry.kind for entry in report.entries if entry.optimized} | {"adapter"} == self.kinds | {"adapter"}

    def unoptimize(self):
        unoptimize(self.model)
        self.kinds = set()

    def copy(self):
        # FSDP2 refuses, and TRL's wrapper in a copy would call the original.
        if self.is_sharded or self.has_trl:
            return False
        original, self.model = self.model, copy.deepcopy(self.model)
        for parameter in unoptimize(original).parameters():
            parameter.data.zero_()

    def pickle(self):
        if self.is_sharded:
            return False
        self.model, self.stock = pickle.loads(pickle.dumps((self.model, self.stock)))
        self.has_trl = False

    def export(self):
        if self.is_sharded or "experts" not in self.kinds:  # the eager experts branch on their data
            return False
        inputs = batch() | {"use_cache": False}
        program = torch.export.export(self.model, (), inputs)
        assert_near(program.module()(**inputs).loss, self.stock(**inputs).loss, 1e-5)

    def cast(self):
        if self.is_sharded:
            return False
        dtype = self.random.choice([torch.bfloat16, torch.float16, torch.float64])
        self.stock.load_state_dict(self.model.state_dict())
        self.model.to(dtype).float(), self.stock.to(dtype).float()

    def shard(self):
        if self.is_sharded:
            return False
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        for module in (*self.model.get_decoder().layers, self.model):
            dist.fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True)
        self.is_sharded = True

    def threads(self):
        # FSDP2 serves one call at a time, and so does PEFT's own code for the experts.
        if self.is_sharded or (self.has_peft and "experts" not in self.kinds):
            return False
        inputs = [batch(rows=2), batch(rows=2)]
        for output, each in zip(in_two_threads(self.model, self.model, inputs), inputs, strict=True):
            assert_near(output.loss, self.stock(**each).loss, 1e-5)

    def peft(self):
        if self.is_sharded or self.has_peft:
            return False
        self.model, self.stock = adapted(self.model), adapted(self.stock)

    def trl(self):
        if self.is_sharded:
            return False
        train_with_trl(self.stock, self.folder)
        assert our_trl.enable()
        train_with_trl(self.model, self.folder)
        our_trl.disable()
        self.has_trl = True

    def check(self):
        expected = self.kinds & {"experts", "router", "norm", "loss", *["adapter"] * self.has_peft}
        assert kinds_that_run(self.model, self.stock, 1e-3) == expected


ACTIONS = ["optimize", "optimize", "unoptimize", "copy", "pickle", "export", "cast", "threads", "peft", "trl"]


@pytest.fixture
def one_rank(tmp_path):
    pytest.importorskip("torch.distributed.fsdp")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    our_trl.disable()


@pytest.mark.filterwarnings("error:.*moe_ops")
@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_gives_what_stock_does_and_runs_what_was_reported(one_rank, tmp_path, seed):
    walk = Walk(seed, tmp_path)
    actions = walk.random.sample(ACTIONS, len(ACTIONS))
    actions.insert(walk.random.randint(5, 10), "shard")  # after which stock allows little
    for action in actions:
        print(action, sorted(walk.kinds))  # for a failure's report
        if getattr(walk, action)() is not False:
            walk.check()


@pytest.mark.filterwarnings("error:.*moe_ops")
@pytest.mark.parametrize("first", [True, False])
def test_the_readmes_recipe_twice_in_mixed_precision(tmp_path, first):
    """accelerate wraps `forward` for autocast, TRL wraps it for its head, and accelerate unwraps both."""
    model, tokens = stock_model(), batch()["input_ids"]
    try:
        our_trl.enable()
        for turn in range(2):
            if first or turn:
                optimize(model)
            trainer = train_with_trl(model, tmp_path, bf16=True)
            report = optimize(model)
            assert all(entry.optimized for entry in report.entries)
            assert model.generate(tokens, max_new_tokens=2).shape == (2, 9)
    finally:
        our_trl.disable()
        sys.modules["accelerate"].state.AcceleratorState._reset_state(True)
    assert model(**batch()).logits.shape[-1] == 0
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    optimize(model)
    stock = stock_model()
    stock.load_state_dict(model.state_dict())
    assert_fused_step(pickle.loads(pickle.dumps(model)), stock)
    output = model(tokens, labels=tokens)
    assert output.logits.shape[-1] == 0
    assert_near(output.loss, stock(tokens, labels=tokens).loss, 2e-2)


def test_two_threads_call_a_compiled_model():
    (model, stock), inputs = optimized_pair(), [batch(), batch()]
    optimize(model, exclude=["router", "norm", "mask"])  # which keep nothing of a call, and take time to trace
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(**inputs[0])
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda each: compiled(**each), inputs * 4))
    torch.compiler.reset()
    # The hook at which they meet breaks the graph between the request and its answer.
    outputs += in_two_threads(model, torch.compile(model, backend="eager"), inputs)
    for output, each in zip(outputs, inputs * 5, strict=True):
        assert output.logits.shape[-1] == 0
        assert_near(output.loss, stock(**each).loss, 1e-5)


def replica_of(module, weights, prefix=""):
    """As `DataParallel` makes it, which needs GPUs."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child, weights, f"{prefix}{name}."))
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else weights[prefix + name] + 0)
    return replica


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_a_replica_runs_on_its_own_weights(family):
    settings = dict(intermediate_size_mlp=24, num_local_experts=4, head_dim=16) if family == "llama4_text" else {}
    (model, _), other, inputs = optimized_pair(family, **settings), stock_model(family, **settings), batch()
    for name, parameter in other.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.3)
    inputs["attention_mask"] = (inputs["labels"] != -100).long()
    with recorded_calls() as calls:
        loss = replica_of(model, dict(other.named_parameters()))(**inputs).loss
    assert calls == ["swiglu", "loss"]
    assert_near(loss, other(**inputs).loss, 1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "parts", "compiled"),
    [
        ("qwen3_moe", {}, ["mlp.gate", "input_layernorm", "mlp.experts.act_fn", "mlp.experts"], False),
        ("qwen3_moe", {}, ["mlp.gate"], True),
        (
            "llama4_text",
            dict(intermediate_size_mlp=24, num_local_experts=4, head_dim=16),
            ["feed_forward.experts"],
            False,
        ),
        ("jetmoe", dict(num_local_experts=4, kv_channels=8, num_attention_heads=4), ["mlp.input_linear"], False),
    ],
)
def test_a_class_that_is_patched_later_runs_its_new_code(monkeypatch, family, settings, parts, compiled):
    model, stock = optimized_pair(family, **settings)
    call = torch.compile(model, backend="eager") if compiled else None
    assert_fused_step(model, stock, call=call)

    def halving(forward):
        return lambda self, x, *args, **kwargs: forward(self, x / 2 + 0.1, *args, **kwargs)

    for part in parts:
        kind = type(model.model.layers[0].get_submodule(part))
        monkeypatch.setattr(kind, "forward", halving(kind.forward))
        assert_fused_step(model, stock, call=call)


@pytest.mark.parametrize("kind", [torch.nn.Linear, peft.tuners.lora.Linear])
def test_a_linear_class_that_is_patched_later_runs_its_new_code(monkeypatch, kind):
    config = peft.LoraConfig(r=2, target_modules=["o_proj", "lm_head"], init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(), config)
    optimize(model := copy.deepcopy(stock))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda self, x: forward(self, x).tanh()))
    with pytest.warns(UserWarning, match="computes its own loss"):
        assert_same_step(model, stock, batch())


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    (model, stock), inputs = optimized_pair(), {"input_ids": batch()["input_ids"], "use_cache": False}
    program = torch.export.export(model.eval(), (), inputs, strict=strict)
    assert {"moe.experts.default", "moe.top_k.default"} <= {str(node.target) for node in program.graph.nodes}
    assert_near(program.module()(**inputs).logits, stock(**inputs).logits, 1e-5)
    assert_fused_step(model.train(), stock)


def test_a_pickle_holds_the_stock_model_and_public_calls():
    model, stock = optimized_pair()
    stored = pickle.dumps(fuse_loss(model, in_eval=True), protocol=2)
    names = {name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL" and "moe_ops" in name}
    public = {f"moe_ops.integrations.transformers {name}" for name in ("optimize", "fuse_loss", "register")}
    assert names <= {"moe_ops.integrations unpickled", *public}
    loaded = pickle.loads(stored)
    assert kinds_that_run(loaded, stock) == {"experts", "router", "norm", "loss"}
    with torch.no_grad():
        assert unoptimize(loaded).eval()(**batch()).logits.shape[-1] == 0
    assert kinds_that_run(loaded.train(), stock) == {"loss"}
    assert vars(pickle.loads(pickle.dumps(model.model.norm))).keys() == vars(stock.model.norm).keys()


IN_A_NEW_PROCESS = """
import copy, pickle, sys
from peft.tuners.lora.layer import Linear, ParamWrapper
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import ExpertsInterface

state = lambda: (dict(vars(Linear)), dict(vars(ParamWrapper)), set(ExpertsInterface()))
stock = state()
model, inputs, loss = pickle.load(open(sys.argv[1], "rb"))
output = model(**inputs)
assert abs(output.loss - loss) < 1e-4 and output.logits.shape[-1] == 0
assert model.config._experts_implementation == "moe_ops"

from moe_ops.integrations.transformers import optimize, register, unoptimize

twin, dropped = copy.deepcopy(model), copy.deepcopy(model)
del dropped
unoptimize(model)
assert state() != stock and abs(twin(**inputs).loss - loss) < 1e-4
built = AutoModelForCausalLM.from_config(copy.deepcopy(twin.config))
unoptimize(twin)
built(**inputs)
del built
optimize(model), unoptimize(model)
assert state() == stock and abs(model(**inputs).loss - loss) < 1e-4

optimize(model), register(), unoptimize(model)
assert "moe_ops" in ExpertsInterface() and vars(ParamWrapper)["forward"] is not stock[1]["forward"]
assert dict(vars(Linear)) == stock[0]
"""


def test_in_a_new_process(tmp_path):
    """A pickle loads, and the libraries are as they were once no model needs them."""
    register()  # which the model does not depend on, and so does not store
    (model, stock), inputs = map(adapted, optimized_pair()), batch()
    (tmp_path / "model").write_bytes(pickle.dumps((model, inputs, stock(**inputs).loss.item())))
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path / "model"]
    result = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_models_that_the_first_release_pickled():
    stored = lzma.decompress((ROOT / "tests/integrations/pickles/0.1-transformers-5.17.pt.xz").read_bytes())
    if not transformers.__version__.startswith("5.17."):
        pytest.skip("transformers loads only its own release's pickles")
    models = torch.load(io.BytesIO(stored), weights_only=False)
    runs = {"optimized": ["swiglu", "loss"], "without the loss": ["swiglu"], "dense without the loss": []}
    for name, (model, tokens, loss) in models.items():
        with recorded_calls() as calls:
            assert model(tokens, labels=tokens).loss.item() == pytest.approx(loss, rel=1e-5)
        assert [call for call in calls if call != "general"] == runs.get(name, ["loss"])
        pickle.loads(pickle.dumps(model))(tokens)
        assert unoptimize(model).config._experts_implementation == "eager"
        assert (model(tokens, labels=tokens).logits.shape[-1] == 0) == (name == "only the loss")
