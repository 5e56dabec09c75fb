"""The head in post-training: small steps, ignored tokens, per-token scores and distillation. Times are wall times."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_ops

from .loss import stock_loss
from .shapes import HEADS, Row, check, randn
from .timing import Work, compare_ms, peak_mib


def _head(tokens: int, width: int, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    x, w = randn(tokens, width).requires_grad_(), randn(vocabulary, width, scale=width**-0.5).requires_grad_()
    return x, w, torch.randint(vocabulary, (tokens,), device=x.device)


def _step(loss: Callable[[], Tensor], *trained: Tensor) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        value = loss()
        return [value.detach(), *torch.autograd.grad(value, trained)]

    return step


def _by_chunks(summed: Callable[[slice], Tensor], *trained: Tensor) -> list[Tensor]:
    """What `_step` should give, from stock PyTorch on a few tokens at a time."""
    totals = [each.new_zeros(each.shape, dtype=torch.float32) for each in (trained[0].new_zeros(()), *trained)]
    for start in range(0, len(trained[0]), 2048):
        results = _step(functools.partial(summed, slice(start, start + 2048)), *trained)()
        for total, result in zip(totals, results, strict=True):
            total += result
    return totals


def _expected_loss(x: Tensor, w: Tensor, target: Tensor) -> list[Tensor]:
    def summed(rows: slice) -> Tensor:
        return F.cross_entropy(F.linear(x[rows], w).float(), target[rows], reduction="sum")

    return _by_chunks(summed, *([x, w] if w.requires_grad else [x]))


def _expected_divergence(
    student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor], beta: float, mask: Tensor
) -> list[Tensor]:
    def kl(one: Tensor, other: Tensor) -> Tensor:
        return (one.exp() * (one - other)).sum(1)

    def summed(rows: slice) -> Tensor:
        log_q, log_p = (F.linear(x[rows], w).float().log_softmax(1) for x, w in (student, teacher))
        if beta in (0, 1):
            return ((kl(log_q, log_p) if beta else kl(log_p, log_q)) * mask[rows]).sum()
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        return ((beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)) * mask[rows]).sum()

    return _by_chunks(summed, *student)


def _teacher(tokens: int, width: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    return randn(tokens, width), randn(vocabulary, width, scale=width**-0.5)


def small_loss(name: str) -> Iterator[Row]:
    _, H, V = HEADS[name]
    losses = {
        "baseline": torch.compile(stock_loss, fullgraph=True, dynamic=False),
        "moe_ops": moe_ops.linear_cross_entropy,
        "moe_ops, skip_ignored": functools.partial(moe_ops.linear_cross_entropy, skip_ignored=True),
    }
    for tokens in (512, 2048):
        x, w, target = _head(tokens, H, V)
        steps = {label: _step(functools.partial(loss, x, w, target), x, w) for label, loss in losses.items()}
        expected = steps["baseline"]()
        for label, step in steps.items():
            check(label, step(), expected)
        ms = compare_ms(steps)
        for label in steps:
            yield {
                "table": "Linear cross-entropy, small steps",
                "shape": name,
                "tokens": tokens,
                "contender": label,
                "ms": ms[label],
                "speed-up": ms["baseline"] / ms[label],
            }


def ignored(name: str) -> Iterator[Row]:
    x, w, labels = _head(*HEADS[name])
    frozen, teacher, draws = w.detach(), _teacher(*HEADS[name]), torch.rand(len(x), device=x.device)

    def loss(target: Tensor, skip: bool) -> Work:
        return _step(lambda: moe_ops.linear_cross_entropy(x, w, target, reduction="sum", skip_ignored=skip), x, w)

    def logprobs(w: Tensor, target: Tensor, skip: bool) -> Work:
        trained = [x, w] if w.requires_grad else [x]
        return _step(lambda: -moe_ops.token_logprobs(x, w, target, skip_ignored=skip).logprob.sum(), *trained)

    def divergence(target: Tensor, skip: bool) -> Work:
        mask = target >= 0 if skip else None
        return _step(lambda: moe_ops.linear_divergence(x, w, *teacher, mask=mask, reduction="sum"), x, w)

    contenders = {
        "linear_cross_entropy": (loss, functools.partial(_expected_loss, x, w)),
        "token_logprobs": (functools.partial(logprobs, w), functools.partial(_expected_loss, x, w)),
        "token_logprobs, frozen": (functools.partial(logprobs, frozen), functools.partial(_expected_loss, x, frozen)),
        "linear_divergence": (divergence, lambda target: _expected_divergence((x, w), teacher, 0, target >= 0)),
    }
    for op, (make, expected) in contenders.items():
        works = {"not skipping": make(labels, False)}
        for share in (0, 50, 90):
            target = labels.masked_fill(draws < share / 100, -100)
            works[f"{share}%"], wanted = make(target, True), expected(target)
            check(f"{op}, {share}% ignored", works[f"{share}%"](), wanted)
            if share == 0:
                check(op, works["not skipping"](), wanted)
            del wanted
        ms = compare_ms(works, runs=10, rounds=2)  # a short block keeps the clock of the one before it
        yield {
            "table": "Ignored tokens, step",
            "shape": name,
            "op": op,
            "not skipping, ms": ms["not skipping"],
            **{f"{share}% ignored, over that": ms[f"{share}%"] / ms["not skipping"] for share in (0, 50, 90)},
        }


def _bare_products(x: Tensor, w: Tensor) -> dict[str, Work]:
    """The logits and the input's gradient; then also a second head's logits and the weight's gradient."""
    x, w, grad = x.detach(), w.detach(), randn(len(x), len(w))

    def two() -> object:
        return (x @ w.T).shape, (grad @ w).shape

    return {"two bare products": two, "four bare products": lambda: (two(), (x @ w.T).shape, (grad.T @ x).shape)}


