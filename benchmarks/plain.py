"""The plain path, which a CPU, ROCm or an old card takes, beside what its users would otherwise run."""

import copy
import functools
import itertools
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

import moe_ops
from moe_ops._runtime import devices

from .layer import Steps, stock_layer
from .shapes import LAYERS, Layer, Row, check, choices
from .timing import Work, compare_ms, peak_mib

# Without 16-bit instructions, a CPU takes minutes for one stock step at the larger shape.
_CPU_SHAPES = {"forward": LAYERS["qwen3-30b"], "step": Layer(0, 1024, 512, 32, 4)}


def _cpu_works(kind: str, dtype: torch.dtype) -> Iterator[tuple[int, dict[str, Work]]]:
    """One module of transformers, under its default experts and under ours, for each number of tokens."""
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    from moe_ops.integrations.transformers import register

    register()
    _, H, I, E, k = _CPU_SHAPES[kind]
    sizes = dict(hidden_size=H, moe_intermediate_size=I, num_experts=E, num_experts_per_tok=k)
    model = Qwen3MoeModel(Qwen3MoeConfig(vocab_size=8, num_hidden_layers=1, **sizes)).to(dtype)
    stock = model.layers[0].mlp.experts
    ours = copy.copy(stock)  # it shares the weights
    ours.config = copy.deepcopy(model.config)
    ours.config._experts_implementation = "moe_ops"
    for tokens in (1, 512):
        x = torch.randn(tokens, H, dtype=dtype, requires_grad=True)
        probs, ids = torch.randn(tokens, E).softmax(1).to(dtype).topk(k)

        def run(experts: torch.nn.Module, given: tuple[Tensor, ...] = (x, ids, probs.requires_grad_())) -> list[Tensor]:
            with torch.set_grad_enabled(kind == "step"):
                y = experts(*given)
            trained = [given[0], given[2], *experts.parameters()]
            return [y.detach(), *(torch.autograd.grad(y, trained, y.detach()) if kind == "step" else ())]

        check(f"{kind} on the CPU", run(ours), run(stock))
        yield tokens, {"stock": functools.partial(run, stock), "ours": functools.partial(run, ours)}


def on_cpu() -> Iterator[Row]:
    for kind, dtype in itertools.product(_CPU_SHAPES, (torch.bfloat16, torch.float32)):
        for tokens, works in _cpu_works(kind, dtype):
            ms = compare_ms(works, runs=1, rounds=3 if kind == "step" and tokens > 1 else 7)
            yield {
                "table": "The plain path on the CPU",
                "work": kind,
                "dtype": str(dtype).removeprefix("torch."),
                "tokens": tokens,
                "stock ms": ms["stock"],
                "speed-up": ms["stock"] / ms["ours"],
            }


def on_gpu() -> Iterator[Row]:
    """The baseline is eager. A wait for the host in our step is an error."""
    shapes = [*(("qwen3-30b", tokens) for tokens in (512, 2048, 4096, 8192, 16384)), ("fine-7b", LAYERS["fine-7b"].T)]
    with mock.patch.object(devices, "path_for", lambda device: devices.Path(False, "the benchmark forces it")):
        for name, tokens in shapes:
            steps = Steps(LAYERS[name]._replace(T=tokens))
            even, skewed = choices(steps.layer), choices(steps.layer, skewed=True)
            for routed in (even, skewed):
                check("the plain path", steps.of(moe_ops.experts, routed)(), steps.of(stock_layer, routed)())
            works = {"baseline": steps.of(stock_layer, even), "plain": steps.of(moe_ops.experts, even)}
            torch.cuda.set_sync_debug_mode("error")
            works["plain"]()
            torch.cuda.set_sync_debug_mode("default")
            ms = compare_ms(works, rounds=5)
            yield {
                "table": "The plain path on a GPU, step",
                "shape": name,
                "tokens": tokens,
                "baseline ms": ms["baseline"],
                "speed-up": ms["baseline"] / ms["plain"],
                "baseline's peak MiB": peak_mib(works["baseline"]),
                "our peak MiB": peak_mib(works["plain"]),
            }


JOBS = {"plain/cpu": on_cpu, "plain/gpu": on_gpu}
