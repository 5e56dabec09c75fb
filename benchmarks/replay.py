"""Recording and replaying routing: what they cost on a GPU, and what replay gains on a real checkpoint.

    python -m benchmarks replay
    python -m benchmarks.replay [--batch 8] [--tokens 48]

The second samples continuations of Python's reference manual in bf16, and scores them again without a cache, in
batches of two, as a trainer does. It runs on the GPU if there is one.
"""

import argparse
import contextlib
import copy
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from . import timing
from .report import tables
from .shapes import Row

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Works = dict[str, timing.Work]


def workloads(sizes: Mapping[str, int], layers: int, sequence: int, new_tokens: int, graphs: bool) -> dict[str, Works]:
    """Each in a new block at every call, and on a twin of the model that has never been in one."""
    import transformers

    from moe_ops.integrations.transformers import optimize, record_routing, replay_routing

    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=layers, norm_topk_prob=True)
    with torch.device(DEVICE):
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (8, sequence))

    def step(length: int, model: Any) -> None:
        model(input_ids=tokens[:, :length], labels=tokens[:, :length], use_cache=False).loss.backward()
        model.zero_grad()

    def generate(model: Any) -> None:
        model.generate(tokens[:, :128], max_new_tokens=new_tokens, do_sample=False)

    def within(block: Callable[[], Any], work: Callable[[Any], None], model: Any) -> None:
        with block():
            work(model)

    found: dict[str, Works] = {}
    for compiles in (False, True) if graphs else (False,):
        model, twin = (copy.deepcopy(stock, {id(each): each for each in stock.parameters()}) for _ in range(2))
        for each in (model, twin):
            optimize(each, compile=compiles)
        length = sequence // 4 if compiles else sequence
        works: dict[str, Callable[[Any], None]] = {
            f"a training step of {8 * length} tokens": functools.partial(step, length),
            f"generate, 8 x {new_tokens}": generate,
        }
        for name, work in works.items():
            with record_routing(model) as routing:
                work(model)
            replaying = functools.partial(replay_routing, model, routing.expert_ids)
            found[name + ", compile=True" * compiles] = {
                "free": functools.partial(work, twin),
                "recording": functools.partial(within, functools.partial(record_routing, model), work, model),
                "replaying": functools.partial(within, replaying, work, model),
            }
    for contenders in found.values():
        for contender in contenders.values():
            contender()
    return found


def timed(found: dict[str, Works], layers: int, rounds: int) -> Iterator[Row]:
    """The host's speed drifts by more than is measured, so each call is compared with the free one of its round."""
    for name, works in found.items():
        times: dict[str, list[float]] = {label: [] for label in works}
        for turn in range(1 if timing.single_run else rounds):
            for label in (list(works) * 2)[turn % 3 :][:3]:
                times[label].append(timing.wall_ms(works[label], 1))
        free = times.pop("free")
        row: Row = {"table": f"Routing replay, {layers} layers", "work": name, "ms": statistics.median(free)}
        for label, values in times.items():
            row[label] = f"{statistics.median(ours / base for ours, base in zip(values, free, strict=True)) - 1:+.1%}"
        yield row


def cost() -> Iterator[Row]:
    from .hf_model import FULL

    return timed(workloads(FULL, 2, 1024, 32, graphs=True), 2, 45)


@torch.no_grad()
def gap(model: Any, prompts: Tensor, new_tokens: int) -> Iterator[Row]:
    from moe_ops.integrations.transformers import record_routing, replay_routing

    start, options = prompts.shape[1] - 1, dict(output_logits=True, return_dict_in_generate=True, eos_token_id=None)
    with record_routing(model) as sampled:
        output = model.generate(prompts, max_new_tokens=new_tokens, do_sample=True, top_k=0, **options)

    def logprobs(logits: Tensor) -> Tensor:
        return logits.float().log_softmax(2).gather(2, output.sequences[:, start + 1 :, None])

    for replays in (False, True):
        block = replay_routing(model, sampled.expert_ids) if replays else contextlib.nullcontext()
        with block, record_routing(model) as scored:
            logits = [model(each, use_cache=False).logits[:, start:-1] for each in output.sequences.split(2)]
        ours, theirs = (ids.sort().values for ids in (scored.expert_ids[:, start:-1], sampled.expert_ids[:, start:]))
        differs = (ours != theirs).any(3)
        gaps = (logprobs(torch.cat(logits)) - logprobs(torch.stack(output.logits, 1))).abs()
        yield {
            "table": f"Sampling against training, {gaps.numel()} sampled tokens, {DEVICE}",
            "routing": "replayed" if replays else "free",
            "tokens with other experts in some layer": f"{differs.any(2).float().mean():.1%}",
            "in a given layer": f"{differs.float().mean():.1%}",
            "mean gap in log-probability": float(gaps.mean()),
            "99th percentile": float(gaps.quantile(0.99)),
            "largest": float(gaps.max()),
        }


JOBS: dict[str, Callable[[], Iterator[Row]]] = {"replay/cost": cost}


def main() -> None:
    from transformers import AutoModelForCausalLM

    from moe_ops.integrations.transformers import optimize

    from .quality import LOADING, sequences

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
    parser.add_argument("--batch", type=int, default=8, help="sequences, each with a prompt of 32 tokens")
    parser.add_argument("--tokens", type=int, default=48, help="to sample for each")
    options = parser.parse_args()
    optimize(model := AutoModelForCausalLM.from_pretrained(options.model, **LOADING))
    torch.manual_seed(0)
    print(tables(list(gap(model, sequences(options.model, options.batch, 32), options.tokens))))


if __name__ == "__main__":
    main()
