"""The time of a token of `generate` at batch 1, on Qwen3-30B-A3B's layers with random weights.

    python -m benchmarks.generate [--layers 48] [--tokens 256] [--lora] [--static]

A figure is a whole call's wall time over its new tokens, for a prompt of a length that the process has not seen. So it
includes the prompt and any capture. `--static` adds stock with transformers' static cache, which compiles for minutes.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import report, sft, timing
from .shapes import Row

PROMPT = 100


def token_ms(model: Any, prompt: int, tokens: int, **options: Any) -> float:
    ids = torch.randint(2, model.config.vocab_size, (1, prompt), device=model.device)
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False, **options).cpu()
    return 1e3 * (time.perf_counter() - start) / tokens


def compare(setup: sft.Setup, tokens: int, *, lora: bool = False, static: bool = False) -> Iterator[Row]:
    import peft

    contenders: dict[str, Any] = {name: (sft.CONTENDERS[name][0], {}) for name in setup.contenders}
    if static:
        options = {"cache_implementation": "static", "max_cache_len": 2 * PROMPT + tokens}
        contenders["stock, static cache"] = None, options
    times = {}
    for label, (optimizing, options) in contenders.items():
        gc.collect()
        model, found = sft.model_for(setup, optimizing)
        model = (peft.get_peft_model(model, sft.lora_config()) if lora else model).eval()
        token_ms(model, PROMPT // 2, 4, **options)
        times[label] = token_ms(model, PROMPT, 4 if timing.single_run else tokens, **options)
        if found is not None and found.declined:
            raise AssertionError(f"some steps ran without graphs\n{found}")
        del model, found
    for label, ms in times.items():
        title = f"A token of generate, {setup.layers} layers" + (" with LoRA" if lora else "")
        yield {"table": title, "contender": label, "ms": ms, "speed-up": times["stock"] / ms}


def qwen3_30b(layers: int = 48, tokens: int = 256, **options: bool) -> Iterator[Row]:
    from .hf_model import FULL

    return compare(
        sft.Setup(FULL, layers, contenders=("stock", "optimize", "optimize, compile=True")), tokens, **options
    )


JOBS: dict[str, Callable[[], Iterator[Row]]] = {"whole/generate": qwen3_30b}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--lora", action="store_true", help="with adapters on attention and experts")
    parser.add_argument("--static", action="store_true", help="time stock with a static cache too")
    options = parser.parse_args()
    if min(options.layers, options.tokens) < 1:
        parser.error("--layers and --tokens must be at least 1")
    print(report.tables(list(qwen3_30b(**vars(options)))))


if __name__ == "__main__":
    main()
