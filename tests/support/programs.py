"""Small random programs around the patterns that the passes rewrite.

A pattern takes its operands by name and shows each intermediate result to `tap`, where a program may disturb it.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import moe_ops

from .graphs import swiglu

E, H, I, V, k = 3, 16, 24, 40, 2


def layer(tap, x, ids, probs, w_up, w_down, down_bias):
    routing = moe_ops.route(ids, E)
    row_probs = tap(moe_ops.permute_probs(probs, routing))
    hidden = tap(moe_ops.grouped_mm(tap(moe_ops.permute(x, routing)), w_up.mT, routing.offsets))
    rows = tap(moe_ops.grouped_mm(tap(swiglu(hidden)), w_down.mT, routing.offsets, down_bias))
    return moe_ops.unpermute(rows * row_probs[:, None], routing)


def quantized_rows(tap, x, ids):
    data, scale = moe_ops.quantize(tap(moe_ops.permute(x, moe_ops.route(ids, E))), (1, -1))
    return data.float() * scale


def quantized_activation(tap, x):
    gate, up = map(tap, x.chunk(2, dim=1))
    data, scale = moe_ops.quantize(tap(tap(F.silu(gate)) * up), (1, -1))
    return data.float() * scale


def dequantized_product(tap, x, w_up, scale, offsets):
    x, w = (tap(each.detach().to(torch.float8_e4m3fn).float()) for each in (x, w_up.mT))
    return moe_ops.grouped_mm(tap(x * scale), tap(w * scale), offsets)


def repeated_cast(tap, x, w_up, offsets):
    first = tap(moe_ops.grouped_mm(x.bfloat16(), w_up.mT, offsets))
    return first.float() + tap(moe_ops.grouped_mm(x.bfloat16().tanh(), w_up.mT, offsets))


def stock_product(tap, x, w_up, offsets):
    return F.grouped_mm(tap(x.bfloat16()), tap(w_up.bfloat16()).mT, offs=offsets).float()


def stock_layer(tap, x, ids, probs, w_up, w_down, down_bias):
    experts, order = map(tap, ids.flatten().sort())
    offsets = torch.histc(experts.float(), E, 0, E - 1).cumsum(0, dtype=torch.int32)
    hidden = tap(F.grouped_mm(tap(x[order // k]).bfloat16(), w_up.bfloat16().mT, offs=offsets))
    rows = F.grouped_mm(tap(swiglu(hidden)), w_down.bfloat16().mT, offs=offsets)
    rows += down_bias.bfloat16()[experts]
    by_slot = torch.empty_like(rows).index_copy_(0, order, tap(rows))
    return (tap(by_slot).view(x.shape[0], k, H) * probs[..., None]).sum(1)


def stock_loss(tap, x, head, head_bias, target):
    logits = tap(tap(F.linear(x, head, head_bias))[1:].float())
    return F.cross_entropy(logits, target[1:], reduction="none").view(logits.shape[0], 1)


class Pattern(NamedTuple):
    function: Callable
    taps: int
    tolerance: float
    stock: bool = False

    @property
    def operands(self):
        code = self.function.__code__
        return code.co_varnames[1 : code.co_argcount]


PATTERNS = {
    pattern.function.__name__: pattern
    for pattern in (
        Pattern(layer, 5, 1e-4),
        Pattern(quantized_rows, 1, 1e-6),
        Pattern(quantized_activation, 4, 3e-2),
        Pattern(dequantized_product, 4, 1e-4),
        Pattern(repeated_cast, 2, 2e-2),
        Pattern(stock_product, 2, 2e-2, stock=True),
        Pattern(stock_layer, 7, 3e-2, stock=True),
        Pattern(stock_loss, 2, 1e-4, stock=True),
    )
}
WEIGHTS = ("w_up", "w_down", "down_bias", "head", "head_bias")


def operands(tokens):
    weights = {"w_up": (E, 2 * I, H), "w_down": (E, H, I), "down_bias": (E, H), "head": (V, H), "head_bias": (V,)}
    return {name: 0.3 * torch.randn(shape) for name, shape in weights.items()} | {
        "x": torch.randn(tokens, H),
        "ids": torch.randint(E, (tokens, k)),
        "probs": torch.rand(tokens, k),
        "scale": 1 + torch.rand(1, 1),
        "offsets": torch.tensor([2, 2, tokens], dtype=torch.int32),
        "target": torch.randint(V, (tokens,)),
    }


FLOATS = ("x", "probs", "scale", *WEIGHTS)
SOURCES = {
    "given": lambda tensor: tensor,
    "computed": lambda tensor: 1.5 * tensor,
    "view": lambda tensor: tensor[...].view(tensor.shape),
    "view of a copy": lambda tensor: torch.stack([-tensor, tensor])[1],
}


def write(tensor, how):
    if how == "method":
        tensor.mul_(2)
    elif how == "operator":
        tensor += 1
    else:
        tensor[0] = 3


class Program(NamedTuple):
    pattern: str
    trained: tuple
    sources: dict
    # (place, action, operand). A place is a tap's number, "before" or "after".
    events: tuple
    written_by_caller: tuple
    dynamic: str

    @staticmethod
    def draw(pattern, seed):
        rng = random.Random(f"{pattern} {seed}")
        floats = [name for name in PATTERNS[pattern].operands if name in FLOATS]
        some = lambda share: tuple(name for name in floats if rng.random() < share)  # noqa: E731
        actions = ["method", "operator", "setitem", "return", "use"]
        places = ["before", "after", "after", rng.randrange(PATTERNS[pattern].taps)]
        events = [
            (rng.choice(places), rng.choice(actions), rng.choice([*floats, "it"])) for _ in range(rng.randrange(4))
        ]
        return Program(
            pattern,
            trained=some(0.7),
            sources={name: rng.choice(["given", *SOURCES]) for name in floats},
            events=tuple(events),
            written_by_caller=some(0.3),
            dynamic=rng.choice(["automatic", "marked", "all"]),
        )

    def function(self):
        pattern, sources, events = PATTERNS[self.pattern].function, self.sources, self.events

        def run(given):
            named = {name: SOURCES[sources.get(name, "given")](tensor) for name, tensor in given.items()}
            results, taps = [], []

            def happen(place, it):
                for at, action, operand in events:
                    if at == place and action == "return":
                        results.append(named.get(operand, it))
                    elif at == place and action == "use":
                        results.append(2 * named.get(operand, it).float())
                    elif at == place and named.get(operand, it).is_floating_point():
                        write(named.get(operand, it), action)
                return it

            def tap(tensor):
                taps.append(tensor)
                return happen(len(taps) - 1, tensor)

            happen("before", named["x"])
            return [happen("after", pattern(tap, **named)), *results]

        return run

    def outcome(self, function, tokens):
        """The results, the inputs as they are afterwards, and the gradients, on data that depend only on `tokens`."""
        torch.manual_seed(tokens)
        leaves = {name: each for name, each in operands(tokens).items() if name in PATTERNS[self.pattern].operands}
        given = {name: leaf.requires_grad_(name in self.trained).clone() for name, leaf in leaves.items()}
        for name, tensor in given.items():
            if self.dynamic == "marked" and name in ("x", "ids", "probs", "target"):
                torch._dynamo.mark_dynamic(tensor, 0)
        results = function(given)
        values = [tensor.detach().clone() for tensor in (*results, *given.values())]
        total = sum((result.float() * torch.randn(result.shape)).sum() for result in results)
        with torch.no_grad():
            for name in self.written_by_caller:
                given[name].add_(1)
        if not total.requires_grad:
            return values
        return [*values, *torch.autograd.grad(total, [leaves[name] for name in self.trained], materialize_grads=True)]
