"""Handles that outlive their owners, and state that belongs to a thread."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moe_ops

from ..support import reference
from ..support.compare import TOLERANCE, assert_matches

pytestmark = pytest.mark.gpu


def layer_arguments(make, tokens=700):
    weights = make.data(4, 256, 192, scale=0.07), make.data(4, 192, 128, scale=0.09)
    return make.data(tokens, 192), make.ids(tokens, 2, 4), make.probs(tokens, 2), *weights


def test_a_captured_graph_outlives_the_plans_and_tritons_caches(kernels):
    import triton

    from moe_ops._runtime.eager import plans_for

    arguments, graph = layer_arguments(kernels.maker()), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = moe_ops.experts(*arguments)
        with torch.cuda.graph(graph):
            result = moe_ops.experts(*arguments)
    plans_for.cache_clear()
    for each in gc.get_objects():
        if type(each) is triton.JITFunction:
            each.device_caches.clear()
    gc.collect()
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_other_threads_call_the_layer(kernels, compiled):
    """These sizes take the Triton kernels, which make their descriptors on the device."""
    layer = torch.compile(moe_ops.experts, fullgraph=True, disable=not compiled)
    arguments = layer_arguments(kernels.maker())

    def step(_):
        assert_matches(layer, reference.experts, arguments, tolerance=TOLERANCE[torch.bfloat16])

    for _ in range(2 * compiled):  # in eager code, the threads also compile the same kernels side by side
        step(None)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(step, range(6)))
    assert kernels.ran("up_projection") and kernels.ran("grouped_mm") and bool(kernels.graphs) == compiled
