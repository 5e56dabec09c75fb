"""What only a GPU can show: waits, CUDA graphs, determinism, the current device, and memory over many steps."""

import contextlib
import gc
import random
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import moe_ops

from ..support import samples
from ..support.cases import Maker
from ..support.step import E, batch, digest, forward, parameters, step

pytestmark = pytest.mark.gpu
TOKENS = 1024
KERNELS = ("route", "up_projection", "grouped_mm", "wgrad", "unpermute", "chunk_maps", "logit_stats", "logit_grad")


def differing(actual, expected):
    """The positions of the results that are not bitwise equal. A NaN differs."""
    return [index for index, pair in enumerate(zip(actual, expected, strict=True)) if not torch.equal(*pair)]


def allocated():
    time.sleep(0.2)  # autograd's thread lets go of a step's gradients after the step has returned
    gc.collect()
    return torch.cuda.memory_allocated()


def waits_in(function):
    """Calls `function` once to compile it, then again, and returns the error that a wait for the GPU raised."""
    function()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    except RuntimeError as error:
        return error
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return None


def test_a_step_never_waits(fast):
    inputs, weights = batch(TOKENS, fast.device), parameters(fast.device)
    function = fast(forward)
    assert waits_in(inputs[0].sum().item) is not None
    assert waits_in(lambda: step(function, inputs, weights)) is None
    fast.assert_ran(*KERNELS)


def test_other_options_never_wait(kernels):
    half, brain = (Maker(dtype, kernels.device) for dtype in (torch.float16, torch.bfloat16))
    x, w, labels, bias = samples.head_arguments(half, half.labels((samples.T,), samples.V))
    classes = half.probs(samples.V).detach()
    rows, weight, offsets, _ = samples.product_arguments(brain, [8, 8, 20])
    total = torch.zeros_like(weight, dtype=torch.float32)

    def calls():
        moe_ops.linear_cross_entropy(x, w, labels, linear_bias=bias, weight=classes, label_smoothing=0.1).backward()
        moe_ops.grouped_mm_wgrad_(total, rows, rows, offsets)
        for recipe in ("tensor", "row"):
            moe_ops.grouped_mm(rows, weight, offsets, fp8=recipe).sum().backward()

    assert waits_in(calls) is None
    kernels.assert_ran("logit_grad", "wgrad")


def test_a_captured_step_replays_on_new_ids(fast):
    inputs, weights = batch(TOKENS, fast.device), parameters(fast.device)
    function = fast(forward)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            step(function, inputs, weights)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        captured = step(function, inputs, weights)

    for seed, empty_expert in enumerate((0, 5, E - 1), 1):
        fresh = batch(TOKENS, fast.device, seed)
        fresh[2].masked_fill_(fresh[2] == empty_expert, 1)
        for static, new in zip(inputs, fresh, strict=True):
            static.copy_(new)
        graph.replay()
        assert not differing(captured, step(function, fresh, weights))
        assert samples.is_zero(*(gradient[empty_expert] for gradient in captured[-6:-2]))
    fast.assert_ran(*KERNELS)


def test_a_hundred_runs_are_bitwise_equal(fast):
    inputs, weights = batch(TOKENS, fast.device), parameters(fast.device)
    function = fast(forward)
    first = step(function, inputs, weights)
    for _ in range(100):
        assert not differing(step(function, inputs, weights), first)
    fast.assert_ran(*KERNELS)


def test_two_fresh_processes_are_bitwise_equal(kernels):
    # This process goes first, so that the others find the kernels in Triton's cache.
    here = digest(step(forward, batch(TOKENS, kernels.device), parameters(kernels.device)))
    command = [sys.executable, "-m", step.__module__]
    runs = [subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) for _ in "ab"]
    assert [run.communicate()[0].split()[-1:] for run in runs] == [[here], [here]]
    kernels.assert_ran(*KERNELS)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one(fast):
    inputs, weights = batch(TOKENS, "cuda:1"), parameters("cuda:1")
    with torch.cuda.device(0):
        results = step(fast(forward), inputs, weights)
        assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert not differing(results, step(fast(forward), inputs, weights))
    assert {result.device.index for result in results} == {1}
    fast.assert_ran(*KERNELS)


@contextlib.contextmanager
def counting_compilations():
    """Yields a function that returns how many kernels Triton has specialised, and graphs Dynamo has traced, since."""
    from torch._dynamo.utils import counters
    from triton.runtime.jit import JITFunction

    graphs = counters["stats"]["unique_graphs"]
    with mock.patch.object(JITFunction, "_do_compile", autospec=True, side_effect=JITFunction._do_compile) as compiles:

        def count():
            names = [call.args[0].fn.__name__ for call in compiles.call_args_list]
            return names, counters["stats"]["unique_graphs"] - graphs

        yield count


# Both sides of the loss's change of schedule, at 2 * H tokens, with every remainder that a kernel may specialise on.
WARM_UP = [1200, *range(241, 273), *range(1000, 1016), 200]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_thousand_steps_of_changing_length(kernels, compiled):
    torch.compiler.reset()
    function = torch.compile(forward, fullgraph=True, dynamic=True) if compiled else forward
    longest, weights = batch(max(WARM_UP), kernels.device), parameters(kernels.device)

    def run(lengths):
        """The memory left allocated, and the peak."""
        torch.cuda.reset_peak_memory_stats()
        for tokens in lengths:
            assert step(function, [tensor[:tokens].clone() for tensor in longest], weights)[0].isfinite()
        return allocated(), torch.cuda.max_memory_allocated()

    run(WARM_UP)
    with counting_compilations() as compilations:
        left, peak = run(WARM_UP)
        later_left, later_peak = run(random.Random(0).choices(range(min(WARM_UP), max(WARM_UP)), k=900))
        assert compilations() == ([], 0)
    assert later_left <= left
    # The allocator hands out a cached block whole if that wastes under 1 MiB, so equal steps peak a little apart.
    assert later_peak - left <= 1.25 * (peak - left)
    kernels.assert_ran("logit_grad", *(() if compiled else KERNELS))


def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(kernels):
    weights = parameters(kernels.device)

    def peak(tokens):
        inputs = batch(tokens, kernels.device)
        before = allocated()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step(forward, inputs, weights)
        return torch.cuda.max_memory_allocated() - before

    peak(4096)  # cuBLAS allocates its workspace once
    assert peak(40960) <= 10 * peak(4096)
    kernels.assert_ran(*KERNELS)


@pytest.mark.xdist_group("large")
def test_qwen3_30b_keeps_at_most_400_mib_for_backward(fast):
    tokens, width, inner, experts, top_k = 16384, 2048, 768, 128, 8
    shapes = (tokens, width), (experts, 2 * inner, width), (experts, width, inner)
    x, w_up, w_down = (
        torch.randn(shape, dtype=torch.bfloat16, device=fast.device).requires_grad_() for shape in shapes
    )
    probs, ids = torch.rand(tokens, experts, device=fast.device).topk(top_k)
    layer = fast(moe_ops.experts)
    layer(x, ids, probs.requires_grad_(), w_up, w_down)
    before = allocated()
    y = layer(x, ids, probs, w_up, w_down)
    assert y.grad_fn is not None
    assert allocated() - before - y.nbytes <= 400 * 2**20
    fast.assert_ran("up_projection")
