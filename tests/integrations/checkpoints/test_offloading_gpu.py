"""What only a GPU shows of offloaded experts: the card's memory, and the waits between streams."""

import gc
from unittest import mock

import pytest
import torch

import moe_ops

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

from moe_ops.integrations.transformers import load_packed, save_packed  # noqa: E402
from moe_ops.integrations.transformers._offload import host, link  # noqa: E402

from ...support.hf_models import batch, experts_of, step, stock_model  # noqa: E402
from ...support.offloading import assert_same_bits, assert_same_step, host_layers, pair, traffic_of  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A layer takes long enough to copy that a missing wait shows."""
    folder = tmp_path_factory.mktemp("large")
    sizes = dict(num_hidden_layers=6, num_experts=16, hidden_size=512, moe_intermediate_size=768)
    with torch.device("cuda"):
        stock_model(device="cuda", initializer_range=0.03, **sizes).bfloat16().save_pretrained(folder / "dense")
    save_packed(load_packed(folder / "dense", quantize="int8", device_map="cuda"), folder / "packed")
    return folder / "packed"


def test_the_card_holds_two_layers_at_most(kernels, large):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start, model = torch.cuda.memory_allocated(), load_packed(large, offload=True)
    layer = host_layers(model)[0].nbytes
    assert torch.cuda.max_memory_allocated() - start < layer

    def peak_of(model):
        """Recent releases of PyTorch allocate cuBLAS's workspace within it."""
        inputs = batch("cuda", rows=5)
        step(model, inputs)
        model.cuda()
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        step(model, inputs)
        return torch.cuda.max_memory_allocated() - start

    assert 1.5 * layer < peak_of(model) - peak_of(load_packed(large, device_map="cuda")) < 2.5 * layer


@pytest.mark.parametrize("slow", ["copies", "products"])
def test_each_stream_waits_for_the_other(kernels, large, slow):
    model, resident = pair(large)
    assert_same_step(model, resident)
    owner, name = (link, "_fill") if slow == "copies" else (moe_ops._functions, "experts")
    function = getattr(owner, name)

    def delayed(*args, **kwargs):
        torch.cuda._sleep(30_000_000)
        return function(*args, **kwargs)

    with mock.patch.object(owner, name, delayed), traffic_of(model):
        assert_same_step(model, resident)
        with torch.no_grad():
            tokens = batch("cuda")["input_ids"]
            assert_same_bits([model(tokens).logits], [resident(tokens).logits])


@pytest.mark.parametrize("tokens", [1, 64])
def test_a_layer_never_waits_for_the_card_and_can_be_captured(kernels, large, tokens):
    models, unused = pair(large, adapted=False), host.pinned_empty((8,), torch.uint8, torch.device("cuda"))
    ours, theirs = map(experts_of, models)
    gc.collect()
    make = lambda: [  # noqa: E731
        torch.randn(tokens, 512, device="cuda", dtype=torch.bfloat16),
        *moe_ops.top_k(torch.randn(tokens, 16, device="cuda"), 2),
    ]
    arguments, graph = make(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours(*arguments)
        ours.host_layer.streamer.release()
        torch.cuda._sleep(2_000_000_000)
        slept = torch.cuda.current_stream().record_event()
        ours(*arguments)
        assert not slept.query()
        with torch.cuda.graph(graph):
            del unused
            out = ours(*arguments)
        for argument, new in zip(arguments, make(), strict=True):
            argument.copy_(new)
        graph.replay()
        assert torch.equal(out, theirs(*arguments))
    with mock.patch("torch.cuda.is_current_stream_capturing"), pytest.raises(NotImplementedError, match="CUDA graph"):
        ours(*arguments)
