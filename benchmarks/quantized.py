"""Quantised experts against the same layer in frozen bf16, and gpt-oss-120b under LoRA on one card."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import moe_ops

from .shapes import LAYERS, Row, check, choices, randn, weights
from .timing import Work, compare_graphed_ms, compare_ms, peak_mib

FORMATS = ("fp8", "int8", "mxfp4", "nvfp4", "int4", "nf4", "mxfp8")
SHAPE, RANK = LAYERS["qwen3-30b"], 8
# Different routings in one graph, so that a call does not find its experts in the L2 cache.
ROUTINGS = 8


def _contenders(formats: Sequence[str]) -> dict[str, Sequence[Any]]:
    dense = weights(SHAPE)
    return {"bf16": dense, **{format: [moe_ops.quantize_weight(w, format) for w in dense] for format in formats}}


def _dequantized(pair: Sequence[moe_ops.QuantizedWeight]) -> list[Tensor]:
    return [w.dequantize(torch.bfloat16) for w in pair]


def _forward(x: Tensor, routings: Sequence[tuple[Tensor, Tensor]], pair: Sequence[Any], **options: Any) -> list[Tensor]:
    return [moe_ops.experts(x, *routing, *pair, **options) for routing in routings]


def forward(formats: Sequence[str], counts: Sequence[int] = (1, 16, 128)) -> Iterator[Row]:
    contenders = _contenders(formats)
    for tokens in counts:
        routings = [choices(SHAPE._replace(T=tokens)) for _ in range(ROUTINGS)]
        run = functools.partial(_forward, randn(tokens, SHAPE.H), routings)
        for format in formats:
            check(f"the forward pass in {format}", run(contenders[format]), run(_dequantized(contenders[format])))
        ms = compare_graphed_ms({name: functools.partial(run, pair) for name, pair in contenders.items()})
        for format in formats:
            yield {
                "table": "Quantised weights, forward in a CUDA graph",
                "tokens": tokens,
                "format": format,
                "bf16 ms": ms["bf16"] / ROUTINGS,
                "ms": ms[format] / ROUTINGS,
                "speed-up": ms["bf16"] / ms[format],
            }


def _step(x: Tensor, ids: Tensor, probs: Tensor, upstream: Tensor, pair: Sequence[Any], **options: Any) -> list[Tensor]:
    y = moe_ops.experts(x, ids, probs, *pair, **options)
    return [y.detach(), *torch.autograd.grad(y, (x, probs), upstream)]


def step(formats: Sequence[str], tokens: int) -> Iterator[Row]:
    """With the gradients of the tokens and of the probabilities."""
    contenders, (ids, probs) = _contenders(formats), choices(SHAPE._replace(T=tokens))
    x, upstream = randn(tokens, SHAPE.H).requires_grad_(), randn(tokens, SHAPE.H)
    run = functools.partial(_step, x, ids, probs.requires_grad_(), upstream)
    for format in formats:
        check(f"the step in {format}", run(contenders[format]), run(_dequantized(contenders[format])))
    works: dict[str, Work] = {name: functools.partial(run, pair) for name, pair in contenders.items()}
    ms, peak = compare_ms(works), {name: peak_mib(work) for name, work in works.items()}
    for format in formats:
        yield {
            "table": "Quantised weights, the layer's step",
            "tokens": tokens,
            "format": format,
            "bf16 ms": ms["bf16"],
            "ms": ms[format],
            "speed-up": ms["bf16"] / ms[format],
            "extra MiB": peak[format] - peak["bf16"],
        }


def _with_zero_points(w: moe_ops.QuantizedWeight) -> moe_ops.QuantizedWeight:
    zero_point = torch.randint_like(w.scale, -2, 3, dtype=torch.int8)
    return moe_ops.QuantizedWeight(w.format, w.data, w.scale, zero_point=zero_point)


def _variants() -> Iterator[tuple[str, str, list[tuple[Sequence[Any], dict[str, Any]]]]]:
    """The names of a form and of its nearest simpler one, and the weights and options of each."""
    dense = weights(SHAPE)
    for format in ("int4", "int8"):
        pair = [moe_ops.quantize_weight(w, format) for w in dense]
        yield f"{format} with zero points", format, [([*map(_with_zero_points, pair)], {}), (pair, {})]
    yield "mxfp8", "fp8", [([moe_ops.quantize_weight(w, format) for w in dense], {}) for format in ("mxfp8", "fp8")]
    gates = "swiglu_softcap", "swiglu_clamp_before"
    yield *gates, [(dense, dict(activation=gate, alpha=4.0, limit=25.0)) for gate in gates]


def variants() -> Iterator[Row]:
    """Each form's time over that of its nearest simpler one, in CUDA graphs."""
    few, many = ([choices(SHAPE._replace(T=tokens)) for _ in range(ROUTINGS)] for tokens in (16, 2048))
    x, upstream = randn(2048, SHAPE.H), randn(2048, SHAPE.H)

    def stepped(pair: Sequence[Any], **options: Any) -> list[Tensor]:
        """Leaves of its own keep autograd on the stream that a graph captures."""
        ids, probs = many[0]
        return _step(x.detach().requires_grad_(), ids, probs.detach().requires_grad_(), upstream, pair, **options)

    runs: dict[str, Any] = {
        "forward, 16 tokens": functools.partial(_forward, x[:16], few),
        "forward, 2,048": functools.partial(_forward, x, many[:1]),
        "step, 2,048": stepped,
    }
    for name, nearest, forms in _variants():
        row: Row = {"table": "Variants, over the time of the nearest form", "form": name, "nearest": nearest}
        pair, options = forms[0]
        for column, run in runs.items():
            if not options:
                check(f"{name}, {column},", run(pair), run(_dequantized(pair)))
            works = (functools.partial(run, each, **settings) for each, settings in forms)
            ms = compare_graphed_ms(dict(zip((name, nearest), works, strict=True)))
            row[column] = ms[name] / ms[nearest]
        yield row


