"""Compiled `grouped_mm_wgrad_` into a buffer that starts inside a larger one, as Megatron's `main_grad` does."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import moe_ops
from moe_ops._runtime import compiler

from ..support.cases import Maker
from ..support.compare import assert_near

E, K, N = 2, 16, 16
START, SIZE = 2 * K * N, 4 * K * N


def into_a_view(add, buffer):
    add(buffer.flatten()[3 : 3 + E * K * N].view(E, N, K).mT)
    return buffer.sum(0)


def into_a_slice(add, buffer):
    add(buffer[1 : 1 + E])
    return buffer.sum(0)


def while_the_old_values_are_needed(add, buffer):
    old = buffer.clone()
    add(buffer[2:].mT)
    add(buffer[:E])
    return buffer - old


def into_a_copy_first(add, buffer):
    before = buffer.sum(0)
    add(buffer)
    return buffer.sum(0) - before


@pytest.mark.parametrize(
    ("program", "settings"),
    [
        (into_a_view, {"options": {"pattern_matcher": False}}),
        (into_a_view, {"dynamic": True}),
        (into_a_slice, {}),
        (into_a_copy_first, {"dynamic": True}),
        (while_the_old_values_are_needed, {}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or " ".join(value),
)
def test_only_the_buffer_changes(kernels, program, settings):
    make = Maker(torch.float32, kernels.device)
    x, dy, offsets = make.data(9, K).detach(), make.data(9, N).detach(), make.ints([4, 9])
    gradient = torch.stack([x[rows].double().T @ dy[rows].double() for rows in (slice(0, 4), slice(4, 9))])
    compiled = torch.compile(
        lambda buffer: program(lambda out: moe_ops.grouped_mm_wgrad_(out, x, dy, offsets), buffer),
        fullgraph=True,
        **settings,
    )
    size = E * K * N if program is into_a_copy_first else SIZE
    for start in (START, START + 64):
        flat = torch.randn(3 * SIZE, device=kernels.device)
        exact = flat.double()
        ours, theirs = (storage[start : start + size].view(-1, K, N) for storage in (flat, exact))
        assert_near(compiled(ours), program(lambda out: out.add_(gradient), theirs), 1e-5)
        assert_near(flat, exact, 1e-5)
    assert not kernels.launched


def test_without_the_repair_the_op_writes_to_no_view(plain, monkeypatch):
    monkeypatch.setattr(compiler, "repairs_offsets", lambda: False)
    x, dy, flat, graphs = torch.randn(9, K), torch.randn(9, N), torch.zeros(SIZE), []
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph) or make_boxed_func(graph))
    add = torch.compile(moe_ops.grouped_mm_wgrad_, backend=backend, fullgraph=True)
    add(flat[START:].view(E, K, N), x, dy, torch.tensor([4, 9]))
    gradient = torch.stack([x[rows].double().T @ dy[rows].double() for rows in (slice(0, 4), slice(4, 9))])
    assert_near(flat, torch.cat([torch.zeros(START), gradient.flatten()]), 1e-5)
    (call,) = [node for node in graphs[0].graph.nodes if node.args[:1] == (torch.ops.moe._wgrad_add_.default,)]
    assert [each.op for each in call.all_input_nodes if each.meta["val"].ndim == 3] == ["call_function"]