def token_scores(name: str) -> Iterator[Row]:
    """TRL's head runs if it is installed. Like ours, it is asked for the entropy too."""
    x, w, target = _head(*HEADS[name])
    frozen = w.detach()
    steps = {
        "moe_ops, frozen head": _step(lambda: -moe_ops.token_logprobs(x, frozen, target).logprob.sum(), x),
        "moe_ops, trained head": _step(lambda: -moe_ops.token_logprobs(x, w, target).logprob.sum(), x, w),
    }
    if importlib.util.find_spec("trl"):
        utils = importlib.import_module("trl.trainer.utils")

        def theirs(w: Tensor) -> Tensor:
            chunk = utils._CHUNKED_LOGPROB_CHUNK_SIZE
            return -utils._ChunkedLogProbFunction.apply(x, w, None, target, 1.0, chunk, None, 1.0, ("entropy",))[
                0
            ].sum()

        steps["TRL, frozen head"] = _step(lambda: theirs(frozen), x)
        steps["TRL, trained head"] = _step(lambda: theirs(w), x, w)
    expected = _expected_loss(x, w, target)
    for label, step in steps.items():
        results = step()
        check(label, results, expected[: len(results)])
    del expected, results
    peaks = {label: peak_mib(step) for label, step in steps.items()}
    ms = compare_ms(_bare_products(x, w) | steps, rounds=2)
    for label in steps:
        floor, peer = "two" if "frozen" in label else "four", ms.get(label.replace("moe_ops", "TRL"))
        yield {
            "table": "Token log-probabilities, step",
            "shape": name,
            "head": label,
            "ms": ms[label],
            "over its bare products": ms[label] / ms[f"{floor} bare products"],
            "speed-up over TRL": None if peer is None else peer / ms[label],
            "peak MiB": peaks[label],
        }


def divergence(name: str) -> Iterator[Row]:
    T, _, V = HEADS[name]
    (x, w, target), teacher = _head(*HEADS[name]), _teacher(*HEADS[name])
    steps = {}
    for beta in (0.0, 0.5, 1.0):
        loss = functools.partial(moe_ops.linear_divergence, x, w, *teacher, beta=beta, reduction="sum")
        step = steps[str(beta)] = _step(loss, x, w)
        check(f"beta {beta}", step(), _expected_divergence((x, w), teacher, beta, target >= 0))
    peaks = {beta: peak_mib(step) for beta, step in steps.items()}
    ms = compare_ms({"floor": _bare_products(x, w)["four bare products"], **steps}, rounds=2)
    for beta in steps:
        yield {
            "table": "Divergence, step",
            "shape": name,
            "beta": beta,
            "ms": ms[beta],
            "over four bare products": ms[beta] / ms["floor"],
            "peak MiB": peaks[beta],
            "over both sides' whole fp32 logits": peaks[beta] * 2**20 / (2 * 4 * T * V),
        }


JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    f"{kind}/qwen3-30b": functools.partial(function, "qwen3-30b")
    for kind, function in (
        ("small-loss", small_loss),
        ("ignored", ignored),
        ("logprobs", token_scores),
        ("divergence", divergence),
    )
}
