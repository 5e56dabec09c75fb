"""The expert layer: a large training step, and the first step of a process."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_ops

from .shapes import LAYERS, Layer, Row, check, choices, randn, weights
from .timing import Work, compare_ms, launches_us, peak_mib

_SKEWED = ("skewed baseline", "skewed compiled")


def stock_layer(x: Tensor, ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """The baseline: good plain PyTorch, to be compiled."""
    tokens, top_k = ids.shape
    experts, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(len(w_up), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // top_k], w_up.mT, offs=offsets).chunk(2, dim=1)
    activated = (F.silu(gate) * up * probs.flatten()[order, None]).to(x.dtype)
    rows = F.grouped_mm(activated, w_down.mT, offs=offsets)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return rows[inverse].view(tokens, top_k, -1).sum(1)


def handwritten_layer(x: Tensor, ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    routing = moe_ops.route(ids, len(w_up))
    gate, up = moe_ops.grouped_mm(moe_ops.permute(x, routing), w_up.mT, routing.offsets).chunk(2, dim=1)
    return moe_ops.unpermute(moe_ops.grouped_mm(F.silu(gate) * up, w_down.mT, routing.offsets), routing, probs)


def sonic_layer(x: Tensor, ids: Tensor, probs: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """SonicMoE (github.com/Dao-AILab/sonic-moe): the steps that its top-k layer takes after its router.

    Its public function for given ids lets `k` vary between tokens, which is more work.
    """
    from sonicmoe import functional as sonic
    from sonicmoe.enums import ActivationType

    (tokens, top_k), experts, swiglu = ids.shape, len(w_up), ActivationType.SWIGLU
    sizes = experts, experts + 1, *[ids.numel()] * 3
    counts, offsets, *maps = (torch.empty(size, dtype=torch.int32, device=x.device) for size in sizes)
    sonic.TC_topk_router_metadata_triton(ids.int(), experts, counts, offsets, *maps)
    # It takes the experts last. The flags say that `k` is fixed, that this trains, and that gate and up are halves.
    routing, up, down = (top_k, *maps, None, False, swiglu), w_up.permute(1, 2, 0), w_down.permute(1, 2, 0)
    hidden = sonic._UpProjection.apply(x, up, None, offsets, ids.numel(), *routing, False, True)
    return sonic._DownProjection.apply(*hidden, down, None, probs, offsets, tokens, *routing)


class Steps:
    """One set of inputs, and training steps on it."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.x, self.upstream = randn(layer.T, layer.H).requires_grad_(), randn(layer.T, layer.H)
        self.weights = [w.requires_grad_() for w in weights(layer)]

    def of(self, function: Callable[..., Tensor], routed: tuple[Tensor, Tensor]) -> Callable[[], list[Tensor]]:
        ids, probs = routed[0], routed[1].requires_grad_()

        def step() -> list[Tensor]:
            y = function(self.x, ids, probs, *self.weights)
            return [y.detach(), *torch.autograd.grad(y, [self.x, probs, *self.weights], self.upstream)]

        return step

    def kept_mib(self, function: Callable[..., Tensor], routed: tuple[Tensor, Tensor]) -> float:
        before = torch.cuda.memory_allocated()
        y = function(self.x, *routed, *self.weights)
        return (torch.cuda.memory_allocated() - before - y.nbytes) / 2**20

    def floor(self) -> Work:
        """The six products alone, perfectly balanced."""
        T, H, I, E, k = self.layer
        x, hidden, activated = (randn(E, T * k // E, width) for width in (H, 2 * I, I))
        up, down = (w.detach() for w in self.weights)
        pairs = [(x, up.mT), (activated, down.mT), (x, down), (x.mT, activated), (hidden, up), (hidden.mT, x)]
        return lambda: [torch.bmm(*pair).shape for pair in pairs]


def step(name: str) -> Iterator[Row]:
    steps = Steps(LAYERS[name])
    even, skewed = choices(steps.layer), choices(steps.layer, skewed=True)
    functions = {"baseline": torch.compile(stock_layer, fullgraph=True), "eager": moe_ops.experts}
    functions["compiled"] = torch.compile(moe_ops.experts, fullgraph=True)
    if name == "qwen3-30b":
        functions["handwritten"] = torch.compile(handwritten_layer, fullgraph=True)
        functions['baseline, backend="moe"'] = torch.compile(stock_layer, fullgraph=True, backend="moe")
    if importlib.util.find_spec("sonicmoe"):
        functions["SonicMoE"] = sonic_layer
    works: dict[str, Work] = {}
    for routed, prefix in ((even, ""), (skewed, "skewed ")):
        expected = steps.of(functions["baseline"], routed)()
        for label, function in functions.items():
            works[prefix + label] = steps.of(function, routed)
            check(prefix + label, steps.of(function, routed)(), expected)
        del expected
    timed = {label: work for label, work in works.items() if label in functions or label in _SKEWED}
    ms = compare_ms({"floor": steps.floor(), **timed}, rounds=5)
    yield {
        "table": "Expert layer, step",
        "shape": name,
        **{f"{label} ms": ms[label] for label in ("floor", "baseline", "SonicMoE", "eager", "compiled") if label in ms},
        "eager speed-up": ms["baseline"] / ms["eager"],
        "speed-up": ms["baseline"] / ms["compiled"],
        "skewed ms": ms["skewed compiled"],
        "skewed speed-up": ms["skewed baseline"] / ms["skewed compiled"],
    }
    if name == "qwen3-30b":
        for label, function in functions.items():
            yield {
                "table": "Expert layer at qwen3-30b",
                "layer": label,
                "step ms": ms[label],
                "kept MiB": steps.kept_mib(function, even),
                "peak MiB": peak_mib(works[label]),
                "launches": len(launches_us(works[label])),
            }


def first_step(name: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TRITON_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, "-m", __name__, name], env=environment, text=True)
    yield {"table": "Eager layer in a fresh process", "shape": name, "first step s": float(output)}


if __name__ == "__main__":
    cold = Steps(LAYERS[sys.argv[1]])
    work = cold.of(moe_ops.experts, choices(cold.layer))
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
