"""The linear cross-entropy, beside compiled PyTorch, its three bare products, and the peers that are installed."""

import functools
import importlib.util
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_ops

from .shapes import HEADS, Row, check, randn
from .timing import Work, compare_ms, peak_mib

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def stock_loss(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w).float(), target)


def _peers() -> dict[str, Loss]:
    """Each is set to give whole gradients, summed in fp32 where it has that choice."""
    peers: dict[str, Loss] = {}
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)
        peers["Liger"] = lambda x, w, target: liger(w, x, target)
    if importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        peers["Cut Cross-Entropy"] = functools.partial(linear_cross_entropy, filter_eps=None)
    return peers


def _step(loss: Loss, x: Tensor, w: Tensor, target: Tensor) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        value = loss(x, w, target)
        return [value.detach(), *torch.autograd.grad(value, [x, w])]

    return step


def _inputs(tokens: int, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return randn(tokens, w.shape[1]).requires_grad_(), w, torch.randint(len(w), (tokens,), device="cuda")


def step(name: str) -> Iterator[Row]:
    T, H, V = HEADS[name]
    x, w, _ = inputs = _inputs(T, randn(V, H, scale=H**-0.5).requires_grad_())
    losses: dict[str, Loss] = {
        "baseline": torch.compile(stock_loss, fullgraph=True),
        "moe_ops": moe_ops.linear_cross_entropy,
        "moe_ops, low_memory": functools.partial(moe_ops.linear_cross_entropy, low_memory=True),
        "moe_ops, token_logprobs": lambda *inputs: -moe_ops.token_logprobs(*inputs).logprob.mean(),
    }
    steps = {label: _step(loss, *inputs) for label, loss in losses.items()}
    peers = {label: _step(loss, *inputs) for label, loss in _peers().items()}
    expected = steps["baseline"]()
    for label, work in (steps | peers).items():
        # Cut Cross-Entropy sums its gradients in bf16.
        check(label, work(), expected, 0.5 if label == "Cut Cross-Entropy" else 2e-2)
    del expected

    works: dict[str, Work] = {
        **steps,
        "moe_ops, no_grad": torch.no_grad()(lambda: moe_ops.linear_cross_entropy(*inputs)),
    }
    peaks = {label: peak_mib(work) for label, work in (works | peers).items()}
    if name == "qwen3-30b":
        peaks["moe_ops, 4T tokens"] = peak_mib(_step(moe_ops.linear_cross_entropy, *_inputs(4 * T, w)))
    grad, rows, weight = randn(T, V), x.detach(), w.detach()
    floor = {"floor": lambda: [(rows @ weight.T).shape, (grad @ weight).shape, (grad.T @ rows).shape]}
    ms = compare_ms(floor | works, runs=12, rounds=3) | compare_ms(peers, runs=3, rounds=1)
    for label in ms | peaks:
        yield {
            "table": "Linear cross-entropy, step",
            "shape": name,
            "loss": label,
            "ms": ms.get(label),
            "speed-up": ms["baseline"] / ms[label] if label in ms and "no_grad" not in label else None,
            "peak MiB": peaks.get(label),
        }
