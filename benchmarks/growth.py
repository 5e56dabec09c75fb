"""How the time and the memory of a step grow with the number of tokens."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import moe_ops

from .shapes import HEADS, LAYERS, Row, check, choices, randn, weights
from .timing import compare_ms, peak_mib

FACTOR = 10


def _compare(label: str, step: Callable[..., Sequence[Tensor]], per_token: Sequence[Tensor]) -> Row:
    """`step` returns gradients. Its first is the tokens', and those of weights are sums over the tokens."""
    parts = list(zip(*(tensor.chunk(FACTOR) for tensor in per_token), strict=True))
    actual = step(*per_token)
    rows, sums = [], [torch.zeros_like(gradient, dtype=torch.float32) for gradient in actual[1:]]
    for part in parts:
        first, *others = step(*part)
        rows.append(first)
        for total, gradient in zip(sums, others, strict=True):
            total += gradient
    check(label, actual, [torch.cat(rows), *sums])
    del actual, rows, sums

    # The card slows under a long load, so both sides do the same work at a stretch.
    works = {"usual": lambda: [step(*part) is None for part in parts], "more": lambda: step(*per_token)}
    ms = compare_ms(works, runs=2, rounds=2)
    peaks = {name: peak_mib(work) for name, work in works.items()}
    return {
        "table": f"A step at {FACTOR} times the tokens",
        "op": label,
        "ms": ms["more"],
        "time ratio": FACTOR * ms["more"] / ms["usual"],
        "peak MiB": peaks["more"],
        "memory ratio": peaks["more"] / peaks["usual"],
    }


def _layer(name: str) -> Row:
    layer = LAYERS[name]._replace(T=FACTOR * LAYERS[name].T)
    parameters = [w.requires_grad_() for w in weights(layer)]

    def step(x: Tensor, upstream: Tensor, ids: Tensor, probs: Tensor) -> Sequence[Tensor]:
        x, probs = (tensor.detach().requires_grad_() for tensor in (x, probs))
        y = moe_ops.experts(x, ids, probs, *parameters)
        return torch.autograd.grad(y, [x, *parameters, probs], upstream)[:-1]

    return _compare("experts", step, [randn(layer.T, layer.H), randn(layer.T, layer.H), *choices(layer)])


def _loss(name: str) -> Row:
    T, H, V = HEADS[name]
    w = randn(V, H, scale=H**-0.5).requires_grad_()

    def step(x: Tensor, target: Tensor) -> Sequence[Tensor]:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(moe_ops.linear_cross_entropy(x, w, target, reduction="sum"), [x, w])

    target = torch.randint(V, (FACTOR * T,), device="cuda")
    return _compare("linear_cross_entropy", step, [randn(FACTOR * T, H), target])


def ten_times(name: str) -> Iterator[Row]:
    yield _layer(name)
    yield _loss(name)
