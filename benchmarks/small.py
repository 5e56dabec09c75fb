"""The expert layer at the sizes where the host matters: small steps, a few tokens, and `generate`."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import moe_ops

from .layer import Steps, stock_layer
from .shapes import LAYERS, Layer, Row, check, choices, randn, weights
from .timing import compare_graphed_ms, compare_ms, copy_gb_per_s, kernel_ms, launches_us, wall_ms

SHAPE = LAYERS["qwen3-30b"]
TOKENS = (1, 4, 16, 128, 512, 2048, 4096, 16384)
# So small that the card is never the limit.
TINY = Layer(T=64, H=64, I=32, E=8, k=2)
_NEW_COUNTS = 100


def step(tokens: int) -> Iterator[Row]:
    steps = Steps(SHAPE._replace(T=tokens))
    routed = choices(steps.layer)
    functions = {
        "PyTorch eager": stock_layer,
        "baseline": torch.compile(stock_layer, fullgraph=True),
        "eager": moe_ops.experts,
        "compiled": torch.compile(moe_ops.experts, fullgraph=True),
    }
    works = {label: steps.of(function, routed) for label, function in functions.items()}
    expected = works["PyTorch eager"]()
    for label, work in works.items():
        check(label, work(), expected)
    del expected
    ms = compare_ms(works)
    faster = min(ms["PyTorch eager"], ms["baseline"])
    yield {
        "table": "Step by token count",
        "tokens": tokens,
        **{f"{label} ms": value for label, value in ms.items()},
        **{f"{label} speed-up": faster / ms[label] for label in ("eager", "compiled")},
    }


def _step_at(count: int, steps: Steps, routed: tuple[Tensor, Tensor]) -> Callable[[], object]:
    x, probs = (tensor[:count].detach().requires_grad_() for tensor in (steps.x, routed[1]))
    ids, upstream = routed[0][:count], steps.upstream[:count]
    return lambda: torch.autograd.grad(
        moe_ops.experts(x, ids, probs, *steps.weights), [x, probs, *steps.weights], upstream
    )


def _steps_near(tokens: int) -> Callable[[], object]:
    steps = Steps(SHAPE._replace(T=tokens + _NEW_COUNTS))
    routed = choices(steps.layer)
    for count in (tokens - _NEW_COUNTS, tokens, tokens + _NEW_COUNTS):
        _step_at(count, steps, routed)()
    works = [_step_at(count, steps, routed) for count in range(tokens - _NEW_COUNTS + 1, tokens + _NEW_COUNTS, 2)]
    return lambda: [work() is None for work in works]


def new_counts() -> Iterator[Row]:
    """Eager steps, each at a token count that the process has not seen. Other counts compile the kernels first."""
    runs = {tokens: _steps_near(tokens) for tokens in (512, 2048, 4096)}
    walls = {tokens: wall_ms(run, 1) / _NEW_COUNTS for tokens, run in runs.items()}
    for tokens, wall in walls.items():
        kernels = kernel_ms(runs[tokens], 1) / _NEW_COUNTS
        yield {
            "table": "Eager steps, each at a new token count",
            "tokens, about": tokens,
            "wall ms": wall,
            "ms inside kernels": kernels,
            "ratio": wall / kernels,
        }


def host() -> Iterator[Row]:
    """The step of one multiplication shows what handing backward to another thread costs by itself."""
    steps = Steps(TINY)
    routed = choices(TINY)
    works = {"PyTorch eager": steps.of(stock_layer, routed), "eager": steps.of(moe_ops.experts, routed)}
    check("eager", works["eager"](), works["PyTorch eager"]())
    works["one multiplication"] = lambda: torch.autograd.grad(steps.x * 2, steps.x, steps.upstream)
    for threaded in (True, False):
        with torch.autograd.set_multithreading_enabled(threaded):
            ms = compare_ms(works)
        yield {
            "table": "Host time of a tiny step",
            "backward runs in": "autograd's thread" if threaded else "the caller's thread",
            **{f"{label} ms": value for label, value in ms.items()},
            "ratio": ms["eager"] / ms["PyTorch eager"],
        }


def forward(tokens: int) -> Iterator[Row]:
    """Each graph runs several routings in turn, so that the weights do not stay in the cache."""
    layer = SHAPE._replace(T=tokens)
    w_up, w_down = weights(layer)
    functions = {"baseline": torch.compile(stock_layer, fullgraph=True), "ours": moe_ops.experts}
    calls = [(randn(tokens, layer.H), *choices(layer), w_up, w_down) for _ in range(8)]
    check("experts", [moe_ops.experts(*calls[0])], [functions["baseline"](*calls[0])])
    ms = compare_graphed_ms(
        {label: lambda each=each: [each(*call) is None for call in calls] for label, each in functions.items()}
    )
    touched = sum(len(call[1].unique()) for call in calls) * (w_up[0].nbytes + w_down[0].nbytes)
    yield {
        "table": "Forward in a CUDA graph",
        "tokens": tokens,
        **{f"{label} ms": value / len(calls) for label, value in ms.items()},
        "speed-up": ms["baseline"] / ms["ours"],
        "share of copy bandwidth": touched / ms["ours"] / 1e6 / copy_gb_per_s(),
        "launches": len(launches_us(lambda: moe_ops.experts(*calls[0]))),
    }


def generate() -> Iterator[Row]:
    """Four Qwen3-30B-A3B layers with random weights: stock, with our experts alone, and after `optimize`."""
    import transformers

    from moe_ops.integrations.transformers import optimize, register

    from .hf_model import FULL

    register()
    config = transformers.Qwen3MoeConfig(**FULL, num_hidden_layers=4, norm_topk_prob=True)
    with torch.device("cuda"):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    shared = {id(parameter): parameter for parameter in stock.parameters()}
    models = {"stock": stock, **{label: copy.deepcopy(stock, dict(shared)) for label in ("experts", "optimize")}}
    models["experts"].set_experts_implementation("moe_ops")
    optimize(models["optimize"])
    new_tokens = 24

    def run(label: str, prompt: Tensor, count: int = new_tokens, **options: bool) -> object:
        return models[label].generate(
            prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0, **options
        )

    for batch in (1, 8):
        prompt = torch.randint(1, config.vocab_size, (batch, 16), device="cuda")
        logits = {
            label: run(label, prompt, 1, output_logits=True, return_dict_in_generate=True).logits for label in models
        }
        for label in models:  # in bf16 a token with near-tied scores may go to another expert
            check(label, logits[label], logits["stock"], 0.1)
        ms = compare_ms({label: functools.partial(run, label, prompt) for label in models}, runs=1, rounds=4)
        yield {
            "table": "generate",
            "batch": batch,
            "stock ms per token": ms["stock"] / new_tokens,
            **{f"{label} speed-up": ms["stock"] / ms[label] for label in ("experts", "optimize")},
        }


JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    "host": host,
    "generate": generate,
    **{f"step/{count}-tokens": functools.partial(step, count) for count in TOKENS},
    "new-counts": new_counts,
    **{f"decode/{count}-tokens": functools.partial(forward, count) for count in TOKENS},
}