def _gpt_oss(device: str, **settings: Any) -> Any:
    """As `load_packed` leaves it, but with random weights. The configuration's defaults are gpt-oss-120b's."""
    from transformers import AutoModelForCausalLM, GptOssConfig

    from moe_ops.integrations.transformers._packed import pack, usual_storage

    names = ("gate_up_proj", "down_proj")
    with torch.device("meta"):
        config = GptOssConfig(use_cache=False, **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")
    for layer, name in itertools.product(model.model.layers, names):
        pack(layer.mlp.experts, name, usual_storage("mxfp4", torch.bfloat16))
    model.to_empty(device=device)
    for module in model.modules():
        model._init_weights(module)
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.uint8:
            parameter.random_(*((256,) if name.endswith("_blocks") else (118, 121)))
    return with_adapters(model)


def with_adapters(model: Any) -> Any:
    """Optimised and checkpointed, with LoRA on every expert."""
    from peft import LoraConfig, get_peft_model

    from moe_ops.integrations.transformers import optimize

    report = optimize(model)
    # Offloaded experts keep PyTorch's checkpoints.
    if not all(entry.optimized for entry in report.entries if entry.kind != "checkpointing"):
        raise AssertionError(str(report))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    with torch.device(model.device):
        return get_peft_model(model, LoraConfig(r=RANK, target_modules=[], target_parameters=targets)).train()


def trainer(model: Any, batch: tuple[int, int]) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, batch, device=model.device)

    def train() -> Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def fine_tuning(tokens: int = 2048) -> Iterator[Row]:
    """Whole steps after `optimize`: checkpointed layers, eager attention, and AdamW on PEFT's fp32 adapters."""
    model = _gpt_oss("cuda")
    train = trainer(model, (1, tokens))
    torch.cuda.reset_peak_memory_stats()
    first = float(train())
    ms, last = compare_ms({"step": train}, runs=2, rounds=1)["step"], float(train())
    if not last < first:
        raise AssertionError(f"the loss on one batch went from {first} to {last}")
    yield {
        "table": "gpt-oss-120b in MXFP4, with LoRA on every expert",
        "tokens": tokens,
        "rank": RANK,
        "experts GiB": sum(each.nbytes for each in model.parameters() if each.dtype == torch.uint8) / 2**30,
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
        "ms": ms,
        "tokens/s": 1e3 * tokens / ms,
        "first loss": first,
        "last loss": last,
    }


JOBS: dict[str, Callable[[], Iterator[Row]]] = {
    "quantized/forward": functools.partial(forward, FORMATS),
    "quantized/step-2048": functools.partial(step, FORMATS, 2048),
    "quantized/step-16384": functools.partial(step, FORMATS, 16384),
    "quantized/variants": variants,
    "quantized/gpt-oss-120b": fine_tuning,
}
