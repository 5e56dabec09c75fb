"""Compilation modes, checkpointing, export, caches, and the fallback for an Inductor that has changed."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moe_ops
from moe_ops._runtime import guard

from ..support import HAS_GPU, reference
from ..support.cases import Maker
from ..support.compare import assert_matches, assert_near
from ..support.graphs import handwritten, layer_inputs
from ..support.paths import generated_code, op_calls_in, running_on, templates_in

TOLERANCE = 1.5e-2


def layer_and_loss(x, ids, probs, w_up, w_down, head, target):
    return F.cross_entropy(F.linear(handwritten(x, ids, probs, w_up, w_down), head).float(), target)


def exact_layer_and_loss(x, ids, probs, w_up, w_down, head, target):
    return F.cross_entropy(F.linear(reference.experts(x, ids, probs, w_up, w_down), head), target)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "moe"])
def test_reduce_overhead(backend):
    """Not under `kernels`, whose poisoning of fresh memory would be captured too."""
    step = torch.compile(layer_and_loss, backend=backend, mode="reduce-overhead", fullgraph=True)
    make = Maker(torch.bfloat16, "cuda")
    counters.clear()
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            inputs = (
                *layer_inputs("cuda", tokens=300, width=64, inner=64),
                make.data(200, 64, scale=0.125),
                make.labels((300,), 200),
            )
            assert_matches(step, exact_layer_and_loss, inputs, tolerance=3e-2)
    assert replay.call_count >= 4
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_max_autotune():
    layer = torch.compile(handwritten, mode="max-autotune", fullgraph=True)
    with generated_code() as codes:
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            inputs = layer_inputs("cuda", tokens=600, width=256, inner=256)
            assert_matches(layer, reference.experts, inputs, tolerance=TOLERANCE)
    assert "up_projection" in templates_in(codes[0])
    assert "wgrad" in templates_in(codes[1])


@pytest.mark.skipif(HAS_GPU, reason="test_max_autotune covers it")
def test_max_autotune_in_the_interpreter(kernels):
    layer = torch.compile(handwritten, mode="max-autotune-no-cudagraphs", fullgraph=True)
    with generated_code() as codes:
        assert_matches(layer, reference.experts, layer_inputs(kernels.device), tolerance=TOLERANCE)
    assert "up_projection" in templates_in(codes[0])


def keep_experts(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.moe._experts.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("selective", [False, True], ids=["full", "selective"])
def test_checkpointing(kernels, selective):
    options = {"context_fn": functools.partial(create_selective_checkpoint_contexts, keep_experts)} if selective else {}
    layer = torch.compile(
        lambda *inputs: checkpoint(handwritten, *inputs, use_reentrant=False, **options), fullgraph=True
    )
    with generated_code() as codes:
        _, gradients = assert_matches(
            layer, reference.experts, layer_inputs(kernels.device, weights=torch.float32), tolerance=TOLERANCE
        )
    forward, backward = map(templates_in, codes)
    assert "up_projection" in forward
    assert ("up_projection" in backward) != selective
    assert not torch.equal(gradients[-1], gradients[-1].bfloat16().float()), "a master weight's gradient was rounded"


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, ids, probs, w_up, w_down):
        return self.function(x, ids, probs, w_up, w_down)


def exported(function, device, **sizes):
    tokens = {0: torch.export.Dim("tokens", max=1 << 16)}
    inputs = tuple(tensor.detach() for tensor in layer_inputs(device, **sizes))
    return torch.export.export(Layer(function), inputs, dynamic_shapes=(tokens, tokens, tokens, None, None))


@pytest.mark.parametrize("function", [handwritten, moe_ops.experts], ids=["handwritten", "experts"])
def test_export(path, function, tmp_path):
    torch.export.save(exported(function, path.device), tmp_path / "layer.pt2")
    program = torch.export.load(tmp_path / "layer.pt2")
    for module in (program.module(), program.run_decompositions().module()):
        assert_matches(module, reference.experts, layer_inputs(path.device, tokens=21), tolerance=TOLERANCE)
    path.assert_ran("grouped_mm", "wgrad")


def test_exported_layer_is_fused_when_compiled(kernels):
    module = torch.compile(exported(handwritten, kernels.device).module(), fullgraph=True)
    inputs = [tensor.detach() for tensor in layer_inputs(kernels.device, tokens=21)]
    with generated_code() as codes:
        assert_matches(module, reference.experts, inputs, tolerance=TOLERANCE)
    assert "up_projection" in templates_in(codes[0])


def test_aot_inductor_package(tmp_path):
    """On a GPU the package holds the kernels. On the CPU it calls the ops."""
    from moe_ops._runtime import report

    sizes = {"width": 128, "inner": 256} if HAS_GPU else {}
    # Headers that serve one package are not worth precompiling.
    quickly = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
    with running_on("triton" if HAS_GPU else "plain") as path:
        program = exported(handwritten, path.device, tokens=300, **sizes)
        with report.listening() as events:
            package = torch._inductor.aoti_compile_and_package(
                program, package_path=str(tmp_path / "layer.pt2"), inductor_configs=quickly
            )
        layer = torch._inductor.aoti_load_package(package)
        for tokens in (300, 37):
            inputs = [tensor.detach() for tensor in layer_inputs(path.device, tokens=tokens, **sizes)]
            assert_matches(layer, reference.experts, inputs, tolerance=TOLERANCE)
    assert events.rewrites == ["expert layer (swiglu) -> one fused op"]
    assert not path.launched


def inference_inputs(device):
    return [tensor.detach() for tensor in layer_inputs(device)]


def test_the_users_passes_run_beside_ours(kernels):
    seen = {}

    def recorder(stage):
        return lambda graph: seen.update({stage: {str(node.target) for node in graph.nodes}})

    stages = ("pre_grad_custom_pass", "joint_custom_post_pass", "post_grad_custom_post_pass")
    options = {stage: recorder(stage) for stage in stages} | {"pre_grad_fusion_options": {"normalization_pass": {}}}
    layer = torch.compile(handwritten, options=options | {"fx_graph_cache": False}, backend="moe", fullgraph=True)
    assert_matches(layer, reference.experts, inference_inputs(kernels.device), tolerance=TOLERANCE)
    assert "moe._routed_experts.default" in seen["pre_grad_custom_pass"]
    assert all("moe._experts.default" in seen[stage] for stage in stages[1:])


def cache_outcome(function, exact, inputs, **options):
    torch.compiler.reset()
    counters.clear()
    assert_matches(torch.compile(function, fullgraph=True, **options), exact, inputs, tolerance=3e-2)
    return [outcome for outcome in ("hit", "miss", "bypass") if counters["aot_autograd"][f"autograd_cache_{outcome}"]]


def test_rewritten_graphs_are_cached(kernels):
    make = Maker(torch.bfloat16, kernels.device)
    inputs = *layer_inputs(kernels.device), make.data(40, 16, scale=0.25), make.labels((13,), 40)
    outcomes = [cache_outcome(layer_and_loss, exact_layer_and_loss, inputs, backend="moe") for _ in range(2)]
    assert outcomes in ([["miss"], ["hit"]], [["hit"], ["hit"]])


def test_caches_tell_versions_and_autocast_dtypes_apart(kernels, tmp_path):
    make = Maker(torch.float32, kernels.device)
    inputs = make.data(9, 16).detach(), make.data(2, 16, 16).detach(), make.ints([4, 9])
    outcome = functools.partial(cache_outcome, moe_ops.grouped_mm, reference.grouped_mm, inputs)
    with mock.patch("lowerings.cache._source_digest") as digest:
        digest.return_value = f"{tmp_path} {torch.seed()}"
        with torch.autocast(kernels.device, torch.bfloat16):
            assert [outcome(), outcome()] == [["miss"], ["hit"]]
        with torch.autocast(kernels.device, torch.float16):
            assert outcome() == ["miss"]
            digest.return_value += " edited"
            assert outcome() == ["miss"]
            with mock.patch.dict("os.environ", MOE_OPS_DISABLE_GLUON="1"):
                assert outcome() == ["miss"]


def test_an_error_in_our_own_lowering_is_not_taken_for_inductors(kernels):
    inputs = inference_inputs(kernels.device)
    failing = mock.patch("lowerings.runner.TemplateRunner.launch", side_effect=TypeError("our own mistake"))
    with failing, pytest.raises(Exception, match="our own mistake"):
        torch.compile(moe_ops.experts, options={"fx_graph_cache": False}, fullgraph=True)(*inputs)
    kernels.allow_no_kernel()


def test_fallback_when_a_signature_has_changed(kernels):
    inputs = inference_inputs(kernels.device)
    with (
        mock.patch("lowerings.runner.autotune_select_algorithm", lambda *, a_new_parameter: None),
        mock.patch.object(guard, "_warned", set()),
        warnings.catch_warnings(record=True) as caught,
        generated_code() as codes,
    ):
        warnings.simplefilter("always")
        out = torch.compile(moe_ops.experts, options={"fx_graph_cache": False}, fullgraph=True)(*inputs)
    assert sum("cannot attach" in str(warning.message) for warning in caught) == 1
    assert op_calls_in(codes[0])
    assert not templates_in(codes[0])
    assert_near(out, moe_ops.experts(*inputs), 0)
