"""`nn.Router`'s step and `top_k`, beside their formulas in plain PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import moe_ops

from . import timing
from .shapes import LAYERS, Row, check, randn

Routed = tuple[Tensor, Tensor, Tensor, Tensor]
ROUTERS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "qwen3-30b": (torch.bfloat16, dict(renormalize=True, balance_loss=0.01)),
    "qwen3-30b-fp32": (torch.float32, dict(renormalize=True, balance_loss=0.01, z_loss=0.001)),
    "qwen3-30b-groups": (
        torch.bfloat16,
        dict(score="sigmoid", renormalize=True, scale=2.5, selection_bias=True, num_groups=8, top_groups=4),
    ),
}


def stock_router(router: moe_ops.nn.Router, x: Tensor) -> Routed:
    """An fp32 product, and the usual formulas."""
    logits = x.float() @ router.weight.float().T
    scores = logits.softmax(1) if router.score == "softmax" else logits.sigmoid()
    merits = scores.detach() if router.selection_bias is None else scores.detach() + router.selection_bias
    if router.top_groups < router.num_groups:
        groups = merits.unflatten(1, (router.num_groups, -1))
        sums = groups.topk(2).values.sum(2)
        barred = torch.ones_like(sums, dtype=torch.bool).scatter(1, sums.topk(router.top_groups).indices, False)
        merits = groups.masked_fill(barred.unsqueeze(2), -torch.inf).flatten(1)
    ids = merits.topk(router.top_k).indices
    probs = scores.gather(1, ids)
    if router.renormalize:
        probs = probs / probs.sum(1, keepdim=True)
    counts = torch.zeros_like(logits, dtype=torch.int32).scatter(1, ids, 1).sum(0, dtype=torch.int32)
    loss = logits.new_zeros(())
    if router.balance_loss:
        shares = scores if router.score == "softmax" else scores / scores.sum(1, keepdim=True)
        loss = loss + router.balance_loss * router.num_experts * (counts / ids.numel() * shares.mean(0)).sum()
    if router.z_loss:
        loss = loss + router.z_loss * logits.logsumexp(1).square().mean()
    return ids, probs * router.scale, loss, counts


def _idle_step(device: torch.device) -> timing.Work:
    """A compiled step with two operands and two results, and next to no work: what the host allows at best."""
    operands = [torch.ones(8, device=device, requires_grad=True) for _ in range(2)]
    upstream = [torch.ones(8, device=device)] * 2
    compiled = torch.compile(lambda x, w: (x * w, x + w), fullgraph=True, dynamic=False)
    return lambda: torch.autograd.grad(compiled(*operands), operands, upstream)


def step(name: str) -> Iterator[Row]:
    layer, (dtype, options) = LAYERS["qwen3-30b"], ROUTERS[name]
    x = randn(layer.T, layer.H).requires_grad_()
    router = moe_ops.nn.Router(layer.H, layer.E, layer.k, device=x.device, dtype=dtype, **options)
    if router.selection_bias is not None:
        router.selection_bias.normal_(std=0.02)
    upstream = [torch.randn(layer.T, layer.k, device=x.device), torch.ones((), device=x.device)]
    trained = 2 if router.balance_loss or router.z_loss else 1

    def run(route: Callable[[Tensor], Routed]) -> list[Tensor]:
        _, probs, loss, counts = route(x)
        results = [probs, loss][:trained]
        return [counts, *results, *torch.autograd.grad(results, [x, router.weight], upstream[:trained])]

    routes: dict[str, Callable[[Tensor], Routed]] = {
        "baseline": torch.compile(lambda x: stock_router(router, x), fullgraph=True, dynamic=False),
        "moe_ops, compiled": torch.compile(lambda x: router(x), fullgraph=True, dynamic=False),
        "moe_ops, eager": router,
    }
    # Where rounding tips a near tie, the two choose or order differently. Those few tokens get no gradient.
    agreed = (routes["baseline"](x)[0] == router(x).expert_ids).all(1, keepdim=True)
    if (share := float(agreed.float().mean())) < 0.995:
        raise AssertionError(f"only {share:.1%} of the tokens choose as in the baseline")
    upstream[0] *= agreed
    works = {label: functools.partial(run, route) for label, route in routes.items()}
    expected = [each.detach().float() for each in works["baseline"]()]
    for label, work in works.items():
        check(label, [each.detach().float() for each in work()], expected, 1e-2)
    works["the host's floor, compiled"] = _idle_step(x.device)
    ms = timing.compare_ms(works)
    for label, work in works.items():
        yield {
            "table": "Router, step",
            "shape": name,
            "router": label,
            "ms": ms[label],
            "speed-up": ms["baseline"] / ms[label],
            "ms in kernels": timing.kernel_ms(work),
            "peak MiB": timing.peak_mib(work),
        }


JOBS: dict[str, Callable[[], Iterator[Row]]] = {f"router/{name}": functools.partial(step, name) for name in ROUTERS}
