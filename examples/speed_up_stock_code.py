"""Train a layer written in stock PyTorch, under Inductor and under `backend="moe"`. It never imports moe_ops."""

import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Model(nn.Module):
    """One expert layer and the output head. Sizes: experts per token, experts, hidden, intermediate, vocabulary."""

    def __init__(self, k: int, E: int, H: int, I: int, V: int) -> None:
        super().__init__()
        self.k = k
        self.router = nn.Linear(H, E, bias=False)
        self.w_up = nn.Parameter(torch.randn(E, 2 * I, H) / H**0.5)
        self.w_down = nn.Parameter(torch.randn(E, H, I) / I**0.5)
        self.head = nn.Linear(H, V, bias=False)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        probs, ids = self.router(x).float().softmax(dim=-1).topk(self.k)
        sorted_ids, slots = ids.flatten().sort(stable=True)
        experts = torch.arange(len(self.w_up), device=x.device)
        offsets = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)

        gate, up = F.grouped_mm(x[slots // self.k], self.w_up.mT, offs=offsets).chunk(2, dim=-1)
        rows = F.grouped_mm(F.silu(gate) * up, self.w_down.mT, offs=offsets)
        by_slot = rows[slots.argsort()].view(len(x), self.k, -1)
        x = x + (by_slot * probs.unsqueeze(-1)).sum(dim=1).to(x.dtype)
        return F.cross_entropy(self.head(x).float(), target)


class Figures(NamedTuple):
    loss: float
    milliseconds: float
    peak_mib: float | None  # beyond the parameters and inputs, gradients included


def measure(model: nn.Module, x: Tensor, target: Tensor, backend: str, steps: int) -> Figures:
    compiled = torch.compile(model, backend=backend)

    def run(count: int) -> float:
        for _ in range(count):
            loss = compiled(x, target)
            loss.backward()
            model.zero_grad()
            x.grad = None
        return loss.item()  # waits for the GPU

    run(2)
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated() if x.is_cuda else 0
    start = time.perf_counter()
    loss = run(steps)
    milliseconds = (time.perf_counter() - start) / steps * 1e3
    return Figures(loss, milliseconds, (torch.cuda.max_memory_allocated() - resident) / 2**20 if x.is_cuda else None)


def main(device: str) -> list[Figures]:
    # Qwen3-30B-A3B's sizes on a GPU. Elsewhere toy ones.
    T, k, E, H, I, V = (8192, 8, 128, 2048, 768, 151936) if device == "cuda" else (32, 2, 4, 16, 16, 50)
    torch.manual_seed(0)
    with torch.device(device):
        model = Model(k, E, H, I, V).bfloat16()
        x, target = torch.randn(T, H, dtype=torch.bfloat16, requires_grad=True), torch.randint(V, (T,))

    results = []
    for backend in ("inductor", "moe"):
        results.append(figures := measure(model, x, target, backend, steps=20))
        peak = "" if figures.peak_mib is None else f", peak {figures.peak_mib:,.0f} MiB"
        print(f'backend="{backend}": loss {figures.loss:.4f}, {figures.milliseconds:.2f} ms a step{peak}')
    if device != "cuda":
        print("The kernels need a GPU, so these timings only show that the code runs.")
    return results


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
